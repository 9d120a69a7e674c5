"""What DPO does with pairs that it does not train on: it keeps the running gains honest, and checks the result."""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from accelerate.utils import is_peft_model
from datasets import Dataset
from torch import Tensor

from ...data.rows import labels_of
from ...data.seen_prompts import without_prompts
from ...data.splits import label_rows, split_pairs, warn_of_too_few
from ...intervals import FEWEST_PROMPTS
from ...records import Record
from ...temporary import temporarily
from ..held_out import gain_metrics, prompts_in
from ..pairs.batches import LabelCounts, by_pair, prompt_codes
from ..pairs.labels import LABELS, count_labels
from .correction import Evidence, correct
from .losses import pair_gains

if TYPE_CHECKING:
    from .trainer import CGAODPOTrainer

logger = logging.getLogger(__name__)

_FRACTION_TO_SET_ASIDE = 0.1
# Checking the gains costs about a tenth of the training time with this many training pairs to each validation pair.
_TRAINING_PER_VALIDATION_PAIR = 4
_LEAST_STEPS_BETWEEN_CHECKS = 10
_PAIRS_IN_A_DIRECTION = 192
_SET_ASIDE = (
    "Pairs will repeat, so %d of %d are set aside to measure gains. To train on all, give an `eval_dataset` with other "
    "prompts, and not as a stream."
)
_NO_VALIDATION = (
    "Pairs repeat and none could be set aside, so the gains include what was memorised. Give an `eval_dataset`."
)


class Measured(NamedTuple):
    """P validation pairs: their `labels` (P, n), `margins` (P,), and numbers that are equal for equal `prompts`."""

    labels: np.ndarray
    margins: np.ndarray
    prompts: np.ndarray

    @property
    def gains(self) -> np.ndarray:
        """(P, n) with NaN for no opinion."""
        return pair_gains(torch.from_numpy(self.labels), torch.from_numpy(self.margins)[:, None]).numpy()


def _without(datasets: list[Dataset], prompts: set[int]) -> list[Dataset]:
    return [rest for dataset in datasets if len(rest := without_prompts(dataset, prompts))]


