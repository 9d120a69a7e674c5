"""Makes text from users' files safe to print."""

import re

_CONTROL_CHARACTERS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Escape control characters other than line breaks, since a terminal would act on them."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def print_lines(*lines: str) -> None:
    print(printable("\n".join(lines)))
