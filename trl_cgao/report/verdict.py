"""Who gained and who lost, said only as far as the evidence goes."""

from collections.abc import Sequence

from scipy.special import stdtrit

from .goals import reward_rows
from .result import Interval, Result

# Where nothing has changed, a verdict names a loser or a winner this often: under 5% together. Nearly all of that goes
# to losses, since a loss that is overlooked does more harm than a gain that is not yet confirmed.
_FALSE_LOSSES, _FALSE_GAINS = 0.045, 0.004
_MOST_NAMES = 5
_BARELY_CLEAR = " Among several stakeholders, an interval that only just clears 0 can be chance."


def verdict(result: Result) -> str:
    """Say who gained and who lost, by the first table of `result.gains`. A loss in any other table counts too."""
    goals = _goals(result)
    if not (tables := [gains for gains in _tables(result) if gains]):
        return f"{goals}Nothing was measured for the stakeholders."
    if all(gain.low is None for gain in tables[0].values()):
        return f"{goals}There is too little held-out data to say who gained or lost."
    outcome, source = goals + _outcome(tables, result), result.source
    if source.trained_prompts:
        return f"These figures are not held out: {source.trained_prompts:,} of their prompts were trained on. {outcome}"
    return f"{outcome} {source.caveat}".strip()


def _tables(result: Result) -> list[dict[str, Interval]]:
    """The tables of gains, without those who asked for nothing but a goal."""
    left_out = _only_goals(result)
    return [{name: own[name] for name in own if name not in left_out} for own in result.gains.values()]


def _only_goals(result: Result) -> list[str]:
    run = result.run or {}
    return [name for name in run.get("goals", {}) if not run["entitlements"][name]]


def _goals(result: Result) -> str:
    if not (run := result.run) or not run.get("goals"):
        return ""
    met = [row.name for row in reward_rows(run)[1] if row.goal and not row.shortfall]
    missed = [name for name in run["goals"] if name not in met]
    return f"The run missed the goal of {listed(missed)}. " if missed else "The run met every goal. "


def _outcome(tables: list[dict[str, Interval]], result: Result) -> str:
    gains, on_accuracy = tables[0], "chance" in next(iter(result.gains))
    only_goals = _only_goals(result)
    unmeasured = [name for name in result.entitlements if name not in gains and name not in only_goals]
    lost = _losers(tables)
    # A claim about everyone holds only if each part does, so it needs no wider intervals.
    if not lost and not unmeasured and all(sign_of(gain) > 0 for gain in gains.values()):
        return (
            "Every stakeholder's labels are predicted better than by chance."
            if on_accuracy
            else f"Every stakeholder {'with an entitlement ' * bool(only_goals)}gained."
        )
    won = [name for name in clear_winners(gains) if name not in lost]
    # Without an interval a gain may be large, so it is shown instead of being called close.
    unjudged = [f"{name} ({gain.value:+.2f})" for name, gain in gains.items() if gain.low is None and name not in lost]
    unclear = [name for name, gain in gains.items() if name not in won and name not in lost and gain.low is not None]
    note = _BARELY_CLEAR * any(sign_of(gains[name]) for name in unclear)
    if not (won or lost or unjudged or unmeasured):
        return f"No stakeholder's {'accuracy' if on_accuracy else 'gain'} can be told from noise.{note}"
    losses = [f"{name} ({lost[name].value:+.3f})" for name in sorted(lost, key=lambda name: lost[name].value)]
    titles = ("Below chance", "Above chance") if on_accuracy else ("Worse off", "Better off")
    others = ("Too close to call", "Too few held-out prompts to judge", "Not measured")
    parts = zip((*titles, *others), (losses, won, unclear, unjudged, unmeasured), strict=True)
    return " ".join(f"{title}: {listed(names)}." for title, names in parts if names) + note


def has_loser(result: Result) -> bool:
    return bool(_losers(_tables(result)))


def _losers(tables: list[dict[str, Interval]]) -> dict[str, Interval]:
    entries = [entry for table in reversed(tables) for entry in table.items()]
    return {name: gain for name, gain in entries if sign_of(gain, _FALSE_LOSSES / len(entries)) < 0}


def clear_winners(gains: dict[str, Interval]) -> list[str]:
    everyone = all(sign_of(gain) > 0 for gain in gains.values())
    return [name for name, gain in gains.items() if everyone or sign_of(gain, _FALSE_GAINS / len(gains)) > 0]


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


def sign_of(gain: Interval, false_rate: float = 0.025) -> int:
    """1 or −1 if the whole interval is on that side of 0, and else 0.

    The interval is first widened, until chance alone would give each sign no more often than `false_rate`.
    """
    if gain.low is None or gain.high is None:
        return 0
    freedom = max(1, gain.changed_prompts - 1)
    widening = max(1, stdtrit(freedom, false_rate) / stdtrit(freedom, 0.025))
    low, high = (gain.value + widening * (end - gain.value) for end in (gain.low, gain.high))
    return int(low > 0) - int(high < 0)


def listed(names: list[str]) -> str:
    if len(names) > _MOST_NAMES:
        names = [*names[: _MOST_NAMES - 1], f"{len(names) - _MOST_NAMES + 1} others"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
