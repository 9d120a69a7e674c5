from dataclasses import dataclass

from trl import RewardConfig

from ..config import ForwardOptions, pick_hardware


@dataclass
class CGAORewardConfig(ForwardOptions, RewardConfig):
    """Configuration of `CGAORewardTrainer`: TRL's `RewardConfig`, and `fast_forward`."""

    def __post_init__(self) -> None:
        pick_hardware(self)
        super().__post_init__()
