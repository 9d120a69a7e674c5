"""`trl-cgao dpo`"""

from ..trainers.dpo.config import CGAODPOConfig
from ..trainers.dpo.trainer import CGAODPOTrainer
from .data_options import DataOptions
from .model_options import ModelOptions
from .training import Job, prepare_training

TRAINER = CGAODPOTrainer
OPTIONS = (DataOptions, ModelOptions, CGAODPOConfig)


def prepare(argv: list[str]) -> Job:
    return prepare_training("dpo", argv, TRAINER, OPTIONS)
