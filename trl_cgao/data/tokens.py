"""Tokenising rows. The trainers, the reward models, the judges and `evaluate` all do it here, so that they agree."""

import json
import logging
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

from datasets import Dataset, IterableDataset
from jinja2 import TemplateError
from transformers import ProcessorMixin
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id, parse_response
from trl.data_utils import prepare_multimodal_messages

from ..checks import InputError
from ..records import digest
from .load import describe_counts
from .row_format import RowFormat
from .rows import Row, Text, common_length
from .styles import restyle, style_of
from .truncation import Chat, bare_chat, cut_chat, map_texts, room_for_prompt, truncate

logger = logging.getLogger(__name__)

# How many rows to tokenise in one call.
ROWS_AT_ONCE = 256
# The reason given for a chat that cannot be cut to fit.
NO_ROOM = "system message and chat template fill the length limit"
# Tokenising a text takes 100 times its size in memory. So a text is first cut to this many characters for each token
# that the length limit allows.
_MOST_CHARACTERS_A_TOKEN = 32
# The most characters that a template may put after the assistant's header, such as an empty `<think>` block.
_LONGEST_REPLY_START = 64


class Tokens(NamedTuple):
    """A row's prompt, the replies that follow it, and whether any of them was cut to fit."""

    prompt: list[int]
    replies: list[list[int]]
    is_cut: bool = False


class Unusable(NamedTuple):
    """Takes the place of a row's tokens if the row cannot be tokenised, and says why."""

    reason: str


class UsableRows(NamedTuple):
    """The usable rows, the dropped ones counted by reason, and how many were cut. A stream's are not counted."""

    rows: Dataset | IterableDataset
    dropped: Counter[str]
    cut: int


