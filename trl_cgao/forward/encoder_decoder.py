"""T5 behind the interface of a causal model: a sequence's prompt goes to the encoder, and its labels to the decoder."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, EncoderDecoderCache

from ..compat.models import T5_CACHE_ARGUMENT
from .packing import Packing

ENCODER_DECODER_TYPES = frozenset(["t5"])


def decoder_states(model: Any, packing: Packing, labels: Tensor) -> Tensor:
    """The state (labels, size) from which each of `labels` (R, T) that is not −100 is predicted, row by row.

    The sequences of a group must have the same prompt, which is encoded once.
    """
    is_label = labels != -100
    in_prompt, tokens = (packing.kept & (is_label.cumsum(dim=1) == 0)).cpu(), packing.tokens[packing.index].cpu()
    # A row without labels lacks its last token.
    prompts = [max((tokens[row, in_prompt[row]] for row in rows), key=len) for rows in packing.groups]
    if not all(map(len, prompts)):
        raise ValueError("An encoder-decoder model needs a prompt before each reply.")
    lengths = is_label.sum(dim=1)
    replies = pad_sequence(list(labels[is_label].split(lengths.tolist())), batch_first=True)
    starts = torch.full_like(labels[:, :1], model.generation_config.decoder_start_token_id)
    inputs = torch.cat([starts, replies[:, :-1]], dim=1)
    states = _decode(model, inputs, *_encode(model, prompts, packing.group_of_row), use_cache=False)
    return states[torch.arange(inputs.size(1), device=lengths.device) < lengths[:, None]]


def last_states(model: Any, packing: Packing) -> Tensor:
    """(R, size) what a classifier reads. transformers' own pass refuses texts with different numbers of EOS tokens."""
    ids = packing.tokens[packing.index]
    shifted = pad(ids[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
    output = model.transformer(input_ids=ids, attention_mask=packing.kept, decoder_input_ids=shifted, use_cache=False)
    return output.last_hidden_state.to(ids.device)[torch.arange(len(ids)), packing.kept.sum(dim=1) - 1]


class Seq2SeqDecoder:
    """A `Decoder` for an encoder-decoder model."""

    def __init__(self, model: Any, packing: Packing) -> None:
        prompt_of = packing.group_of_row
        self._model, self._cache = model, EncoderDecoderCache(DynamicCache(), DynamicCache())
        self._encoded = _encode(model, list(packing.tokens.split(packing.group_sizes)), prompt_of)
        self.history = torch.full_like(prompt_of[:, None], model.generation_config.decoder_start_token_id)
        self.states = self._step(self.history[:, 0])

    def advance(self, tokens: Tensor, goes_on: Tensor) -> None:
        if not goes_on.all():
            # Unlike `batch_select_indices`, this takes the indices to each layer's device.
            self._cache.reorder_cache(goes_on.nonzero()[:, 0])
            self._encoded = self._encoded[0][goes_on], self._encoded[1][goes_on]
        self.states = self._step(tokens[goes_on])

    def _step(self, tokens: Tensor) -> Tensor:
        caching = {T5_CACHE_ARGUMENT: self._cache, "use_cache": True}
        return _decode(self._model, tokens[:, None], *self._encoded, **caching)[:, 0]


def _encode(model: Any, prompts: list[Tensor], prompt_of: Tensor) -> tuple[Tensor, Tensor]:
    """For each reply, its prompt's states and their mask."""
    ids = pad_sequence(prompts, batch_first=True, padding_value=-1).to(prompt_of.device)
    states = model.get_encoder()(input_ids=ids.clamp(min=0), attention_mask=ids >= 0).last_hidden_state
    return states.to(ids.device)[prompt_of], (ids >= 0)[prompt_of]


def _decode(model: Any, ids: Tensor, encoded: Tensor, mask: Tensor, **caching: Any) -> Tensor:
    output = model.get_decoder()(input_ids=ids, encoder_hidden_states=encoded, encoder_attention_mask=mask, **caching)
    return output.last_hidden_state.to(ids.device) * (
        model.model_dim**-0.5 if model.config.scale_decoder_outputs else 1.0
    )
