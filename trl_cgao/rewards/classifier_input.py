"""Giving a classifier a prompt and a reply in the form in which it was trained on them."""

import copy
import re
from dataclasses import replace
from typing import Any

from ..checks import check_choice
from ..data.rows import Row, Text
from ..data.styles import STYLES, as_plain_text, is_transcript, merge_turns, restyle
from ..data.tokens import RowTokenizer, is_far_too_long
from ..data.truncation import Chat, cut_prompt
from .batching import length_limit
from .heads import Heads

# `pair` is a question and an answer as an encoder's two segments.
INPUT_STYLES = (*STYLES, "pair")


class ClassifierInput:
    """Tokenises what a classifier scores. A text that is too long for it loses its start.

    Args:
        style: One of `INPUT_STYLES`. By default it is found from the model and from each prompt.

    Attributes:
        template_options: For the chat template.
    """

    def __init__(self, model: Any, tokenizer: Any, heads: Heads | None, style: str | None) -> None:
        if style is not None:
            check_choice("style", style, INPUT_STYLES)
        self.tokenizer, self._heads = copy.deepcopy(tokenizer), heads
        self.tokenizer.truncation_side = "left"
        self.template_options: dict[str, Any] = {}
        self._max_length = length_limit(model, tokenizer, heads.max_length if heads else None)
        self._style = style or (heads.style if heads else _published_style(model.config, tokenizer))
        can_chat = self._style == "chat" or tokenizer.chat_template is not None
        self._rows = RowTokenizer(self.tokenizer, "chat" if can_chat else None)

    def encode(self, row: Row, prompt: Text, reply: Text, ended: bool) -> dict[str, list[int]]:
        """`input_ids`, and for a pair its `token_type_ids`. `row` may have options for the chat template."""
        style = self._style or self._style_for(prompt)
        if style == "pair":
            texts = [self._rows.text_end(as_plain_text(text), self._max_length) for text in (prompt, reply)]
            limit = {"truncation": self._max_length is not None, "max_length": self._max_length}
            return dict(self.tokenizer(*texts, return_attention_mask=False, **limit))
        if style == "plain":
            are_texts = isinstance(prompt, str) and isinstance(reply, str)
            whole: Text = f"{prompt}{reply}" if are_texts else f"{as_plain_text(prompt)} {as_plain_text(reply)}"
        else:
            exchange = {"prompt": prompt, "chosen": reply}
            styled = self._rows.styled(exchange) if style == "chat" else restyle(exchange, style)
            whole = styled["prompt"] + styled["chosen"]
        ids = self._text_ids(whole, ended) if isinstance(whole, str) else self._chat_ids(whole, row, ended)
        return {"input_ids": cut_prompt(ids, self._max_length or len(ids), self._rows.first_token_id)}

    def _style_for(self, prompt: Text) -> str:
        """The style for a model whose files show none. Text is left as it is, unless it is a conversation."""
        if isinstance(prompt, str) and (self._heads or not is_transcript(prompt)):
            return "plain"
        return self._rows.style or "dialogue"

    def _text_ids(self, text: str, ended: bool) -> list[int]:
        if self._heads and ended and (eos := self.tokenizer.eos_token):
            text = text.removesuffix(eos) + eos
        return self._rows.encode_texts([self._rows.text_end(text, self._max_length)])[0]

    def _chat_ids(self, chat: Chat, row: Row, ended: bool) -> list[int]:
        rows, limit = replace(self._rows, template_options=self.template_options), self._max_length
        flags = {"continue_final_message": self._heads is not None and not ended and bool(as_plain_text(chat[-1:]))}
        chat = merge_turns(chat)
        if limit is None:
            return rows.encode_chat(chat, row, **flags)
        if not is_far_too_long(chat, limit) and len(ids := rows.encode_chat(chat, row, **flags)) <= limit:
            return ids
        # A reply must get a score, so in the last resort the system message loses its start too.
        return rows.encode_chat(rows.fit_chat(chat, row, limit, **flags) or rows.text_end(chat, limit), row, **flags)


def _published_style(config: Any, tokenizer: Any) -> str | None:
    """How a reward model that was trained elsewhere takes any prompt, where its files show that."""
    # A model with several labels classifies a single text, and does not rate an answer to a question.
    if config.num_labels > 1:
        return None
    if tokenizer.cls_token is not None and tokenizer.sep_token is not None and tokenizer.chat_template is None:
        return "pair"
    # An adapter on a language model inherits the template, which then says nothing about its training.
    is_saved_as_classifier = re.search("Classification|Reward", str(config.architectures))
    return "chat" if is_saved_as_classifier and tokenizer.chat_template is not None else None
