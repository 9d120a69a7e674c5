"""A game: players 0..n-1 and the value v(S) of each coalition S."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

MAX_EXACT_PLAYERS = 20
_COALITIONS_PER_CALL = 1 << 12


class Game:
    """A cooperative game, with v(∅) = 0.

    Args:
        n: The number of players.
        values: v for many coalitions at once: a boolean membership matrix (k, n) in, k values out.
    """

    def __init__(self, n: int, values: Callable[[np.ndarray], np.ndarray]) -> None:
        if n < 1:
            raise ValueError(f"`n` must be at least 1, got {n}.")
        self.n = n
        self.values = values
        if (empty := self.value(())) != 0:
            raise ValueError(f"The empty coalition must have value 0, got {empty}.")

    @classmethod
    def from_function(cls, n: int, value: Callable[[frozenset[int]], float]) -> "Game":
        """The game in which v(S) is `value(S)`, for a non-empty frozenset S of players."""

        def values(members: np.ndarray) -> np.ndarray:
            coalitions = (frozenset(np.flatnonzero(row).tolist()) for row in members)
            return np.array([value(coalition) if coalition else 0.0 for coalition in coalitions], dtype=float)

        return cls(n, values)

    @classmethod
    def from_table(cls, table: ArrayLike | Mapping[Collection[int], float]) -> "Game":
        """The game with the given values.

        Args:
            table: 2ⁿ values, where bit i of the index says whether player i is in; or a mapping from coalitions to
                values, in which those left out are worth 0.
        """
        if isinstance(table, Mapping):
            listed = {frozenset(coalition): value for coalition, value in table.items()}
            n = max(frozenset().union(*listed), default=-1) + 1
            return cls.from_function(n, lambda coalition: listed.get(coalition, 0.0))
        values = np.array(table, dtype=float)
        n = values.size.bit_length() - 1
        if values.ndim != 1 or values.size < 2 or values.size != 1 << n:
            raise ValueError(f"`table` must list 2ⁿ values for some n ≥ 1, got shape {values.shape}.")
        return cls(n, lambda members: values[members @ (1 << np.arange(n))])

    @cached_property
    def table(self) -> np.ndarray:
        """All 2ⁿ values, indexed as in `from_table`."""
        if self.n > MAX_EXACT_PLAYERS:
            raise ValueError(
                f"An exact answer needs at most {MAX_EXACT_PLAYERS} players, got {self.n}. "
                "Use `estimate_shapley`, `estimate_banzhaf` or `sampled_objection`."
            )
        masks = np.arange(1 << self.n)
        chunks = np.array_split(masks, max(1, masks.size // _COALITIONS_PER_CALL))
        table = np.concatenate([self.values(membership(chunk, self.n)) for chunk in chunks])
        if (bad := np.flatnonzero(~np.isfinite(table))).size:
            raise ValueError(f"Values must be finite, got {table[bad[0]]} for coalition {players_in(bad[0])}.")
        return table

    def value(self, coalition: Iterable[int]) -> float:
        """v(S) for one coalition."""
        members = np.zeros((1, self.n), dtype=bool)
        members[0, list(coalition)] = True
        return float(self.values(members)[0])

    def subgame(self, players: Collection[int]) -> "Game":
        """The game among `players` alone, renumbered from 0 in the order given."""

        def values(members: np.ndarray) -> np.ndarray:
            in_whole_game = np.zeros((len(members), self.n), dtype=bool)
            in_whole_game[:, list(players)] = members
            return self.values(in_whole_game)

        return Game(len(players), values)

    def marginal_contributions(self, player: int) -> np.ndarray:
        """v(S ∪ {player}) − v(S) for the 2ⁿ⁻¹ coalitions S of the others, indexed by their bits."""
        halves = self.table.reshape(-1, 2, 1 << player)
        return (halves[:, 1] - halves[:, 0]).ravel()


def membership(masks: np.ndarray, n: int) -> np.ndarray:
    """Bit masks (k,) as a boolean membership matrix (k, n)."""
    return np.unpackbits(masks.astype("<u8")[:, None].view(np.uint8), axis=1, count=n, bitorder="little").view(bool)


def players_in(mask: int | np.integer) -> tuple[int, ...]:
    return tuple(player for player in range(int(mask).bit_length()) if mask >> player & 1)
