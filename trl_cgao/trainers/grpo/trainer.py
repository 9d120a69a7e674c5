"""GRPO for several stakeholders. To follow one rollout, read `make_rollout` and `collect_rollout`."""

import copy
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from accelerate.utils import gather_object
from datasets import Dataset, IterableDataset
from peft import PeftConfig
from torch import Tensor
from transformers import BitsAndBytesConfig, PreTrainedModel, TrainerCallback

from ...checks import InputError
from ...compat.grpo import Batch, GRPOHooks, Rows, ScoredReplies
from ...data.load import describe_counts
from ...data.splits import prompt_hash
from ...forward import Packing, all_but_last, group_equal, is_adapter, is_seq2seq
from ...negotiation.negotiator import RewardNegotiator
from ...negotiation.weightings import Fixed
from ...records import SAMPLES, digest, sample_of
from ...rewards.description import describe_reward
from ...rewards.environments import environment_stakeholders
from ...rewards.meter import RewardMeter
from ...rewards.reference import ReferenceRewards
from ...rewards.sources import RewardSources, stakeholders_with_rewards
from ...stakeholder import Stakeholder, Stakeholders
from ..base import BaseTrainer
from ..callbacks import SaveBetweenRollouts
from ..config import checked_config
from ..distributed import own_part
from ..held_out import Metrics
from ..settings import REWARDS
from ..starting_point import StartingPoint, loading_options
from .advantages import Rollout, group_advantages, pooled_spreads
from .baselines import HeldOutBatch, keys_of, sample_held_out_baseline, sample_training_baseline, told_apart
from .config import CGAOGRPOConfig
from .metrics import reward_metrics
from .prompts import PromptEncoder, check_prompts
from .sampler import ReplySampler
from .scoring import Scorer
from .starting_weights import StartingWeights

type Prompts = Dataset | IterableDataset


