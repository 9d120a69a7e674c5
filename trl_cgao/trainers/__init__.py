"""Subclasses of TRL's trainers and configs."""

from .dpo_config import CGAODPOConfig
from .dpo_trainer import CGAODPOTrainer

__all__ = ["CGAODPOConfig", "CGAODPOTrainer"]