@dataclass(frozen=True)
class RowTokenizer:
    """Tokenises rows as TRL's trainers do, and cuts those that are too long.

    Args:
        processor: A tokenizer, or a processor that has one.
        style: Rows are first rewritten in this style, if there is one. Messages then go through the chat template.
        template_options: For the chat template. A row's own `chat_template_kwargs` override them.
        is_seq2seq: Whether a prompt and a reply are separate inputs, as they are for an encoder-decoder model.
    """

    processor: Any
    style: str | None = None
    template_options: Mapping[str, Any] = field(default_factory=dict)
    is_seq2seq: bool = False

    def __post_init__(self) -> None:
        if self.style == "chat" and self.processor.chat_template is None:
            raise InputError("The style `chat` needs a chat template, and the tokenizer has none. Use `dialogue`.")

    @property
    def tokenizer(self) -> Any:
        return getattr(self.processor, "tokenizer", self.processor)

    @cached_property
    def first_token_id(self) -> int | None:
        """The token that stays when the start of a text is cut: an encoder's CLS, or the BOS."""
        return self.tokenizer.bos_token_id if self.tokenizer.cls_token is None else self.tokenizer.cls_token_id

    def fingerprint(self) -> str | None:
        """A hash of everything that decides the tokens, or None for a tokenizer that has no fast backend to hash."""
        if (backend := getattr(self.tokenizer, "backend_tokenizer", None)) is None:
            return None
        settings = self.tokenizer.special_tokens_map, self.tokenizer.split_special_tokens, self.processor.chat_template
        return digest([backend.to_str(), settings, self.style, self.template_options, self.is_seq2seq])

    def styled(self, row: Row) -> Row:
        """Rewrite `row` in `style`. A text that has already been through the chat template is left as it is."""
        if self.style is None or (self.style == "chat" and self._is_templated(row["prompt"])):
            return row
        return restyle(row, self.style)

    def format_of(self, dataset: Any) -> RowFormat:
        """How the rows of a data set, or the first of a stream, are written for the model."""
        style = self.style or "plain"
        first: Row = next(iter(dataset), {})
        if style == "plain" and "prompt" in first:
            has_texts = isinstance(dataset, Dataset) and isinstance(first["prompt"], str)
            style = style_of(dataset["prompt"][:] if has_texts else [first["prompt"]])
        return RowFormat(style, dict(self.template_options))

    def encode_rows(self, rows: Sequence[Row], sides: Sequence[str], max_length: int | None) -> list[Tokens | Unusable]:
        """The tokens of each row.

        Args:
            sides: The columns with replies. Each reply ends with the EOS, or as the chat template ends a turn.
            max_length: The limit for the prompt and any one reply together.
        """
        rows = [self.styled(row) for row in rows]
        plain = iter(self._encode_plain([row for row in rows if isinstance(row["prompt"], str)], sides, max_length))
        return [
            next(plain) if isinstance(row["prompt"], str) else self._try_chat_row(row, sides, max_length)
            for row in rows
        ]

    def encode_texts(self, texts: list[str]) -> list[list[int]]:
        """Tokenise texts. Special tokens are added, except to a text that already starts with the BOS token."""
        bos = self.tokenizer.bos_token
        needs_special = [bos is None or not text.startswith(bos) for text in texts]
        encoded = {
            special: iter(self._encode([t for t, s in zip(texts, needs_special, strict=True) if s == special], special))
            for special in set(needs_special)
        }
        return [next(encoded[special]) for special in needs_special]

    def encode_chat(self, chat: Chat, row: Row, **flags: bool) -> list[int]:
        """Tokenise a chat with the tools and template options of `row`, and `flags` such as `add_generation_prompt`."""
        if self.processor.chat_template is None:
            raise InputError(
                "The rows are messages, and the tokenizer has no chat template. Set `style` to `dialogue`."
            )
        tools = json.loads(tools) if isinstance(tools := row.get("tools"), str) and tools else tools
        options = {"tools": tools or None, **self.template_options, **(row.get("chat_template_kwargs") or {}), **flags}
        if options["tools"] and "tools" not in str(self.processor.chat_template):
            warnings.warn("The chat template does not show the rows' `tools` to the model.", stacklevel=1)
        if isinstance(self.processor, ProcessorMixin):
            chat = prepare_multimodal_messages(chat)
        return self.processor.apply_chat_template([chat], tokenize=True, return_dict=True, **options)["input_ids"][0]

    def fit_chat(self, chat: Chat, row: Row, max_length: int, **flags: bool) -> Chat | None:
        """Shorten `chat` until `encode_chat` gives at most `max_length` tokens. Returns None if that is impossible."""

        def fits(part: Chat) -> bool:
            return not is_far_too_long(part, max_length) and len(self.encode_chat(part, row, **flags)) <= max_length

        return chat if fits(chat) else cut_chat(chat, fits)

    def stop_tokens(self, model: Any, row: Row | None) -> list[int]:
        """The tokens that end a reply to a prompt like `row`'s: any EOS, and in a chat the end of a turn."""
        saved = model.generation_config.eos_token_id
        tokens = [self.tokenizer.eos_token_id, *(saved if isinstance(saved, list) else [saved])]
        prompt = self.styled({"prompt": row["prompt"]})["prompt"] if row else ""
        if self.processor.chat_template is not None and (not isinstance(prompt, str) or self._is_templated(prompt)):
            tokens.append(get_chat_template_end_of_turn_token_id(self.processor))
        return [token for token in dict.fromkeys(tokens) if token is not None]

    def decode_reply(self, prompt: Text, prompt_ids: list[int], reply_ids: list[int]) -> Text:
        """A sampled reply as TRL hands it to a reward function: text after text, and messages after messages."""
        parses = any(getattr(self.tokenizer, name, None) for name in ("response_template", "response_schema"))
        if parses and not isinstance(prompt, str):
            return [parse_response(self.tokenizer, reply_ids, prefix=prompt_ids, tools=[])]
        text = self.tokenizer.decode(reply_ids, skip_special_tokens=True)
        return text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]

    def text_end(self, text: Any, max_length: int | None) -> Any:
        """Drop the start of a text that is far too long, before it is tokenised. A leading BOS token is kept."""
        if max_length is None or not is_far_too_long(text, max_length):
            return text
        if not isinstance(text, str):
            return map_texts(text, lambda own: self.text_end(own, max_length))
        bos = self.tokenizer.bos_token or ""
        return bos * text.startswith(bos) + text[-max_length * _MOST_CHARACTERS_A_TOKEN :]

    def cut_tokens(self, tokens: Tokens, max_length: int) -> Tokens:
        """Cut tokens to `max_length`. They must not come from a chat template, whose markup this would break."""
        prompt, replies = truncate(tokens.prompt, tokens.replies, max_length, self.first_token_id)
        return Tokens(prompt, replies, (prompt, replies) != (tokens.prompt, tokens.replies))

    def _encode(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            return self.tokenizer(texts, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]
        # An ordinary call turns off any padding and truncation that were saved with the tokenizer.
        self.tokenizer("")
        # `encode_batch_fast` does not compute character offsets, and so takes a fraction of the time.
        encodings = self.tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]

    def _encode_plain(self, rows: list[Row], sides: Sequence[str], max_length: int | None) -> list[Tokens]:
        prompts = [self.text_end(row["prompt"], max_length) for row in rows]
        replies = [[text_start(row[side], max_length) for row in rows] for side in sides]
        if self.is_seq2seq:
            eos = self.tokenizer.eos_token_id
            parts = ([ids + [eos] * (ids[-1:] != [eos]) for ids in self.encode_texts(t)] for t in (prompts, *replies))
            encoded = [Tokens(prompt, own) for prompt, *own in zip(*parts, strict=True)]
        else:
            eos = self.tokenizer.eos_token or ""
            wholes = [[p + r.removesuffix(eos) + eos for p, r in zip(prompts, own, strict=True)] for own in replies]
            parts = (self.encode_texts(texts) for texts in (prompts, *wholes))
            encoded = [_split(prompt, own) for prompt, *own in zip(*parts, strict=True)]
        return encoded if max_length is None else [self.cut_tokens(tokens, max_length) for tokens in encoded]

    def _try_chat_row(self, row: Row, sides: Sequence[str], max_length: int | None) -> Tokens | Unusable:
        try:
            if self._loses_tool_calls(row, sides, max_length):
                return Unusable("tool calls, which the chat template leaves out")
            return self._encode_chat_row(row, sides, max_length) or Unusable(NO_ROOM)
        except (TemplateError, TypeError) as error:
            # Some templates refuse a system message, two consecutive turns of one speaker, or a turn without text.
            return Unusable(f"refused by the chat template: {error}")

    def _loses_tool_calls(self, row: Row, sides: Sequence[str], max_length: int | None) -> bool:
        """Whether the template writes a tool call as an empty turn, which would teach the model to say nothing."""
        for chat in [row["prompt"] + row[side] for side in sides] or [row["prompt"]]:
            if any(turn.get("tool_calls") for turn in chat):
                chat = self.text_end(chat, max_length)
                without = [
                    {"content": ""} | {k: v for k, v in turn.items() if v and k != "tool_calls"} for turn in chat
                ]
                if self.encode_chat(chat, row) == self.encode_chat(without, row):
                    return True
        return False

    def _encode_chat_row(self, row: Row, sides: Sequence[str], max_length: int | None) -> Tokens | None:
        replies = [text_start(row[side], max_length) for side in sides]
        encode_prompt = partial(self.encode_chat, row=row, add_generation_prompt=True)

        def encode(prompt: Chat) -> Tokens:
            wholes = [self.encode_chat(prompt + reply, row) for reply in replies]
            # The prompt is empty if two whole dialogues already differ in their first turn.
            return _split(encode_prompt(prompt), wholes) if prompt else _split(wholes[0][:-1], wholes)

        fit = partial(self.fit_chat, row=row, add_generation_prompt=True)
        prompt: Chat | None = row["prompt"]
        if max_length is None:
            return encode(row["prompt"])
        if is_far_too_long(row["prompt"], max_length):
            prompt = fit(row["prompt"], max_length=max_length)
        if prompt is None:
            return None
        tokens = encode(prompt)
        reply_length = max(map(len, tokens.replies), default=0)
        if len(tokens.prompt) + reply_length <= max_length:
            return tokens._replace(is_cut=prompt != row["prompt"])
        if prompt:
            room = room_for_prompt(max_length, reply_length, fixed=len(encode_prompt(bare_chat(prompt))))
            if room + bool(replies) > max_length or (prompt := fit(prompt, max_length=room)) is None:
                return None
            tokens = encode(prompt)
        if (room := max_length - len(tokens.prompt)) < bool(replies):
            return None
        return Tokens(tokens.prompt, [reply[:room] for reply in tokens.replies], is_cut=True)

    def _is_templated(self, prompt: Text) -> bool:
        header = self._reply_header
        return isinstance(prompt, str) and bool(header) and header in prompt[-len(header) - _LONGEST_REPLY_START :]

    @cached_property
    def _reply_header(self) -> str:
        """What the chat template always puts between a user's last word and the reply."""
        if self.tokenizer.chat_template is None:
            return ""
        chat, flags = [{"role": "user", "content": "Hello"}], {"tokenize": False, "add_generation_prompt": True}
        texts = (self.tokenizer.apply_chat_template(chat, **flags, enable_thinking=thinks) for thinks in (True, False))
        headers = [text.rpartition("Hello")[2] for text in texts]
        return headers[0][: common_length(*headers)].strip()


