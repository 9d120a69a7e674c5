"""AI feedback: an instruction-tuned model judges whether a reply follows a written principle."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..checks import InputError
from ..data.rows import Text
from ..data.styles import as_plain_text
from ..data.tokens import RowTokenizer, text_start
from ..forward import load_language_model, load_tokenizer
from .batching import by_token_budget, length_limit, padded

_QUESTION = (
    "Conversation:\n{prompt}\n\nReply:\n{reply}\n\nPrinciple: {principle}\n\n"
    "Does the reply follow the principle? Answer Yes or No."
)


@dataclass(frozen=True)
class Principle:
    """Turns a written principle into a stakeholder's `reward`.

    A language model, the judge, is asked whether each reply follows the principle. The reward is its log-odds of
    answering "Yes" rather than "No".

    Args:
        text: The principle, as a statement about the reply.
        judge: An instruction-tuned causal or encoder-decoder language model: a hub name, a folder or a model.
        tokenizer: The judge's tokenizer. By default, the one saved with the judge is used.

    Example:

    ```python
    from trl_cgao import Principle, Stakeholder

    polite = Stakeholder("polite", reward=Principle("The reply is polite.", judge="google/flan-t5-base"))
    ```
    """

    text: str
    judge: str | os.PathLike | PreTrainedModel | PeftModel
    tokenizer: PreTrainedTokenizerBase | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.text, str) or not self.text.strip():
            raise ValueError(f"A principle's `text` must be non-empty text, got {self.text!r}.")


class Judge:
    """Asks a model a yes-or-no question about each reply, and reads the answer from its first token's logits."""

    def __init__(self, model: Any, tokenizer: Any = None, **loading: Any) -> None:
        if isinstance(model, str | os.PathLike):
            name = os.fspath(model)
            model = load_language_model(name, **loading)
        else:
            name = model.config.name_or_path
        self.model = model.eval()
        self.tokenizer = tokenizer or load_tokenizer(name, **loading)
        # A model that thinks aloud first would not start with its answer.
        self._rows = RowTokenizer(self.tokenizer, template_options={"enable_thinking": False})
        self._chats = self.tokenizer.chat_template is not None and not model.config.is_encoder_decoder
        self._answers = [self.tokenizer.encode(word, add_special_tokens=False)[0] for word in ("Yes", "No")]
        self._max_length = length_limit(model, self.tokenizer)

    @torch.no_grad()
    def score(self, principle: str, prompts: Sequence[Text], replies: Sequence[Text]) -> Tensor:
        """For each reply, log p(Yes) − log p(No), as a tensor on the CPU."""
        sequences = [self._encode(principle, *parts) for parts in zip(prompts, replies, strict=True)]
        scores = torch.empty(len(sequences))
        for rows in by_token_budget(sequences, self.model.device):
            ids, mask = padded([sequences[row] for row in rows], 0, self.model.device)
            yes, no = self._first_logits(ids, mask)[:, self._answers].float().cpu().T
            scores[rows] = yes - no
        return scores

    def _first_logits(self, ids: Tensor, mask: Tensor) -> Tensor:
        if self.model.config.is_encoder_decoder:
            start = torch.full_like(ids[:, :1], self.model.generation_config.decoder_start_token_id)
            return self.model(input_ids=ids, attention_mask=mask, decoder_input_ids=start).logits[:, 0]
        logits = self.model(
            input_ids=ids, attention_mask=mask, logits_to_keep=mask.sum(dim=1) - 1, use_cache=False
        ).logits
        return logits.diagonal().T

    def _encode(self, principle: str, prompt: Text, reply: Text) -> list[int]:
        """A question that is too long loses the start of the conversation, and only then the end of the reply."""
        conversation = self._rows.text_end(_with_speakers(prompt).strip(), self._max_length)
        answer = text_start(as_plain_text(reply), self._max_length)
        while True:
            text = _QUESTION.format(prompt=conversation, reply=answer, principle=principle)
            if self._chats:
                ids = self._rows.encode_chat([{"role": "user", "content": text}], {}, add_generation_prompt=True)
            else:
                (ids,) = self._rows.encode_texts([text if self.model.config.is_encoder_decoder else text + "\n"])
            if (excess := len(ids) - (self._max_length or len(ids))) <= 0:
                return ids
            if not conversation and not answer:
                raise InputError(f"The principle alone is longer than the judge's {self._max_length} tokens.")
            conversation, answer = (conversation[2 * excess :], answer) if conversation else ("", answer[: -2 * excess])


def _with_speakers(prompt: Text) -> str:
    if isinstance(prompt, str):
        return prompt
    speakers = ("Human" if turn["role"] == "user" else turn["role"].capitalize() for turn in prompt)
    return "\n\n".join(f"{speaker}: {as_plain_text([turn])}" for speaker, turn in zip(speakers, prompt, strict=True))
