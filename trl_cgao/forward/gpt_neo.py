"""GPT-Neo predates transformers' attention interface, so its attention is taught to read an `AttentionMask`."""

from torch import nn
from transformers.activations import NewGELUActivation
from transformers.models.gpt_neo.modeling_gpt_neo import GPTNeoAttention, GPTNeoMLP, GPTNeoSelfAttention

from ..compat.models import PackedGPTNeoSelfAttention


def adapt_gpt_neo(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, GPTNeoAttention) and type(module.attention) is GPTNeoSelfAttention:
            module.attention.__class__ = PackedGPTNeoSelfAttention
            module.attention.attention_type = module.attention_type
        elif isinstance(module, GPTNeoMLP) and isinstance(module.act, NewGELUActivation):
            # The same function in one kernel instead of eight.
            module.act = nn.GELU(approximate="tanh")