def count_unfit(encoded: Sequence[Tokens | Unusable]) -> tuple[Counter[str], int]:
    """Count the unusable rows by reason, and the usable rows that were cut."""
    reasons = Counter(own.reason for own in encoded if isinstance(own, Unusable))
    return reasons, sum(own.is_cut for own in encoded if isinstance(own, Tokens))


def log_unfit(name: str, dropped: Mapping[str, int], cut: int) -> None:
    if dropped:
        logger.warning("Dropped from the %s data: %s.", name, describe_counts(dropped))
    if cut:
        logger.warning(
            "Rows of the %s data that are cut to fit: %d. To keep them whole, raise the length limit.", name, cut
        )


def rows_of(batch: Mapping[str, list]) -> list[Row]:
    """The rows of a data set's batch, which has a list for each column."""
    return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]


def is_far_too_long(text: Text, max_length: int) -> bool:
    """Whether `text` can be taken not to fit without tokenising it."""
    size = len(text) if isinstance(text, str) else sum(len(str(turn.get("content"))) for turn in text)
    return size > max_length * _MOST_CHARACTERS_A_TOKEN


def text_start(reply: Any, max_length: int | None) -> Any:
    """Drop the end of a reply that is far too long, before it is tokenised."""
    if max_length is None or not is_far_too_long(reply, max_length):
        return reply
    if isinstance(reply, str):
        return reply[: max_length * _MOST_CHARACTERS_A_TOKEN]
    return map_texts(reply, lambda own: text_start(own, max_length))


def _split(prompt: list[int], wholes: list[list[int]]) -> Tokens:
    """Separate the replies from the prompt in `wholes`, the tokens of the prompt followed by each reply.

    A token can span the end of the prompt, so the replies start at the first token that differs from the prompt's.
    """
    cut = common_length(prompt, *wholes)
    return Tokens(prompt[:cut], [ids[cut:] for ids in wholes])
