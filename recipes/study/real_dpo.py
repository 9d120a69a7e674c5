"""DPO on real preferences: by the real trainer, and to first order in the adapter, which is far cheaper."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from contest import Contest
from learners import Adam, Weighting, dpo
from linearisation import dpo_trainer, pairs_of
from numpy.typing import ArrayLike
from store import Store

from trl_cgao import CGAODPOTrainer
from trl_cgao.evaluation.pairs import weights_from_labels
from trl_cgao.forward import SKETCH_WIDTH
from trl_cgao.records import Record
from trl_cgao.trainers.dpo.losses import pair_gains

# The corpus, and the part of a stakeholder's training pairs that is used, if not all.
SETTINGS = {"three": ("assistant", {}), "fifth": ("assistant", {"harmless": 0.2}), "helpsteer": ("helpsteer", {})}
_BETA, _BATCH = 0.1, 16
_VALIDATION_FRACTION = 0.25
_MOST_PAIRS_FOR_THE_TRAINER = 1200
_RESAMPLES = 200
_KL_BUDGET = 1


class RealPairs(Contest):
    """One seed of a setting. It draws the validation prompts and the order of the pairs. The test prompts are fixed."""

    learner, width = "DPO", SKETCH_WIDTH

    def __init__(self, setting: str, seed: int, store: Store) -> None:
        corpus, kept = SETTINGS[setting]
        self.pairs = pairs = pairs_of(corpus, store)
        self.setting, self.seed, self._store, rng = setting, seed, store, np.random.default_rng(seed)
        self._prompts = np.unique(pairs.prompts, return_inverse=True)[1]
        validates = (rng.random(self._prompts.max() + 1) < _VALIDATION_FRACTION)[self._prompts] & ~pairs.is_test
        self._held_out = {"validation": np.flatnonzero(validates), "test": np.flatnonzero(pairs.is_test)}
        order = rng.permutation(np.flatnonzero(~validates & ~pairs.is_test))
        chances = np.where(np.isnan(pairs.labels), 0, [kept.get(name, 1) for name in pairs.names]).max(axis=1)
        is_used = rng.random(len(chances)) < chances
        self._train, self._fewer = (rows[is_used[rows]] for rows in (order, order[:_MOST_PAIRS_FOR_THE_TRAINER]))
        self.sizes = (~np.isnan(pairs.labels[self._train])).mean(axis=0)
        self.sound = np.ones(len(pairs.names), dtype=bool)

    def train(self, weighting: Weighting) -> np.ndarray:
        """The linearised model's parameters."""
        batches = np.array_split(self._train, len(self._train) // _BATCH)
        gradients = ((_BETA * self.pairs.gradients[rows], self.pairs.labels[rows]) for rows in batches)
        return dpo(gradients, self.sizes, weighting, Adam(4e-3))

    def measure(self, trained: np.ndarray, split: str) -> Record:
        return self.figures(_BETA * self.pairs.gradients[self._held_out[split]] @ trained.astype(np.float32), split)

    def shares(self, trained: np.ndarray) -> np.ndarray:
        return self.measure(trained, "validation")["matched"][0] / _attainable_on_validation(self.setting, self._store)

    def run_trainer(self, **options: Any) -> Record:
        """Like the other runs, it gives the `margins` of the test pairs."""
        trainer = self._trainer(self._fewer, dict.fromkeys(self.pairs.names, 1.0), **options)
        trainer.train()
        return self._test(trainer)

    def run_trainer_alone(self, name: str) -> Record:
        """On its own rows of the whole run, in about as many steps."""
        labelled = ~np.isnan(self.pairs.labels[:, self.pairs.names.index(name)])
        train = self._fewer[labelled[self._fewer]]
        claims = {own: float(own == name) for own in self.pairs.names if self.setting == "helpsteer" or own == name}
        batch = round(_BATCH * len(train) / len(self._fewer))
        trainer = self._trainer(train, claims, weighting="fixed", per_device_train_batch_size=batch)
        trainer.train()
        trainer.model.save_pretrained(self._adapter(name))
        return self._test(trainer)

    def run_soup(self) -> Record:
        """PEFT's exact mean of the adapters from `run_trainer_alone`."""
        names = self.pairs.names
        trainer = self._trainer(self._fewer, dict.fromkeys(names, 1.0))
        for name in names:
            trainer.model.load_adapter(self._adapter(name), name)
        trainer.model.add_weighted_adapter(names, [1 / len(names)] * len(names), "soup", combination_type="cat")
        trainer.model.set_adapter("soup")
        return self._test(trainer)

    def _adapter(self, name: str) -> Path:
        return self._store.folder / "dpo" / self.setting / f"{name}-{self.seed}"

    def _trainer(self, rows: np.ndarray, claims: dict[str, float], **options: Any) -> CGAODPOTrainer:
        options = {"learning_rate": 2e-3, "beta": _BETA, "seed": self.seed} | options
        trainer = dpo_trainer(self.pairs.rows.select(rows), claims, self.pairs.trunk, **options)
        trainer.reference_cache = self.pairs.reference
        return trainer

    def _test(self, trainer: CGAODPOTrainer) -> Record:
        rows = self._held_out["test"]
        # Only the margins are needed, and those of all pairs, whoever labelled them.
        unlabelled = self.pairs.rows.select(rows).select_columns(["prompt", "chosen", "rejected"])
        trainer.evaluate(unlabelled.add_column("stakeholder", [trainer.stakeholder_names[0]] * len(rows)))
        margins = torch.cat([batch.margins[:, 0] for batch in trainer.held_out_batches]).numpy()
        return {"margins": margins.astype(float).round(5)}

    def figures(self, margins: ArrayLike, split: str = "test") -> Record:
        rows, margins = self._held_out[split], np.asarray(margins)
        labels = self.pairs.labels[rows]
        # For two draws from the reference, the mean squared margin is 4β² times the KL, to second order.
        kl = float(np.mean(margins**2)) / (4 * _BETA**2)
        known = ~np.isnan(labels)
        weights = np.array(list(weights_from_labels(labels, dict.fromkeys(self.pairs.names, 1.0)).values()))
        # The same resamples of the prompts serve every run, so that differences between runs are paired.
        counts = np.random.default_rng(0).poisson(size=(_RESAMPLES, self._prompts.max() + 1))[:, self._prompts[rows]]
        counts = np.vstack([np.ones(len(rows)), counts])
        gains, matched = (
            pair_gains(torch.from_numpy(labels), torch.from_numpy(scale * margins)[:, None]).numpy()
            for scale in (1, (_KL_BUDGET / kl) ** 0.5)
        )
        return {
            "gains": (counts @ np.nan_to_num(gains) / (counts @ known)).round(6),
            "matched": (counts @ np.nan_to_num(matched) / (counts @ known)).round(6),
            "kl": kl,
            "alignment_score": float(weights @ np.nanmean((np.sign(gains) + 1) / 2, axis=0)),
        }


@cache
def _attainable_on_validation(setting: str, store: Store) -> np.ndarray:
    """One seed's validation pairs are too few for a denominator, and even eight can leave one near 0."""
    gains = np.mean([RealPairs(setting, seed, store).attainable("validation")["matched"][0] for seed in range(8)], 0)
    return np.maximum(gains, gains.max() / 4)
