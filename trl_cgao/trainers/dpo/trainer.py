"""DPO for several stakeholders. To follow one batch, read `training_step` and `compute_loss`, then `losses.py`."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from datasets import Dataset, IterableDataset
from peft import PeftConfig
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel, TrainerCallback
from trl import DPOTrainer

from ...data.tokens import RowTokenizer
from ...forward import GradientProbe, Packing, all_but_last, is_seq2seq, task_of
from ...negotiation.negotiator import GradientNegotiator
from ...stakeholder import Stakeholder, Stakeholders
from ..base import BaseTrainer
from ..config import checked_config
from ..distributed import as_reference_pass, sum_over_processes
from ..held_out import Metrics, gain_metrics
from ..pairs.batches import (
    Batch,
    LabelCounts,
    by_pair,
    is_text,
    loss_logged_as,
    model_inputs,
    pack_pairs,
    prompt_codes,
    streamed_prompts,
)
from ..pairs.labels import COLLATED_COLUMNS, LABELS, LOSS_INPUTS, LabelCollator, find_stakeholders
from ..pairs.metrics import HeldOutPairs, by_stakeholder, pair_metrics
from ..pairs.preparation import Pairs, tokenize_pairs
from ..starting_point import StartingPoint, loading_options
from .config import CGAODPOConfig
from .losses import ScoredPairs, pair_gains, stakeholder_losses
from .meter import PairMeter
from .muon import muon_for
from .reference_cache import ReferenceCache
from .validation import Validation


class CGAODPOTrainer(BaseTrainer, DPOTrainer):
    """DPO for several stakeholders, whose weights are negotiated anew after each optimizer step.

    Args:
        model: A model, a PEFT model, or the folder or hub name of a model or of an adapter to train further.
        ref_model: The reference policy. By default `model` as it is before training.
        args: The configuration.
        data_collator: Makes batches of tokenised pairs. By default TRL's. The stakeholders' labels are added to them.
        train_dataset: TRL's preference rows, each with a `stakeholder` (a name) or with `preferences` (a mapping from
            names to the probability that `chosen` is better).
        eval_dataset: Validation rows of the same kind, or a mapping from names to such data sets. They steer the final
            correction and later epochs. Without them, a run of several epochs sets some of its rows aside.
        processing_class: The tokenizer. By default the model's.
        compute_metrics: Computes more metrics from an evaluation's predictions, as in TRL.
        callbacks: More `TrainerCallback`s.
        optimizers: An optimizer and a scheduler. By default they are made from `args`.
        quantization_config: Quantises a model that is given by name.
        peft_config: A new adapter to train. Without one, the whole model or its own adapter is trained.
        stakeholders: `Stakeholder`s or names. By default everyone in `train_dataset`, with equal entitlements.

    Example:
        ```python
        from peft import LoraConfig
        from trl_cgao import CGAODPOConfig, CGAODPOTrainer, load_preferences

        trainer = CGAODPOTrainer(
            "EleutherAI/gpt-neo-125m",
            args=CGAODPOConfig("runs/dpo", learning_rate=2e-4),
            train_dataset=load_preferences("pairs.jsonl"),
            peft_config=LoraConfig(task_type="CAUSAL_LM"),
        )
        trainer.train()
        trainer.save_model()
        ```
    """

    method, tags = "DPO", ["trl", "dpo", "cgao"]
    extra_columns, exact_inputs = COLLATED_COLUMNS, LOSS_INPUTS
    loss_is_scaled_for_ga = True

    def __init__(
        self,
        model: str | PreTrainedModel,
        ref_model: PreTrainedModel | None = None,
        args: CGAODPOConfig | None = None,
        data_collator: Callable | None = None,
        train_dataset: Dataset | IterableDataset | None = None,
        eval_dataset: Pairs | dict[str, Pairs] | None = None,
        processing_class: Any = None,
        compute_metrics: Callable | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple = (None, None),
        quantization_config: BitsAndBytesConfig | None = None,
        peft_config: PeftConfig | None = None,
        *,
        stakeholders: Stakeholders | None = None,
    ) -> None:
        config = checked_config(args, CGAODPOConfig, model, self.method)
        found = find_stakeholders(stakeholders, train_dataset, eval_dataset)
        if beyond := [s.name for s in found if s.min_gain is not None and s.min_gain >= 1]:
            raise ValueError(f"The `min_gain` of {beyond[0]!r} cannot be met: gains in DPO are below 1.")
        start = StartingPoint(model, config, processing_class, peft_config, quantization_config).load_adapter()
        if isinstance(start.model, str):
            self._is_seq2seq = task_of(start.model, **loading_options(config)) == "SEQ_2_SEQ_LM"
        else:
            self._is_seq2seq = is_seq2seq(start.model)
        if self._is_seq2seq and config.truncation_mode == "keep_end":
            raise ValueError("`keep_end` could leave an encoder-decoder model without a prompt. Use `keep_start`.")
        super().__init__(
            start,
            found,
            ref_model=ref_model,
            data_collator=data_collator,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            compute_metrics=compute_metrics,
            callbacks=callbacks,
            optimizers=optimizers,
        )
        if config.use_muon:
            self.optimizer_cls_and_kwargs = muon_for(self)
        self.data_collator: LabelCollator = LabelCollator(self.data_collator)
        self.meter = PairMeter(len(found), self._gradient_probe(), self.accelerator.mixed_precision == "fp16")
        self.reference_cache = ReferenceCache(self.ld_alpha)
        self.validation = Validation(self)
        self.saved_state.parts |= {"meter/": self.meter, "known_pairs/": self.reference_cache}
        self.set_stakeholders(found)
        self.record_extras["beta"] = self.beta
        if config.loss_type == ["sigmoid"] and ref_model is None and not config.use_weighting:
            self.record_extras["starting_loss"] = math.log(2)

    def set_stakeholders(self, stakeholders: list[Stakeholder]) -> None:
        super().set_stakeholders(stakeholders)
        self.data_collator.names = self.stakeholder_names
        self.label_counts = LabelCounts(self.train_dataset, self.stakeholder_names)
        self.negotiator = self.saved_state.parts[""] = GradientNegotiator(stakeholders, self.args, self.meter.width)

    def tokenize_dataset(self, dataset: Pairs, processing_class: Any, args: CGAODPOConfig, split: str) -> Pairs:
        tokenizer = RowTokenizer(processing_class, args.style, is_seq2seq=self._is_seq2seq)
        keep_end = args.truncation_mode == "keep_end"
        pairs = tokenize_pairs(dataset, tokenizer, args.max_length, keep_end=keep_end, processes=args.dataset_num_proc)
        return self.accept_rows(split, pairs, tokenizer)

    def choosing_rows(self, is_resuming: bool) -> AbstractContextManager:
        return self.validation.choosing_pairs(is_resuming)

    @contextmanager
    def around_training(self) -> Iterator[None]:
        for name in ("validation", "correction"):
            self.record_extras.pop(name, None)
        self.validation.announce()
        with super().around_training():
            yield
            self.record_extras |= self.validation.finish()

    @property
    def has_honest_running_gains(self) -> bool:
        return (self.state.epoch or 0) <= 1 and not self.validation.trains_again

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple:
        """One optimizer step's micro-batches, and the counts of their labels as `num_items_in_batch`."""
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        self.seen_prompts.trained |= streamed_prompts(batches)
        return batches, self.label_counts.count_step(batches, self.accelerator)

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Any = None) -> Tensor:
        with self.meter.micro_batch():
            loss = super().training_step(model, inputs, num_items_in_batch)
        if self.accelerator.sync_gradients:
            self.validation.check_running_gains()
            self.renegotiate(self.meter.finish_step(self.accelerator, are_pairs_new=self.validation.are_pairs_new))
            self.reference_cache.share()
        return loss

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The stakeholders' losses on one micro-batch, weighted and summed."""
        is_training, labels = self.model.training, inputs[LABELS].cpu()
        outputs, pairs = self.score_pairs(model, inputs)
        margins = pairs.margins(self.beta, self.ld_alpha)
        is_trained_for = torch.tensor([stakeholder.is_trained_for for stakeholder in self.stakeholders])
        self.meter.add_labels(labels, margins, is_trained_for)
        self._log_trl_metrics(inputs, outputs, pairs)

        if is_pooled := is_training and self.args.is_pooled:
            # Each pair then has one label, the mean of its stakeholders'.
            labels = labels[:, is_trained_for].nanmean(dim=1, keepdim=True)
        losses, gradients = stakeholder_losses(pairs, labels, self.beta, self.args, one_by_one=not is_training)
        if is_pooled:
            label_weights = losses.new_tensor([1 / (len(labels) * self.current_gradient_accumulation_steps)])
            value = losses.sum() * label_weights[0]
        else:
            label_weights, value = self.label_counts.weigh(self.negotiator.weights, labels, losses, num_items_in_batch)
        if not is_training:
            held_out = HeldOutPairs(inputs[LABELS], margins, losses, prompt_codes(inputs))
            self.held_out_batches.append(held_out.gathered(self.accelerator))

        log_probs = by_pair(outputs.log_probs, inputs).flatten(1)
        loss = loss_logged_as(
            self.meter.weighted_objective(log_probs, gradients, label_weights), self.require_finite(value)
        )
        if self.aux_loss_enabled:
            part_of_step = 1 if num_items_in_batch is None else len(labels) / num_items_in_batch[0].item()
            loss = loss + self.router_aux_loss_coef * outputs.aux_loss * part_of_step
            self.add_metric("aux_loss", outputs.aux_loss.item())
        return (loss, model(**model_inputs(inputs), use_cache=False)) if return_outputs else loss

    def score_pairs(self, model: nn.Module, inputs: Batch) -> tuple[Any, ScoredPairs]:
        """The policy's output, and its log-probabilities beside the reference's, detached and on the CPU."""
        reference = torch.stack(self._reference_log_probs(inputs), dim=1)
        labels = inputs["input_ids"].masked_fill(inputs["completion_mask"] == 0, -100)
        if (packing := self.pack(inputs)) is not None:
            self.meter.watch_forward(packing.by_group)
            outputs = model(packing=packing, labels=labels, statistics=True)
        else:
            self.meter.watch_forward(partial(_split_padded, sequences=len(labels)))
            routing = {"output_router_logits": True} if self.aux_loss_enabled else {}
            outputs = model(**model_inputs(inputs), **routing, labels=labels, use_cache=False, fused_lm_head=True)
        # On the CPU, the losses' many small operations launch no kernels and wait for no device.
        log_probs = by_pair(outputs.log_probs, inputs).detach().cpu()
        squares = by_pair(outputs.log_sum_sq_probs, inputs).detach().cpu() if self.args.use_weighting else log_probs
        mask = torch.stack(inputs["completion_mask"].cpu().chunk(2), dim=1)
        return outputs, ScoredPairs(log_probs, reference.cpu(), mask, squares)

    def pack(self, inputs: Batch) -> Packing | None:
        """The batch for the fast forward pass, or None if it takes TRL's plain one."""
        if not (self.uses_fast_forward and is_text(inputs)):
            return None
        return pack_pairs(inputs["input_ids"], all_but_last(inputs["attention_mask"]))

    def compute_ref_log_probs(self, model: nn.Module, inputs: Batch) -> tuple[Tensor, Tensor]:
        # With `precompute_ref_log_probs`, TRL calls this before its `__init__` returns.
        self.prepare_models()
        packing = self.pack(inputs)
        forward = model if packing is None else lambda labels, **_: model(packing=packing, labels=labels)
        for_trl = model_inputs(inputs) | {"completion_mask": inputs["completion_mask"]}
        return super().compute_ref_log_probs(as_reference_pass(forward, model), for_trl)

    def held_out_metrics(self) -> list[Metrics]:
        def metrics_of(pairs: HeldOutPairs) -> Metrics:
            gains = pair_gains(pairs.labels, pairs.margins)
            return pair_metrics(pairs) | gain_metrics(gains.numpy(), pairs.prompts.numpy())

        return [metrics_of(own) if len(own.labels) else {} for own in by_stakeholder(self.held_out_batches)]

    def _reference_log_probs(self, inputs: Batch) -> tuple[Tensor, Tensor]:
        if self.args.precompute_ref_log_probs:
            return inputs["ref_chosen_logps"], inputs["ref_rejected_logps"]
        compute = partial(self.compute_ref_log_probs, self.model if self.ref_model is None else self.ref_model, inputs)
        return self.reference_cache.log_probs(inputs, compute) if self._caches_reference(inputs) else compute()

    def _caches_reference(self, inputs: Batch) -> bool:
        is_fixed = self.args.disable_dropout and not self.args.sync_ref_model
        # A stream has no end, and all processes must run a sharded model together.
        return is_fixed and isinstance(self.train_dataset, Dataset) and not self.is_sharded and is_text(inputs)

    def _gradient_probe(self) -> GradientProbe | None:
        if not self.args.weighting_rule.needs_agreement or len(self.stakeholders) == 1:
            return None
        if not (probe := GradientProbe(self.model)).layers:
            raise ValueError(
                f"`weighting={self.args.weighting_name!r}` measures gradients in trainable linear layers, and the "
                "model has none. Use LoRA or full fine-tuning, and load an existing adapter with `is_trainable=True`."
            )
        return probe

    def _log_trl_metrics(self, inputs: Batch, outputs: Any, pairs: ScoredPairs) -> None:
        """The metrics of TRL's `DPOTrainer`, which take `chosen` for the better reply whatever the labels say."""
        statistics = [by_pair(outputs[name], inputs).float() for name in ("entropy", "mean_logits", "is_top1")]
        entropy, logits, is_top1 = torch.stack(statistics).detach().cpu()
        in_reply = pairs.completion_mask[..., 1:] > 0
        rewards, log_probs = self.beta * pairs.log_ratios(self.ld_alpha), pairs.reply_log_probs(self.ld_alpha)
        samples = {
            "entropy": entropy[in_reply],
            "mean_token_accuracy": is_top1[:, 0][in_reply[:, 0]],
            "rewards/accuracies": (rewards[:, 0] > rewards[:, 1]).float(),
            "rewards/margins": rewards[:, 0] - rewards[:, 1],
        }
        for index, side in enumerate(("chosen", "rejected")):
            samples[f"logits/{side}"] = logits[:, index][in_reply[:, index]]
            samples[f"rewards/{side}"], samples[f"logps/{side}"] = rewards[:, index], log_probs[:, index]
        sums = sum_over_processes(torch.tensor([[own.sum(), len(own)] for own in samples.values()]), self.accelerator)
        for name, (total, count) in zip(samples, sums.tolist(), strict=True):
            self.add_metric(name, total / max(count, 1))
        self.count_tokens(inputs["attention_mask"])


def _split_padded(states: Tensor, sequences: int) -> Sequence[Tensor]:
    """Each pair's tokens, from states (2B, T, features) with the chosen replies first."""
    if states.dim() != 3 or len(states) != sequences:
        return []
    return torch.cat(states.chunk(2), dim=1).unbind()
