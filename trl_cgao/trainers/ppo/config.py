import math
from dataclasses import dataclass, fields

from ...checks import check_choice, check_range, option
from ..grpo.config import CGAOGRPOConfig

# Inherited options that PPO sets from one of its own.
_RENAMED = {"num_iterations": "num_ppo_epochs", "epsilon": "cliprange", "max_completion_length": "response_length"}
# Inherited options that PPO cannot honour, and why.
_REFUSED = {
    "beta": "the KL term is in the reward, so set `kl_coef`",
    "use_bias_correction_kl": "the KL term is in the reward",
    "scale_rewards": "advantages come from the critic and are whitened",
    "multi_objective_aggregation": "each stakeholder's advantages come from its own critic",
    "mask_truncated_completions": "the critic needs every reply, so set `missing_eos_penalty`",
    "off_policy_mask_threshold": "it needs one advantage for each reply",
    "importance_sampling_level": "PPO clips the ratio of each token",
    "neftune_noise_alpha": "its noise would move the ratio before any update",
    "loss_type": "PPO has its own clipped loss",
    **dict.fromkeys(["sapo_temperature_neg", "sapo_temperature_pos"], "PPO has its own clipped loss"),
    **dict.fromkeys(
        ["vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg"], "PPO has its own clipped loss"
    ),
}


@dataclass
class CGAOPPOConfig(CGAOGRPOConfig):
    """Configuration of `CGAOPPOTrainer`: `CGAOGRPOConfig`, and the options and defaults of TRL 1.12's `PPOConfig`."""

    learning_rate: float = option(3e-6, "The initial learning rate for AdamW.")
    temperature: float = option(0.7, "The temperature for sampling.")
    num_generations: int = option(1, "Replies sampled for each prompt.")
    disable_dropout: bool = option(True, "Dropout would make the ratio differ from 1 before any update.")
    num_iterations: int | None = option(None, "Set `num_ppo_epochs` instead.")
    epsilon: float | None = option(None, "Set `cliprange` instead.")
    max_completion_length: int | None = option(None, "Set `response_length` instead.")
    response_length: int = option(53, "The most tokens in a reply.")
    num_ppo_epochs: int = option(4, "Passes over each rollout.")
    total_episodes: int | None = option(None, "Replies to train on in all. Sets `max_steps`.")
    kl_coef: float = option(0.05, "The penalty for each nat of KL, in standard deviations of the rewards.")
    kl_estimator: str = option("k1", "`k1` (the log-ratio) or `k3`.")
    cliprange: float = option(0.2, "How far the policy's ratio may move from 1.")
    cliprange_value: float = option(0.2, "How far a value may move within one rollout.")
    vf_coef: float = option(0.1, "The weight of the value loss.")
    gamma: float = option(1.0, "The discount factor.")
    lam: float = option(0.95, "λ of generalised advantage estimation.")
    missing_eos_penalty: float | None = option(None, "Taken off an unfinished reply's rewards, in standard deviations.")
    whiten_rewards: bool = option(False, "Scale each stakeholder's per-token rewards to unit variance.")

    def __post_init__(self) -> None:
        self._check_own_options()
        inherited = {entry.name: entry.default for entry in fields(CGAOGRPOConfig)}
        for name, reason in _REFUSED.items():
            if getattr(self, name) != inherited[name]:
                raise ValueError(f"PPO cannot honour `{name}={getattr(self, name)!r}`: {reason}.")
        for name, own in _RENAMED.items():
            if getattr(self, name) not in (None, getattr(self, own)):
                raise ValueError(f"PPO calls `{name}` `{own}`. Set that instead.")
            setattr(self, name, getattr(self, own))

        # GRPO refuses one reply a prompt, so it is shown a group as large as one process's part of a rollout.
        samples = self.num_generations
        self.num_generations_eval: int = self.num_generations_eval or samples
        if samples == 1:
            steps = self.steps_per_generation or self.gradient_accumulation_steps
            self.num_generations = self.generation_batch_size or self.per_device_train_batch_size * steps
            if self.num_generations < 2:
                raise ValueError("A rollout needs two replies. Raise the batch size or `gradient_accumulation_steps`.")
        super().__post_init__()
        self.num_generations = samples
        if self.num_ppo_epochs > 1 and self.steps_per_generation % self.gradient_accumulation_steps:
            raise ValueError(
                "Each PPO epoch needs whole steps: make a rollout a multiple of one optimizer step's batch."
            )
        if self.total_episodes is not None:
            self._steps_from_episodes(self.total_episodes)

    def _check_own_options(self) -> None:
        check_choice("kl_estimator", self.kl_estimator, ("k1", "k3"))
        ranges = {
            **dict.fromkeys(
                ["kl_coef", "cliprange", "cliprange_value", "vf_coef", "missing_eos_penalty"], (0, math.inf)
            ),
            **dict.fromkeys(["num_generations", "response_length", "num_ppo_epochs", "total_episodes"], (1, math.inf)),
            **dict.fromkeys(["gamma", "lam"], (0, 1)),
        }
        for name, limits in ranges.items():
            if (value := getattr(self, name)) is not None:
                check_range(name, value, *limits)

    def _steps_from_episodes(self, episodes: int) -> None:
        if self.max_steps > 0:
            raise ValueError("Set either `total_episodes` or `max_steps`, not both.")
        micro_batches = (
            math.ceil(episodes / self.generation_batch_size) * self.steps_per_generation * self.num_ppo_epochs
        )
        self.max_steps: int = math.ceil(micro_batches / self.gradient_accumulation_steps)
