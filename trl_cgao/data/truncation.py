"""Fitting a tokenised prompt and its replies into a length limit."""

_PROMPT_PART_BESIDE_CUT_REPLIES = 4


def truncate(
    prompt: list[int], replies: list[list[int]], max_length: int, bos_token_id: int | None
) -> tuple[list[int], list[list[int]]]:
    """Cut the oldest part of the prompt, so that it fits with each reply.

    Only a reply that could not fit even so loses its end. The prompt then keeps up to a quarter of `max_length`.
    """
    room = max_length - max(map(len, replies))
    if room < 1:
        room = max(1, max_length // _PROMPT_PART_BESIDE_CUT_REPLIES)
    prompt = cut_prompt(prompt, room, bos_token_id)
    return prompt, [reply[: max_length - len(prompt)] for reply in replies]


def cut_prompt(prompt: list[int], length: int, bos_token_id: int | None) -> list[int]:
    """The newest tokens of `prompt`, at most `length` of them. A leading BOS token stays."""
    if len(prompt) <= length:
        return prompt
    start = prompt[:1] if prompt[0] == bos_token_id and length > 1 else []
    return start + prompt[len(start) - length :]
