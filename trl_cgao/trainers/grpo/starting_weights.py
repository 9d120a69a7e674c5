"""Turning the policy back into the reference for a while, so that the trainer's own generation can sample it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.integrations import is_deepspeed_zero3_enabled


class StartingWeights:
    """A copy of the weights that training will change. Only the main process holds it, on the CPU."""

    def __init__(self, model: nn.Module, accelerator: Accelerator) -> None:
        self._model, self._accelerator = model, accelerator
        # Sharding replaces a parameter, so each is remembered by its place.
        names = [name.rpartition(".") for name, weight in model.named_parameters() if weight.requires_grad]
        self._places = [(model.get_submodule(module), name) for module, _, name in names]
        self._kept = [self._read(getattr(*place)) for place in self._places]

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Inside the context, the model has its starting weights. All processes must enter it."""
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    @torch.no_grad()
    def _exchange(self) -> None:
        for module in self._model.modules():
            if isinstance(module, FSDPModule):
                # A change to a gathered copy would be lost.
                module.reshard()
        for index, place in enumerate(self._places):
            weight = getattr(*place)
            current = self._read(weight)
            self._write(weight, self._kept[index])
            self._kept[index] = current

    def _read(self, weight: Tensor) -> Tensor | None:
        with _gathered(weight):
            whole = weight.full_tensor() if isinstance(weight, DTensor) else weight
            return whole.detach().to("cpu", copy=True) if self._accelerator.is_main_process else None

    def _write(self, weight: Tensor, value: Tensor | None) -> None:
        with _gathered(weight):
            whole = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)
            if value is not None:
                whole.copy_(value)
            if self._accelerator.num_processes > 1:
                torch.distributed.broadcast(whole, src=0)
            if isinstance(weight, DTensor):
                whole = distribute_tensor(whole, weight.device_mesh, weight.placements)
            weight.copy_(whole)


@contextmanager
def _gathered(weight: Tensor) -> Iterator[None]:
    """Under DeepSpeed's stage 3, `weight` is whole inside the context, and keeps what is written to it."""
    if not is_deepspeed_zero3_enabled():
        yield
        return
    import deepspeed

    with deepspeed.zero.GatheredParameters([weight], modifier_rank=0):
        yield
