import math
from dataclasses import dataclass, fields

from ...checks import check_choice, check_range, option
from ...compat.grpo import allowing_lone_replies
from ..grpo.config import CGAOGRPOConfig

# Inherited options that PPO sets from one of its own.
_RENAMED = {"num_iterations": "num_ppo_epochs", "epsilon": "cliprange", "max_completion_length": "response_length"}
# Inherited options that PPO cannot honour, and why.
_REFUSED = {
    "sync_ref_model": "its KL penalty is against a fixed reference",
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
    """Configuration of `CGAOPPOTrainer`: `CGAOGRPOConfig`, with the options and defaults of TRL 1.12's `PPOConfig`.

    Args:
        learning_rate: AdamW's initial learning rate. With LoRA, raise it to about 1e-4.
        temperature: Raise it to sample more varied replies.
        num_generations: Replies to each prompt. Raise it to put fewer prompts in a rollout, each with more replies.
        disable_dropout: Dropout would move the policy's ratio away from 1 before any update.
        num_iterations: Set `num_ppo_epochs` instead.
        epsilon: Set `cliprange` instead.
        max_completion_length: Set `response_length` instead.
        response_length: Raise it to allow replies more tokens, which takes longer.
        num_ppo_epochs: Raise it to train on each rollout more often, further from the policy that sampled it.
        total_episodes: Raise it to train on more replies in all. It sets `max_steps`.
        kl_coef: Raise it to stay closer to the reference. It is in standard deviations of the rewards, for each nat.
        kl_estimator: `k1`, the log-ratio, or `k3`, which is never negative.
        cliprange: Raise it to let the policy move further on one rollout.
        cliprange_value: Raise it to let the critic move further on one rollout.
        vf_coef: Raise it to give the critic's loss more weight beside the policy's.
        gamma: The discount factor. Raise it to give early tokens more credit for a reply's reward.
        lam: Raise it to base advantages more on the rewards and less on the critic, with less bias and more noise.
        missing_eos_penalty: Raise it to favour replies that end by themselves. It is in standard deviations.
        whiten_rewards: Whether to scale each stakeholder's per-token rewards to unit variance.

    Example:
        ```python
        from trl_cgao import CGAOPPOConfig

        args = CGAOPPOConfig("runs/ppo", learning_rate=1e-4, total_episodes=10_000, kl_coef=0.1)
        ```
    """

    learning_rate: float = option(3e-6, "AdamW's initial learning rate. With LoRA, raise it to about 1e-4.")
    temperature: float = option(0.7, "Raise it to sample more varied replies.")
    num_generations: int = option(1, "Replies to each prompt. Raise it to put fewer prompts in a rollout.")
    disable_dropout: bool = option(True, "Dropout would move the policy's ratio away from 1 before any update.")
    num_iterations: int | None = option(None, "Set `num_ppo_epochs` instead.")
    epsilon: float | None = option(None, "Set `cliprange` instead.")
    max_completion_length: int | None = option(None, "Set `response_length` instead.")
    response_length: int = option(53, "Raise it to allow replies more tokens, which takes longer.")
    num_ppo_epochs: int = option(4, "Raise it to train on each rollout more often.")
    total_episodes: int | None = option(None, "Raise it to train on more replies in all. It sets `max_steps`.")
    kl_coef: float = option(0.05, "The KL penalty, in standard deviations. Raise it to stay closer to the reference.")
    kl_estimator: str = option("k1", "`k1`, the log-ratio, or `k3`, which is never negative.")
    cliprange: float = option(0.2, "Raise it to let the policy move further on one rollout.")
    cliprange_value: float = option(0.2, "Raise it to let the critic move further on one rollout.")
    vf_coef: float = option(0.1, "Raise it to give the critic's loss more weight beside the policy's.")
    gamma: float = option(1.0, "The discount factor. Raise it to give early tokens more credit for a reply's reward.")
    lam: float = option(0.95, "Raise it to base advantages more on the rewards and less on the critic.")
    missing_eos_penalty: float | None = option(None, "Raise it to favour replies that end by themselves.")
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

        self.num_generations_eval: int = self.num_generations_eval or self.num_generations
        with allowing_lone_replies(self):
            super().__post_init__()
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
