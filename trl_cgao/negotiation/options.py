"""The options of the negotiation, shared by `negotiate` and every trainer's config."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from ..checks import check_choice, check_range, option

WEIGHTINGS = ("cgao", "fixed", "nash", "worst_group")
_ABOVE_ZERO = ("lookahead", "gain_floor", "decay")
_AT_MOST_ONE = ("voting_weight", "decay")


@dataclass
class NegotiationOptions:
    """How stakeholders' weights are chosen. The symbols are those of docs/method.md."""

    weighting: str = option(
        "cgao",
        "`cgao`: Shapley shares, moved by the fairness and consensus losses. `fixed`: the entitlements. "
        "`nash`: Nash bargaining over the step. `worst_group`: exponentiated reweighting towards the worst off.",
        choices=WEIGHTINGS,
    )
    fairness_weight: float = option(1.0, "δ: the strength of the fairness loss.")
    consensus_weight: float = option(5.0, "γ: the strength of the consensus loss.")
    conflict_weight: float = option(1.0, "λ: what a coalition pays for harming its own members.")
    voting_weight: float = option(0.0, "The part of each share that comes from Banzhaf values.")
    lookahead: float = option(0.02, "η: how much the next step counts beside the gains so far.")
    gain_floor: float = option(0.05, "Gains much smaller than this count as equal.")
    decay: float = option(0.9, "ρ: what the running averages keep at each step.")
    worst_group_rate: float = option(0.1, "The step size of `worst_group` weighting.")

    def __post_init__(self) -> None:
        check_choice("weighting", self.weighting, WEIGHTINGS)
        for name in (entry.name for entry in fields(NegotiationOptions) if entry.type is float):
            highest = 1 if name in _AT_MOST_ONE else math.inf
            check_range(name, getattr(self, name), highest=highest, above=name in _ABOVE_ZERO)

    @property
    def needs_agreement(self) -> bool:
        return self.weighting in ("cgao", "nash")

    def negotiation_options(self) -> dict[str, Any]:
        return {entry.name: getattr(self, entry.name) for entry in fields(NegotiationOptions)}


def with_default(name: str, default: float) -> Any:
    """The option `name` with another default, for a subclass."""
    return field(default=default, metadata=NegotiationOptions.__dataclass_fields__[name].metadata)
