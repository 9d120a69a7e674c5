"""The rewards of TRL's environments: one for each class that has a `get_reward` method."""

import inspect
from collections.abc import Callable
from functools import wraps
from itertools import chain
from typing import Any

from ..stakeholder import Stakeholder

type Factories = Callable[[], Any] | dict[str, Callable[[], Any]] | None


def environment_stakeholders(factories: Factories) -> tuple[list[Stakeholder], Factories]:
    """A stakeholder for each such class, named after it, and the factories to use from now on.

    Only an instance tells its class. It can be costly to make, so the new factories hand it out first.
    """
    if factories is None:
        return [], None
    named = factories if isinstance(factories, dict) else {"": factories}
    firsts = {name: factory() for name, factory in named.items()}
    kinds = dict.fromkeys(type(first) for first in firsts.values() if hasattr(first, "get_reward"))
    continued: dict[str, Callable[[], Any]] = {
        name: chain([first], iter(named[name], None)).__next__ for name, first in firsts.items()
    }
    stakeholders = [Stakeholder(kind.__name__, reward=_reward_of(kind)) for kind in kinds]
    return stakeholders, continued if isinstance(factories, dict) else continued[""]


def _reward_of(kind: Any) -> Callable:
    """It has no opinion on a reply in an environment of another class."""

    def reward(environments: list, **_: Any) -> list:
        return [own.get_reward() if type(own) is kind else None for own in environments]

    async def async_reward(environments: list, **_: Any) -> list:
        return [await own.get_reward() if type(own) is kind else None for own in environments]

    # Resuming then compares the method's own source.
    return wraps(kind.get_reward)(async_reward if inspect.iscoroutinefunction(kind.get_reward) else reward)
