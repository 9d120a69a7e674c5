"""`trl-cgao ppo`"""

from ..trainers.ppo.config import CGAOPPOConfig
from ..trainers.ppo.trainer import CGAOPPOTrainer
from .model_options import ModelOptions
from .reward_options import RewardOptions
from .training import Job, prepare_training

TRAINER = CGAOPPOTrainer
OPTIONS = (RewardOptions, ModelOptions, CGAOPPOConfig)


def prepare(argv: list[str]) -> Job:
    return prepare_training("ppo", argv, TRAINER, OPTIONS)
