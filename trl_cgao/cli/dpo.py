"""`trl-cgao dpo`"""

from ..trainers import CGAODPOConfig, CGAODPOTrainer
from .data_options import DataOptions
from .model_options import ModelOptions
from .training import Job, prepare_training

TRAINER = CGAODPOTrainer
OPTIONS = (DataOptions, ModelOptions, CGAODPOConfig)


def prepare(argv: list[str]) -> Job:
    return prepare_training("dpo", argv, TRAINER, OPTIONS)
