import copy
import logging
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from peft.helpers import disable_input_dtype_casting
from torch import Tensor, nn
from trl import DPOTrainer

from ..data.load import describe_counts
from ..forward import GradientProbe, Packing, enable_packing, packing_obstacle
from ..stakeholder import Stakeholder
from .dpo_config import CGAODPOConfig
from .dpo_losses import ScoredPairs, pair_losses, stand_in, trl_loss
from .labels import LABEL_COLUMNS, LABELS, LabelCollator, check_all_have_rows, count_labels, find_stakeholders
from .negotiating import NegotiatingTrainer
from .pair_meter import PairMeter, pair_gains
from .pair_metrics import held_out_metrics
from .pair_preparation import Pairs, prepare_pairs

logger = logging.getLogger(__name__)

_NOT_FOR_THE_MODEL = {LABELS, "completion_mask", "ref_chosen_logps", "ref_rejected_logps"}
# Gains are corrected on held-out pairs once per this many times as many training pairs, and at most every 10 steps.
_TRAINING_PER_HELD_OUT_PAIR, _LEAST_STEPS_BETWEEN_CORRECTIONS = 4, 10


class CGAODPOTrainer(NegotiatingTrainer, DPOTrainer):
    """DPO for several stakeholders, whose weights are renegotiated after each optimizer step.

    It takes the arguments of TRL's `DPOTrainer`. Rows are TRL's, plus either `stakeholder` (a name) or `preferences`
    (a mapping from names to the probability that `chosen` is better).

    Args:
        stakeholders: `Stakeholder`s or names. By default everyone in `train_dataset`, with equal entitlements.
    """

    loss_is_scaled_for_ga = True
    _tag_names = [*DPOTrainer._tag_names, "cgao"]

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: CGAODPOConfig | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        *trl_args: Any,
        stakeholders: Iterable[Stakeholder | str] | Mapping[str, float] | None = None,
        **trl_kwargs: Any,
    ) -> None:
        if args is None:
            args = CGAODPOConfig(f"{getattr(model, 'name_or_path', model).split('/')[-1]}-DPO")
        if not isinstance(args, CGAODPOConfig):
            raise TypeError(f"`args` must be a `CGAODPOConfig`, got {type(args).__name__}.")
        self.stakeholders = find_stakeholders(stakeholders, train_dataset, eval_dataset)
        self.dropped_rows: dict[str, dict[str, int]] = {}
        super().__init__(model, ref_model, args, data_collator, train_dataset, eval_dataset, *trl_args, **trl_kwargs)

        self.data_collator: Callable = LabelCollator(self.data_collator, self.stakeholder_names)
        self._label_rates = self._count_label_rates()
        self._meter = PairMeter(len(self.stakeholders), self._gradient_probe(), args.fp16)
        self._held_out: list[tuple[Tensor, ...]] = []
        self._start_negotiation(self._meter.width)
        logger.info("Using the %s forward pass.", "fast" if self._packs else "plain")

    def record(self) -> dict[str, Any]:
        return super().record() | {"dropped_rows": self.dropped_rows}

    def _prepare_dataset(self, dataset: Pairs, processing_class: Any, args: CGAODPOConfig, dataset_name: str) -> Pairs:
        unlimited = copy.copy(args)
        unlimited.max_length = None
        tokenize = partial(
            super()._prepare_dataset, processing_class=processing_class, args=unlimited, dataset_name=dataset_name
        )
        # The collator applies `keep_end`.
        max_length = args.max_length if args.truncation_mode == "keep_start" else None
        dataset, dropped = prepare_pairs(dataset, tokenize, max_length, self._tokenizer.bos_token_id)
        if dropped:
            self.dropped_rows[dataset_name] = dict(dropped)
            logger.warning("Dropped from the %s data: %s.", dataset_name, describe_counts(dropped))
        return dataset

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        self._signature_columns: list[str] = list(dict.fromkeys(self._signature_columns + LABEL_COLUMNS))

    def _count_label_rates(self) -> Tensor | None:
        """The fraction of the training rows that each stakeholder labelled, or None for a stream."""
        if not isinstance(self.train_dataset, Dataset):
            return None
        counts = count_labels(self.train_dataset, "train_dataset", self.stakeholder_names)
        check_all_have_rows(counts, self.stakeholder_names)
        return torch.tensor([counts[name] for name in self.stakeholder_names]).double() / len(self.train_dataset)

    def _gradient_probe(self) -> GradientProbe | None:
        if not self.args.needs_agreement or len(self.stakeholders) == 1:
            return None
        if not (probe := GradientProbe(self.model)).layers:
            raise ValueError(
                f"`weighting={self.args.weighting!r}` measures gradients in trainable linear layers, and the model has "
                "none. Use LoRA or full fine-tuning, and load an existing adapter with `is_trainable=True`."
            )
        return probe

    @cached_property
    def _packs(self) -> bool:
        """Whether the fast forward pass is on. TRL can need it before `__init__` returns, to precompute the reference."""
        if not self.args.fast_forward:
            return False
        models = [self.accelerator.unwrap_model(model) for model in (self.model, self.ref_model) if model is not None]
        if self.is_fsdp_enabled or self.is_deepspeed_enabled or self.args.torch_compile:
            obstacle = "the model is sharded or compiled"
        else:
            obstacle = next(filter(None, map(packing_obstacle, models)), "")
        if obstacle:
            logger.warning("Using TRL's plain forward pass, because %s.", obstacle)
            return False
        for model in models:
            enable_packing(model)
        return True

    def _pack(self, inputs: dict[str, Tensor]) -> Packing | None:
        if not self._packs or inputs.keys() - _NOT_FOR_THE_MODEL != {"input_ids", "attention_mask"}:
            return None
        size = len(inputs["input_ids"]) // 2
        # A sequence's last token predicts nothing.
        keep = nn.functional.pad(inputs["attention_mask"][:, 1:], (0, 1)) * inputs["attention_mask"]
        return Packing.from_padded(inputs["input_ids"], keep, [(pair, pair + size) for pair in range(size)])

    def compute_ref_log_probs(self, model: Any, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        inputs = {name: value for name, value in inputs.items() if name != LABELS}
        if (packing := self._pack(inputs)) is None:
            return super().compute_ref_log_probs(model, inputs)
        return super().compute_ref_log_probs(lambda labels, **_: model(packing=packing, labels=labels), inputs)

    def _score(self, model: Any, inputs: dict[str, Tensor]) -> tuple[Any, ScoredPairs]:
        """The policy's output, and a detached copy beside the reference's."""
        if self.precompute_ref_logps:
            reference = inputs["ref_chosen_logps"], inputs["ref_rejected_logps"]
        else:
            reference = self.compute_ref_log_probs(self.model if self.ref_model is None else self.ref_model, inputs)
        labels = inputs["input_ids"].masked_fill(inputs["completion_mask"] == 0, -100)
        if (packing := self._pack(inputs)) is not None:
            self._meter.watch_forward(lambda states: states.flatten(0, -2).split(packing.group_sizes))
            outputs = model(packing=packing, labels=labels, statistics=True)
        else:
            self._meter.watch_forward(partial(_split_padded, sequences=len(labels)))
            routing = {"output_router_logits": True} if self.aux_loss_enabled else {}
            outputs = model(**_for_the_model(inputs), **routing, labels=labels, fused_lm_head=True)
        return outputs, ScoredPairs.of(inputs, outputs, torch.cat(reference))

    def _get_num_items_in_batch(self, batch_samples: list[dict[str, Tensor]], device: torch.device) -> Tensor | None:
        """The number of pairs in the whole optimizer step, and then each stakeholder's number of labels."""
        if not batch_samples:
            return None
        counts = _count(torch.cat([batch[LABELS] for batch in batch_samples]))
        return self.accelerator.reduce(counts.to(device), "sum").cpu()

    def compute_loss(
        self, model: Any, inputs: dict[str, Tensor], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        outputs, pairs = self._score(model, inputs)
        self._log_trl_metrics(pairs)
        labels, losses = inputs[LABELS], pair_losses(self, pairs, inputs[LABELS])
        if not losses.losses.isfinite().all():
            raise FloatingPointError(f"The loss is not finite after step {self.state.global_step}.")
        gains = pair_gains(labels, pairs.margins(self.ld_alpha), self.beta)
        self._meter.count(gains)
        if not self.model.training:
            self._held_out.append(
                self.accelerator.gather_for_metrics((labels, gains, losses.by_stakeholder().to(gains)))
            )

        # DDP averages over processes what should be summed.
        processes = 1 if num_items_in_batch is None else self.accelerator.num_processes
        counts = (_count(labels) if num_items_in_batch is None else num_items_in_batch).cpu().double() / processes
        weights = self._label_weights(counts)
        log_probs = torch.cat(outputs.log_probs[:, 1 - inputs["input_ids"].size(1) :].chunk(2), dim=1)
        pull = self._meter.weighted_sum(log_probs, losses.slopes_by_stakeholder(), weights)
        # The value is the weighted mean of the step's losses, which does not jump with the mix of rows in the step.
        value = (losses.by_stakeholder() @ weights).sum() / (counts[1:] @ weights).clamp(min=1e-30)
        loss = value.to(pull) + (pull - pull.detach())
        if self.aux_loss_enabled:
            loss = loss + self.router_aux_loss_coef * outputs.aux_loss * len(labels) / counts[0].item()
        return (loss, model(**_for_the_model(inputs))) if return_outputs else loss

    def _label_weights(self, counts: Tensor) -> Tensor:
        """What one label of each stakeholder weighs: its negotiated weight over the labels that it has in a mean step."""
        if (rates := self._label_rates) is None:
            rates = torch.from_numpy(self.negotiator.state["counts"]) + counts[1:]
            rates = rates / rates.sum().clamp(min=1e-30) * counts[1:].sum() / counts[0]
        return torch.where(rates > 0, torch.from_numpy(self.negotiator.outcome.weights) / (rates * counts[0]), 0)

    def _log_trl_metrics(self, pairs: ScoredPairs) -> None:
        trl_loss(double := stand_in(self), pairs)
        self._total_train_tokens = double._total_train_tokens

    def training_step(self, model: Any, inputs: dict[str, Tensor], num_items_in_batch: Any = None) -> Tensor:
        # Under autocast, PEFT would copy each adapter's input to float32 only to have it cast back.
        autocast = self._packs and self.accelerator.native_amp
        with self._meter.micro_batch(), disable_input_dtype_casting(self.model, active=autocast):
            loss = super().training_step(model, inputs, num_items_in_batch)
        if self.accelerator.sync_gradients:
            self._renegotiate(self._meter.finish_step(self.accelerator))
            if self.state.epoch >= 1 and len(self.stakeholders) > 1:
                self._correct_gains(model)
        return loss

    def _correct_gains(self, model: Any) -> None:
        """Pairs that were already trained on overstate the gains, so measure those on held-out pairs now and then."""
        datasets = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        if not (datasets := [dataset for dataset in datasets if isinstance(dataset, Dataset)]):
            warnings.warn("Pairs repeat: without an `eval_dataset`, gains include what was memorised.", stacklevel=1)
            return
        steps = _TRAINING_PER_HELD_OUT_PAIR * sum(map(len, datasets)) / self.get_total_train_batch_size(self.args)
        if self.state.global_step % max(_LEAST_STEPS_BETWEEN_CORRECTIONS, math.ceil(steps)):
            return
        model.eval()
        gains = []
        with torch.no_grad():
            for inputs in (batch for dataset in datasets for batch in self.get_eval_dataloader(dataset)):
                margins = self._score(model, inputs)[1].margins(self.ld_alpha)
                gains.append(self.accelerator.gather_for_metrics(pair_gains(inputs[LABELS], margins, self.beta)))
        model.train()
        self.negotiator.correct_gains(torch.cat(gains).nanmean(dim=0).cpu().double().numpy())

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        self._held_out = []
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        metrics = held_out_metrics(self.stakeholder_names, *map(torch.cat, zip(*self._held_out, strict=True)))
        # By entitlement, not by the moving weights, so that evaluations can be compared.
        if present := {
            s.name: s.entitlement for s in self.stakeholders if s.entitlement and f"cgao/gain/{s.name}" in metrics
        }:
            metrics["loss"] = float(
                np.average([metrics[f"cgao/loss/{name}"] for name in present], weights=[*present.values()])
            )
            metrics["cgao/worst_gain"] = min(metrics[f"cgao/gain/{name}"] for name in present)
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in metrics.items()})
        return output


def _for_the_model(inputs: dict[str, Tensor]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name not in _NOT_FOR_THE_MODEL} | {"use_cache": False}


def _count(labels: Tensor) -> Tensor:
    return nn.functional.pad(~labels.isnan(), (1, 0), value=True).sum(dim=0)


def _split_padded(states: Tensor, sequences: int) -> Sequence[Tensor]:
    """Each pair's tokens, from states (2B, T, features) with the chosen replies first."""
    if states.dim() != 3 or len(states) != sequences:
        return []
    return torch.cat(states.chunk(2), dim=1).unbind()
