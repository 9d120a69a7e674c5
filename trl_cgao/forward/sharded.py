"""Modules whose weights FSDP2 has sharded, and gathers only while the module is being called."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule


def unsharded_class(module: nn.Module) -> type:
    """The class that `module` had before FSDP2 gave it one of its own."""
    return next(kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule))


def with_whole_weights(module: nn.Module, compute: Callable[[Tensor], Any], states: Tensor) -> Any:
    """`compute(states)`, which reads the weights of `module` without calling it.

    If they are sharded, it runs as the module's `forward`. FSDP2 then gathers them, and averages their gradients.
    """
    if not isinstance(module, FSDPModule):
        return compute(states)
    vars(module)["forward"] = compute
    try:
        return module(states)
    finally:
        del vars(module)["forward"]
