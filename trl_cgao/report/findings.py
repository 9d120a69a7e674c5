"""Putting the result of a run or an evaluation into plain sentences."""

from collections.abc import Sequence
from typing import NamedTuple

from ..intervals import bonferroni_factor
from ..records import Record
from .diagnosis import Diagnosis, batches_needed, diagnose
from .result import Interval, Result

_MOST_NAMES = 5
_ROUNDED = Diagnosis(
    "rounded",
    "Half precision rounds this model's outputs so coarsely that the losses and gains are mostly noise.",
    "Train with float32 weights, and set `bf16` and `fp16` to false.",
)


class Finding(NamedTuple):
    text: str
    remedy: str = ""
    is_alarming: bool = False


def verdict(result: Result) -> str:
    """Say who gained and who lost, by the first table of `result.gains`. A loss in any other table counts too."""
    if not (tables := [gains for gains in result.gains.values() if gains]):
        return "Nothing was measured for the stakeholders."
    gains = tables[0]
    unmeasured = [name for name in result.entitlements if name not in gains]
    if all(gain.low is None for gain in gains.values()):
        below = [name for name, gain in gains.items() if gain.value < 0]
        state = f"{_listed(below)} ended below the reference" if below else "Nobody measured ended below the reference"
        return f"{state}, but there is too little held-out data to confirm it."
    lost = list(dict.fromkeys(name for table in tables for name in table if sign_of(table[name], len(table)) < 0))
    on_accuracy = "chance" in next(iter(result.gains))
    # A claim about everyone holds only if each part does, so it needs no wider intervals.
    if not lost and not unmeasured and all(sign_of(gain) > 0 for gain in gains.values()):
        return (
            "Every stakeholder's labels are predicted better than by chance."
            if on_accuracy
            else "Every stakeholder gained."
        )
    won = [name for name, gain in gains.items() if sign_of(gain, len(gains)) > 0 and name not in lost]
    # Without an interval a gain may be large, so it is shown instead of being called close.
    unjudged = [f"{name} ({gain.value:+.2f})" for name, gain in gains.items() if gain.low is None and name not in lost]
    if not (won or lost or unjudged or unmeasured):
        return f"No stakeholder's {'accuracy' if on_accuracy else 'gain'} can be told from noise."
    titles = ("Below chance", "Above chance") if on_accuracy else ("Worse off", "Better off")
    unclear = [name for name, gain in gains.items() if name not in won and name not in lost and gain.low is not None]
    others = ("Too close to call", "Too few held-out prompts to judge", "Not measured")
    parts = zip((*titles, *others), (lost, won, unclear, unjudged, unmeasured), strict=True)
    return " ".join(f"{title}: {_listed(names)}." for title, names in parts if names)


def comparison(results: Sequence[Result]) -> str:
    """Say which model does most for its worst-off stakeholder."""
    firsts = [next(iter(result.gains.items()), ("", {})) for result in results]
    kinds = {(title, frozenset(gains), result.basis) for result, (title, gains) in zip(results, firsts, strict=True)}
    names = [name for name in firsts[0][1] if any(result.entitlements.get(name) for result in results)]
    if not names or len(kinds) > 1:
        return "These models were not measured alike, so they are not ranked. Evaluate them in one command."
    worst = {
        result.name: min((gains[name] for name in names), key=lambda gain: gain.value)
        for result, (_, gains) in zip(results, firsts, strict=True)
    }
    best, second, *_ = sorted(worst, key=lambda name: -worst[name].value)
    low, high = worst[best].low, worst[second].high
    sure = (
        "The intervals do not overlap" if low is not None and high is not None and low > high else "That may be noise"
    )
    return (
        f"The worst-off stakeholder does best under {best}: {worst[best].value:+.3f}, against "
        f"{worst[second].value:+.3f} under {second}. {sure}."
    )


def findings(result: Result, tolerance: float = 0.5, confidence: float = 0.95) -> list[Finding]:
    """What the run's record says beyond the gains. The other arguments are those of `batches_needed`."""
    if (run := result.run) is None:
        return []
    # If rounding drowned the run, a diagnosis from its curves would wrongly blame the learning rate.
    diagnosis = _ROUNDED if run.get("coarse_rounding") else diagnose(run)
    found = [_minimum_gains(run)] if run.get("min_gains") else []
    if names := run.get("null_players"):
        text = (
            f"The labels or scores of {_listed(names)} look random: the model learns from the others', but not from "
            "these. Such a stakeholder keeps its entitlement as its weight, and gets no more for gaining little."
        )
        found.append(Finding(text, "Check them. If they are sound but hard to learn, add data.", is_alarming=True))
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


def sign_of(gain: Interval, among: int = 1) -> int:
    """1 or −1 if the whole interval is on that side of 0, and else 0.

    The interval is first widened, so that `among` such intervals hold all at once.
    """
    if gain.low is None or gain.high is None:
        return 0
    low, high = (gain.value + bonferroni_factor(among) * (end - gain.value) for end in (gain.low, gain.high))
    return int(low > 0) - int(high < 0)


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


def _listed(names: list[str]) -> str:
    if len(names) > _MOST_NAMES:
        names = [*names[: _MOST_NAMES - 1], f"{len(names) - _MOST_NAMES + 1} others"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
