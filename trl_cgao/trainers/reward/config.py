from dataclasses import dataclass

from trl import RewardConfig

from ..config import SharedOptions


@dataclass
class CGAORewardConfig(SharedOptions, RewardConfig):
    """Configuration of `CGAORewardTrainer`: TRL's `RewardConfig`, and the `SharedOptions`."""

    def __post_init__(self) -> None:
        self._settle_shared_options()
        if self.early_stopping_requires_core:
            raise ValueError("`early_stopping_requires_core` needs a negotiation, and reward training has none.")
        super().__post_init__()
