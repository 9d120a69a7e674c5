import dataclasses
import math
from itertools import islice
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits
from trl import RewardTrainer
from trl.trainer.reward_trainer import DataCollatorForPreference

from ...data.tokens import RowTokenizer
from ...rewards.heads import Heads
from ...rewards.loading import load_classifier
from ...stakeholder import Stakeholders
from ..adapters import loading_options, starting_point
from ..pairs.labels import LABELS, find_stakeholders
from ..pairs.preparation import TOKEN_COLUMNS, Pairs
from ..pairs.trainer import PairTrainer
from .config import CGAORewardConfig
from .heads import give_each_a_head, name_heads, saving_new_layers, with_own_pad_token
from .starting_model import load_for_reward_training

# The scales follow roughly the last 1,000 replies.
_SCALE_DECAY = 0.999
_CALIBRATION_BINS = 10


class CGAORewardTrainer(PairTrainer, RewardTrainer):
    """Trains one backbone with a reward head for each stakeholder, so that one pass scores a reply for all of them.

    It takes the arguments of TRL's `RewardTrainer`, and the rows of `CGAODPOTrainer`. `RewardModel` loads the result.

    Args:
        stakeholders: `Stakeholder`s or names. By default everyone in `train_dataset`, with equal entitlements.
    """

    _config_class = CGAORewardConfig
    _tag_names = [*RewardTrainer._tag_names, "cgao"]

    def __init__(
        self,
        model: Any,
        args: CGAORewardConfig | None = None,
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
        if idle := [stakeholder.name for stakeholder in self.stakeholders if not stakeholder.entitlement]:
            raise ValueError(f"The `entitlement` of {idle[0]!r} must be above 0, or its head would never be trained.")
        if floored := [stakeholder.name for stakeholder in self.stakeholders if stakeholder.min_gain is not None]:
            raise ValueError(f"Leave out the `min_gain` of {floored[0]!r}: it is for training a policy.")
        start = starting_point(model, processing_class, args, trl_kwargs, load_for_reward_training)
        model, processing_class, args, _ = start
        if isinstance(model, str) and Heads.load(model, **(loading := loading_options(args))):
            model = load_classifier(model, False, **{"dtype": "float32"} | loading)
        if "peft_config" in trl_kwargs:
            trl_kwargs["peft_config"] = saving_new_layers(trl_kwargs["peft_config"])
        if not isinstance(model, str):
            self._show_trl_one_label(model.config)
        super().__init__(
            model, args, data_collator, train_dataset, eval_dataset, processing_class, *trl_args, **trl_kwargs
        )
        self._start_from(start)

        if self.is_sharded and self.is_deepspeed_enabled:
            raise ValueError(
                "The heads cannot be added to weights that ZeRO stage 3 has sharded. Use stage 2 or FSDP2."
            )
        config = self.model.config
        fresh = isinstance(model, str) and "ForSequenceClassification" not in str(config.architectures)
        give_each_a_head(self.model, self.stakeholder_names, fresh, in_float32=self.accelerator.native_amp)
        if fresh and "margin" not in (train_dataset.column_names or ()):
            self.record_extras["starting_loss"] = math.log(2)
        if data_collator is None:
            self.processing_class: Any = with_own_pad_token(self.processing_class)
            config.get_text_config().pad_token_id = padding = self.processing_class.pad_token_id
            self.data_collator = DataCollatorForPreference(padding, args.pad_to_multiple_of)
        self._start_on_pairs()
        # Decayed count, sum and sum of squares of each head's scores.
        self._moments = np.zeros((3, len(self.stakeholders)))
        self._attach_heads()
        self._finish_set_up()

    def _show_trl_one_label(self, config: Any) -> None:
        """TRL refuses a model with several heads, but training one further is fine if they are for the same names."""
        if config.num_labels == 1:
            return
        labels = list(config.id2label.values())
        unnamed = labels == [f"LABEL_{index}" for index in range(len(self.stakeholders))]
        if labels != self.stakeholder_names and not unnamed:
            raise ValueError(
                f"The model must have one output, or one for each of {self.stakeholder_names}: got {labels}."
            )
        config.num_labels = 1

    def _prepare_dataset(self, dataset: Pairs, processing_class: Any, args: Any, dataset_name: str) -> Pairs:
        tokenizer, options = RowTokenizer(processing_class, args.style), {"processes": args.dataset_num_proc}
        if dataset_name == "train":
            # Texts are always given an ending, so only rows that come as tokens can be unfinished.
            endings = {int(row[name][-1]) for row in islice(dataset, 1000) for name in TOKEN_COLUMNS if name in row}
            self._knows_unfinished, self._has_texts = len(endings) > 1, not endings
        return self._tokenize_pairs(dataset, dataset_name, tokenizer, args.max_length, joined=True, **options)

    def compute_loss(
        self, model: Any, inputs: dict[str, Tensor], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        tokens = {name: value for name, value in inputs.items() if name not in (LABELS, "margin")}
        if self.packs and tokens.keys() == {"input_ids", "attention_mask"}:
            outputs = model(packing=self._pack_pairs(tokens["input_ids"], tokens["attention_mask"]))
        else:
            outputs = model(**tokens, use_cache=False)
        scores, labels = outputs.logits.float(), inputs[LABELS]
        chosen, rejected = scores.chunk(2)
        # A required margin counts towards the reply that the stakeholder prefers.
        required = inputs["margin"][:, None] * (2 * labels.nan_to_num() - 1) if "margin" in inputs else 0
        losses = binary_cross_entropy_with_logits(chosen - rejected - required, labels.nan_to_num(), reduction="none")
        losses = (losses + (self.args.center_rewards_coefficient or 0) * (chosen + rejected) ** 2) * ~labels.isnan()

        self._log_trl_metrics(scores.detach(), labels, tokens)
        if self.model.training:
            self._follow_scales(scores.detach())
        else:
            self._keep_for_evaluation(labels, margins=chosen - rejected, losses=losses)
        entitlements = np.array([stakeholder.entitlement for stakeholder in self.stakeholders], dtype=float)
        per_label, value = self._weigh(entitlements / entitlements.sum(), labels, losses, num_items_in_batch)
        pull = (losses * per_label.to(losses)).sum()
        loss = value.to(pull) + (pull - pull.detach())
        return (loss, outputs) if return_outputs else loss

    def _log_trl_metrics(self, scores: Tensor, labels: Tensor, tokens: dict[str, Tensor]) -> None:
        """TRL logs for one score a reply, so each pair shows it the head and the preference of its firmest label."""
        firmest = (labels - 0.5).abs().nan_to_num(-1).argmax(dim=1, keepdim=True)
        own = torch.stack([side.gather(1, firmest) for side in scores.chunk(2)])
        own = torch.where(labels.gather(1, firmest) < 0.5, own.flip(0), own)
        RewardTrainer.compute_loss(self, lambda **_: SimpleNamespace(logits=own.flatten(0, 1)), dict(tokens))

    def _held_out_metrics(self, labels: Tensor, margins: Tensor, losses: Tensor, **_: Tensor) -> dict[str, float]:
        """Adds the expected calibration error: how far confidence is from being right, in bins of confidence."""
        confidence, right = margins.abs().sigmoid(), torch.where(margins >= 0, labels, 1 - labels)
        bins = ((2 * confidence - 1) * _CALIBRATION_BINS).long().clamp(max=_CALIBRATION_BINS - 1)
        error = torch.bincount(bins, weights=confidence - right).abs().sum().item() / len(labels)
        return super()._held_out_metrics(labels, margins, losses) | {"calibration_error": error}

    def _benefit(self, name: str, metrics: dict[str, float]) -> float:
        """How much lower the loss is than a coin toss's."""
        return math.log(2) - metrics["loss"]

    def _follow_scales(self, scores: Tensor) -> None:
        seen = self.accelerator.gather(scores).cpu().double().numpy()
        self._moments = _SCALE_DECAY ** len(seen) * self._moments + [(seen**power).sum(axis=0) for power in range(3)]
        self._attach_heads()

    def _attach_heads(self) -> None:
        _, means, squares = self._moments / np.maximum(self._moments[0], 1e-30)
        deviations = np.sqrt(np.maximum(squares - means**2, 0))
        scales = np.where(deviations > 0, deviations, 1.0)
        padding = self.model.config.get_text_config().pad_token_id
        heads = Heads(
            self.stakeholder_names,
            means.tolist(),
            scales.tolist(),
            self.args.max_length,
            padding,
            self._knows_unfinished,
            self.row_format.style if self._has_texts else self.args.style,
        )
        self.model.config.cgao_heads = dataclasses.asdict(heads)

    def _resumable_state(self) -> dict[str, np.ndarray]:
        return super()._resumable_state() | {"score_moments": self._moments}

    def _reorder(self, order: list[int]) -> None:
        super()._reorder(order)
        name_heads(self.model.config, self.stakeholder_names)

    def _resume(self, state: dict[str, np.ndarray]) -> None:
        super()._resume(state)
        self._moments = state["score_moments"]
        self._attach_heads()

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        super()._save(output_dir, state_dict)
        if self.args.should_save:
            Heads(**self.model.config.cgao_heads).save(output_dir or self.args.output_dir)
