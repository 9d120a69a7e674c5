"""A run's rewards in their own units, beside the goals that were set for them."""

from typing import NamedTuple

from ..records import Record
from .result import Interval, Result


class RewardRow(NamedTuple):
    """One stakeholder's mean reward before and after training.

    Attributes:
        goal: In words, such as "at least 0.99", or empty.
        shortfall: By how much the goal is missed, or 0.
        may_be_noise: Whether the goal lies inside the interval of `after`.
    """

    name: str
    before: float | None
    after: Interval
    goal: str = ""
    shortfall: float = 0.0
    may_be_noise: bool = False


def reward_rows(run: Record) -> tuple[str, list[RewardRow]]:
    """Where the rewards were measured, in words, and a row for each stakeholder who scored anything there."""
    source, rows = Result("", run).source, []
    for name, (before, after) in (source.rewards or {}).items():
        rows.append(row := RewardRow(name, before, after))
        for kind, goal in run.get("goals", {}).get(name, {}).items():
            shortfall = goal - after.value if kind == "at_least" else after.value - goal
            is_inside = after.low is not None and after.high is not None and after.low < goal < after.high
            # A mean of equal scores can differ from them by rounding.
            shortfall = shortfall if shortfall > 1e-9 * abs(goal) else 0.0
            rows[-1] = row._replace(
                goal=f"{kind.replace('_', ' ')} {goal:g}", shortfall=shortfall, may_be_noise=is_inside
            )
    measured = f"{source.title.removeprefix('Gain on ')}, in the training run"
    return "the last rollouts of training" if source.is_running else measured, rows


def conditions(run: Record) -> list[str]:
    """A sentence for each stakeholder with `only_if`."""
    pairs = run.get("conditions", {}).items()
    return [f"The figures of {name} cover only the replies that {other} scored above 0." for name, other in pairs]
