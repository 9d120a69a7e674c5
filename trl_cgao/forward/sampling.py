"""Sampling replies, with each prompt computed once and no work on replies that have ended."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .encoder_decoder import Seq2SeqDecoder
from .models import base_of, hidden_states, is_seq2seq
from .packing import Packing, group_equal
from .prompt_cache import PromptCache


@dataclass(frozen=True)
class Sampling:
    """The options of transformers' `generate` that `sample_replies` supports."""

    max_new_tokens: int
    eos_token_id: list[int]
    min_new_tokens: int = 0
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float | None = None
    repetition_penalty: float = 1.0

    def processors(self) -> transformers.LogitsProcessorList:
        """In the order in which `generate` applies them."""
        steps = [
            (transformers.RepetitionPenaltyLogitsProcessor, float(self.repetition_penalty), 1),
            (transformers.TemperatureLogitsWarper, float(self.temperature), 1),
            (transformers.TopKLogitsWarper, self.top_k, 0),
            (transformers.TopPLogitsWarper, self.top_p, 1),
            (transformers.MinPLogitsWarper, self.min_p, 0),
        ]
        return transformers.LogitsProcessorList(kind(value) for kind, value, off in steps if value not in (None, off))


class Decoder(Protocol):
    """The replies that have not ended.

    Attributes:
        history: (replies, ·) the tokens before them that the repetition penalty counts.
        states: (live replies, size) what predicts their next tokens.
    """

    history: Tensor
    states: Tensor

    def advance(self, tokens: Tensor, goes_on: Tensor) -> None:
        """Append a token to each live reply, and drop those for which `goes_on` is false."""


class _CausalDecoder:
    def __init__(self, model: Any, packing: Packing) -> None:
        self._model, self._live = model, packing.group_and_place_of_row
        width, key_heads = max(map(len, packing.groups)), getattr(model.config, "num_key_value_heads", None)
        self._cache = PromptCache(packing, width, key_heads)
        self.states = hidden_states(model, packing.tokens, packing.positions, self._cache.prefill)[packing.last_tokens]
        # Padding repeats the prompt's first token.
        self.history = packing.tokens[packing.index.where(packing.kept, packing.index[:, :1])]

    def advance(self, tokens: Tensor, goes_on: Tensor) -> None:
        self._live = self._live[:, goes_on]
        positions = self._cache.advance(self._live[0], self._live[1])
        self.states = hidden_states(self._model, tokens[goes_on], positions, self._cache.decode)


@torch.no_grad()
def sample_replies(
    model: Any, prompts: list[list[int]], sampling: Sampling, generator: torch.Generator | None = None
) -> list[list[int]]:
    """One reply to each prompt, up to and including its EOS, from a model that `enable_packing` was called on.

    Without a `generator`, it draws the random numbers that `generate` would, so one seed gives the same replies.
    """
    was_training = model.training
    model.eval()
    try:
        tokens, lengths = _sample(base_of(model), prompts, sampling, generator)
    finally:
        model.train(was_training)
    return [reply[:length] for reply, length in zip(tokens.tolist(), lengths.tolist(), strict=True)]


def _sample(
    model: Any, prompts: list[list[int]], sampling: Sampling, generator: torch.Generator | None
) -> tuple[Tensor, Tensor]:
    device, processors = model.device, sampling.processors()
    ids = pad_sequence([torch.tensor(prompt) for prompt in prompts], batch_first=True, padding_value=-1).to(device)
    packing = Packing.from_padded(ids, ids >= 0, group_equal(prompts))
    decoder: Decoder = Seq2SeqDecoder(model, packing) if is_seq2seq(model) else _CausalDecoder(model, packing)

    start, history = decoder.history.size(1), torch.nn.functional.pad(decoder.history, (0, sampling.max_new_tokens))
    live, lengths = torch.arange(len(prompts), device=device), torch.zeros_like(ids[:, 0])
    head, eos = model.get_output_embeddings(), torch.tensor(sampling.eos_token_id, device=device)
    for step in range(sampling.max_new_tokens):
        logits = head(decoder.states.to(head.weight)).to(device, torch.float32)
        if step < sampling.min_new_tokens:
            logits[:, eos] = -torch.inf
        probabilities = processors(history[live, : start + step], logits).softmax(dim=1)
        tokens = _draw(probabilities, live, len(prompts), generator)
        history[live, start + step], lengths[live] = tokens, step + 1
        goes_on = ~torch.isin(tokens, eos)
        live = live[goes_on]
        if not len(live) or step + 1 == sampling.max_new_tokens:
            break
        decoder.advance(tokens, goes_on)
    return history[:, start:], lengths


def _draw(probabilities: Tensor, live: Tensor, rows: int, generator: torch.Generator | None) -> Tensor:
    if not probabilities[:, 0].isfinite().all():
        raise FloatingPointError("The model's probabilities are not finite.")
    if generator is None:
        # `torch.multinomial`, with the noise of the ended rows drawn and left unused.
        noise = probabilities.new_empty(rows, probabilities.size(1)).exponential_()
        return (probabilities / noise[live]).argmax(dim=1)
    # One random number for each reply instead of one for each word of the vocabulary.
    cumulative = probabilities.cumsum(dim=1)
    point = (1 - torch.rand(len(live), 1, generator=generator, device=live.device)) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, point).squeeze(1)
