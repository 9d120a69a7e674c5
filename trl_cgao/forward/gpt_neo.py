"""GPT-Neo predates transformers' attention interface, so its attention is taught to read an `AttentionMask`."""

from torch import nn
from transformers.activations import NewGELUActivation
from transformers.models.gpt_neo.modeling_gpt_neo import GPTNeoMLP, GPTNeoSelfAttention

from ..compat.models import PackedGPTNeoSelfAttention


def adapt_gpt_neo(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is GPTNeoSelfAttention:
            module.__class__ = PackedGPTNeoSelfAttention
        elif isinstance(module, GPTNeoMLP) and isinstance(module.act, NewGELUActivation):
            # The same function in one kernel instead of eight.
            module.act = nn.GELU(approximate="tanh")
