"""`trl-cgao grpo`"""

from ..trainers.grpo.config import CGAOGRPOConfig
from ..trainers.grpo.trainer import CGAOGRPOTrainer
from .model_options import ModelOptions
from .reward_options import RewardOptions
from .training import Job, prepare_training

TRAINER = CGAOGRPOTrainer
OPTIONS = (RewardOptions, ModelOptions, CGAOGRPOConfig)


def prepare(argv: list[str]) -> Job:
    return prepare_training("grpo", argv, TRAINER, OPTIONS)
