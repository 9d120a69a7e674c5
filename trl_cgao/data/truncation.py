"""Fitting a prompt and its replies into a length limit. What is cut first is the oldest part of the prompt."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import takewhile
from typing import Any

from .styles import texts_in

Chat = list[dict[str, Any]]

_PROMPT_ROOM_DIVISOR = 4
_SYSTEM_ROLES = ("system", "developer")


def room_for_prompt(max_length: int, reply_length: int, fixed: int = 0) -> int:
    """The most tokens that a prompt may keep, of which `fixed` cannot be cut.

    Only a reply that could not fit beside any prompt loses its end. The prompt then keeps up to a quarter of the room.
    """
    if (room := max_length - reply_length) > fixed:
        return room
    return fixed + max(1, (max_length - fixed) // _PROMPT_ROOM_DIVISOR)


def truncate(
    prompt: list[int], replies: list[list[int]], max_length: int, bos_token_id: int | None
) -> tuple[list[int], list[list[int]]]:
    """Cut the tokens of a plain prompt, and if need be of its replies, so that it fits with each of them."""
    prompt = cut_prompt(prompt, room_for_prompt(max_length, max(map(len, replies), default=0)), bos_token_id)
    return prompt, [reply[: max_length - len(prompt)] for reply in replies]


def cut_prompt(prompt: list[int], length: int, bos_token_id: int | None) -> list[int]:
    """The newest tokens of `prompt`, at most `length` of them. A leading BOS token stays."""
    if len(prompt) <= length:
        return prompt
    start = prompt[:1] if prompt[0] == bos_token_id and length > 1 else []
    return start + prompt[len(start) - length :]


def cut_chat(chat: Chat, fits: Callable[[Chat], bool]) -> Chat | None:
    """Shorten `chat` as little as possible so that it `fits`. Returns None if not even its `bare_chat` fits.

    The system message stays whole. The oldest exchanges are removed first, and then the start of the last one's text.
    """
    instructions, turns, starts = _parts(chat)
    dropped = bisect_left(starts, True, key=lambda start: fits(instructions + turns[start:]))
    if dropped < len(starts):
        return instructions + turns[starts[dropped] :]
    last = turns[starts[-1] :]
    cuts = range(sum(len(text) for turn in last for text in texts_in(turn)) + 1)
    cut = bisect_left(cuts, True, key=lambda size: fits(instructions + _without_start(last, size)))
    return instructions + _without_start(last, cut) if cut in cuts else None


def bare_chat(chat: Chat) -> Chat:
    """What `cut_chat` never removes: the system message, and the last exchange without its text."""
    instructions, turns, starts = _parts(chat)
    return instructions + map_texts(turns[starts[-1] :], lambda _: "")


def _parts(chat: Chat) -> tuple[Chat, Chat, list[int]]:
    """The system messages, the other turns, and where among those each exchange starts."""
    instructions = list(takewhile(lambda turn: turn["role"] in _SYSTEM_ROLES, chat))
    turns = chat[len(instructions) :]
    # Templates want the user to speak first, and a tool's result makes no sense without its call.
    starts = [0, *(index for index, turn in enumerate(turns) if index > 0 and turn["role"] == "user")]
    return instructions, turns, starts


def map_texts(chat: Chat, change: Callable[[str], str]) -> Chat:
    """`chat` with each text changed, in order. A turn's content is a text, or a list of parts that may have one."""

    def changed(content: Any) -> Any:
        if isinstance(content, list):
            return [part | {"text": change(part["text"])} if part.get("text") else part for part in content]
        return change(content)

    return [turn | {"content": changed(turn["content"])} if turn.get("content") else turn for turn in chat]


def _without_start(turns: Chat, characters: int) -> Chat:
    def shorten(text: str) -> str:
        nonlocal characters
        rest, characters = text[characters:], max(0, characters - len(text))
        return rest

    return map_texts(turns, shorten)
