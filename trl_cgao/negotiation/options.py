"""The options of the negotiation, which `negotiate` and the configs of DPO, PPO and GRPO share."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from ..checks import check_range, option
from .weightings import WEIGHTINGS, Pooled
from .weightings.base import Weighting

_ABOVE_ZERO = ("inequality_aversion", "gain_floor", "decay")
_AT_MOST_ONE = ("voting_weight", "decay")


@dataclass
class NegotiationOptions:
    """How the stakeholders' weights are chosen. Each field's `help` says what it does."""

    # It may also be a `Weighting`. The command-line parser would not understand that annotation.
    weighting: str = option(
        "cgao",
        "The rule that chooses the weights. `cgao` moves them towards whoever is behind. `pooled` is stock TRL: every "
        "row counts alike, and rewards are left raw. `fixed` uses the entitlements. `nash` bargains over each step, "
        "whatever the gains so far. `worst_group` keeps raising the weight of the worst off.",
        choices=tuple(WEIGHTINGS),
    )
    fairness_weight: float = option(
        1.0, "The strength of the fairness loss. Raise it to give more weight to each stakeholder who has gained less."
    )
    consensus_weight: float = option(
        20.0,
        "The strength of the consensus loss, in which allies count as one. Raise it to give a lone dissenter more, "
        "and a majority less.",
    )
    inequality_aversion: float = option(
        1.0,
        "Raise it to give more weight to whoever gains, but less than the others. A loss is repaid at any value.",
    )
    conflict_weight: float = option(
        1.0,
        "What a coalition's value loses when its step harms its own members. Raise it to keep opponents in separate "
        "coalitions. It changes the reported game, and hardly ever the weights.",
    )
    voting_weight: float = option(
        0.0, "Raise it from 0 to 1 to replace the Shapley values in the shares with Banzhaf (voting power) values."
    )
    gain_floor: float = option(
        0.05, "Gains much smaller than this count as equal. Raise it to make the weights react less to small gains."
    )
    decay: float = option(
        0.9,
        "The part of the running means of gains and agreement that each update keeps. Raise it for steadier weights, "
        "which react later.",
    )
    worst_group_rate: float = option(
        0.1, "The step size of `worst_group`. Raise it to move weight to the worst off faster, with wider swings."
    )

    def check_negotiation_options(self) -> None:
        if not isinstance(self.weighting, Weighting) and self.weighting not in list(WEIGHTINGS):
            raise ValueError(
                f"`weighting` must be one of {list(WEIGHTINGS)} or an instance of `Weighting`, such as `Mine()`, "
                f"got {self.weighting!r}."
            )
        for name in (entry.name for entry in fields(NegotiationOptions) if entry.type is float):
            highest = 1 if name in _AT_MOST_ONE else math.inf
            check_range(name, getattr(self, name), highest=highest, above=name in _ABOVE_ZERO)

    @property
    def weighting_rule(self) -> Weighting:
        return self.weighting if isinstance(self.weighting, Weighting) else WEIGHTINGS[self.weighting]

    @property
    def is_pooled(self) -> bool:
        return isinstance(self.weighting_rule, Pooled)

    @property
    def weighting_name(self) -> str:
        """What saved files call the weighting."""
        return type(self.weighting).__name__ if isinstance(self.weighting, Weighting) else self.weighting

    def negotiation_options(self) -> dict[str, Any]:
        return {entry.name: getattr(self, entry.name) for entry in fields(NegotiationOptions)}


def with_default(name: str, default: float) -> Any:
    """The option `name` with another default, for a subclass."""
    return field(default=default, metadata=NegotiationOptions.__dataclass_fields__[name].metadata)
