from dataclasses import dataclass

from trl import GRPOConfig

from ...checks import check_choice, check_range, option
from ...negotiation.options import NegotiationOptions, with_default
from ..config import SharedOptions

# TRL checks these names only at the first step, long after the model has loaded.
LOSS_TYPES = ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")


@dataclass
class CGAOGRPOConfig(SharedOptions, NegotiationOptions, GRPOConfig):
    """Configuration of `CGAOGRPOTrainer`. It has all the options of TRL's `GRPOConfig`, and these.

    Args:
        weighting: The rule that chooses the weights: `cgao`, `pooled` (stock TRL's update), `fixed`, `nash`,
            `worst_group`, or a `Weighting` of your own.
        fairness_weight: Raise it to give more weight to each stakeholder who has gained less.
        consensus_weight: Raise it to give a lone dissenter more, and a majority of allies less.
        inequality_aversion: Raise it to give more weight to whoever gains, but less than the others.
        conflict_weight: Raise it to keep opponents in separate coalitions. It hardly ever changes the weights.
        voting_weight: Raise it from 0 to 1 to replace the Shapley values in the shares with Banzhaf values.
        gain_floor: Gains much smaller than this count as equal. Raise it to react less to small gains.
        decay: The part of the running means that each update keeps. Raise it for steadier weights that react later.
        worst_group_rate: Raise it to make `worst_group` move weight to the worst off faster.
        max_prompt_length: Raise it to keep more of a long prompt's start. By default, what leaves room to reply.
        multi_objective_aggregation: As in TRL, but `normalize_then_sum` by default where several rewards are weighted.
        style: How rows are written for the model: `plain` (the default), `dialogue` or `chat`.
        save_samples: Whether the record and the report show four prompts with replies.
        fast_forward: Whether to compute each prompt once and skip padding, where that is exact.
        early_stopping_patience: Stop after this many evaluations without progress. Raise it to wait longer.
        early_stopping_threshold: The smallest rise in validation welfare that is progress. Raise it to stop sooner.
        early_stopping_requires_core: Whether to stop early only while no coalition objects to the Shapley values.
        l1_penalty: Raise it for a sparser LoRA adapter.
        l2_penalty: Raise it for a smaller LoRA adapter.

    Example:
        ```python
        from trl_cgao import CGAOGRPOConfig

        # The first reward has twice the second's claim to gain, and the third is only monitored.
        args = CGAOGRPOConfig("runs/grpo", num_generations=8, reward_weights=[2, 1, 0])
        ```
    """

    # Noise or a KL penalty limits these steps, so equal weights already give independent rewards equal normalised
    # gains. Unequal gains then mostly show which reward is harder to learn.
    inequality_aversion: float = with_default("inequality_aversion", 0.25)
    max_prompt_length: int | None = option(
        None, "Raise it to keep more of a long prompt's start. By default, what leaves the model room to reply."
    )

    multi_objective_aggregation: str | None = option(
        None,
        "`normalize_then_sum` scales each reward within each group before the weights apply, and `sum_then_normalize` "
        "scales only their sum. By default it is the first for several rewards, unless `weighting` is `pooled` or "
        "`scale_rewards` is set.",
    )

    def aggregation_for(self, rewards: int) -> str:
        """`multi_objective_aggregation`, or its default for so many rewards."""
        # Scaling within each group raised the mean gain on a pretrained model: see docs/results.md.
        by_group = rewards > 1 and self.scale_rewards == "group" and not self.is_pooled
        return self.multi_objective_aggregation or ("normalize_then_sum" if by_group else "sum_then_normalize")

    def __post_init__(self) -> None:
        self.check_negotiation_options()
        super().__post_init__()
        check_choice("loss_type", self.loss_type, LOSS_TYPES)
        check_choice("scale_rewards", self.scale_rewards, ("group", "batch", "none"))
        aggregations = ("sum_then_normalize", "normalize_then_sum")
        check_choice("multi_objective_aggregation", self.aggregation_for(1), aggregations)
        if self.max_prompt_length is not None:
            check_range("max_prompt_length", self.max_prompt_length, lowest=1)
