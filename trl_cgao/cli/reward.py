"""`trl-cgao reward`"""

from dataclasses import dataclass

from ..trainers.reward.config import CGAORewardConfig
from ..trainers.reward.trainer import CGAORewardTrainer
from .data_options import DataOptions
from .model_options import ModelOptions
from .training import Job, prepare_training


@dataclass
class RewardModelOptions(ModelOptions):
    lora_task_type: str = "SEQ_CLS"


OPTIONS = (DataOptions, RewardModelOptions, CGAORewardConfig)


def prepare(argv: list[str]) -> Job:
    return prepare_training("reward", argv, CGAORewardTrainer, OPTIONS)
