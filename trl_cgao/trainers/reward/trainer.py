"""Reward modelling for several stakeholders. To follow one batch, read `compute_loss`, then `losses.py`."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset, IterableDataset
from peft import PeftConfig
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel, TrainerCallback
from trl import RewardTrainer
from trl.trainer.reward_trainer import DataCollatorForPreference

from ...data.tokens import RowTokenizer
from ...rewards.heads import Heads
from ...rewards.loading import load_classifier
from ...stakeholder import Stakeholder, Stakeholders
from ..base import BaseTrainer
from ..config import checked_config
from ..held_out import Metrics
from ..pairs.batches import Batch, LabelCounts, is_text, loss_logged_as, model_inputs, pack_pairs, streamed_prompts
from ..pairs.labels import COLLATED_COLUMNS, LABELS, LOSS_INPUTS, LabelCollator, find_stakeholders
from ..pairs.metrics import HeldOutPairs, by_stakeholder, calibration_error, pair_metrics
from ..pairs.preparation import TOKEN_COLUMNS, Pairs, tokenize_pairs
from ..starting_point import StartingPoint, loading_options
from .config import CGAORewardConfig
from .heads import ScoreScales, accept_own_heads, give_each_a_head, saving_new_layers, with_own_pad_token
from .loading import load_for_reward_training
from .losses import bradley_terry_losses, scores_of_firmest_label


class CGAORewardTrainer(BaseTrainer, RewardTrainer):
    """Trains one backbone with a reward head for each stakeholder, so that one pass scores a reply for all of them.

    `RewardModel` loads the result, and PPO and GRPO take its folder as their rewards.

    Args:
        model: A classifier, a PEFT model, or the folder or hub name of a model or of an adapter to train further.
        args: The configuration.
        data_collator: Makes batches of tokenised pairs. By default TRL's. The stakeholders' labels are added to them.
        train_dataset: TRL's preference rows, each with a `stakeholder` (a name) or with `preferences` (a mapping from
            names to the probability that `chosen` is better).
        eval_dataset: Held-out rows of the same kind, or a mapping from names to such data sets.
        processing_class: The tokenizer. By default the model's.
        compute_metrics: Computes more metrics from an evaluation's predictions, as in TRL.
        callbacks: More `TrainerCallback`s.
        optimizers: An optimizer and a scheduler. By default they are made from `args`.
        optimizer_cls_and_kwargs: An optimizer's class and arguments, instead of those that `args` names.
        preprocess_logits_for_metrics: Changes each evaluation batch's scores before `compute_metrics` gets them.
        quantization_config: Quantises a model that is given by name.
        peft_config: A new adapter to train. Without one, the whole model or its own adapter is trained.
        stakeholders: `Stakeholder`s or names. By default everyone in `train_dataset`, with equal entitlements.

    Example:
        ```python
        from peft import LoraConfig
        from trl_cgao import CGAORewardConfig, CGAORewardTrainer, load_preferences

        trainer = CGAORewardTrainer(
            "EleutherAI/gpt-neo-125m",
            args=CGAORewardConfig("runs/reward", learning_rate=1e-4),
            train_dataset=load_preferences("pairs.jsonl"),
            peft_config=LoraConfig(task_type="SEQ_CLS"),
        )
        trainer.train()
        trainer.save_model()
        ```
    """

    method, tags = "Reward", ["trl", "reward-trainer", "cgao"]
    extra_columns, exact_inputs = COLLATED_COLUMNS, LOSS_INPUTS
    loss_is_scaled_for_ga = True

    def __init__(
        self,
        model: str | PreTrainedModel,
        args: CGAORewardConfig | None = None,
        data_collator: Callable | None = None,
        train_dataset: Dataset | IterableDataset | None = None,
        eval_dataset: Pairs | dict[str, Pairs] | None = None,
        processing_class: Any = None,
        compute_metrics: Callable | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple = (None, None),
        optimizer_cls_and_kwargs: tuple | None = None,
        preprocess_logits_for_metrics: Callable | None = None,
        quantization_config: BitsAndBytesConfig | None = None,
        peft_config: PeftConfig | None = None,
        *,
        stakeholders: Stakeholders | None = None,
    ) -> None:
        config = checked_config(args, CGAORewardConfig, model, self.method)
        found = find_stakeholders(stakeholders, train_dataset, eval_dataset)
        if idle := [stakeholder.name for stakeholder in found if not stakeholder.entitlement]:
            raise ValueError(f"The `entitlement` of {idle[0]!r} must be above 0, or its head would never be trained.")
        if guaranteed := [stakeholder.name for stakeholder in found if stakeholder.min_gain is not None]:
            raise ValueError(f"Leave out the `min_gain` of {guaranteed[0]!r}: it is for training a policy.")
        start = StartingPoint(model, config, processing_class, saving_new_layers(peft_config), quantization_config)
        start.load_adapter(load_for_reward_training)
        if isinstance(start.model, str) and Heads.load(start.model, **loading_options(config)):
            start.load(load_classifier, is_trainable=False)
        if not isinstance(start.model, str):
            accept_own_heads(start.model.config, [stakeholder.name for stakeholder in found])
        super().__init__(
            start,
            found,
            data_collator=data_collator,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            compute_metrics=compute_metrics,
            callbacks=callbacks,
            optimizers=optimizers,
            optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )
        if self.is_sharded and self.is_deepspeed_enabled:
            raise ValueError(
                "The heads cannot be added to weights that ZeRO stage 3 has sharded. Use stage 2 or FSDP2."
            )
        is_fresh = isinstance(start.model, str) and "ForSequenceClassification" not in str(
            self.model.config.architectures
        )
        give_each_a_head(self.model, len(found), is_fresh, in_float32=self.accelerator.native_amp)
        if is_fresh and "margin" not in (self.train_dataset.column_names or ()):
            self.record_extras["starting_loss"] = math.log(2)
        if data_collator is None:
            self.processing_class: Any = with_own_pad_token(self.processing_class)
            self.model.config.get_text_config().pad_token_id = padding = self.processing_class.pad_token_id
            data_collator = DataCollatorForPreference(padding, config.pad_to_multiple_of)
        self.data_collator = LabelCollator(data_collator)
        self.set_stakeholders(found)

    def set_stakeholders(self, stakeholders: list[Stakeholder]) -> None:
        super().set_stakeholders(stakeholders)
        names, config, n = self.stakeholder_names, self.model.config, len(stakeholders)
        self.data_collator.names, self.label_counts = names, LabelCounts(self.train_dataset, names)
        config.id2label, config.label2id = dict(enumerate(names)), {name: index for index, name in enumerate(names)}
        # Texts are always given an ending, so only rows that come as tokens can be unfinished.
        knows_unfinished = len(self._last_tokens) > 1
        style = self.args.style if self._last_tokens else self.row_format.style
        padding = config.get_text_config().pad_token_id
        heads = Heads(names, [0.0] * n, [1.0] * n, self.args.max_length, padding, knows_unfinished, style)
        config.cgao_heads = asdict(heads)
        self.score_scales = self.saved_state.parts[""] = ScoreScales(config)

    def tokenize_dataset(self, dataset: Pairs, processing_class: Any, args: CGAORewardConfig, split: str) -> Pairs:
        if split == "train":
            rows = islice(dataset, 1000)
            self._last_tokens = {int(row[name][-1]) for row in rows for name in TOKEN_COLUMNS if name in row}
        tokenizer = RowTokenizer(processing_class, args.style)
        pairs = tokenize_pairs(dataset, tokenizer, args.max_length, joined=True, processes=args.dataset_num_proc)
        return self.accept_rows(split, pairs, tokenizer)

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> tuple:
        """One optimizer step's micro-batches, and the counts of their labels as `num_items_in_batch`."""
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        self.seen_prompts.trained |= streamed_prompts(batches)
        return batches, self.label_counts.count_step(batches, self.accelerator)

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The heads' losses on one micro-batch, weighted by entitlement and summed."""
        if self.uses_fast_forward and is_text(inputs):
            outputs = model(packing=pack_pairs(inputs["input_ids"], inputs["attention_mask"]))
        else:
            outputs = model(**model_inputs(inputs), use_cache=False)
        scores, labels = outputs.logits.float(), inputs[LABELS]
        losses = bradley_terry_losses(scores, labels, inputs.get("margin"), self.args.center_rewards_coefficient)

        self._log_trl_metrics(inputs, scores.detach())
        if self.model.training:
            self.score_scales.add(self.accelerator.gather(scores.detach()).cpu().double().numpy())
        else:
            held_out = HeldOutPairs(labels, torch.sub(*scores.chunk(2)), losses, prompts=torch.zeros_like(labels))
            self.held_out_batches.append(held_out.gathered(self.accelerator))

        weights = np.array([stakeholder.entitlement for stakeholder in self.stakeholders], dtype=float)
        label_weights, value = self.label_counts.weigh(weights / weights.sum(), labels, losses, num_items_in_batch)
        loss = loss_logged_as((losses * label_weights.to(losses)).sum(), self.require_finite(value))
        return (loss, outputs) if return_outputs else loss

    def held_out_metrics(self) -> list[Metrics]:
        return [
            pair_metrics(own) | {"calibration_error": calibration_error(own)} if len(own.labels) else {}
            for own in by_stakeholder(self.held_out_batches)
        ]

    @contextmanager
    def saving_model(self, folder: Path) -> Iterator[None]:
        with super().saving_model(folder):
            yield
        Heads(**self.model.config.cgao_heads).save(folder)

    def _log_trl_metrics(self, inputs: Batch, scores: Tensor) -> None:
        """The metrics of TRL's `RewardTrainer`, which are about one score for each reply."""
        own = self.accelerator.gather(scores_of_firmest_label(scores, inputs[LABELS])).cpu()
        margins = own[:, 0] - own[:, 1]
        metrics = {"min_reward": own.min(), "mean_reward": own.mean(), "max_reward": own.max()}
        for name, value in (metrics | {"accuracy": (margins > 0).float().mean(), "margin": margins.mean()}).items():
            self.add_metric(name, value.item())
        self.count_tokens(inputs["attention_mask"])
