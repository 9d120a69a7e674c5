"""Subclasses of TRL's trainers and configs."""

from .dpo.config import CGAODPOConfig
from .dpo.trainer import CGAODPOTrainer
from .grpo.config import CGAOGRPOConfig
from .grpo.trainer import CGAOGRPOTrainer
from .ppo.config import CGAOPPOConfig
from .ppo.trainer import CGAOPPOTrainer
from .reward.config import CGAORewardConfig
from .reward.trainer import CGAORewardTrainer

__all__ = [
    "CGAODPOConfig",
    "CGAODPOTrainer",
    "CGAOGRPOConfig",
    "CGAOGRPOTrainer",
    "CGAOPPOConfig",
    "CGAOPPOTrainer",
    "CGAORewardConfig",
    "CGAORewardTrainer",
]
