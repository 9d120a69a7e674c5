"""Frozen bfloat16 linear layers on a CPU, through oneDNN directly.

That saves a pass over the output for the bias and another for an activation: a twentieth of a DPO step.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..hardware import has_fast_bfloat16


class FrozenLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if not self.is_fast(input):
            return super().forward(input)
        return _Product.apply(input, self.weight, self.bias)

    def then_tanh_gelu(self, input: Tensor) -> Tensor:
        """Without a gradient."""
        return _product(input, self.weight, self.bias, "gelu", "tanh")

    def is_fast(self, input: Tensor) -> bool:
        is_plain = type(self.weight) is nn.Parameter and input.is_cpu and input.dtype == self.weight.dtype
        return is_plain and input.dtype == torch.bfloat16 and not any(w.requires_grad for w in self.parameters())


def adapt_frozen_linears(model: Any) -> None:
    if torch.backends.mkldnn.is_available() and has_fast_bfloat16(use_cpu=True):
        for module in model.modules():
            is_head = module is model.get_output_embeddings()
            if type(module) is nn.Linear and module.weight.dtype == torch.bfloat16 and not is_head:
                module.__class__ = FrozenLinear


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight)
        return _product(input, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _product(gradient, ctx.saved_tensors[0].T, None), None, None


def _product(input: Tensor, weight: Tensor, bias: Tensor | None, activation: str = "none", form: str = "") -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, activation, [], form)
