"""Each example's gradient, sketched during the one backward pass that trains on them all."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

SKETCH_WIDTH = 1 << 14
# A layer wider than this on both sides would cost as much to measure as to train, so its output is projected first.
_WIDEST_EXACT_LAYER = 64
_PROJECTED_WIDTH = 16

Split = Callable[[Tensor], Sequence[Tensor]]


class GradientProbe:
    """Sketches the gradient of every trainable linear layer, for each example of a batch.

    A linear layer's gradient is Σ_t δ_t x_tᵀ over tokens t, and examples do not interact. So the sum over one
    example's tokens is that example's gradient. It is folded, with random signs, into `SKETCH_WIDTH` numbers (a count
    sketch), which keeps inner products unbiased with an error near 1% of the product of the norms.
    """

    def __init__(self, model: nn.Module) -> None:
        # LoRA on a bare parameter, such as that of routed experts, has linear layers that are never called.
        idle = {layer for module in model.modules() if isinstance(module, ParamWrapper) for layer in module.modules()}
        linear = (layer for layer in model.modules() if isinstance(layer, nn.Linear | Conv1D) and layer not in idle)
        self.layers = [layer for layer in linear if layer.weight.requires_grad]
        self._hooks: list[Any] = []
        self._random: dict[tuple[int, str], Tensor] = {}
        self._sketches: Tensor | None = None

    def start(self, split: Split) -> None:
        """Watch the next forward and backward pass.

        Args:
            split: Cuts a layer's input or output into one (tokens, features) piece for each example. It returns no
                pieces for a layer whose tokens are laid out in another way, such as a routed expert.
        """
        self.stop()
        self._hooks = [
            layer.register_forward_hook(partial(self._tap, partial(self._record, number, split)))
            for number, layer in enumerate(self.layers)
        ]

    def stop(self) -> Tensor | None:
        """The sketches (examples, `SKETCH_WIDTH`) since `start`, or None if no gradient was seen."""
        for hook in self._hooks:
            hook.remove()
        sketches, self._sketches, self._hooks = self._sketches, None, []
        return sketches

    @staticmethod
    def _tap(record: Callable, layer: nn.Module, inputs: tuple[Tensor, ...], output: Any) -> Any:
        # A sharded output layer is called for its scores, and has no logits whose gradient could be seen.
        has_gradient = isinstance(output, Tensor) and output.requires_grad
        return _Tap.apply(output, inputs[0].detach(), record) if has_gradient else output

    def _record(self, number: int, split: Split, inputs: Tensor, deltas: Tensor) -> None:
        if min(inputs.size(-1), deltas.size(-1)) > _WIDEST_EXACT_LAYER:
            projection = self._signs(number, "projection", (deltas.size(-1), _PROJECTED_WIDTH), deltas)
            deltas = deltas @ projection.to(deltas.dtype) / math.sqrt(_PROJECTED_WIDTH)
        pieces = zip(split(deltas.float()), split(inputs.float()), strict=True)
        if not (gradients := [(delta.T @ x).flatten() for delta, x in pieces]):
            return
        signed = torch.stack(gradients) * self._signs(number, "signs", gradients[0].shape, deltas)
        if self._sketches is None:
            self._sketches = signed.new_zeros(len(signed), SKETCH_WIDTH)
        # Layers start at different buckets, so that small ones use the whole width too.
        start = number * signed.size(1) % SKETCH_WIDTH if signed.size(1) <= SKETCH_WIDTH // 2 else 0
        for part in signed.to(self._sketches.device).split(SKETCH_WIDTH, dim=1):
            start = min(start, SKETCH_WIDTH - part.size(1))
            self._sketches[:, start : start + part.size(1)] += part

    def _signs(self, number: int, purpose: str, shape: Sequence[int], like: Tensor) -> Tensor:
        """Random ±1, the same in every process and after a resume."""
        if (number, purpose) not in self._random:
            generator = torch.Generator().manual_seed(2 * number + (purpose == "signs"))
            bits = torch.randint(2, tuple(shape), generator=generator, dtype=torch.float)
            self._random[number, purpose] = (2 * bits - 1).to(like.device)
        return self._random[number, purpose]


class _Tap(torch.autograd.Function):
    """The identity. Unlike a tensor hook, it lets activation checkpointing free and recompute the layer's input."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, inputs: Tensor, record: Callable) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.record = record
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        ctx.record(ctx.saved_tensors[0], gradient)
        return gradient, None, None
