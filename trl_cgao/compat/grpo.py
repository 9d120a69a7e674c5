"""The private methods of TRL's `GRPOTrainer` that we call or extend, for GRPO and PPO."""

import copy
import inspect
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList
from trl import GRPOTrainer
from trl.trainer.utils import split_tensor_dict

from ..temporary import temporarily
from .contracts import check_rollout
from .trainer import TrainerHooks

Rows = list[dict[str, Any]]
Batch = dict[str, Tensor]

# Before 1.21, TRL hands a mapping of image inputs from tokenising to generation.
_PASSES_IMAGE_INPUTS = "multimodal_fields" in inspect.signature(GRPOTrainer._generate_single_turn).parameters


class ScoredReplies(NamedTuple):
    """What TRL made of one rollout's prompts.

    Attributes:
        batch: This process's padded tokens and masks, with TRL's own advantages from the raw rewards.
        completions: This process's replies, as texts or messages.
        completion_ids: Their tokens.
        rewards: (replies, rewards) of all processes, as the reward functions gave them, with NaN for no opinion.
    """

    batch: Batch
    completions: list
    completion_ids: list
    rewards: np.ndarray


class GRPOHooks(TrainerHooks, GRPOTrainer):
    """Each private method calls a hook of `CGAOGRPOTrainer`.

    TRL asks for a rollout, which is `make_rollout`. That calls `generate_and_score`, inside which TRL tokenises with
    `prompts`, samples with `sampler`, scores with `score`, and finds log-probabilities with `forward_replies`.
    """

    # The arguments of `generate_and_score` while it runs, which TRL does not hand on to the methods that it calls.
    _rows: Rows
    _policy: Any = None
    _step: int

    def generate_and_score(self, rows: Rows, policy: Any = None) -> ScoredReplies:
        """Let TRL sample a reply to each row, score it and log it.

        Args:
            policy: Is called instead of the model, if TRL computes log-probabilities of the replies.
        """
        calculate_rewards = self._calculate_rewards
        scored: list[Any] = []

        # This wraps the method from outside, so that what a subclass does to the rewards counts.
        def calculate_and_keep(inputs: Rows, prompts: list, completions: list, completion_ids: list) -> Tensor:
            rewards = calculate_rewards(inputs, prompts, completions, completion_ids)
            scored.extend([completions, completion_ids, rewards.cpu().double().numpy()])
            return rewards

        with temporarily(self, _rows=rows, _policy=policy, _calculate_rewards=calculate_and_keep):
            batch = super()._generate_and_score_completions(rows)
        check_rollout(batch)
        return ScoredReplies(batch, *scored)

    def score_without_logging(self, rows: Rows, completions: list, completion_ids: list) -> np.ndarray:
        """The `rewards` of replies that are not the policy's."""
        with temporarily(self, _pending_metrics=defaultdict(list), _pending_extra_logs=defaultdict(list)):
            rewards = self._calculate_rewards(rows, [row["prompt"] for row in rows], completions, completion_ids)
        return rewards.cpu().double().numpy()

    @torch.no_grad()
    def completion_log_probs(self, model: Any, batch: Batch) -> Tensor:
        """(B, T) the log-probability of each token of the replies."""
        ids, mask = (torch.cat([batch[f"prompt_{x}"], batch[f"completion_{x}"]], dim=1) for x in ("ids", "mask"))
        size = self.args.per_device_train_batch_size if self.model.training else self.args.per_device_eval_batch_size
        return self._get_per_token_logps_and_entropies(
            model, ids, mask, batch["completion_ids"].size(1), size, sampling_mask=batch.get("sampling_mask")
        )[0]

    def log_advantages(self, advantages: list[float], from_groups: bool = True) -> None:
        """Show all processes' `advantages` in the table of completions, where TRL has just put its own."""
        shown = self._logs["advantages"]
        for back in range(1, min(len(shown), len(advantages)) + 1):
            shown[-back] = advantages[-back]
        if not from_groups:
            del self._metrics["train" if self.model.training else "eval"]["frac_reward_zero_std"]

    def hide_from_vllm(self, module_name: str) -> None:
        """TRL sends vLLM every weight of the model, and vLLM refuses a name that it does not know."""
        generation, weights = self.vllm_generation, self.vllm_generation._iter_named_params
        generation._iter_named_params = lambda: (item for item in weights() if module_name not in item[0].split("."))

    def _generate_and_score_completions(self, inputs: Rows) -> Batch:
        return self.make_rollout(inputs)

    def _get_train_sampler(self, dataset: Any = None) -> Any:
        sampler = super()._get_train_sampler(dataset)
        # Before 1.21, a resumed run would shuffle its epoch as if it were the first.
        if sampler.shuffle and not hasattr(sampler, "set_epoch"):
            sampler.set_epoch = partial(_skip_shuffles, sampler)
        return sampler

    def _tokenize_prompts(self, prompts: list) -> tuple:
        rows = [row | {"prompt": prompt} for row, prompt in zip(self._rows, prompts, strict=True)]
        prompt_ids = self.prompts.encode(rows)
        return (prompt_ids, None, {}) if _PASSES_IMAGE_INPUTS else (prompt_ids, None)

    def _generate_single_turn(self, prompt_ids: list[list[int]], *args: Any, **kwargs: Any) -> tuple:
        if not self.sampler.replaces_trls:
            return super()._generate_single_turn(prompt_ids, *args, **kwargs)
        with self.accelerator.autocast():
            return self.sampler.sample(self.model, prompt_ids), None, None

    def _calculate_rewards(self, inputs: Rows, prompts: list, completions: list, completion_ids_list: list) -> Tensor:
        rewards = self.score(inputs, completions, completion_ids_list, self._log_completion_extra, self._log_metric)
        # float32 would lose the differences between large rewards. Apple's GPUs have nothing wider.
        device = self.accelerator.device
        return torch.tensor(rewards, dtype=torch.float if device.type == "mps" else torch.double, device=device)

    def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> tuple:
        forward = partial(self.forward_replies, self._policy or model, kwargs.get("compute_entropy", False))
        return super()._get_per_token_logps_and_entropies(forward, *args, **kwargs)

    def _prepare_inputs(self, generation_batch: Any) -> Batch:
        """As TRL's, but without shuffling the rollout if the trainer `keeps_groups_together`."""
        args, parts = self.args, self.args.steps_per_generation
        if not (self.model.training and self.keeps_groups_together):
            return super()._prepare_inputs(generation_batch)
        if self._buffered_inputs is None and not args.ignore_data_skip:
            self._step = self.state.global_step * args.gradient_accumulation_steps
        if self._buffered_inputs is None or self._step % (parts * self.num_iterations) == 0:
            rollout = self._generate_and_score_completions(generation_batch)
            self._buffered_inputs: list[Batch] = split_tensor_dict(rollout, parts)
            # The random numbers of TRL's shuffle are still drawn, so that one seed gives TRL's later replies.
            torch.randperm(len(generation_batch))
        return self._buffered_inputs[self._step % parts]


