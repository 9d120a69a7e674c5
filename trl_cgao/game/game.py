"""A cooperative game: players numbered from 0 to n − 1, and a value v(S) for each coalition S of them."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

# Exact answers need the values of all 2ⁿ coalitions.
MAX_EXACT_PLAYERS = 20
_COALITIONS_PER_CALL = 1 << 12


class Game:
    """A cooperative game, which gives a value to each coalition of players. The empty coalition must be worth 0.

    `from_function` and `from_table` are simpler ways to make one. The constructor is the fastest for large games,
    because it values many coalitions in one call.

    Args:
        n: The number of players. Each further player doubles the time that exact answers take, and they are refused for
            more than 20.
        values: A function that takes k coalitions as a boolean matrix of shape (k, n), in which a row marks one
            coalition's members, and returns their k values.

    Example:

    ```python
    from trl_cgao.game import Game

    game = Game(3, lambda members: members.sum(axis=1) ** 2)
    print(game.value([0, 2]))  # 4.0
    ```
    """

    def __init__(self, n: int, values: Callable[[np.ndarray], np.ndarray]) -> None:
        if n < 1:
            raise ValueError(f"`n` must be at least 1, got {n}.")
        self.n = n
        self.values = values
        if (empty := self.value(())) != 0:
            raise ValueError(f"The empty coalition must have value 0, got {empty}.")

    @classmethod
    def from_function(cls, n: int, value: Callable[[frozenset[int]], float]) -> Game:
        """Make a game from a function that values one coalition at a time.

        Args:
            n: The number of players.
            value: A function from a non-empty frozenset of players to its value.

        Returns:
            The game.

        Example:

        ```python
        from trl_cgao.game import Game

        majority = Game.from_function(3, lambda coalition: len(coalition) >= 2)
        print(majority.value([0]), majority.value([0, 1]))  # 0.0 1.0
        ```
        """

        def values(members: np.ndarray) -> np.ndarray:
            coalitions = (frozenset(np.flatnonzero(row).tolist()) for row in members)
            return np.array([value(coalition) if coalition else 0.0 for coalition in coalitions], dtype=float)

        return cls(n, values)

    @classmethod
    def from_table(cls, table: ArrayLike | Mapping[Collection[int], float]) -> Game:
        """Make a game from a table of its coalitions' values.

        Args:
            table: Either a mapping from coalitions to values, in which a coalition that is left out is worth 0; or an
                array of all 2ⁿ values, in which bit i of the index says whether player i is a member.

        Returns:
            The game.

        Example:

        ```python
        from trl_cgao.game import Game

        print(Game.from_table({(0,): 1, (0, 1): 3}).table)  # [0. 1. 0. 3.]
        ```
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
        """The values of all 2ⁿ coalitions. Bit i of the index says whether player i is a member."""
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
        """Look up the value of one coalition.

        Args:
            coalition: The numbers of its players.

        Returns:
            Its value.

        Example:

        ```python
        from trl_cgao.game import Game

        print(Game.from_table([0, 1, 0, 3]).value([0, 1]))  # 3.0
        ```
        """
        members = np.zeros((1, self.n), dtype=bool)
        members[0, list(coalition)] = True
        return float(self.values(members)[0])

    def subgame(self, players: Collection[int]) -> Game:
        """Restrict the game to some of its players.

        Args:
            players: The numbers of the players to keep.

        Returns:
            The game among those players, who are renumbered from 0 in the order given.

        Example:

        ```python
        from trl_cgao.game import Game

        print(Game.from_table({(2,): 5}).subgame([2, 0]).table)  # [0. 5. 0. 0.]
        ```
        """

        def values(members: np.ndarray) -> np.ndarray:
            in_whole_game = np.zeros((len(members), self.n), dtype=bool)
            in_whole_game[:, list(players)] = members
            return self.values(in_whole_game)

        return Game(len(players), values)

    def marginal_contributions(self, player: int) -> np.ndarray:
        """Work out how much a player adds to each coalition of the others.

        Args:
            player: The player's number.

        Returns:
            v(S ∪ {player}) − v(S) for each of the 2ⁿ⁻¹ coalitions S without that player, in the order of `table`.

        Example:

        ```python
        from trl_cgao.game import Game

        print(Game.from_table([0, 1, 0, 3]).marginal_contributions(0))  # [1. 3.]
        ```
        """
        halves = self.table.reshape(-1, 2, 1 << player)
        return (halves[:, 1] - halves[:, 0]).ravel()


def membership(masks: np.ndarray, n: int) -> np.ndarray:
    """Turn k bit masks into a boolean matrix of shape (k, n), in which a row marks one coalition's members."""
    return np.unpackbits(masks.astype("<u8")[:, None].view(np.uint8), axis=1, count=n, bitorder="little").view(bool)


def players_in(mask: int | np.integer) -> tuple[int, ...]:
    return tuple(player for player in range(int(mask).bit_length()) if mask >> player & 1)
