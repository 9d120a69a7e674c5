"""A padded batch laid out as one row of tokens, in which sequences that start alike share their start."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Packing:
    """Groups of sequences, one after another. A group is its shared start, then the rest of each sequence.

    Attributes:
        tokens: (N,) token ids.
        positions: (N,) each token's position in its own sequence.
        branches: (N,) 0 in a shared start, else 1 + the sequence's index in its group.
        group_sizes: The number of tokens in each group.
        index: (R, T) where each kept token of the padded batch lies among the N.
    """

    tokens: Tensor
    positions: Tensor
    branches: Tensor
    group_sizes: list[int]
    index: Tensor

    @classmethod
    def from_padded(cls, input_ids: Tensor, keep: Tensor, groups: Sequence[Sequence[int]]) -> "Packing":
        """Pack the tokens of `input_ids` (R, T) where `keep` (R, T) is set. `groups` partitions the R rows."""
        ids, kept = input_ids.cpu().numpy(), keep.bool().cpu().numpy()
        index = np.zeros(ids.shape, dtype=np.int64)
        pieces, group_sizes, total = [], [], 0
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
        tokens, positions, branches = torch.from_numpy(np.concatenate(pieces, axis=1)).to(input_ids.device)
        return cls(tokens, positions, branches, group_sizes, torch.from_numpy(index).to(input_ids.device))

    def visibility(self, window: int | None) -> list[Tensor]:
        """For each group, whether its i-th token may attend to its j-th. `window` limits how far back it sees."""
        masks = []
        for position, branch in zip(
            self.positions.split(self.group_sizes), self.branches.split(self.group_sizes), strict=True
        ):
            visible = (position <= position[:, None]) & ((branch == 0) | (branch == branch[:, None]))
            masks.append(visible if window is None else visible & (position > position[:, None] - window))
        return masks


def _shared_length(sequences: list[np.ndarray]) -> int:
    shortest = min(map(len, sequences))
    starts = np.stack([sequence[:shortest] for sequence in sequences])
    return int(np.append((starts != starts[0]).any(axis=0), True).argmax())


def _piece(tokens: np.ndarray, first_position: int, branch: int) -> np.ndarray:
    return np.stack([tokens, first_position + np.arange(len(tokens)), np.full(len(tokens), branch)])
