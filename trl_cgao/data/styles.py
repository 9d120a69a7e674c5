"""Writing rows in one style, so that a model cannot tell the stakeholders apart by the style of their sources."""

import json
import re
from collections.abc import Iterable

from ..checks import check_choice
from .rows import ASSISTANT, HUMAN, Row, Text

STYLES = ("plain", "dialogue", "chat")
_ROLES = {HUMAN: "user", ASSISTANT: "assistant", "\n\nSystem:": "system"}
_MARKERS = {role: marker for marker, role in _ROLES.items()}


def check_style_option(style: str | None) -> None:
    """Refuse an unknown `style`. None is allowed, and means that it was left unset."""
    check_choice("style", style or "plain", STYLES)


def restyle(row: Row, style: str) -> Row:
    """`row` as HH-RLHF's text (`dialogue`), as lists of messages (`chat`), or as it is (`plain`)."""
    if style == "plain" or (style == "dialogue" and is_transcript(row["prompt"])):
        return row
    prompt = _messages(row["prompt"].removesuffix(ASSISTANT) if is_transcript(row["prompt"]) else row["prompt"], HUMAN)
    replies = {side: _messages(row[side], ASSISTANT) for side in ("chosen", "rejected", "completion") if side in row}
    if style == "chat":
        return row | {"prompt": prompt} | replies
    spoken = {side: as_transcript(reply).removeprefix(ASSISTANT) for side, reply in replies.items()}
    return row | {"prompt": as_transcript(prompt) + ASSISTANT} | spoken


def style_of(prompts: Iterable[Text]) -> str:
    """The style in which all these prompts are written."""
    styles = {"dialogue" if is_transcript(p) else "plain" if isinstance(p, str) else "chat" for p in prompts}
    return styles.pop() if len(styles) == 1 else "chat" if "chat" in styles else "plain"


def as_plain_text(text: Text) -> str:
    """The text of a conversation without the speakers' names. A tool call is written out as JSON."""
    turns = _messages(text.removesuffix(ASSISTANT) if isinstance(text, str) else text, HUMAN)
    parts: list[str] = []
    for turn in turns:
        parts += texts_in(turn)
        parts += [json.dumps(call, ensure_ascii=False) for call in turn.get("tool_calls") or ()]
    return "\n\n".join(filter(None, map(str.strip, parts)))


def texts_in(turn: dict) -> list[str]:
    """The texts of a message, whose content is either one text or a list of parts that may each have one."""
    content = turn.get("content") or ""
    return [content] if isinstance(content, str) else [part.get("text") or "" for part in content]


def merge_turns(messages: list[dict]) -> list[dict]:
    """Join consecutive text messages of one speaker into one message, as some chat templates require."""
    merged: list[dict] = []
    for turn in messages:
        both = [*merged[-1:], turn]
        are_texts = all(own.keys() == {"role", "content"} and isinstance(own["content"], str) for own in both)
        if merged and are_texts and merged[-1]["role"] == turn["role"] != "tool":
            turn = turn | {"content": f"{merged.pop()['content']}\n\n{turn['content']}"}
        merged.append(turn)
    return merged


def is_transcript(text: Text) -> bool:
    return isinstance(text, str) and text.startswith(HUMAN) and text.endswith(ASSISTANT)


def _messages(text: Text, speaker: str) -> list[dict]:
    if not isinstance(text, str):
        return text
    if not text.startswith(HUMAN):
        return [{"role": _ROLES[speaker], "content": text.strip()}]
    _, *parts = re.split(f"({HUMAN}|{ASSISTANT})", text)
    turns = zip(parts[::2], parts[1::2], strict=True)
    return [{"role": _ROLES[marker], "content": content.strip()} for marker, content in turns]


def as_transcript(messages: list[dict]) -> str:
    if odd := [turn for turn in messages if turn["role"] not in _MARKERS or not isinstance(turn.get("content"), str)]:
        raise ValueError(f"The style 'dialogue' cannot write the message {odd[0]!r:.80}. Use the style 'chat'.")
    return "".join(f"{_MARKERS[turn['role']]} {turn['content']}" for turn in messages)
