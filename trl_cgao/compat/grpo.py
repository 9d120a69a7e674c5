"""The private methods of TRL's `GRPOTrainer` that we call or extend, for GRPO and PPO."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import register_fsdp_forward_method
from transformers import GenerationConfig, LogitsProcessorList
from trl import GRPOTrainer
from trl.trainer.utils import split_tensor_dict

from ..data.rows import has_images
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
        rows: This process's rows as the rewards got them: with what an environment or a `rollout_func` added.
        completions: This process's replies, as texts or messages.
        completion_ids: Their tokens.
        rewards: (replies, rewards) of all processes, as the reward functions gave them, with NaN for no opinion.
    """

    batch: Batch
    rows: Rows
    completions: list
    completion_ids: list
    rewards: np.ndarray


class GRPOHooks(TrainerHooks, GRPOTrainer):
    """Each private method calls a hook of `CGAOGRPOTrainer`.

    TRL asks for a rollout, which is `make_rollout`. That calls `generate_and_score`, inside which TRL tokenises with
    `prompts`, samples with `sampler`, scores with `scorer`, and finds log-probabilities with `forward_replies`.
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
        # TRL writes the extra fields of a `rollout_func` into the rows.
        rows = [dict(row) for row in rows]

        # This wraps the method from outside, so that what a subclass does to the rewards counts.
        def calculate_and_keep(inputs: Rows, prompts: list, completions: list, completion_ids: list) -> Tensor:
            rewards = calculate_rewards(inputs, prompts, completions, completion_ids)
            scored.extend([_with_prompts(inputs, prompts), completions, completion_ids, rewards.cpu().double().numpy()])
            return rewards

        with temporarily(self, _rows=rows, _policy=policy, _calculate_rewards=calculate_and_keep):
            batch = super()._generate_and_score_completions(rows)
        check_rollout(batch)
        return ScoredReplies(batch, *scored)

    def score_again(self, replies: ScoredReplies) -> np.ndarray:
        """The `rewards` of the latest replies, without logging them."""
        prompts = [row["prompt"] for row in replies.rows]
        with temporarily(self, _pending_metrics=defaultdict(list), _pending_extra_logs=defaultdict(list)):
            rewards = self._calculate_rewards(replies.rows, prompts, replies.completions, replies.completion_ids)
        return rewards.cpu().double().numpy()

    @contextmanager
    def off_record(self, group_size: int) -> Iterator[None]:
        """For `generate_and_score` with other weights than the policy's. It logs nothing, and only gives rewards."""

        def no_log_probs(_: Any, ids: Tensor, mask: Tensor, length: int, *args: Any, **kwargs: Any) -> tuple:
            return ids.new_zeros(len(ids), length, dtype=torch.float), None, None

        logs: dict = {name: defaultdict(list) if isinstance(own, dict) else [] for name, own in self._logs.items()}
        unlogged = {"_metrics": defaultdict(lambda: defaultdict(list)), "_logs": logs}
        unneeded = {"beta": 0.0, "_get_per_token_logps_and_entropies": no_log_probs}
        # vLLM gets the weights again on entering and on leaving.
        was_training, self._last_loaded_step = self.model.training, -1
        self.model.eval()
        try:
            with temporarily(self, num_generations_eval=group_size, **unlogged, **unneeded):
                yield
        finally:
            self._last_loaded_step = -1
            self.model.train(was_training)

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
        rows = _with_prompts(self._rows, prompts)
        if any(map(has_images, rows)):
            return super()._tokenize_prompts(prompts)
        if self.environment_factories is not None:
            names = self._batch_environments
            rows = [row | {"tools": self._env_tools[name]} for row, name in zip(rows, names, strict=True)]
        prompt_ids = self.prompts.encode(rows)
        return (prompt_ids, None, {}) if _PASSES_IMAGE_INPUTS else (prompt_ids, None)

    def _generate_single_turn(self, prompt_ids: list[list[int]], images: Any, *args: Any, **kwargs: Any) -> tuple:
        if images or not self.sampler.replaces_trls:
            # PEFT's `generate` goes around the outermost module, which FSDP2 must see first.
            if "generate" not in vars(self.model):
                register_fsdp_forward_method(self.model, "generate")
            return super()._generate_single_turn(prompt_ids, images, *args, **kwargs)
        with self.accelerator.autocast():
            return self.sampler.sample(self.model, prompt_ids), None, None

    def _calculate_rewards(self, inputs: Rows, prompts: list, completions: list, completion_ids_list: list) -> Tensor:
        loggers = self._log_completion_extra, self._log_metric
        rewards = self.scorer.score(_with_prompts(inputs, prompts), completions, completion_ids_list, *loggers)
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


def _with_prompts(rows: Rows, prompts: list) -> Rows:
    return [row | {"prompt": prompt} for row, prompt in zip(rows, prompts, strict=True)]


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
