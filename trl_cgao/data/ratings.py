"""Making preference pairs from a table in which each row rates one reply."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import combinations
from math import comb
from typing import Any

from ..limits import MAX_REPLIES_TO_A_PROMPT
from ..names import folded
from .columns import RatedReply, compare
from .rows import Records, Row, is_blank
from .sources import read_each

# The most replies that one is compared with. All pairs of 1,000 replies would be 500 times the table's size.
MOST_COMPARISONS = 20


def rated_pairs(records: Records, read: Callable[[Any], RatedReply], dropped: Counter[str]) -> Iterator[Row]:
    """Pairs of replies to the same prompt, rated by the same stakeholder. Those left out are added to `dropped`."""
    groups = defaultdict[str, list[RatedReply]](list)

    def add(record: Any) -> None:
        rated = read(record)
        group = groups[json.dumps([rated.context, folded(rated.rater)], default=str)]
        if len(group) == MAX_REPLIES_TO_A_PROMPT:
            raise ValueError(f"Its prompt has more than {MAX_REPLIES_TO_A_PROMPT:,} rated replies, which is the limit.")
        # One copy of the prompt, and one spelling of the rater's name, serve the whole group.
        group.append(rated.in_group_of(group[0]) if group else rated)

    for _ in read_each(records, add):
        pass
    for group in groups.values():
        if len(group) == 1:
            dropped["only reply to its prompt"] += 1
        yield from _pairs_of(group, dropped)


def _pairs_of(group: list[RatedReply], dropped: Counter[str]) -> Iterator[Row]:
    are_few = len(group) <= MOST_COMPARISONS + 1
    replies = group if are_few else _shuffled([rated for rated in group if not is_blank(rated.reply)])
    rated_by = defaultdict[str, list[int]](list)
    for index, rated in enumerate(replies):
        for name in rated.ratings:
            rated_by[name].append(index)
    labels = defaultdict[tuple[int, int], dict](dict)
    if are_few:
        labels.update((pair, {}) for pair in combinations(range(len(replies)), 2))
    # Each stakeholder gets its own comparisons, since it may have rated only a few of the replies.
    for name, indices in rated_by.items():
        for first, second in _neighbours(indices):
            labels[first, second][name] = compare(replies[first].ratings[name], replies[second].ratings[name])
    if left_out := comb(len(group), 2) - len(labels):
        dropped["further pairs of many rated replies"] += left_out
    for (first, second), preferences in labels.items():
        texts = {"chosen": replies[first].reply, "rejected": replies[second].reply}
        yield group[0].context | texts | {"preferences": preferences}


def _neighbours(indices: list[int]) -> Iterator[tuple[int, int]]:
    """Choose which replies to compare.

    A few replies give all their pairs. Many are arranged in a ring, and each is compared with its nearest neighbours,
    so that the comparisons still connect them all.
    """
    if len(indices) <= MOST_COMPARISONS + 1:
        yield from combinations(indices, 2)
        return
    for distance in range(1, MOST_COMPARISONS // 2 + 1):
        for pair in zip(indices, indices[distance:] + indices[:distance], strict=True):
            yield min(pair), max(pair)


def _shuffled(replies: list[RatedReply]) -> list[RatedReply]:
    """Put replies in a pseudo-random order that does not depend on the file's. Copies of a reply are spread out too."""
    copies = Counter[str]()

    def sort_key(rated: RatedReply) -> bytes:
        copies[content := json.dumps([rated.reply, list(rated.ratings.values())], default=str)] += 1
        return hashlib.blake2b(f"{copies[content]} {content}".encode(), digest_size=8).digest()

    return sorted(replies, key=sort_key)
