"""The reference's log-probabilities of pairs, kept for later epochs, evaluations and runs of a sweep."""

import hashlib
from collections.abc import Callable

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor


class ReferenceCache:
    """Pairs are known by a hash of their tokens and of `ld_alpha`, so one cache is for one reference policy."""

    def __init__(self, ld_alpha: float | None) -> None:
        self._salt = repr(ld_alpha).encode()
        self._known: dict[int, list[float]] = {}
        self._unshared: dict[int, list[float]] = {}

    def log_probs(
        self, inputs: dict[str, Tensor], compute: Callable[[], tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, Tensor]:
        """Those of the chosen and of the rejected replies, from `compute` unless every pair is known."""
        keys = _keys(inputs, self._salt)
        if not all(key in self._known for key in keys):
            found = dict(zip(keys, torch.stack(compute(), dim=1).tolist(), strict=True))
            self._known |= found
            self._unshared |= found
        known = torch.tensor([self._known[key] for key in keys], device=inputs["input_ids"].device)
        return known[:, 0], known[:, 1]

    def share(self) -> None:
        """Tell the other processes, which may draw these pairs next. All must call this together."""
        self._known |= dict(gather_object(list(self._unshared.items())))
        self._unshared = {}

    def state_dict(self) -> dict[str, np.ndarray]:
        """Rounding depends on the batch, so computing them again would change a resumed run."""
        values = np.array(list(self._known.values()), dtype=np.float32).reshape(-1, 2)
        return {"keys": np.array(list(self._known), dtype=np.int64), "log_probs": values}

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        self._known |= zip(state["keys"].tolist(), state["log_probs"].tolist(), strict=True)


def _keys(inputs: dict[str, Tensor], salt: bytes) -> list[int]:
    ids, mask, in_reply = (inputs[name] for name in ("input_ids", "attention_mask", "completion_mask"))
    marked = torch.where(mask.bool(), 2 * ids + in_reply, -1).cpu().numpy()
    pairs = np.concatenate(np.split(marked, 2), axis=1)
    return [int.from_bytes(hashlib.blake2b(salt + pair[pair >= 0].tobytes(), digest_size=7).digest()) for pair in pairs]