def _skip_shuffles(sampler: Any, epochs: int) -> None:
    sampler.generator.manual_seed(sampler.seed)
    for _ in range(epochs):
        torch.randperm(sampler.num_samples, generator=sampler.generator)


def allowing_lone_replies(config: Any) -> AbstractContextManager:
    """Lets a config with one reply to a prompt pass `GRPOConfig`'s checks, which ask for groups. PPO has a critic."""
    if config.num_generations > 1:
        return nullcontext()
    steps = config.steps_per_generation or config.gradient_accumulation_steps
    if (replies := config.generation_batch_size or config.per_device_train_batch_size * steps) < 2:
        raise ValueError("A rollout needs two replies. Raise the batch size or `gradient_accumulation_steps`.")
    return temporarily(config, num_generations=replies)


def logits_processors(model: Any, config: GenerationConfig, prompt_length: int) -> LogitsProcessorList:
    """All that a transformers model's `generate` does to the logits, after prompts padded to `prompt_length`."""
    config, _ = model._prepare_generation_config(copy.deepcopy(config))
    if config.max_new_tokens is not None:
        config.max_length = prompt_length + config.max_new_tokens
    model._prepare_special_tokens(config, kwargs_has_attention_mask=True, device=model.device)
    return model._get_logits_processor(
        config, prompt_length, logits_processor=LogitsProcessorList(), device=model.device
    )
