import copy
import hashlib
import json
import math
from collections import defaultdict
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
from transformers import BitsAndBytesConfig
from trl import GRPOTrainer
from trl.extras.profiling import profiling_context
from trl.trainer.utils import nanstd

from ...data.splits import prompt_hash
from ...forward import is_adapter
from ...negotiation import RewardNegotiator
from ...records import SAMPLES, digest, sample_of
from ...rewards.calling import call_rewards, check_finite, reward_arguments
from ...rewards.description import describe_reward
from ...rewards.reference import ReferenceRewards, fill_missing, without_offsets
from ...rewards.silence import SilentRewards
from ...rewards.sources import RewardSources, stakeholders_with_rewards
from ...stakeholder import Stakeholders
from ..adapters import loading_options
from ..settings import DECIDE_THE_REWARDS, REWARDS
from .config import CGAOGRPOConfig
from .rollouts import RolloutTrainer

Rows = list[dict[str, Any]]


class CGAOGRPOTrainer(RolloutTrainer):
    """GRPO for several stakeholders, whose weights are renegotiated after each rollout.

    It takes the arguments of TRL's `GRPOTrainer`. Each of `reward_funcs` becomes a stakeholder, and `reward_weights`
    their entitlements: 0 only monitors a reward, and a negative one marks a cost.

    Args:
        stakeholders: `Stakeholder`s. One without a `reward` stands for the reward of its name in `reward_funcs`.
    """

    _config_class: ClassVar[Any] = CGAOGRPOConfig
    _tag_names = [*GRPOTrainer._tag_names, "cgao"]

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        *trl_args: Any,
        stakeholders: Stakeholders | None = None,
        **trl_kwargs: Any,
    ) -> None:
        args = copy.copy(self._checked_config(args, model))
        self.stakeholders = stakeholders_with_rewards(
            stakeholders, reward_funcs, args.reward_weights, reward_processing_classes
        )
        _check_prompts(train_dataset, args.generation_batch_size // args.num_generations)
        loading = {"dtype": "bfloat16" if args.bf16 else "float32"} | loading_options(args)
        self._sources = RewardSources(args.device, loading)
        self._sources.quantized_bases = _quantized_bases(model, trl_kwargs.get("quantization_config"))
        functions = [self._sources.function_for(stakeholder) for stakeholder in self.stakeholders]
        args.reward_weights = [float(stakeholder.entitlement) for stakeholder in self.stakeholders]
        super().__init__(
            model, functions, args, train_dataset, eval_dataset, processing_class, None, *trl_args, **trl_kwargs
        )
        self._sources.place_models(beside=self.model)
        self._sources.eos_token_ids, self._sources.template_options = self.eos_token_ids, self.chat_template_kwargs
        self.reward_func_names = self.stakeholder_names
        self.negotiator = RewardNegotiator(**self._negotiator_arguments())
        self._signs = np.array([-1.0 if stakeholder.cost else 1.0 for stakeholder in self.stakeholders])
        self._references = {mode: ReferenceRewards(len(self.stakeholders)) for mode in ("train", "eval")}
        self._held_out: dict[int, list[np.ndarray]] = defaultdict(list)
        self.more_settings[REWARDS] = digest({s.name: [s.cost, describe_reward(s.reward)] for s in self.stakeholders})
        self._silence = SilentRewards(s.name for s in self.stakeholders if s.is_trained_for)

    @property
    def _mode(self) -> str:
        return "train" if self.model.training else "eval"

    @property
    def _group_size(self) -> int:
        return self.num_generations if self.model.training else self.num_generations_eval

    def _generate_and_score_completions(self, inputs: Rows) -> dict[str, Any]:
        mode, reference, rows = self._mode, self._references[self._mode], gather_object(list(inputs))
        self._prompt_keys = [_key(row) for row in rows]
        self._score_reference(dict(zip(self._prompt_keys, rows, strict=True)))
        self._weights = self.negotiator.weights
        rollout = super()._generate_and_score_completions(inputs)
        self._log_rewards_as_scored()

        if mode == "train":
            self.seen_prompts.trained.update(map(prompt_hash, rows[:: self._group_size]))
            earlier = self.negotiator.state["samples"]
            self._renegotiate(
                reference.measure(self._prompt_keys, self._rewards, self._group_size, earlier, self._units)
            )
        else:
            for key, rewards in zip(self._prompt_keys, self._rewards, strict=True):
                self._held_out[key].append(rewards)
        return rollout

    def _score_reference(self, rows: dict[int, dict[str, Any]]) -> None:
        """Sample and score the reference policy on the prompts for which its mean rewards are not yet well known."""
        reference, processes = self._references[self._mode], self.accelerator.num_processes
        if not (keys := reference.unsettled(rows)):
            return
        # Every process must score the same number of replies, and a reward function may expect whole groups.
        per_process, samples = math.ceil(len(keys) / processes), max(2, self._group_size)
        keys = [keys[i % len(keys)] for i in range(per_process * processes) for _ in range(samples)]
        own = [rows[key] for key in self._own_part(keys)]
        seed = _key([self.args.seed, self.accelerator.process_index, reference.samples, keys])
        double = self._stand_in(
            quiet=True,
            state=copy.copy(self.state),
            _rows=own,
            rollout_func=None,
            use_vllm=False,
            _generate_single_turn=partial(self._sample_reference, seed),
            _pending_metrics=defaultdict(list),
            _pending_extra_logs=defaultdict(list),
        )
        prompts = [row["prompt"] for row in own]
        _, completion_ids, _, completions, *_ = double._generate(prompts)
        reference.add(keys, double._score(own, completions, completion_ids))

    def _own_part(self, gathered: Any) -> Any:
        size = len(gathered) // self.accelerator.num_processes
        return gathered[self.accelerator.process_index * size :][:size]

    def _score(self, rows: Rows, completions: list, completion_ids: list) -> np.ndarray:
        """All processes' rewards (replies, n), with costs negated, and NaN for no opinion."""
        logs = self._log_completion_extra, self._log_metric
        arguments = reward_arguments(rows, completions, completion_ids, self.state, *logs)
        own = call_rewards(self.stakeholder_names, self.reward_funcs, arguments, partial(profiling_context, self))
        rewards = np.concatenate(gather_object([own]))
        check_finite(rewards, self.stakeholder_names)
        self._silence.observe(self.stakeholder_names, rewards)
        return self._signs * rewards

    def _calculate_rewards(self, inputs: Rows, prompts: list, completions: list, completion_ids: list) -> Tensor:
        """Sets `reward_weights`, which TRL reads right after, to the negotiated weights on standardised rewards."""
        self._rewards = rewards = self._score(inputs, completions, completion_ids)
        if self.model.training:
            self._check_for_silence(completions, completion_ids)
        if self.args.save_samples:
            self._keep_samples(prompts, completions)
        reference = self._references[self._mode]
        reference.find_missing_scales(self._prompt_keys, rewards)
        self._units = reference.units(self._prompt_keys, rewards, self.negotiator.gains)
        # Under `normalize_then_sum`, TRL standardises each reward itself and skips the missing ones.
        sums_first = self.multi_objective_aggregation == "sum_then_normalize"
        if sums_first:
            rewards = fill_missing(rewards, self._group_size, reference.centres)
        # TRL goes on in float32. Only its `batch` scaling compares one group with another.
        rewards = without_offsets(
            rewards, len(rewards) if sums_first and self.scale_rewards == "batch" else self._group_size
        )
        if len(self.stakeholders) > 1 or self.args.weighting != "fixed":
            rewards = rewards / self._units
        self.reward_weights = torch.tensor(self._weights, dtype=torch.float)
        return torch.tensor(rewards, dtype=torch.float, device=self.accelerator.device)

    def _check_for_silence(self, completions: list, completion_ids: list) -> None:
        # A reward may be scheduled to start late.
        at_the_end = replace(self.state, global_step=self.state.max_steps - 1, epoch=self.state.num_train_epochs)

        def scores_any(name: str, rows: Rows) -> bool:
            rows = [row for row in rows for _ in range(self._group_size)]
            replies = (list(islice(cycle(own), len(rows))) for own in (completions, completion_ids))
            function = self.reward_funcs[self.stakeholder_names.index(name)]
            scores = call_rewards([name], [function], reward_arguments(rows, next(replies), next(replies), at_the_end))
            return any(gather_object([not np.isnan(scores).all()]))

        self._silence.check(self.train_dataset, self.state.global_step / max(1, self.state.max_steps), scores_any)

    def _keep_samples(self, prompts: list, completions: list) -> None:
        scores = self._own_part(self._rewards * self._signs)
        self.record_extras["samples"] = [
            sample_of(prompts[row], completions[row], rewards=self._by_name(scores[row]))
            for row in range(0, len(prompts), self._group_size)[:SAMPLES]
        ]

    def _log_rewards_as_scored(self) -> None:
        """TRL has just logged them negated or filled in, and their sum under weights that move."""
        metrics, rewards = self._metrics[self._mode], torch.from_numpy(self._rewards)
        total = (rewards * torch.tensor(self.args.reward_weights)).nansum(dim=1)[~rewards.isnan().all(dim=1)]
        metrics["reward"][-1], metrics["reward_std"][-1] = total.mean().item(), nanstd(total).item()
        for name, own in zip(self.stakeholder_names, (rewards * torch.from_numpy(self._signs)).T, strict=True):
            metrics[f"rewards/{name}/mean"][-1] = own.nanmean().item()
            metrics[f"rewards/{name}/std"][-1] = nanstd(own).item()
            replace_latest(self._logs["rewards"][name], own.tolist())

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        self._held_out.clear()
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        reference, keys = self._references["eval"], [key for key, own in self._held_out.items() for _ in own]
        units = reference.units(keys, np.concatenate(list(self._held_out.values())))
        means = np.ma.stack([np.ma.masked_invalid(rewards).mean(axis=0) for rewards in self._held_out.values()])
        by_prompt = np.ma.masked_invalid(means - reference.means(list(self._held_out))) / units
        results = {
            name: self._gain_metrics(gains.compressed(), np.arange(gains.count()))
            for name, gains in zip(self.stakeholder_names, by_prompt.T, strict=True)
            if gains.count()
        }
        output.metrics.update(self._held_out_summary(results, metric_key_prefix))
        return output

    def _resumable_state(self) -> dict[str, np.ndarray]:
        state = super()._resumable_state()
        for mode, reference in self._references.items():
            state |= {f"reference/{mode}/{name}": value for name, value in reference.state().items()}
        return state | {f"median/{name}": median.calibration for name, median in self._sources.medians.items()}

    def _reorder(self, order: list[int]) -> None:
        super()._reorder(order)
        self.reward_funcs: list = [self.reward_funcs[i] for i in order]
        self.args.reward_weights = [self.args.reward_weights[i] for i in order]
        self.reward_func_names, self._signs = self.stakeholder_names, self._signs[order]

    def _resume(self, state: dict[str, np.ndarray]) -> None:
        super()._resume(state)
        self._silence.excuse(name for name, count in self._by_name(state["samples"]).items() if count)
        for mode, reference in self._references.items():
            reference.restore({name: state[f"reference/{mode}/{name}"] for name in reference.state()})
        for name, median in self._sources.medians.items():
            median.calibration[:] = state[f"median/{name}"]

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if set(self.changed_settings) & set(DECIDE_THE_REWARDS):
            # The reference must be sampled and scored again, as the policy now is.
            self._references = {mode: ReferenceRewards(len(self.stakeholders)) for mode in self._references}
            for median in self._sources.medians.values():
                median.calibration[:] = np.nan


def replace_latest(log: Any, values: list[float]) -> None:
    """Overwrite the end of one of TRL's bounded logs of completions."""
    for back in range(1, min(len(log), len(values)) + 1):
        log[-back] = values[-back]


def _quantized_bases(model: Any, quantization: Any) -> dict[str, Any]:
    """The policy's base model and its bitsandbytes config, if it has one."""
    quantization = quantization or getattr(getattr(model, "config", None), "quantization_config", None)
    if not isinstance(quantization, BitsAndBytesConfig):
        return {}
    name = str(getattr(model, "name_or_path", model))
    return {PeftConfig.from_pretrained(name).base_model_name_or_path if is_adapter(name) else name: quantization}


def _check_prompts(dataset: Any, per_rollout: int) -> None:
    if isinstance(dataset, Dataset) and len(dataset) < per_rollout:
        raise ValueError(f"`train_dataset` has {len(dataset)} prompts, and one rollout needs {per_rollout}.")
    if isinstance(dataset, Dataset | IterableDataset) and "prompt" not in (columns := list(next(iter(dataset), ()))):
        raise ValueError(f"`train_dataset` must have rows with a column `prompt`, got the columns {columns}.")


def _key(value: Any) -> int:
    """A number that stands for `value` in every process and run."""
    text = json.dumps(value, sort_keys=True, default=str)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())
