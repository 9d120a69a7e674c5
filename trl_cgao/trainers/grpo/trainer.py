"""GRPO for several stakeholders. To follow one rollout, read `make_rollout` and `collect_rollout`."""

import copy
import hashlib
import json
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import Any, ClassVar

import numpy as np
import torch
from accelerate.utils import gather_object
from datasets import Dataset, IterableDataset
from peft import PeftConfig
from torch import Tensor
from transformers import BitsAndBytesConfig, PreTrainedModel, TrainerCallback
from trl.extras.profiling import profiling_context

from ...checks import InputError
from ...compat.grpo import Batch, GRPOHooks, Rows, ScoredReplies
from ...data.load import describe_counts
from ...data.splits import prompt_hash
from ...forward import Packing, all_but_last, group_equal, is_adapter, is_seq2seq
from ...negotiation.negotiator import RewardNegotiator
from ...negotiation.weightings import Fixed
from ...records import SAMPLES, digest, sample_of
from ...rewards.calling import call_rewards, check_finite, reward_arguments
from ...rewards.description import describe_reward
from ...rewards.reference import ReferenceRewards
from ...rewards.silence import SilentRewards
from ...rewards.sources import RewardSources, stakeholders_with_rewards
from ...stakeholder import Stakeholder, Stakeholders
from ..base import BaseTrainer
from ..callbacks import SaveBetweenRollouts
from ..config import checked_config
from ..distributed import own_part
from ..held_out import Metrics, gain_metrics
from ..settings import REWARDS
from ..starting_point import StartingPoint, loading_options
from .advantages import Rollout, group_advantages, pooled_spreads
from .config import CGAOGRPOConfig
from .prompts import PromptEncoder, check_prompts
from .sampler import ReplySampler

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
        tools: Not supported, since the reference policy would have to use them too.
        rollout_func: Samples the policy's replies in place of the trainer, as in TRL.
        environment_factory: Not supported, for the same reason as `tools`.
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
        if tools or environment_factory:
            name = "tools" if tools else "environment_factory"
            raise ValueError(f"`{name}` is not supported: the reference policy would have to act in it too.")
        config = copy.copy(checked_config(args, self.config_class, model, self.method))
        rewarded = stakeholders_with_rewards(
            stakeholders, reward_funcs, config.reward_weights, reward_processing_classes
        )
        check_prompts(train_dataset, per_rollout := config.generation_batch_size // config.num_generations)
        loading = {"dtype": "bfloat16" if config.bf16 else "float32"} | loading_options(config)
        self.reward_sources = sources = RewardSources(config.device, loading)
        sources.quantized_bases = _quantized_bases(model, quantization_config)
        self._functions = {stakeholder.name: sources.function_for(stakeholder) for stakeholder in rewarded}
        config.reward_weights = None
        super().__init__(
            StartingPoint(model, config, processing_class, peft_config, quantization_config).load_adapter(),
            rewarded,
            reward_funcs=list(self._functions.values()),
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            callbacks=callbacks,
            optimizers=optimizers,
            rollout_func=rollout_func,
        )
        if self.is_sharded:
            raise ValueError("PPO and GRPO need whole weights in each process. Use DDP, or DeepSpeed up to stage 2.")

        self.prompts = PromptEncoder(self.processing_class, self.model, self.args)
        # In place, since TRL has handed the list to `generate` and vLLM.
        self.eos_token_ids[:] = self.prompts.tokenizer.stop_tokens(self.model, next(iter(self.train_dataset)))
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
        self.references = {split: ReferenceRewards(len(rewarded)) for split in ("train", "eval")}
        self.saved_state.parts |= {f"reference/{split}/": own for split, own in self.references.items()}
        self.saved_state.parts["median/"] = sources
        self.setting_digests[REWARDS] = digest({s.name: [s.cost, describe_reward(s.reward)] for s in rewarded})
        self._silent_rewards = SilentRewards(s.name for s in rewarded if s.is_trained_for)
        self.set_stakeholders(rewarded)
        self.add_callback(SaveBetweenRollouts())

    def set_stakeholders(self, stakeholders: list[Stakeholder]) -> None:
        super().set_stakeholders(stakeholders)
        self.negotiator = self.saved_state.parts[""] = RewardNegotiator(stakeholders, self.args)
        self.reward_signs = np.array([-1.0 if stakeholder.cost else 1.0 for stakeholder in stakeholders])
        # With these, TRL logs the raw rewards under the stakeholders' names, and computes the advantages of `pooled`.
        self.reward_func_names = self.stakeholder_names
        self.reward_funcs = [self._functions[name] for name in self.stakeholder_names]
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
        """Sample and score replies, measure them against the reference's, and negotiate the next rollout's weights.

        Args:
            rows: This process's rows, one for each reply.
            policy: Is called instead of the model, if TRL computes the replies' log-probabilities.
        """
        is_training = self.model.training
        reference = self.references["train" if is_training else "eval"]
        group_size = self.num_generations if is_training else self.num_generations_eval
        all_rows = gather_object(list(rows))
        keys = [_stable_hash(row) for row in all_rows]
        self._sample_reference(reference, dict(zip(keys, all_rows, strict=True)), max(2, group_size))

        replies = self.generate_and_score(rows, policy)
        rewards = self.reward_signs * replies.rewards
        reference.find_missing_scales(keys, rewards)
        units = reference.units(keys, rewards, self.negotiator.gains)
        weights = self.negotiator.weights
        if self.args.save_samples:
            self._keep_samples(rows, replies, group_size)

        if is_training:
            self._check_for_silence(replies, group_size)
            self.seen_prompts.trained.update(map(prompt_hash, all_rows[::group_size]))
            measurement = reference.measure(keys, rewards, group_size, self.negotiator.state["samples"], units)
            spreads = pooled_spreads(rewards, group_size, self.multi_objective_aggregation)
            self.renegotiate(measurement._replace(influence=self.negotiator.entitlements * spreads))
        else:
            self.held_out_batches.append((keys, rewards))
        return Rollout(replies.batch, rewards, reference.means(keys), reference.centres, units, weights, group_size)

    def score(self, rows: Rows, completions: list, completion_ids: list, *loggers: Callable) -> np.ndarray:
        """Call the reward functions. Returns all processes' (replies, stakeholders) scores, with NaN for no opinion."""
        arguments = reward_arguments(rows, completions, completion_ids, self.state, *loggers)
        own = call_rewards(self.stakeholder_names, self.reward_funcs, arguments, partial(profiling_context, self))
        rewards = np.concatenate(gather_object([own]))
        check_finite(rewards, self.stakeholder_names)
        self._silent_rewards.observe(self.stakeholder_names, rewards)
        return rewards

    def forward_replies(
        self, model: Any, with_entropy: bool, input_ids: Tensor, attention_mask: Tensor, labels: Tensor, **kwargs: Any
    ) -> Any:
        """Run the model for TRL's log-probabilities, on the fast pass if it applies. Padding does not change them."""
        # Of prompts of one token whose replies are all masked, there would be nothing to pack.
        keep = all_but_last(attention_mask)
        if not self.uses_fast_forward or self._needs_trls_head or kwargs.keys() - {"fused_lm_head"} or not keep.any():
            # TRL passes no positions, so left padding would shift them.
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
        keys, rewards = (np.concatenate(part) for part in zip(*self.held_out_batches, strict=True))
        reference, (prompts, counts) = self.references["eval"], np.unique(keys, return_counts=True)
        by_prompt = np.split(rewards[keys.argsort(kind="stable")], counts.cumsum()[:-1])
        means = np.ma.stack([np.ma.masked_invalid(own).mean(axis=0) for own in by_prompt])
        gains = np.ma.masked_invalid(means - reference.means(prompts.tolist())) / reference.units(
            keys.tolist(), rewards
        )
        return [gain_metrics(own.compressed(), np.arange(own.count())) if own.count() else {} for own in gains.T]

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
        return self.accept_rows(split, self.prompts.usable_rows(dataset), self.prompts.tokenizer)

    def _sample_reference(self, reference: ReferenceRewards, rows: dict[int, Any], replies_per_prompt: int) -> None:
        """Score replies of the reference policy to those of the `rows` on which its mean rewards are not well known."""
        if not (keys := reference.needing_samples(rows)):
            return
        # Every process must score the same number of replies, and a reward function may expect whole groups.
        count = math.ceil(len(keys) / self.accelerator.num_processes) * self.accelerator.num_processes
        keys = [key for key in islice(cycle(keys), count) for _ in range(replies_per_prompt)]
        own_rows = [rows[key] for key in own_part(keys, self.accelerator)]
        seed = _stable_hash([self.args.seed, self.accelerator.process_index, reference.samples, keys])
        prompt_ids, (model, as_reference) = self.prompts.encode(own_rows), self.as_reference()
        with as_reference, self.accelerator.autocast():
            reply_ids = self.sampler.sample(model, prompt_ids, seed)
        prompts = [row["prompt"] for row in own_rows]
        completions = list(map(self.prompts.tokenizer.decode_reply, prompts, prompt_ids, reply_ids, strict=True))
        reference.add(keys, self.reward_signs * self.score_without_logging(own_rows, completions, reply_ids))

    def _check_for_silence(self, replies: ScoredReplies, group_size: int) -> None:
        """Stop the run if a reward never gives a score."""
        # A reward may be scheduled to start late.
        at_the_end = replace(self.state, global_step=self.state.max_steps - 1, epoch=self.state.num_train_epochs)

        def scores_any(name: str, rows: Rows) -> bool:
            rows = [row for row in rows for _ in range(group_size)]
            texts, ids = (list(islice(cycle(own), len(rows))) for own in (replies.completions, replies.completion_ids))
            scores = call_rewards([name], [self._functions[name]], reward_arguments(rows, texts, ids, at_the_end))
            return any(gather_object([not np.isnan(scores).all()]))

        # A resumed run may have had scores before its checkpoint.
        self._silent_rewards.excuse(
            name for name, count in self.by_name(self.negotiator.state["samples"]).items() if count
        )
        self._silent_rewards.check(
            self.train_dataset, self.state.global_step / max(1, self.state.max_steps), scores_any
        )

    def _keep_samples(self, rows: Rows, replies: ScoredReplies, group_size: int) -> None:
        rewards = own_part(replies.rewards, self.accelerator)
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


def _stable_hash(value: Any) -> int:
    """A number that stands for `value` in every process and run."""
    text = json.dumps(value, sort_keys=True, default=str)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())