class Validation:
    """The validation pairs of one call of `train`. They are those of `eval_dataset` whose prompts are not trained on.

    Attributes:
        datasets: The pairs, or an empty list.
        trains_again: Whether an earlier call of `train` has trained on some of the training pairs.
    """

    def __init__(self, trainer: CGAODPOTrainer) -> None:
        self._trainer = trainer
        self.datasets: list[Dataset] = []
        self.trains_again = self._are_set_aside = False

    @property
    def are_pairs_new(self) -> bool:
        """Whether the present step's pairs are trained on for the first time."""
        return self._trainer.state.epoch < 1 and not self.trains_again

    @contextmanager
    def choosing_pairs(self, is_resuming: bool) -> Iterator[None]:
        """Around training. If it needs validation pairs and has none, some training pairs are set aside."""
        trainer, prompts = self._trainer, prompts_in(self._trainer.train_dataset)
        if trainer.state.global_step and not is_resuming and prompts & trainer.seen_prompts.trained:
            self.trains_again = trainer.record_extras["trained_again"] = True
        named = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else {"": trainer.eval_dataset}
        given = [own for name, own in named.items() if name != "test" and isinstance(own, Dataset)]
        self.datasets = _without(given, prompts) if len(trainer.stakeholders) > 1 else []
        # A checkpoint of 0.3.0 does not say which prompts it was trained on, and set none aside.
        knows_unseen = not is_resuming or bool(trainer.seen_prompts.trained)
        sets_aside = self._steers and not self.datasets and self._pairs_will_repeat() and knows_unseen
        replaced = self._set_aside() if sets_aside else {}
        self._are_set_aside = bool(replaced)
        if self._steers and self.datasets:
            trainer.seen_prompts.validated |= prompts_in(dict(enumerate(self.datasets)))
        with temporarily(trainer, **replaced):
            yield

    def announce(self) -> None:
        """Tell the user if training pairs were set aside."""
        if self._are_set_aside:
            (pairs,) = self.datasets
            logger.warning(_SET_ASIDE, len(pairs), len(pairs) + len(self._trainer.train_dataset))
            warn_of_too_few(pairs, self._trainer.stakeholder_names, "the pairs set aside")

    def check_running_gains(self) -> None:
        """Once pairs repeat, their gains include what was memorised. So the validation pairs are measured at times."""
        trainer, state = self._trainer, self._trainer.state
        if self.are_pairs_new:
            return
        if not self.datasets:
            if self._steers:
                warnings.warn(_NO_VALIDATION, stacklevel=1)
            return
        pairs_in_a_step = trainer.get_total_train_batch_size(trainer.args)
        steps = math.ceil(_TRAINING_PER_VALIDATION_PAIR * sum(map(len, self.datasets)) / pairs_in_a_step)
        if state.global_step % max(_LEAST_STEPS_BETWEEN_CHECKS, steps) == 0 or state.global_step + 1 == state.max_steps:
            trainer.negotiator.shift_gains_to(np.ma.masked_invalid(self._measure().gains).mean(axis=0).filled(np.nan))

    def finish(self) -> Record:
        """Measure the trained model, and correct it if need be. Returns entries for the run's record."""
        # Only now is it known which prompts a stream held.
        if not isinstance(self._trainer.train_dataset, Dataset):
            self.datasets = _without(self.datasets, self._trainer.seen_prompts.trained)
        if not (self._steers and self.datasets):
            return {}
        measured, entries = self._measure(), {}
        if self._trainer.args.corrects_at_end:
            entries["correction"], measured = self._correct(measured)
        return entries | {"validation": self._gain_metrics(measured)}

    @property
    def _steers(self) -> bool:
        """Whether the gains decide the weights."""
        stakeholders = self._trainer.stakeholders
        follows_gains = (
            self._trainer.args.weighting_rule.needs_gains and sum(s.entitlement > 0 for s in stakeholders) > 1
        )
        return follows_gains or (len(stakeholders) > 1 and any(s.min_gain is not None for s in stakeholders))

    def _pairs_will_repeat(self) -> bool:
        trainer, args = self._trainer, self._trainer.args
        if not isinstance(trainer.train_dataset, Dataset):
            return False
        steps_in_epoch = math.ceil(len(trainer.train_dataset) / trainer.get_total_train_batch_size(args))
        return args.max_steps > steps_in_epoch if args.max_steps > 0 else args.num_train_epochs > 1

    def _set_aside(self) -> dict:
        """Take validation pairs from the training data. Returns the trainer's attributes for training on the rest."""
        trainer, names = self._trainer, self._trainer.stakeholder_names
        # A resumed run, or an earlier stage, may have trained on them.
        candidates = split_pairs(trainer.train_dataset, _FRACTION_TO_SET_ASIDE, test=0)["validation"]
        validation = without_prompts(candidates, trainer.seen_prompts.trained)
        rest = without_prompts(trainer.train_dataset, prompts_in(validation))
        if (
            len(prompts_in(validation)) < FEWEST_PROMPTS
            or set(names) - count_labels(rest, "train_dataset", names).keys()
        ):
            return {}
        self.datasets = [validation]
        # Checkpoints know the data as it was given.
        trainer.all_settings()
        return {"train_dataset": rest, "label_counts": LabelCounts(rest, names)}

    @torch.no_grad()
    def _measure(self) -> Measured:
        trainer, parts = self._trainer, []
        model, was_training = trainer.model_wrapped, trainer.model.training
        model.eval()
        for inputs in (batch for dataset in self.datasets for batch in trainer.get_eval_dataloader(dataset)):
            margins = trainer.score_pairs(model, inputs)[1].margins(trainer.beta, trainer.ld_alpha)[:, 0]
            own = [inputs[LABELS], margins.to(inputs[LABELS]), prompt_codes(inputs)[:, 0]]
            parts.append(trainer.accelerator.gather_for_metrics(own))
        model.train(was_training)
        return Measured(*(torch.cat(part).cpu().double().numpy() for part in zip(*parts, strict=True)))

    def _gain_metrics(self, measured: Measured) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name, gains in zip(self._trainer.stakeholder_names, measured.gains.T, strict=True):
            if (known := ~np.isnan(gains)).any():
                own = gain_metrics(gains[known], measured.prompts[known])
                metrics |= {f"{metric}/{name}": value for metric, value in own.items()}
        return metrics

    def _correct(self, measured: Measured) -> tuple[Record, Measured]:
        trainer, negotiator = self._trainer, self._trainer.negotiator
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or not is_peft_model(trainer.model):
            return {"outcome": "unsupported"}, measured
        prompts = np.array([len(set(measured.prompts[~np.isnan(own)])) for own in measured.labels.T])
        is_entitled = (negotiator.entitlements > 0) & ~negotiator.null_players
        protected = np.flatnonzero((is_entitled | ~np.isnan(negotiator.min_gains)) & (prompts > 1))
        if prompts[protected].max(initial=0) < FEWEST_PROMPTS:
            return {"outcome": "too_few_prompts"}, measured
        # The running gains describe the last weights only in a run that is much longer than their memory.
        is_long = trainer.state.global_step * (1 - trainer.args.decay) >= 2
        are_evidence = is_long and trainer.has_honest_running_gains and not trainer.args.load_best_model_at_end
        by_stakeholder = negotiator.gains, negotiator.state["counts"] * are_evidence, negotiator.min_gains, is_entitled
        evidence = Evidence(
            measured.labels[:, protected],
            measured.prompts,
            measured.margins,
            *(own[protected] for own in (*by_stakeholder, prompts)),
        )
        if (worst_off := evidence.worst_off()) is None:
            return {"outcome": "not_needed"}, measured
        weights = [weight for weight in trainer.model.parameters() if weight.requires_grad]
        margins = correct(
            weights,
            evidence,
            lambda index: self._gradient(protected.item(index), weights),
            lambda: self._measure().margins,
        )
        record: Record = {"outcome": "not_found", "worst_off": trainer.stakeholder_names[protected[worst_off]]}
        if margins is None:
            return record, measured
        size = float(np.linalg.norm(margins - measured.margins) / np.linalg.norm(measured.margins))
        record |= {"outcome": "moved", "size": size, "before": self._gain_metrics(measured)}
        return record, measured._replace(margins=margins)

    def _gradient(self, stakeholder: int, weights: list[Tensor]) -> list[Tensor]:
        """The gradient of the mean margin of the replies that a stakeholder prefers, on some of its training pairs.

        That of its loss would vanish on pairs that the model has memorised.
        """
        trainer, names = self._trainer, self._trainer.stakeholder_names
        pairs = trainer.train_dataset
        if not isinstance(pairs, Dataset):
            pairs = Dataset.from_list(list(pairs.take(_PAIRS_IN_A_DIRECTION * len(names))))
        labels = (labels_of(row).get(names[stakeholder], 0.5) for row in label_rows(pairs))
        own = [row for row, label in enumerate(labels) if label != 0.5]
        rows = np.random.default_rng(trainer.args.seed).permutation(own)[:_PAIRS_IN_A_DIRECTION]
        # As in a training step, so that it needs no more memory.
        with temporarily(trainer.args, per_device_eval_batch_size=trainer.args.per_device_train_batch_size):
            batches = trainer.get_eval_dataloader(pairs.select(rows)) if len(rows) else []
        was_training = trainer.model.training
        trainer.model.train().zero_grad()
        for inputs in batches:
            log_probs = by_pair(trainer.score_pairs(trainer.model, inputs)[0].log_probs, inputs).sum(dim=2)
            votes = (2 * inputs[LABELS][:, stakeholder] - 1).to(log_probs)
            (trainer.beta * votes @ (log_probs[:, 0] - log_probs[:, 1])).backward()
        sums = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
        trainer.model.train(was_training).zero_grad()
        return [part / max(1, len(rows)) for part in trainer.accelerator.reduce(sums, "sum")]
