from statistics import fmean
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from datasets import Dataset, IterableDataset
from torch import Tensor

from ...checks import InputError
from ...data.load import describe_counts
from ...data.rows import LABEL_COLUMNS
from ...data.splits import prompt_hash
from ...data.tokens import RowTokenizer
from ...forward import Packing
from ..base import StakeholderTrainer
from .labels import LABELS, PROMPT_HASH, LabelCollator, check_all_have_rows, count_labels
from .preparation import Pairs, tokenize_pairs


class PairTrainer(StakeholderTrainer):
    """Training on labelled pairs, in which a stakeholder counts by its weight and not by its number of rows."""

    loss_is_scaled_for_ga = True
    data_collator: Any
    _signature_columns: list[str]

    def _start_on_pairs(self) -> None:
        """To be called after TRL's `__init__`."""
        self.data_collator = LabelCollator(self.data_collator, self.stakeholder_names)
        self._held_out: list[dict[str, Tensor]] = []
        # The number of rows and then each stakeholder's labels: in the whole data set, or in a stream so far.
        self._label_totals = np.zeros(1 + len(self.stakeholders))
        if isinstance(self.train_dataset, Dataset):
            counts = count_labels(self.train_dataset, "train_dataset", self.stakeholder_names)
            check_all_have_rows(counts, self.stakeholder_names)
            self._label_totals += [len(self.train_dataset), *(counts[name] for name in self.stakeholder_names)]

    def _reorder(self, order: list[int]) -> None:
        super()._reorder(order)
        self.data_collator.names = self.stakeholder_names
        self._label_totals[1:] = self._label_totals[1:][order]

    def _tokenize_pairs(
        self, dataset: Pairs, dataset_name: str, tokenizer: RowTokenizer, max_length: int | None, **options: Any
    ) -> Pairs:
        pairs, dropped, cut = tokenize_pairs(dataset, tokenizer, max_length, **options)
        self._note_unfit_rows(dataset_name, dropped, cut)
        if dataset_name == "train":
            if isinstance(pairs, Dataset) and not len(pairs):
                raise InputError(f"`train_dataset` has no usable row: dropped {describe_counts(dropped)}.")
            self.row_format = tokenizer.format_of(pairs)
            if isinstance(pairs, IterableDataset) and "prompt" in next(iter(pairs), {}):
                pairs = pairs.map(lambda row: {PROMPT_HASH: prompt_hash(row)})
        return pairs

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        self._signature_columns = list(dict.fromkeys([*self._signature_columns, *LABEL_COLUMNS, PROMPT_HASH]))

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        if PROMPT_HASH in inputs:
            inputs = dict(inputs)
            self.seen_prompts.trained.update(gather_object(inputs.pop(PROMPT_HASH).tolist()))
        return super()._prepare_inputs(inputs)

    @staticmethod
    def _pack_pairs(input_ids: Tensor, keep: Tensor) -> Packing:
        size = len(input_ids) // 2
        return Packing.from_padded(input_ids, keep, [(pair, pair + size) for pair in range(size)])

    def _get_num_items_in_batch(self, batch_samples: list[dict[str, Tensor]], device: torch.device) -> Tensor | None:
        """The number of pairs in the whole optimizer step, and then each stakeholder's number of labels."""
        if not batch_samples:
            return None
        counts = _count(torch.cat([batch[LABELS] for batch in batch_samples]))
        counts = self.accelerator.reduce(counts.to(device), "sum").cpu().double()
        if not isinstance(self.train_dataset, Dataset):
            self._label_totals += counts.numpy()
        # DDP averages over processes what should be summed.
        return counts / self.accelerator.num_processes

    def _weigh(
        self, weights: np.ndarray, labels: Tensor, losses: Tensor, counts: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """What one label of each stakeholder weighs in the gradient, and this batch's part of the loss to report.

        A label weighs its stakeholder's weight over the number of labels that it has in an average step. Dividing by
        its number in this step would slight a stakeholder that is often absent. The reported loss is the step's
        weighted mean, which does not jump with the mix of rows.

        Args:
            weights: (n,) the stakeholders' weights.
            labels: (B, n)
            losses: (B, n), 0 where there is no label.
            counts: What `_get_num_items_in_batch` gave for this step, or None outside of training.
        """
        counts = _count(labels).cpu().double() if counts is None else counts
        totals = torch.from_numpy(self._label_totals) if self._label_totals[0] else counts
        expected = counts[0] * totals[1:] / totals[0]
        per_label = torch.where(expected > 0, torch.from_numpy(weights) / expected, 0)
        value = (losses.detach().cpu().double() @ per_label).sum() / (counts[1:] @ per_label).clamp(min=1e-30)
        # Evaluation comes through here too, and not through `training_step`.
        if not value.isfinite():
            raise FloatingPointError(f"The loss is not finite after step {self.state.global_step}.")
        return per_label, value

    def _keep_for_evaluation(self, labels: Tensor, **more: Tensor) -> None:
        """The arguments of `_held_out_metrics`, each (B, n) or (B, 1)."""
        batch = {name: value.detach().to(labels).expand_as(labels).contiguous() for name, value in more.items()}
        self._held_out.append(self.accelerator.gather_for_metrics(batch | {"labels": labels}))

    def _held_out_metrics(self, labels: Tensor, margins: Tensor, losses: Tensor, **_: Tensor) -> dict[str, float]:
        """One stakeholder's metrics, from its pairs. σ(margin) is the model's probability that `chosen` is better."""
        metrics: dict[str, float] = {
            "loss": losses.mean().item(),
            "pairs": len(labels),
            "ties": int((labels == 0.5).sum()),
        }
        if (decided := labels != 0.5).any():
            # A margin of exactly 0, as before training, is half right.
            metrics["accuracy"] = (torch.sign((labels - 0.5) * margins)[decided].mean().item() + 1) / 2
        return metrics

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        self._held_out = []
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        if not self._held_out:
            raise ValueError("The evaluation data has no usable pair.")
        pairs = {key: torch.cat([batch[key] for batch in self._held_out]).cpu().double() for key in self._held_out[0]}
        results = {}
        for i, stakeholder in enumerate(self.stakeholders):
            if (labelled := ~pairs["labels"][:, i].isnan()).any():
                results[stakeholder.name] = self._held_out_metrics(**{k: v[labelled, i] for k, v in pairs.items()})
        output.metrics.update(self._held_out_summary(results, metric_key_prefix))
        # By entitlement, not by the moving weights, so that evaluations can be compared.
        if entitled := [s for s in self.stakeholders if s.entitlement and s.name in results]:
            losses = [results[stakeholder.name]["loss"] for stakeholder in entitled]
            output.metrics[f"{metric_key_prefix}_loss"] = fmean(losses, [s.entitlement for s in entitled])
        return output


def _count(labels: Tensor) -> Tensor:
    return torch.nn.functional.pad(~labels.isnan(), (1, 0), value=True).sum(dim=0)
