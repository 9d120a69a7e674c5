"""What a model does to the margins of held-out preference pairs."""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import compress

import numpy as np
import torch
from datasets import Dataset

from ..checks import InputError
from ..data.rows import labels_of
from ..data.splits import prompt_lot
from ..data.tokens import log_unfit
from ..records import Record
from ..trainers.dpo.losses import pair_gains
from ..trainers.pairs.preparation import tokenize_pairs
from .bootstrap import Estimate, perplexity
from .fairness import Outcomes, numbered, shapley_weights, summarise
from .policy import Policy, TokenLists


def weights_from_labels(labels: np.ndarray, entitlements: dict[str, float]) -> dict[str, float]:
    """Shapley shares from the `labels` (pairs, stakeholders) alone, so that they are the same for every model."""
    votes, counts = np.nan_to_num(2 * labels - 1), (~np.isnan(labels)).sum(axis=0)
    return shapley_weights(votes.T @ votes / np.sqrt(np.outer(counts, counts)), entitlements)


@dataclass(frozen=True)
class HeldOutPairs:
    """P pairs as 2P sequences, each chosen reply before its rejected one, tokenised as `CGAODPOTrainer` does it."""

    prompts: TokenLists
    replies: TokenLists
    labels: np.ndarray  # (P, n), NaN for no opinion
    prompt_numbers: np.ndarray  # (P,)
    groups: list[Hashable | None]

    @classmethod
    def of(cls, pairs: Dataset, names: list[str], policy: Policy, max_length: int) -> HeldOutPairs:
        tokenized, dropped, cut = tokenize_pairs(pairs, policy.rows, max_length)
        log_unfit("held-out", dropped, cut)
        if not (rows := list(tokenized)):
            raise InputError("The evaluation data has no usable pair.")
        labels = [labels_of(row, names[0]) for row in rows]
        return cls(
            [row["prompt_ids"] for row in rows for _ in range(2)],
            [row[f"{side}_ids"] for row in rows for side in ("chosen", "rejected")],
            np.array([[own.get(name, np.nan) for name in names] for own in labels]),
            numbered([prompt_lot(row, 0) for row in rows]),
            [row.get("group") for row in rows],
        )

    def log_probs(self, policy: Policy) -> np.ndarray:
        """The log-probabilities of the chosen and the rejected reply of each pair, of shape (P, 2)."""
        return policy.log_probs(self.prompts, self.replies).reshape(-1, 2)

    def fairness(self, log_ratios: np.ndarray, beta: float, entitlements: dict[str, float], seed: int) -> Record:
        """Summarise the stakeholders' gains. `log_ratios` is the policy's `log_probs` minus the reference's."""
        present = ~np.isnan(self.labels).all(axis=0)
        unmeasured = list(compress(entitlements, ~present))
        entitlements = {name: w for (name, w), has in zip(entitlements.items(), present, strict=True) if has}
        labels, margins = self.labels[:, present], beta * (log_ratios[:, :1] - log_ratios[:, 1:])
        gains = pair_gains(torch.from_numpy(labels), torch.from_numpy(margins)).numpy()
        satisfaction = (np.sign(gains) + 1) / 2
        metrics = {
            "gain": gains,
            "accuracy": np.where(labels == 0.5, np.nan, satisfaction),
            "satisfaction": satisfaction,
        }
        weights = weights_from_labels(labels, entitlements)
        outcomes = Outcomes(metrics, self.prompt_numbers, self.groups)
        return summarise(outcomes, entitlements, weights, seed) | {"unmeasured": unmeasured}

    def perplexity(self, log_probs: np.ndarray, seed: int) -> Estimate:
        """The perplexity of the preferred replies: of each pair, the one that its stakeholders prefer on average."""
        preferred = np.arange(len(log_probs)), (np.nanmean(self.labels, axis=1) < 0.5).astype(int)
        lengths = np.array([len(reply) for reply in self.replies]).reshape(-1, 2)
        log_probs, tokens = (np.bincount(self.prompt_numbers, part[preferred]) for part in (log_probs, lengths))
        return perplexity(log_probs, tokens, seed)
