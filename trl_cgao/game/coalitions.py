"""Coalition formation: the partition of the players with the highest total value."""

from functools import cache

import numpy as np

from .game import Game, membership, players_in

MAX_EXACT_PARTITION = 10
# Joining must pay by more than rounding error, so that independent players stay apart.
_TOLERANCE = 1e-9


def form_coalitions(game: Game) -> list[tuple[int, ...]]:
    """Divide the players into the coalitions whose values have the highest sum.

    The answer is exact for up to 10 players (Yeh, 1986). For more, merging and splitting (Apt and Witzel, 2009) finds a
    division that gets no better if two coalitions merge or if one player leaves.

    Args:
        game: The game.

    Returns:
        The coalitions, each as a tuple of players, in the order of their first players.

    Example:

    ```python
    from trl_cgao.game import Game, form_coalitions

    game = Game.from_table({(0, 1): 3, (2,): 1, (0, 1, 2): 2})
    print(form_coalitions(game))  # [(0, 1), (2,)]
    ```
    """
    return sorted(_best_partition(game) if game.n <= MAX_EXACT_PARTITION else _merge_and_split(game))


def _best_partition(game: Game) -> list[tuple[int, ...]]:
    best = game.table - _TOLERANCE * np.abs(game.table).max() * (np.bitwise_count(np.arange(1 << game.n)) - 1.0)
    cut = np.zeros(len(best), dtype=int)
    for masks, parts in _splits_by_size(game.n):
        totals = best[parts] + best[masks[:, None] ^ parts]
        pays = totals.max(axis=1) > best[masks]
        cut[masks[pays]] = parts[pays, totals[pays].argmax(axis=1)]
        best[masks[pays]] = totals[pays].max(axis=1)

    def unfold(mask: int) -> list[tuple[int, ...]]:
        return unfold(cut[mask]) + unfold(mask ^ cut[mask]) if cut[mask] else [players_in(mask)]

    return unfold(len(best) - 1)


@cache
def _splits_by_size(n: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each size from 2 up: the coalitions (k,), and one part of each way to cut them in two (k, 2^(size−1) − 1)."""
    everyone = np.arange(1 << n)
    splits = []
    for size in range(2, n + 1):
        masks = everyone[np.bitwise_count(everyone) == size]
        bits = 1 << np.nonzero(membership(masks, n))[1].reshape(-1, size)
        splits.append((masks, bits @ membership(np.arange(1, 1 << (size - 1)), size).T))
    return splits


def _merge_and_split(game: Game) -> list[tuple[int, ...]]:
    alone = np.eye(game.n, dtype=bool)
    value_alone = game.values(alone)
    # n slots for coalitions, some of them empty. A move changes two, so only their mergers are valued again.
    blocks, value, merging = alone.copy(), value_alone.copy(), np.zeros((game.n, game.n))
    changed = list(range(game.n))
    while True:
        value[changed] = game.values(blocks[changed])
        for slot in changed:
            merging[slot] = merging[:, slot] = game.values(blocks | blocks[slot]) - value - value[slot]
            merging[slot, slot] = 0
        margin = _TOLERANCE * np.abs(value).sum()
        if merging.max() > margin:
            changed = list(divmod(int(merging.argmax()), game.n))
            blocks[changed] = blocks[changed].any(axis=0), np.zeros(game.n)
            continue
        home = blocks.argmax(axis=0)
        leaving = game.values(blocks[home] & ~alone) + value_alone - value[home]
        if leaving.max() <= margin:
            return [tuple(np.flatnonzero(block).tolist()) for block in blocks if block.any()]
        leaver = leaving.argmax()
        changed = [home[leaver], int(blocks.any(axis=1).argmin())]
        blocks[changed, leaver] = False, True
