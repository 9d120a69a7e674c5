"""Additions to a model's `forward` that leave `copy.deepcopy(model)` independent of the model."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import MethodType
from typing import Any
from weakref import WeakSet

from torch import nn

from ..compat.models import forget_forward_before_autocast

# The attribute of a model that lists its `_Wrapper`s, innermost first.
_WRAPPERS = "cgao_wrappers"
_OUR_FUNCTIONS: WeakSet[Callable] = WeakSet()


@dataclass
class _Wrapper:
    """One call of `wrap_forward`. `earlier` is the `forward` that it replaced, which is bound to the original model."""

    keyword: str = ""
    handler: Callable | None = None
    earlier: Callable | None = None

    def __reduce__(self) -> tuple:
        """A copy leaves `earlier` out, since `deepcopy` cannot redirect a closure such as TRL's fused head."""
        return _Wrapper, (self.keyword, self.handler)


def wrap_forward(model: nn.Module, keyword: str, handler: Callable) -> None:
    """Send calls that set `keyword` to `handler(model, earlier forward, its value, **other arguments)`.

    Going through `forward` lets DDP, autocast and PEFT wrap such a call as they wrap any other. A deep copy of `model`
    keeps the handlers, and runs its class's `forward` in place of what other libraries had patched in beneath them.
    """
    _add(model, _Wrapper(keyword, handler, model.forward))


def is_wrapped(model: nn.Module, handler: Callable) -> bool:
    """Whether the last change to the `forward` of `model` was `wrap_forward` with this `handler`."""
    return _ours_is_outermost(model) and vars(model)[_WRAPPERS][-1].handler is handler


def hide_patches_from_copies(model: nn.Module) -> None:
    """Make deep copies of `model` skip whatever other libraries have patched into its `forward`."""
    if "forward" in vars(model) and not _ours_is_outermost(model):
        _add(model, _Wrapper(earlier=model.forward))


def _ours_is_outermost(model: nn.Module) -> bool:
    return isinstance(model.forward, MethodType) and model.forward.__func__ in _OUR_FUNCTIONS


def _add(model: nn.Module, wrapper: _Wrapper) -> None:
    wrappers = vars(model).setdefault(_WRAPPERS, [])
    depth = len(wrappers)
    wrappers.append(wrapper)

    # `generate` checks its arguments against this signature. Copies share this function: it must not hold `model`.
    @functools.wraps(type(model).forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return _call(self, depth, *args, **kwargs)

    _OUR_FUNCTIONS.add(forward)
    model.forward = MethodType(forward, model)
    forget_forward_before_autocast(model)


def _call(model: nn.Module, depth: int, /, *args: Any, **kwargs: Any) -> Any:
    if depth < 0:
        return type(model).forward(model, *args, **kwargs)
    wrapper = vars(model)[_WRAPPERS][depth]
    earlier = wrapper.earlier or functools.partial(_call, model, depth - 1)
    if wrapper.handler is None or (value := kwargs.pop(wrapper.keyword, None)) is None:
        return earlier(*args, **kwargs)
    return wrapper.handler(model, earlier, value, **kwargs)
