"""A padded batch laid out as one row of tokens, in which sequences that start alike share their start."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..hardware import has_varlen_kernel

# One more call of the attention kernel costs about as much as this many scores.
_SCORES_PER_CALL = 128**2


class Block(NamedTuple):
    """Consecutive tokens that one call of the attention kernel serves.

    Attributes:
        size: The number of tokens.
        context: The index of an earlier block that they attend to as well, if any.
    """

    size: int
    context: int | None = None


@dataclass(frozen=True)
class Packing:
    """A batch of R padded rows of T tokens, as N tokens without padding, in which each prompt occurs once.

    The rows form groups, such as the replies to one prompt, which lie one after another. A group is the start that its
    sequences share, followed by the rest of each sequence.

    Attributes:
        tokens: (N,) token ids.
        positions: (N,) each token's position in its own sequence.
        branches: (N,) 0 in a shared start, else 1 + the sequence's index in its group.
        group_sizes: The number of tokens in each group.
        groups: The rows of each group.
        blocks: The N tokens cut up for attention. Each part of a group is a block, unless a short group is one.
        kept: (R, T) which tokens of the padded batch are among the N.
        index: (R, T) where each kept token of the padded batch lies among the N, and 0 for the others.
    """

    tokens: Tensor
    positions: Tensor
    branches: Tensor
    group_sizes: list[int]
    groups: Sequence[Sequence[int]]
    blocks: list[Block]
    kept: Tensor
    index: Tensor

    @classmethod
    def from_padded(cls, input_ids: Tensor, keep: Tensor, groups: Sequence[Sequence[int]]) -> Packing:
        """Pack the tokens of `input_ids` (R, T) where `keep` (R, T) is set. `groups` partitions the R rows."""
        ids, kept = input_ids.cpu().numpy(), keep.bool().cpu().numpy()
        index = np.zeros(ids.shape, dtype=np.int64)
        pieces, group_sizes, total = [], [], 0
        blocks: list[Block] = []
        for rows in groups:
            sequences = [ids[row, kept[row]] for row in rows]
            shared, start = _shared_length(sequences), total
            pieces.append(_piece(sequences[0][:shared], first_position=0, branch=0))
            total += shared
            for branch, (row, sequence) in enumerate(zip(rows, sequences, strict=True), start=1):
                own = len(sequence) - shared
                pieces.append(_piece(sequence[shared:], first_position=shared, branch=branch))
                index[row, kept[row]] = np.r_[start : start + shared, total : total + own]
                total += own
            group_sizes.append(total - start)
            own_lengths = [len(sequence) - shared for sequence in sequences]
            blocks += _blocks(shared, own_lengths, first=len(blocks), may_join=not has_varlen_kernel(input_ids.device))
        tokens, positions, branches = torch.from_numpy(np.concatenate(pieces, axis=1)).to(input_ids.device)
        places = torch.from_numpy(index).to(input_ids.device)
        return cls(tokens, positions, branches, group_sizes, groups, blocks, keep.bool(), places)

    @property
    def group_and_place_of_row(self) -> Tensor:
        """(2, R) the index of each row's group, and the row's index within that group."""
        places = {row: (group, place) for group, rows in enumerate(self.groups) for place, row in enumerate(rows)}
        return torch.tensor([places[row] for row in range(len(places))], device=self.tokens.device).T

    @property
    def group_of_row(self) -> Tensor:
        """(R,) the index of each row's group."""
        return self.group_and_place_of_row[0]

    @property
    def last_tokens(self) -> Tensor:
        """(R,) where each sequence ends among the N."""
        return self.index.amax(dim=1)

    def by_group(self, states: Tensor) -> list[Tensor]:
        """Each group's tokens (tokens, size), from the input or output of any linear layer of the model."""
        if states.shape[:-1].numel() == len(self.tokens) and (states.dim() == 2 or len(states) == 1):
            return list(states.flatten(0, -2).split(self.group_sizes))
        # An encoder has a padded row for each group, and its decoder one for each sequence.
        if len(states) == len(self.groups):
            return list(states.unbind())
        return [torch.cat([states[row] for row in rows]) for rows in self.groups] if states.dim() == 3 else []

    def split(self, states: Tensor, dim: int = 0, with_context: bool = False) -> list[Tensor]:
        """Each block's part of `states`, which has the N tokens along `dim`, perhaps after that of its context."""
        parts = states.split([block.size for block in self.blocks], dim)
        return [
            torch.cat([parts[block.context], part], dim) if with_context and block.context is not None else part
            for block, part in zip(self.blocks, parts, strict=True)
        ]

    def visibility(self, window: int | None) -> list[Tensor]:
        """For each block, whether its i-th token may attend to the j-th of its context and itself."""
        places = torch.stack([self.positions, self.branches], dim=1)
        return [
            can_see(query[:, :1], query[:, 1:], key[:, 0], key[:, 1], window)
            for query, key in zip(self.split(places), self.split(places, with_context=True), strict=True)
        ]


def can_see(position: Tensor, branch: Tensor, key_position: Tensor, key_branch: Tensor, window: int | None) -> Tensor:
    """Whether a token attends to a key: one before it in its own sequence, and at most `window` − 1 back."""
    visible = (key_position <= position) & ((key_branch == 0) | (key_branch == branch))
    return visible if window is None else visible & (key_position > position - window)


def all_but_last(attention_mask: Tensor) -> Tensor:
    """The tokens to keep for log-probabilities: a sequence's last token predicts nothing."""
    return torch.nn.functional.pad(attention_mask[:, 1:], (0, 1)) * attention_mask


def group_equal(prompts: Iterable[Sequence]) -> list[list[int]]:
    """The indices of equal prompts, together."""
    groups = defaultdict(list)
    for row, prompt in enumerate(prompts):
        groups[tuple(prompt)].append(row)
    return list(groups.values())


def _blocks(shared: int, own_lengths: list[int], first: int, may_join: bool) -> list[Block]:
    """One block for a group, or one for each of its parts if that skips enough masked scores."""
    own_lengths = [length for length in own_lengths if length]
    size = shared + sum(own_lengths)
    apart = shared**2 + sum(length * (shared + length) + _SCORES_PER_CALL for length in own_lengths)
    if may_join and size**2 <= apart:
        return [Block(size)] if size else []
    return [Block(shared)] * bool(shared) + [Block(length, first if shared else None) for length in own_lengths]


def _shared_length(sequences: list[np.ndarray]) -> int:
    shortest = min(map(len, sequences))
    starts = np.stack([sequence[:shortest] for sequence in sequences])
    return int(np.append((starts != starts[0]).any(axis=0), True).argmax())


def _piece(tokens: np.ndarray, first_position: int, branch: int) -> np.ndarray:
    return np.stack([tokens, first_position + np.arange(len(tokens)), np.full(len(tokens), branch)])
