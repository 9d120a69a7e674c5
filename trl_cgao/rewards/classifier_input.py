"""Giving a classifier a prompt and a reply in the form in which it was trained on them."""

import copy
import re
from dataclasses import replace
from typing import Any

from ..checks import check_choice
from ..data.rows import Row, Text
from ..data.styles import STYLES, as_plain_text, is_transcript, merge_turns
from ..data.tokens import RowTokenizer
from ..data.truncation import cut_prompt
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
        self._rows = {style: RowTokenizer(self.tokenizer, style) for style in (None, "dialogue")}
        if self._style == "chat" or tokenizer.chat_template is not None:
            self._rows["chat"] = RowTokenizer(self.tokenizer, "chat")

    def encode(self, row: Row, prompt: Text, reply: Text, ended: bool) -> dict[str, list[int]]:
        """`input_ids`, and for a pair its `token_type_ids`. `row` may have options for the chat template."""
        style = self._style or self._style_for(prompt)
        if style == "pair":
            texts = [as_plain_text(prompt), as_plain_text(reply)]
            return self._truncated(*(self._rows[None].text_end(text, self._max_length) for text in texts))
        if style == "plain":
            has_messages = not (isinstance(prompt, str) and isinstance(reply, str))
            return self._text(
                f"{as_plain_text(prompt)} {as_plain_text(reply)}" if has_messages else f"{prompt}{reply}", ended
            )
        styled = self._rows[style].styled({"prompt": prompt, "chosen": reply})
        whole = styled["prompt"] + styled["chosen"]
        return self._text(whole, ended) if isinstance(whole, str) else self._chat(whole, row, ended)

    def _style_for(self, prompt: Text) -> str:
        """For a model that does not say how it was trained. Text is left as it is, unless it is a conversation."""
        if isinstance(prompt, str) and (self._heads or not is_transcript(prompt)):
            return "plain"
        return "chat" if "chat" in self._rows else "dialogue"

    def _text(self, text: str, ended: bool) -> dict[str, list[int]]:
        rows, eos = self._rows[None], self.tokenizer.eos_token or ""
        text = rows.text_end(text.removesuffix(eos) + eos if self._heads and ended else text, self._max_length)
        (ids,) = rows.encode_texts([text])
        return {"input_ids": cut_prompt(ids, self._max_length or len(ids), rows.first_token_id)}

    def _truncated(self, question: str, answer: str) -> dict[str, list[int]]:
        limit = {"truncation": self._max_length is not None, "max_length": self._max_length}
        return dict(self.tokenizer(question, answer, return_attention_mask=False, **limit))

    def _chat(self, chat: Any, row: Row, ended: bool) -> dict[str, list[int]]:
        rows = replace(self._rows["chat"], template_options=self.template_options)
        still_open = self._heads is not None and not ended and bool(as_plain_text(chat[-1:]))
        flags = {"continue_final_message": still_open}
        chat = merge_turns(chat)
        if self._max_length is None:
            return {"input_ids": rows.encode_chat(chat, row, **flags)}
        # A reply must get a score, so in the last resort the system message loses its start too.
        chat = rows.fit_chat(chat, row, self._max_length, **flags) or rows.text_end(chat, self._max_length)
        return {"input_ids": cut_prompt(rows.encode_chat(chat, row, **flags), self._max_length, rows.first_token_id)}


def _published_style(config: Any, tokenizer: Any) -> str | None:
    """How a reward model that was trained elsewhere takes any prompt, where its files show that."""
    # One with several labels classifies a text, and does not weigh an answer to a question.
    if config.num_labels > 1:
        return None
    if tokenizer.cls_token is not None and tokenizer.sep_token is not None and tokenizer.chat_template is None:
        return "pair"
    # An adapter on a language model inherits the template, which then says nothing about its training.
    is_saved_as_classifier = re.search("Classification|Reward", str(config.architectures))
    return "chat" if is_saved_as_classifier and tokenizer.chat_template is not None else None
