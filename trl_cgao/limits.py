"""Limits on the size of the input. They are far above real use, and stop a mistake from exhausting time or memory."""

MAX_TEXT_LENGTH = 1 << 24
MAX_REPLIES_TO_A_PROMPT = 1000
MAX_STAKEHOLDERS = 500
MAX_COLUMNS_BESIDE_A_PROMPT = 1000
# A compressed file may unpack to this many bytes or to this many times its size, whichever is more.
MAX_UNPACKED_SIZE, MAX_EXPANSION = 128 << 20, 100


def check_stakeholder_count(count: int) -> None:
    if count > MAX_STAKEHOLDERS:
        raise ValueError(
            f"There are more than {MAX_STAKEHOLDERS:,} stakeholders, which is the limit. Name groups of raters."
        )


def check_unpacked_size(unpacked: int, packed: int) -> None:
    if unpacked > MAX_UNPACKED_SIZE and unpacked > MAX_EXPANSION * packed:
        raise ValueError(
            f"it unpacks to more than {MAX_UNPACKED_SIZE >> 20} MiB and {MAX_EXPANSION} times its size, which is the "
            "limit. If that is as it should be, save it as JSONL or CSV without compression."
        )
