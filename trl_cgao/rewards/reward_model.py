"""A sequence classifier as a reward."""

import copy
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from ..data.rows import Text
from ..data.styles import as_transcript
from ..forward import Packing, enable_packing, group_equal, keep_4bit_layout, packing_obstacle
from .batching import by_token_budget, length_limit, padded
from .heads import Heads
from .loading import load_classifier, load_tokenizer


@dataclass(frozen=True)
class Classifier:
    """One output of a sequence classifier, as a stakeholder's `reward`.

    Args:
        model: A hub name, a folder, a model, a PEFT model or a `RewardModel`.
        label: The name or index of the output. By default the only one, or the one with the stakeholder's name.
        tokenizer: By default the one saved with the model.
    """

    model: Any
    label: str | int | None = None
    tokenizer: Any = None


class RewardModel:
    """Scores replies with a model from `CGAORewardTrainer`, or with any other sequence classifier.

    Args:
        model: A hub name, a folder, a model or a PEFT model.
        tokenizer: By default the one saved with the model.
        **loading: Passed to `from_pretrained`, such as `dtype`.
    """

    def __init__(self, model: Any, tokenizer: Any = None, **loading: Any) -> None:
        trust = {"trust_remote_code": loading.get("trust_remote_code", False)}
        if isinstance(model, str | os.PathLike):
            name = os.fspath(model)
            model = load_classifier(name, **loading)
            tokenizer = tokenizer or load_tokenizer(name, model, **trust)
        self.model, config = model.eval(), model.config
        self.tokenizer = copy.deepcopy(tokenizer or AutoTokenizer.from_pretrained(config.name_or_path, **trust))
        self.tokenizer.truncation_side = "left"
        self.heads = Heads(**config.cgao_heads) if hasattr(config, "cgao_heads") else None
        self.labels: list[str] = [config.id2label[index] for index in range(config.num_labels)]
        self.chat_template_kwargs: dict[str, Any] = {}
        self._max_length = length_limit(model, self.tokenizer, self.heads.max_length if self.heads else None)
        # An adapter does not save the config, and the pad token decides which token is read.
        text_config, trained_with = config.get_text_config(), (self.heads or self.tokenizer).pad_token_id
        candidates = (trained_with, text_config.pad_token_id, self.tokenizer.eos_token_id)
        text_config.pad_token_id = next(token for token in candidates if token is not None)
        keep_4bit_layout(model)
        self._packs = packing_obstacle(model) is None
        if self._packs:
            enable_packing(model)

    @torch.no_grad()
    def score(self, prompts: Sequence[Text], replies: Sequence[Text], ended: Sequence[bool] | None = None) -> Tensor:
        """(replies, labels) scores, on the CPU.

        Our own heads give standardised rewards. A classifier with exclusive labels gives each label's log-odds, and
        any other its logits. A text that is too long loses its start.

        Args:
            prompts: Texts or lists of messages.
            replies: The same, one for each prompt.
            ended: Whether each reply ended by itself, which our own heads see. By default all did.
        """
        ended = [True] * len(prompts) if ended is None else ended
        sequences = [self._encode(*parts) for parts in zip(prompts, replies, ended, strict=True)]
        logits = torch.empty(len(sequences), len(self.labels))
        for rows in by_token_budget(sequences, self.model.device):
            logits[rows] = self._logits([sequences[row] for row in rows], [str(prompts[row]) for row in rows])
        if self.heads:
            return (logits - torch.tensor(self.heads.means)) / torch.tensor(self.heads.scales)
        if len(self.labels) == 1 or self.model.config.problem_type in ("multi_label_classification", "regression"):
            return logits
        others = logits[:, None].masked_fill(torch.eye(len(self.labels), dtype=torch.bool), -torch.inf)
        return logits - others.logsumexp(dim=2)

    def _encode(self, prompt: Any, reply: Any, ended: bool) -> list[int]:
        tokenizer, templated = self.tokenizer, not isinstance(prompt, str) and self.tokenizer.chat_template is not None
        if templated:
            still_open = self.heads is not None and not ended and bool(reply[-1]["content"].strip())
            text = tokenizer.apply_chat_template(
                prompt + reply, tokenize=False, continue_final_message=still_open, **self.chat_template_kwargs
            )
        else:
            text = prompt + reply if isinstance(prompt, str) else as_transcript(prompt + reply)
            if self.heads and ended and not text.endswith(tokenizer.eos_token or ""):
                text += tokenizer.eos_token
        limit = {"truncation": self._max_length is not None, "max_length": self._max_length}
        return tokenizer(text, add_special_tokens=not templated, **limit)["input_ids"]

    def _logits(self, sequences: list[list[int]], prompts: list[str]) -> Tensor:
        padding = self.model.config.get_text_config().pad_token_id
        ids, mask = padded(sequences, padding, self.model.device)
        if not self._packs:
            return self.model(input_ids=ids, attention_mask=mask).logits.float().cpu()
        if not self.heads:
            # transformers reads the last token that is not the pad token, and the model was trained so.
            mask = (ids != padding).flip(1).cumsum(dim=1).flip(1) > 0
            mask[:, 0] = True
        return self.model(packing=Packing.from_padded(ids, mask, group_equal(prompts))).logits.float().cpu()
