from dataclasses import dataclass

from trl import RewardConfig

from ..config import SharedOptions


@dataclass
class CGAORewardConfig(SharedOptions, RewardConfig):
    """Configuration of `CGAORewardTrainer`. It has all the options of TRL's `RewardConfig`, and these.

    Args:
        style: How rows are written for the model: `plain` (the default), `dialogue` or `chat`.
        save_samples: It has no effect, since a reward model writes no replies.
        fast_forward: Whether to compute each prompt once and skip padding, where that is exact.
        early_stopping_patience: Stop after this many evaluations without progress. Raise it to wait longer.
        early_stopping_threshold: The smallest rise in validation welfare that is progress. Raise it to stop sooner.
        early_stopping_requires_core: Refused, since reward training has no negotiation.
        l1_penalty: Raise it for a sparser LoRA adapter.
        l2_penalty: Raise it for a smaller LoRA adapter.

    Example:
        ```python
        from trl_cgao import CGAORewardConfig

        args = CGAORewardConfig("runs/reward", learning_rate=1e-4, max_length=512)
        ```
    """

    def __post_init__(self) -> None:
        if self.early_stopping_requires_core:
            raise ValueError("`early_stopping_requires_core` needs a negotiation, and reward training has none.")
        super().__post_init__()
