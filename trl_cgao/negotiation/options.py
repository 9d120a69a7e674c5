"""The options of the negotiation, shared by `negotiate` and every trainer's config."""

import math
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any

WEIGHTINGS = ("cgao", "fixed", "nash", "worst_group")
_ABOVE_ZERO = ("lookahead", "gain_floor", "decay")
_AT_MOST_ONE = ("voting_weight", "decay")


def _number(default: float, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass
class NegotiationOptions:
    """How stakeholders' weights are chosen. The symbols are those of docs/method.md."""

    weighting: str = field(
        default="cgao",
        metadata={
            "help": "`cgao`: Shapley shares, moved by the fairness and consensus losses. `fixed`: the entitlements. "
            "`nash`: Nash bargaining over the step. `worst_group`: exponentiated reweighting towards the worst off.",
            "choices": WEIGHTINGS,
        },
    )
    fairness_weight: float = _number(1.0, "δ: the strength of the fairness loss.")
    consensus_weight: float = _number(5.0, "γ: the strength of the consensus loss.")
    conflict_weight: float = _number(1.0, "λ: what a coalition pays for harming its own members.")
    voting_weight: float = _number(0.0, "The part of each share that comes from Banzhaf values.")
    lookahead: float = _number(1.0, "η: how much the next step counts beside the gains so far.")
    gain_floor: float = _number(0.05, "Gains much smaller than this count as equal.")
    decay: float = _number(0.9, "ρ: what the running averages keep at each step.")
    worst_group_rate: float = _number(0.1, "The step size of `worst_group` weighting.")

    def __post_init__(self) -> None:
        if self.weighting not in WEIGHTINGS:
            raise ValueError(f"`weighting` must be one of {list(WEIGHTINGS)}, got {self.weighting!r}.")
        for option in fields(NegotiationOptions):
            if option.type is float:
                _check_range(option.name, getattr(self, option.name))

    @property
    def needs_agreement(self) -> bool:
        return self.weighting in ("cgao", "nash")

    def negotiation_options(self) -> dict[str, Any]:
        return {option.name: getattr(self, option.name) for option in fields(NegotiationOptions)}


def _check_range(name: str, value: Any) -> None:
    positive, at_most = name in _ABOVE_ZERO, 1 if name in _AT_MOST_ONE else math.inf
    if isinstance(value, Real) and math.isfinite(value) and 0 <= float(value) <= at_most and (value or not positive):
        return
    rule = ("above 0" if positive else "at least 0") + (f" and at most {at_most}" if at_most < math.inf else "")
    raise ValueError(f"`{name}` must be a finite number {rule}, got {value!r}.")


def with_default(name: str, default: float) -> Any:
    """The option `name` with another default, for a subclass."""
    return field(default=default, metadata=NegotiationOptions.__dataclass_fields__[name].metadata)
