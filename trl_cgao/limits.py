"""Sizes far above real use. Input past them is a mistake, on which the work would grow without end."""

MAX_TEXT_LENGTH = 1 << 24
MAX_REPLIES_TO_A_PROMPT = 1000
MAX_STAKEHOLDERS = 500


def check_stakeholder_count(count: int) -> None:
    if count > MAX_STAKEHOLDERS:
        raise ValueError(
            f"There are more than {MAX_STAKEHOLDERS:,} stakeholders, which is the limit. Name groups of raters."
        )
