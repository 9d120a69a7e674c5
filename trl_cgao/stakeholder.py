"""Who the model is trained for."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from .checks import is_number
from .limits import check_stakeholder_count
from .names import clean_name

_CONSTRAINTS = ("min_gain", "at_least", "at_most")


@dataclass(frozen=True)
class Stakeholder:
    """A person, group or objective whose preferences the model is trained for.

    Args:
        name: The name under which it appears in the data, the logs and the report. Invisible characters are removed.
        entitlement: How much it counts beside the others. Only the ratios between entitlements matter. Raising it gives
            this stakeholder a larger gain, at the expense of those who disagree with it. With 0, it is measured but not
            trained for.
        reward: What scores replies for it in PPO, GRPO and `evaluate`: a reward model (a hub name, a folder or a
            model), a reward function as in TRL's `GRPOTrainer`, a `Classifier` or a `Principle`. For a list of those,
            the median of their standardised scores is used.
        cost: Whether a lower `reward` is better, as it is for length or toxicity.
        min_gain: The minimum gain over the reference model that it should get, in the units of the logged `cgao/gain`.
            Its weight is increased for as long as it gains less. Raising the minimum takes weight from the others, and
            one that is too high cannot be met, which the report then says.
        at_least: A goal for its mean `reward`, in the reward's own units, in PPO and GRPO. Its weight is increased for
            as long as the mean is lower. With an entitlement of 0, it gets no more than the goal needs.
        at_most: The same for a mean that must not be exceeded. It makes the reward a `cost`.
        only_if: The name of another stakeholder. This one's reward then counts only on replies that the other's scored
            above 0, and has no opinion on the rest.

    Example:

    ```python
    from trl_cgao import Stakeholder


    def words(completions, **kwargs):
        return [len(text.split()) for text in completions]


    for_dpo = [Stakeholder("helpful", entitlement=2), Stakeholder("harmless", min_gain=0.05)]
    for_grpo = [Stakeholder("helpful", reward="runs/reward"), Stakeholder("brief", reward=words, cost=True)]
    with_a_goal = [Stakeholder("helpful", reward="runs/reward"), Stakeholder("brief", 0, words, at_most=50)]
    ```
    """

    name: str
    entitlement: float = 1.0
    reward: Any = None
    cost: bool = False
    min_gain: float | None = None
    at_least: float | None = None
    at_most: float | None = None
    only_if: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not clean_name(self.name):
            raise ValueError(f"A stakeholder's `name` must be non-empty text, got {self.name!r}.")
        object.__setattr__(self, "name", clean_name(self.name))
        if not isinstance(self.cost, bool):
            raise ValueError(f"The `cost` of {self.name!r} must be true or false, got {self.cost!r}.")
        if not (is_number(self.entitlement) and self.entitlement >= 0):
            raise ValueError(
                f"The `entitlement` of {self.name!r} must be a finite number, at least 0, got {self.entitlement!r}."
            )
        if self.only_if is not None:
            if not isinstance(self.only_if, str):
                raise ValueError(f"The `only_if` of {self.name!r} must be a stakeholder's name, got {self.only_if!r}.")
            object.__setattr__(self, "only_if", clean_name(self.only_if))
        self._check_constraint()
        object.__setattr__(self, "cost", self.cost or self.at_most is not None)

    @property
    def constraint(self) -> str | None:
        """Which of `min_gain`, `at_least` and `at_most` it has, if any."""
        return next((name for name in _CONSTRAINTS if getattr(self, name) is not None), None)

    @property
    def goal(self) -> float | None:
        """Its `at_least` or `at_most`."""
        return self.at_most if self.at_least is None else self.at_least

    @property
    def is_trained_for(self) -> bool:
        return self.entitlement > 0 or self.constraint is not None

    def _check_constraint(self) -> None:
        given = {name: value for name in _CONSTRAINTS if (value := getattr(self, name)) is not None}
        for name, value in given.items():
            if not is_number(value):
                raise ValueError(f"The `{name}` of {self.name!r} must be a finite number, got {value!r}.")
        if len(given) > 1:
            raise ValueError(
                f"{self.name!r} can have only one of {list(given)}. For a range, "
                "give the reward to two stakeholders, each with an entitlement of 0."
            )
        if self.cost and self.at_least is not None:
            raise ValueError(f"{self.name!r} is a `cost`, so its goal must be `at_most` and not `at_least`.")
        if self.goal is not None and isinstance(self.reward, list | tuple):
            raise ValueError(f"{self.name!r} cannot have a goal, since the median of several rewards has no units.")


Stakeholders = Iterable[Stakeholder | str] | Mapping[str, float]


def as_stakeholders(given: Stakeholders) -> list[Stakeholder]:
    """Turn a list of stakeholders or names, or a mapping from names to entitlements, into a checked list."""
    if isinstance(given, str | Stakeholder):
        raise ValueError(f"`stakeholders` must be a list, got {given!r}.")
    if isinstance(given, Mapping):
        stakeholders = [Stakeholder(name, entitlement) for name, entitlement in given.items()]
    else:
        stakeholders = [item if isinstance(item, Stakeholder) else Stakeholder(item) for item in given]
    check_stakeholder_count(len(stakeholders))
    if repeated := [name for name, count in Counter(s.name for s in stakeholders).items() if count > 1]:
        raise ValueError(f"`stakeholders` must have different names, got {repeated[0]!r} more than once.")
    if not any(stakeholder.entitlement for stakeholder in stakeholders):
        raise ValueError("`stakeholders` must include one whose entitlement is above 0.")
    return stakeholders
