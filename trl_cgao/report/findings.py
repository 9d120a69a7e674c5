"""Putting the result of a run or an evaluation into plain sentences."""

from collections.abc import Sequence
from typing import NamedTuple

from ..intervals import FEWEST_PROMPTS
from ..records import Record
from .diagnosis import Diagnosis, batches_needed, diagnose
from .goals import conditions, reward_rows
from .result import Interval, Result
from .verdict import comparison, listed, verdict

_ROUNDED = Diagnosis(
    "rounded",
    "Half precision rounds this model's outputs so coarsely that the losses and gains are mostly noise.",
    "Train with float32 weights, and set `bf16` and `fp16` to false.",
)


class Finding(NamedTuple):
    text: str
    remedy: str = ""
    is_alarming: bool = False


def findings(result: Result, tolerance: float = 0.5, confidence: float = 0.95) -> list[Finding]:
    """What the run's record says beyond the gains. The other arguments are those of `batches_needed`."""
    if (run := result.run) is None:
        return []
    # If rounding drowned the run, a diagnosis from its curves would wrongly blame the learning rate.
    diagnosis = _ROUNDED if run.get("coarse_rounding") else diagnose(run)
    found = [*_correction(run), *([_minimum_gains(run)] if run.get("min_gains") else []), *_goals(run)]
    found += map(Finding, conditions(run))
    if names := run.get("null_players"):
        text = (
            f"The model learns from the others' labels or scores, but not from those of {listed(names)}, which may be "
            "random. Such a stakeholder keeps its entitlement as its weight, and gets no more for gaining little."
        )
        found.append(Finding(text, "Check them. If they are sound but hard to learn, add data.", is_alarming=True))
    if names := run.get("saturated"):
        text = f"Saturated or rare at the end, so that replies to a prompt hardly differed in it: {listed(names)}."
        found.append(Finding(text))
    found.append(Finding(diagnosis.text, diagnosis.remedy, diagnosis.kind in ("diverged", "overfitted", "rounded")))
    if cut := run.get("cut_rows", {}).get("train"):
        found.append(Finding(f"Training rows that were cut to fit the length limit: {cut:,}."))
    if best := run.get("best_step"):
        text = f"Training ran {run['step']} of {run['max_steps']} steps, and the weights of step {best} are kept."
        found.append(Finding(text))
    if (noise := run.get("gradient_noise")) is not None:
        text = (
            f"A step's gradient has {noise:.3g} times as much noise as signal, in squared length. Average "
            f"{batches_needed(noise, tolerance, confidence):,} batches to be within {tolerance:.0%} of the true "
            f"gradient with {confidence:.0%} confidence."
        )
        found.append(Finding(text))
    elif "gradient_noise" in run:
        found.append(Finding("Over the last steps, the mean gradient cannot be told from its noise."))
    return found


def summary(results: Sequence[Result], **precision: float) -> list[str]:
    """The lines with which the page opens."""
    if len(results) == 1:
        notes = findings(results[0], **precision)
        return [verdict(results[0]), *(f"{note.text} {note.remedy}".strip() for note in notes)]
    return [comparison(results), *(f"{result.name}. {verdict(result)}" for result in results)] if results else []


def _minimum_gains(run: Record) -> Finding:
    minimums = run["min_gains"]
    # An evaluation can use other rewards or `beta`, so only the run's own gains are in the units of `min_gain`.
    source, measured = next(iter(Result("", run).gains.items()))
    gains = {name: measured.get(name, Interval(run["gains"][name])) for name in minimums}
    source = source.lower() if minimums.keys() <= measured.keys() else "partly by the running gain in training"
    if not (missed := [name for name in minimums if gains[name].value < minimums[name]]):
        return Finding(f"Every `min_gain` is met ({source}).")
    details = [
        f"{name} gained {gains[name].value:+.3f} against a minimum of {minimums[name]:+.3f}, "
        f"with {run['mean_weights'][name]:.0%} of the weight"
        for name in missed
    ]
    if all((high := gains[name].high) is not None and high >= minimums[name] for name in missed):
        opening = "A minimum gain is missed, though within the noise"
    else:
        opening = "The minimum gains cannot all be met in this run"
    return Finding(f"{opening}: {'; '.join(details)} ({source}).", "Lower a `min_gain`, or train for longer.", True)


def _goals(run: Record) -> list[Finding]:
    if not run.get("goals"):
        return []
    where, rows = reward_rows(run)
    rows = [row for row in rows if row.goal]
    found = []
    if missed := [row for row in rows if row.shortfall]:
        details = "; ".join(
            f"{row.name} has {row.after.value:.4g} and needs {row.goal}, so it misses by {row.shortfall:.3g}"
            + ", which is within the noise" * row.may_be_noise
            for row in missed
        )
        found.append(
            Finding(
                f"A goal is not met on {where}: {details}.", "Check its units, relax it, or train for longer.", True
            )
        )
    if met := [row for row in rows if not row.shortfall]:
        details = "; ".join(
            f"{row.name} has {row.after.value:.4g} ({row.goal}{', within the noise' * row.may_be_noise})" for row in met
        )
        found.append(Finding(f"Goals that are met on {where}: {details}."))
    if unscored := [name for name in run["goals"] if name not in {row.name for row in rows}]:
        found.append(
            Finding(f"The goal of {listed(unscored)} could not be checked: no reply got a score.", is_alarming=True)
        )
    # TRL's scripts often return a length with a minus sign.
    if negated := [row.name for row in rows if row.after.value < 0 < run["goals"][row.name].get("at_most", 0)]:
        text = f"The reward of {listed(negated)} is below 0, and its `at_most` is above 0."
        found.append(Finding(text, "If the reward is a negated cost, negate the goal and make it `at_least`.", True))
    return found


def _correction(run: Record) -> list[Finding]:
    correction = run.get("correction", {})
    if correction.get("outcome") == "moved":
        before, after, worst = correction["before"], run["validation"], correction["worst_off"]
        text = (
            f"A final correction moved the adapter, and changed its margins by {correction['size']:.0%}. On the "
            f"validation data, {worst} went from {before[f'gain/{worst}']:+.3f} to {after[f'gain/{worst}']:+.3f}."
        )
        return [Finding(text, is_alarming=True)]
    if correction.get("outcome") == "not_found":
        worst = correction["worst_off"]
        gain = run["validation"][f"gain/{worst}"]
        text = f"No small correction does enough for {worst}, whose gain on the validation data stays at {gain:+z.3f}."
        return [Finding(text, is_alarming=gain < 0)]
    reasons = {
        "unsupported": "which needs an adapter and neither FSDP nor DeepSpeed",
        "too_few_prompts": f"which needs {FEWEST_PROMPTS} validation prompts",
    }
    reason = reasons.get(correction.get("outcome"))
    return [Finding(f"There was no final correction, {reason}.")] if reason else []
