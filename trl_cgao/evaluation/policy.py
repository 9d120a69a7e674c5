"""A trained model or its reference, with one interface for scoring replies and for sampling them."""

import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from transformers import GenerationConfig
from trl.trainer.utils import use_adapter

from ..checks import InputError
from ..compat.models import load_adapter
from ..data.row_format import RowFormat
from ..data.rows import Row
from ..data.tokens import RowTokenizer
from ..forward import (
    Sampling,
    base_of,
    enable_packing,
    generate_replies,
    is_adapter,
    is_seq2seq,
    load_language_model,
    load_tokenizer,
    packing_obstacle,
    reply_log_probs,
    rounds_too_coarsely,
    sample_replies,
)
from ..rewards.batching import by_token_budget, length_limit

logger = logging.getLogger(__name__)

TokenLists = list[list[int]]

_REPLIES_AT_ONCE = 64
_TIMED_TOKENS, _TIMED_REPLIES = 32, 3


@dataclass(frozen=True)
class Policy:
    """A model as it behaves inside `context`, which may switch adapters. Policies with the same `name` are equal.

    Attributes:
        rows: Writes and tokenises rows as in the model's training.
        eos_token_ids: The tokens that end a reply.
        packs: Whether the model can run the fast forward pass, which packs sequences without padding.
    """

    name: str
    model: Any
    rows: RowTokenizer
    eos_token_ids: list[int]
    packs: bool
    context: Callable[[], AbstractContextManager] = nullcontext

    @property
    def tokenizer(self) -> Any:
        return self.rows.tokenizer

    @property
    def max_length(self) -> int | None:
        return length_limit(self.model, None)

    def length_within(self, limit: int) -> int:
        return min(limit, self.max_length or limit)

    @torch.no_grad()
    def log_probs(self, prompts: TokenLists, replies: TokenLists, temperature: float = 1.0) -> np.ndarray:
        """The log-probability of each reply after its prompt."""
        totals = np.zeros(len(replies))
        sequences = [prompt + reply for prompt, reply in zip(prompts, replies, strict=True)]
        with self.context():
            for rows in by_token_budget(sequences, self.model.device):
                part = [prompts[row] for row in rows], [replies[row] for row in rows]
                totals[rows] = reply_log_probs(self.model, *part, self.packs, temperature).cpu().numpy()
        return totals

    def sample(self, prompts: TokenLists, max_new_tokens: int, temperature: float, seed: int) -> TokenLists:
        """One reply to each prompt. All policies draw the same noise, so replies differ only where policies do."""
        sampling, replies = Sampling(max_new_tokens, self.eos_token_ids, temperature=temperature), []
        draw = sample_replies if self.packs else partial(self._generate, do_sample=True)
        with self.context(), torch.random.fork_rng():
            for start in range(0, len(prompts), _REPLIES_AT_ONCE):
                torch.manual_seed(seed << 32 | start)
                replies += draw(self.model, prompts[start : start + _REPLIES_AT_ONCE], sampling)
        return replies

    def latency_ms(self, prompt: list[int]) -> float:
        """The median time that transformers' `generate` takes for one reply of a fixed length."""
        sampling, seconds = Sampling(_TIMED_TOKENS, self.eos_token_ids, min_new_tokens=_TIMED_TOKENS), []
        with self.context():
            for _ in range(_TIMED_REPLIES):
                start = time.perf_counter()
                self._generate(self.model, [prompt[-4 * _TIMED_TOKENS :]], sampling, do_sample=False)
                seconds.append(time.perf_counter() - start)
        return 1000 * median(seconds)

    def _generate(self, model: Any, prompts: TokenLists, sampling: Sampling, do_sample: bool) -> TokenLists:
        options = vars(sampling) | ({"top_k": 0} if do_sample else {})
        config = GenerationConfig(**options, do_sample=do_sample, pad_token_id=self.eos_token_ids[0])
        return generate_replies(model, prompts, config)


def load_policy(name: str, row_format: RowFormat | None = None, example: Row | None = None, **loading: Any) -> Policy:
    """A whole model or an adapter, from a folder or the hub. `loading` goes to `from_pretrained`.

    Args:
        example: A row like those that the model will reply to. It decides which tokens end a reply.
    """
    model = load_language_model(name, **loading).to(PartialState().device).eval()
    if packs := (obstacle := packing_obstacle(model)) is None:
        enable_packing(model)
    elif is_seq2seq(model):
        raise InputError(f"The encoder-decoder model {name} cannot be evaluated, because {obstacle}.")
    tokenizer = load_tokenizer(name, **loading)
    if rounds_too_coarsely(model, tokenizer):
        logger.warning("Half precision rounds the outputs of %s so coarsely that its gains will be noise.", name)
    row_format = row_format or RowFormat()
    rows = RowTokenizer(tokenizer, row_format.style, row_format.chat_template_kwargs, is_seq2seq(model))
    stop_tokens = rows.stop_tokens(model, example)
    # Sampling options saved with a model would make the replies differ from the probabilities that are scored.
    start = model.generation_config.decoder_start_token_id
    model.generation_config = base_of(model).generation_config = GenerationConfig(decoder_start_token_id=start)
    return Policy(_with_revision(name, loading.get("revision")), model, rows, stop_tokens, packs)


def _with_revision(name: str, revision: str | None) -> str:
    return f"{name}@{revision}" if revision else name


def before_training(policy: Policy, **loading: Any) -> Policy:
    """The reference of an adapter.

    That is its base model or, if training continued an earlier adapter, the copy of that which TRL saves in `ref`.
    """
    model = policy.model
    if not is_adapter(policy.name, subfolder="ref"):
        adapter = model.peft_config["default"]
        base = adapter.base_model_name_or_path
        # Switching an adapter off leaves the biases that it trained.
        if getattr(adapter, "bias", "none") != "none":
            return load_policy(base, revision=adapter.revision, **loading)
        name = _with_revision(base, adapter.revision)
        name += " with repeated layers" if getattr(adapter, "layer_replication", None) else ""
        return replace(policy, name=name, context=model.disable_adapter)
    load_adapter(model, policy.name, "ref", subfolder="ref")
    return replace(policy, name=f"{policy.name}/ref", context=partial(use_adapter, model.eval(), "ref"))
