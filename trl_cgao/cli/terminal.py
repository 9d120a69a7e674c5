"""Text from users' files, made safe to print."""

import re

_CONTROL_CHARACTERS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """With control characters spelled out, since a terminal would obey them. Line breaks stay."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def print_lines(*lines: str) -> None:
    print(printable("\n".join(lines)))
