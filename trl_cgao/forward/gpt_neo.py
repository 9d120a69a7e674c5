"""GPT-Neo predates transformers' attention interface, so its attention is taught to read an `AttentionMask`."""

from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.models.gpt_neo.modeling_gpt_neo import GPTNeoMLP, GPTNeoSelfAttention

from .mask import AttentionMask


class PackedGPTNeoSelfAttention(GPTNeoSelfAttention):
    def _attn(
        self, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        if not isinstance(attention_mask, AttentionMask):
            return super()._attn(query, key, value, attention_mask)
        window = self.config.window_size if self.attention_type == "local" else None
        dropout = self.attn_dropout.p if self.training else 0.0
        # GPT-Neo does not scale its scores by 1/√d.
        return attention_mask.attention(query, key, value, window, scale=1.0, dropout_p=dropout), None


def adapt_gpt_neo(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is GPTNeoSelfAttention:
            module.__class__ = PackedGPTNeoSelfAttention
        elif isinstance(module, GPTNeoMLP) and isinstance(module.act, NewGELUActivation):
            # The same function in one kernel instead of eight.
            module.act = nn.GELU(approximate="tanh")
