import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from trl import DPOTrainer

from ...data.tokens import RowTokenizer
from ...forward import GradientProbe, Packing, all_but_last, is_seq2seq, task_of
from ...negotiation import GradientNegotiator
from ...stakeholder import Stakeholders
from ..adapters import loading_options, starting_point
from ..careful import prompts_in
from ..distributed import like_the_policys_pass
from ..negotiating import NegotiatingTrainer
from ..pairs.labels import LABELS, find_stakeholders
from ..pairs.preparation import Pairs
from ..pairs.trainer import PairTrainer
from .config import CGAODPOConfig
from .losses import ScoredPairs, log_trl_metrics, pair_losses
from .meter import PairMeter, pair_gains
from .reference_cache import ReferenceCache

_NOT_FOR_THE_MODEL = {LABELS, "completion_mask", "ref_chosen_logps", "ref_rejected_logps"}
# Correcting the gains costs about a tenth of the training time with this many training pairs to each held-out one.
_TRAINING_PER_HELD_OUT_PAIR = 4
_LEAST_STEPS_BETWEEN_CORRECTIONS = 10
_PRIME = 2**24 - 3


class CGAODPOTrainer(NegotiatingTrainer, PairTrainer, DPOTrainer):
    """DPO for several stakeholders, whose weights are renegotiated after each optimizer step.

    It takes the arguments of TRL's `DPOTrainer`. Rows are TRL's, plus either `stakeholder` (a name) or `preferences`
    (a mapping from names to the probability that `chosen` is better).

    Args:
        stakeholders: `Stakeholder`s or names. By default everyone in `train_dataset`, with equal entitlements.
    """

    _config_class = CGAODPOConfig
    _tag_names = [*DPOTrainer._tag_names, "cgao"]

    def __init__(
        self,
        model: Any,
        ref_model: Any = None,
        args: CGAODPOConfig | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *trl_args: Any,
        stakeholders: Stakeholders | None = None,
        **trl_kwargs: Any,
    ) -> None:
        args = self._checked_config(args, model)
        self.stakeholders = find_stakeholders(stakeholders, train_dataset, eval_dataset)
        if beyond := [s.name for s in self.stakeholders if s.min_gain is not None and s.min_gain >= 1]:
            raise ValueError(f"The `min_gain` of {beyond[0]!r} cannot be met: gains in DPO are below 1.")
        start = starting_point(model, processing_class, args, trl_kwargs)
        model, processing_class, args, _ = start
        is_named = isinstance(model, str)
        self._is_seq2seq = task_of(model, **loading_options(args)) == "SEQ_2_SEQ_LM" if is_named else is_seq2seq(model)
        if self._is_seq2seq and args.truncation_mode == "keep_end":
            raise ValueError("`keep_end` could leave an encoder-decoder model without a prompt. Use `keep_start`.")
        super().__init__(
            model,
            ref_model,
            args,
            data_collator,
            train_dataset,
            eval_dataset,
            processing_class,
            *trl_args,
            **trl_kwargs,
        )
        self._start_from(start, is_own_reference=self.ref_model is None)
        self._start_on_pairs()
        self.reference_cache = ReferenceCache(self.ld_alpha)
        self.record_extras["beta"] = self.beta
        if args.loss_type == ["sigmoid"] and ref_model is None and not args.use_weighting:
            self.record_extras["starting_loss"] = math.log(2)
        self._meter = PairMeter(
            len(self.stakeholders), self._gradient_probe(), self.accelerator.mixed_precision == "fp16"
        )
        self.negotiator = GradientNegotiator(width=self._meter.width, **self._negotiator_arguments())
        self._finish_set_up()

    def _prepare_dataset(self, dataset: Pairs, processing_class: Any, args: CGAODPOConfig, dataset_name: str) -> Pairs:
        tokenizer = RowTokenizer(processing_class, args.style, is_seq2seq=self._is_seq2seq)
        options = {"keep_end": args.truncation_mode == "keep_end", "processes": args.dataset_num_proc}
        return self._tokenize_pairs(dataset, dataset_name, tokenizer, args.max_length, **options)

    def _gradient_probe(self) -> GradientProbe | None:
        if not self.args.needs_agreement or len(self.stakeholders) == 1:
            return None
        if not (probe := GradientProbe(self.model)).layers:
            raise ValueError(
                f"`weighting={self.args.weighting!r}` measures gradients in trainable linear layers, and the model has "
                "none. Use LoRA or full fine-tuning, and load an existing adapter with `is_trainable=True`."
            )
        return probe

    def _pack(self, inputs: dict[str, Tensor]) -> Packing | None:
        if not self.packs or not _is_text(inputs):
            return None
        return self._pack_pairs(inputs["input_ids"], all_but_last(inputs["attention_mask"]))

    def compute_ref_log_probs(self, model: Any, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        inputs = {name: value for name, value in inputs.items() if name != LABELS}
        packing = self._pack(inputs)
        forward = model if packing is None else lambda labels, **_: model(packing=packing, labels=labels)
        return super().compute_ref_log_probs(like_the_policys_pass(forward, model), inputs)

    def _caches_reference(self, inputs: dict[str, Tensor]) -> bool:
        # A stream has no end, and all processes must run a sharded model together.
        is_fixed = self.args.disable_dropout and not self.args.sync_ref_model
        return is_fixed and isinstance(self.train_dataset, Dataset) and not self.is_sharded and _is_text(inputs)

    def _score(self, model: Any, inputs: dict[str, Tensor]) -> tuple[Any, ScoredPairs]:
        """The policy's output, and a detached copy beside the reference's."""
        if self.precompute_ref_logps:
            reference = inputs["ref_chosen_logps"], inputs["ref_rejected_logps"]
        else:
            compute = partial(
                self.compute_ref_log_probs, self.model if self.ref_model is None else self.ref_model, inputs
            )
            reference = self.reference_cache.log_probs(inputs, compute) if self._caches_reference(inputs) else compute()
        labels = inputs["input_ids"].masked_fill(inputs["completion_mask"] == 0, -100)
        if (packing := self._pack(inputs)) is not None:
            self._meter.watch_forward(packing.by_group)
            outputs = model(packing=packing, labels=labels, statistics=True)
        else:
            self._meter.watch_forward(partial(_split_padded, sequences=len(labels)))
            routing = {"output_router_logits": True} if self.aux_loss_enabled else {}
            outputs = model(**_for_the_model(inputs), **routing, labels=labels, fused_lm_head=True)
        return outputs, ScoredPairs.of(inputs, outputs, torch.cat(reference))

    def compute_loss(
        self, model: Any, inputs: dict[str, Tensor], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        outputs, pairs = self._score(model, inputs)
        log_trl_metrics(self, pairs)
        labels, margins = inputs[LABELS], self.beta * pairs.margins(self.ld_alpha)[:, None]
        losses, slopes = pair_losses(self, pairs, labels, one_by_one=not self.model.training)
        self._meter.count(labels, margins)
        if not self.model.training:
            self._keep_for_evaluation(labels, margins=margins, losses=losses, prompts=_prompt_codes(inputs))

        per_label, value = self._weigh(self.negotiator.weights, labels, losses, num_items_in_batch)
        log_probs = torch.cat(outputs.log_probs[:, 1 - inputs["input_ids"].size(1) :].chunk(2), dim=1)
        pull = self._meter.weighted_sum(log_probs, slopes, per_label)
        loss = value.to(pull) + (pull - pull.detach())
        if self.aux_loss_enabled:
            part_of_step = 1 if num_items_in_batch is None else len(labels) / num_items_in_batch[0].item()
            loss = loss + self.router_aux_loss_coef * outputs.aux_loss * part_of_step
            self._metrics["train" if self.model.training else "eval"]["aux_loss"].append(outputs.aux_loss.item())
        return (loss, model(**_for_the_model(inputs))) if return_outputs else loss

    def training_step(self, model: Any, inputs: dict[str, Tensor], num_items_in_batch: Any = None) -> Tensor:
        with self._meter.micro_batch():
            loss = super().training_step(model, inputs, num_items_in_batch)
        if self.accelerator.sync_gradients:
            self._renegotiate(self._meter.finish_step(self.accelerator, first_epoch=self.state.epoch < 1))
            self.reference_cache.share()
            if self.state.epoch >= 1 and len(self.stakeholders) > 1:
                self._correct_gains(model)
        return loss

    def _correct_gains(self, model: Any) -> None:
        """Pairs that were already trained on overstate the gains, so measure those on held-out pairs now and then."""
        datasets = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        if not (datasets := [dataset for dataset in datasets if isinstance(dataset, Dataset) and len(dataset)]):
            warnings.warn("Pairs repeat: without an `eval_dataset`, gains include what was memorised.", stacklevel=1)
            return
        steps = _TRAINING_PER_HELD_OUT_PAIR * sum(map(len, datasets)) / self.get_total_train_batch_size(self.args)
        if self.state.global_step % max(_LEAST_STEPS_BETWEEN_CORRECTIONS, math.ceil(steps)):
            return
        self.seen_prompts.validated |= prompts_in(self.eval_dataset)
        model.eval()
        gains = []
        with torch.no_grad():
            for inputs in (batch for dataset in datasets for batch in self.get_eval_dataloader(dataset)):
                margins = self.beta * self._score(model, inputs)[1].margins(self.ld_alpha)[:, None]
                gains.append(self.accelerator.gather_for_metrics(pair_gains(inputs[LABELS], margins)))
        model.train()
        self.negotiator.correct_gains(torch.cat(gains).nanmean(dim=0).cpu().double().numpy())

    def _held_out_metrics(self, labels: Tensor, margins: Tensor, losses: Tensor, **more: Tensor) -> dict[str, float]:
        gains = self._gain_metrics(pair_gains(labels, margins).numpy(), more["prompts"].numpy())
        return super()._held_out_metrics(labels, margins, losses) | gains

    def _resumable_state(self) -> dict[str, np.ndarray]:
        return super()._resumable_state() | {"tastes": self._meter.tastes.numpy()} | self.reference_cache.state()

    def _resume(self, state: dict[str, np.ndarray]) -> None:
        super()._resume(state)
        self._meter.restart(torch.from_numpy(state["tastes"]))
        self.reference_cache.restore(state)


def _prompt_codes(inputs: dict[str, Tensor]) -> Tensor:
    """(B, 1) numbers that are equal for equal prompts, and small enough for float32."""
    ids, in_prompt = inputs["input_ids"], inputs["attention_mask"] * (1 - inputs["completion_mask"])
    terms = (ids + 1) * (in_prompt.cumsum(dim=1) * 40_503 % _PRIME) % _PRIME
    return ((terms**2 % _PRIME * in_prompt).sum(dim=1, keepdim=True) % _PRIME).chunk(2)[0]


def _is_text(inputs: dict[str, Tensor]) -> bool:
    return inputs.keys() - _NOT_FOR_THE_MODEL == {"input_ids", "attention_mask"}


def _for_the_model(inputs: dict[str, Tensor]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name not in _NOT_FOR_THE_MODEL} | {"use_cache": False}


def _split_padded(states: Tensor, sequences: int) -> Sequence[Tensor]:
    """Each pair's tokens, from states (2B, T, features) with the chosen replies first."""
    if states.dim() != 3 or len(states) != sequences:
        return []
    return torch.cat(states.chunk(2), dim=1).unbind()