class CGAOGRPOTrainer(BaseTrainer, GRPOHooks):
    """GRPO for several stakeholders, whose weights are negotiated anew after each rollout.

    Args:
        model: A model, a PEFT model, or the folder or hub name of a model or of an adapter to train further.
        reward_funcs: Reward functions, classifiers or their names. Each becomes a stakeholder, and so does each head
            of a `CGAORewardTrainer` model. The config's `reward_weights` are their entitlements: 0 only monitors a
            reward, and a negative one marks a cost.
        args: The configuration.
        train_dataset: Rows with a `prompt`, as text or messages. Reward functions get the other columns.
        eval_dataset: Held-out rows of the same kind, or a mapping from names to such data sets.
        processing_class: The tokenizer. By default the model's.
        reward_processing_classes: A tokenizer or None for each of `reward_funcs`. By default each classifier's own.
        callbacks: More `TrainerCallback`s.
        optimizers: An optimizer and a scheduler. By default they are made from `args`.
        quantization_config: Quantises a model that is given by name.
        peft_config: A new adapter to train. Without one, the whole model or its own adapter is trained.
        tools: Functions that the model may call while it replies, as in TRL.
        rollout_func: Samples the policy's replies in place of the trainer, as in TRL.
        environment_factory: Makes environments, as in TRL. A class with `get_reward` is a stakeholder of its name.
        stakeholders: `Stakeholder`s. One without a `reward` stands for the reward of its name in `reward_funcs`.

    Example:
        ```python
        from datasets import Dataset
        from peft import LoraConfig
        from trl_cgao import CGAOGRPOConfig, CGAOGRPOTrainer

        def brief(completions, **kwargs):
            return [-len(text) for text in completions]

        def varied(completions, **kwargs):
            return [len(set(text.split())) for text in completions]

        trainer = CGAOGRPOTrainer(
            "EleutherAI/gpt-neo-125m",
            reward_funcs=[brief, varied],
            args=CGAOGRPOConfig("runs/grpo", learning_rate=1e-4, max_completion_length=32),
            train_dataset=Dataset.from_dict({"prompt": [f"Tip {i}:" for i in range(16)]}),
            peft_config=LoraConfig(task_type="CAUSAL_LM"),
        )
        trainer.train()
        trainer.save_model()
        ```
    """

    method, tags = "GRPO", ["trl", "grpo", "cgao"]
    config_class: ClassVar[type] = CGAOGRPOConfig

    def __init__(
        self,
        model: str | PreTrainedModel,
        reward_funcs: Any = None,
        args: CGAOGRPOConfig | None = None,
        train_dataset: Prompts | None = None,
        eval_dataset: Prompts | dict[str, Prompts] | None = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple = (None, None),
        quantization_config: BitsAndBytesConfig | None = None,
        peft_config: PeftConfig | None = None,
        tools: list[Callable] | None = None,
        rollout_func: Callable | None = None,
        environment_factory: Any = None,
        *,
        stakeholders: Stakeholders | None = None,
    ) -> None:
        config = copy.copy(checked_config(args, self.config_class, model, self.method))
        per_rollout = config.generation_batch_size // config.num_generations
        check_prompts(train_dataset, per_rollout, bool(tools), environment_factory is not None)
        of_environments, environment_factory = environment_stakeholders(environment_factory)
        rewarded = stakeholders_with_rewards(
            stakeholders, reward_funcs, config.reward_weights, reward_processing_classes, of_environments
        )
        loading = {"dtype": "bfloat16" if config.bf16 else "float32"} | loading_options(config)
        self.reward_sources = sources = RewardSources(config.device, loading)
        sources.quantized_bases = _quantized_bases(model, quantization_config)
        functions = {stakeholder.name: sources.function_for(stakeholder) for stakeholder in rewarded}
        config.reward_weights = None
        config.multi_objective_aggregation = config.aggregation_for(len(rewarded))
        super().__init__(
            StartingPoint(model, config, processing_class, peft_config, quantization_config).load_adapter(),
            rewarded,
            reward_funcs=list(functions.values()),
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            callbacks=callbacks,
            optimizers=optimizers,
            tools=tools,
            rollout_func=rollout_func,
            environment_factory=environment_factory,
        )
        if self.is_fsdp_enabled and not self.accelerator.is_fsdp2:
            raise ValueError("PPO and GRPO do not support FSDP1. Set `fsdp_version: 2` in accelerate's config.")
        self.starting_weights = StartingWeights(self.model, self.accelerator)
        # With environments, each row has its own tools.
        common_tools = None if environment_factory else tools
        self.prompts = PromptEncoder(self.processing_class, self.model, self.args, common_tools, self.chat_template)
        first = {"prompt": [{"role": "user", "content": ""}]} | next(iter(self.train_dataset))
        # In place, since TRL has handed the list to `generate` and vLLM.
        self.eos_token_ids[:] = self.prompts.tokenizer.stop_tokens(self.model, first)
        self.train_dataset: Prompts = self._usable("train", self.train_dataset)
        if isinstance(self.train_dataset, Dataset) and (usable := len(self.train_dataset)) < per_rollout:
            dropped = describe_counts(self.dropped_rows["train"])
            raise InputError(f"One rollout needs {per_rollout} prompts, and {usable} are usable: dropped {dropped}.")
        self.sampler = ReplySampler(self)
        if is_seq2seq(self.model) and (self._needs_trls_head or not self.sampler.replaces_trls):
            raise ValueError(
                "An encoder-decoder model supports no vLLM, `generation_kwargs`, entropy bonus or other option that "
                "needs TRL's own sampling or output layer."
            )

        sources.place_models(beside=self.model)
        sources.eos_token_ids, sources.template_options = self.eos_token_ids, self.chat_template_kwargs
        self.scorer, self.meter = Scorer(self, functions), RewardMeter(len(rewarded))
        self.held_out_reference = ReferenceRewards(len(rewarded))
        self.saved_state.parts |= {
            "reference/train/": self.meter.reference,
            "reference/eval/": self.held_out_reference,
            "reference/meter/": self.meter,
            "reference/anchors/": self.scorer.anchors,
            "median/": sources,
        }
        self.setting_digests[REWARDS] = digest(
            {s.name: [s.cost, describe_reward(s.reward), *filter(None, [s.only_if])] for s in rewarded}
        )
        self.set_stakeholders(rewarded)
        self.add_callback(SaveBetweenRollouts())

    def set_stakeholders(self, stakeholders: list[Stakeholder]) -> None:
        super().set_stakeholders(stakeholders)
        self.negotiator = self.saved_state.parts[""] = RewardNegotiator(stakeholders, self.args)
        self.reward_signs = np.array([-1.0 if stakeholder.cost else 1.0 for stakeholder in stakeholders])
        # With these, TRL logs the raw rewards under the stakeholders' names, and computes the advantages of `pooled`.
        self.reward_func_names = self.stakeholder_names
        self.reward_funcs = [self.scorer.functions[name] for name in self.stakeholder_names]
        self.args.reward_weights = (self.reward_signs * self.negotiator.entitlements).tolist()
        self.reward_weights = torch.tensor(self.args.reward_weights)

    def make_rollout(self, rows: Rows) -> Batch:
        """Sample and score one rollout. Override this to change what is trained on.

        Args:
            rows: This process's rows of the data set, one for each reply.

        Returns:
            TRL's batch, with one row for each reply: `prompt_ids`, `prompt_mask`, `completion_ids`, `completion_mask`
            and `advantages`. It also has the log-probabilities that the options call for, and `num_items_in_batch`.
        """
        rollout = self.collect_rollout(rows)
        if self.args.is_pooled:
            return rollout.batch | {"advantages": rollout.batch["advantages"].float()}
        # A single reward under a fixed weight stays in its own units, as in TRL.
        is_raw = len(self.stakeholders) == 1 and isinstance(self.args.weighting_rule, Fixed)
        units = np.ones(1) if is_raw else rollout.units
        advantages = group_advantages(rollout, units, self.multi_objective_aggregation, self.scale_rewards)
        self.log_advantages(advantages.tolist())
        own = torch.tensor(own_part(advantages, self.accelerator), dtype=torch.float, device=self.accelerator.device)
        return rollout.batch | {"advantages": own}

    def collect_rollout(self, rows: Rows, policy: Any = None) -> Rollout:
        """Sample and score replies, measure their gains, and negotiate the next rollout's weights.

        Args:
            rows: This process's rows, one for each reply.
            policy: Is called instead of the model, if TRL computes the replies' log-probabilities.
        """
        is_training, reference = self.model.training, self.meter.reference
        group_size = self.num_generations if is_training else self.num_generations_eval
        keys, replies = keys_of(rows), self.generate_and_score(rows, policy)
        rewards, weights, gains = self.reward_signs * replies.rewards, self.negotiator.weights, self.negotiator.gains
        if self.args.save_samples:
            self._keep_samples(replies, group_size)
        if is_training:
            anchored = self._update_baselines(keys, replies)
        units = self.meter.advantage_units(keys, rewards, group_size, gains)

        if is_training:
            self.scorer.check_for_silence(replies, group_size)
            self.seen_prompts.trained.update(gather_object([prompt_hash(row) for row in rows if "prompt" in row]))
            measurement = self.meter.measure(keys, rewards, group_size, gains, anchored)
            spreads = pooled_spreads(rewards, group_size, self.multi_objective_aggregation)
            self.renegotiate(measurement._replace(influence=self.negotiator.entitlements * spreads))
            for name, mean in self.by_name(self.reward_signs * reference.known_centres).items():
                if not np.isnan(mean):
                    self.add_metric(f"cgao/reference_reward/{name}", mean)
        else:
            if self.environment_factories is not None:
                keys = told_apart(keys, len(self.held_out_batches), group_size)
            self.held_out_batches.append(HeldOutBatch(rows, keys, rewards))
        baselines = np.nan_to_num(reference.baselines(keys))
        return Rollout(replies.batch, rewards, baselines, reference.centres, units, weights, group_size)

    def forward_replies(
        self, model: Any, with_entropy: bool, input_ids: Tensor, attention_mask: Tensor, labels: Tensor, **kwargs: Any
    ) -> Any:
        """Run the model for TRL's log-probabilities, on the fast pass if it applies. Padding does not change them."""
        # Of prompts of one token whose replies are all masked, there would be nothing to pack.
        keep = all_but_last(attention_mask)
        if not self.uses_fast_forward or self._needs_trls_head or kwargs.keys() - {"fused_lm_head"} or not keep.any():
            # TRL passes no positions, so left padding would shift them. An image's are for its model to work out.
            if "pixel_values" not in kwargs:
                kwargs["position_ids"] = (attention_mask.cumsum(dim=1) - 1).clamp(min=0)
            return model(input_ids=input_ids, attention_mask=attention_mask, labels=labels, **kwargs)
        prompts = input_ids.masked_fill((attention_mask == 0) | (labels != -100), -1).tolist()
        packing = Packing.from_padded(input_ids, keep, group_equal(prompts))
        return model(packing=packing, labels=labels, statistics=with_entropy, temperature=self.temperature)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        split = eval_dataset if isinstance(eval_dataset, str) else "eval"
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        usable = dataset if dataset is None else self._usable(split, dataset)
        return super().get_eval_dataloader(eval_dataset if usable is dataset else usable)

    def held_out_metrics(self) -> list[Metrics]:
        if self.scorer.is_scheduled.any():
            # Earlier evaluations scored the reference's replies with the rewards as they were then.
            self.held_out_reference.clear()
        sample_held_out_baseline(self, self.held_out_reference, self.held_out_batches)
        return reward_metrics(self.held_out_batches, self.held_out_reference, self.reward_signs)

    @property
    def keeps_groups_together(self) -> bool:
        """Whether to skip TRL's shuffle of a rollout, which would part the replies that can share a prompt.

        It is skipped only where it cannot change the update: if one optimizer step takes the whole rollout, and no
        part of the loss is normalised within a micro-batch.
        """
        args, parts = self.args, self.args.steps_per_generation
        by_micro_batch = args.loss_type == "bnpo" or args.top_entropy_quantile < 1 or self._needs_trls_head
        is_one_step = args.gradient_accumulation_steps % parts == 0
        return self.uses_fast_forward and is_one_step and (parts == 1 or not by_micro_batch)

    @property
    def _needs_trls_head(self) -> bool:
        """Our output layer has no gradient for the entropy."""
        return bool(self.args.entropy_coef or self.args.use_adaptive_entropy or self.args.cast_lm_head_to_fp32)

    def _usable(self, split: str, dataset: Prompts) -> Prompts:
        # An environment completes each prompt when its rollout starts.
        if self.environment_factories is not None:
            return dataset
        return self.accept_rows(split, self.prompts.usable_rows(dataset), self.prompts.tokenizer)

    def _update_baselines(self, keys: list[int], replies: ScoredReplies) -> np.ndarray:
        """Find the baselines that are missing. Returns the rollout's rewards as they compare with the baselines."""
        reference, scorer = self.meter.reference, self.scorer
        rewards, is_scheduled = self.reward_signs * replies.rewards, scorer.is_scheduled
        if not reference.prompts:
            scorer.anchors.move(np.ones_like(is_scheduled), self.state)
            sample_training_baseline(self, keys, rewards)
            reference.find_missing_scales(keys, rewards)
            return rewards
        if is_scheduled.any():
            with scorer.anchored():
                anchored = self.reward_signs * self.score_again(replies)
            # A reward that is still constant as of its anchor, but not as of now, has been waiting for this step.
            is_constant = ~reference.has_scale & (np.isnan(anchored) | (anchored == reference.centres)).all(axis=0)
            has_begun = is_constant & ~np.isclose(anchored, rewards, rtol=0, atol=0, equal_nan=True).all(axis=0)
            scorer.anchors.move(has_begun, self.state)
            reference.forget(has_begun)
            rewards = np.where(has_begun, rewards, anchored)
        self.meter.complete_baselines(keys, rewards)
        return rewards

    def _keep_samples(self, replies: ScoredReplies, group_size: int) -> None:
        rows, rewards = replies.rows, own_part(replies.rewards, self.accelerator)
        self.record_extras["samples"] = [
            sample_of(rows[index]["prompt"], replies.completions[index], rewards=self.by_name(rewards[index]))
            for index in range(0, len(rows), group_size)[:SAMPLES]
        ]


def _quantized_bases(model: Any, quantization: Any) -> dict[str, Any]:
    """The policy's base model and its bitsandbytes config, if it has one."""
    quantization = quantization or getattr(getattr(model, "config", None), "quantization_config", None)
    if not isinstance(quantization, BitsAndBytesConfig):
        return {}
    name = str(getattr(model, "name_or_path", model))
    return {PeftConfig.from_pretrained(name).base_model_name_or_path if is_adapter(name) else name: quantization}
