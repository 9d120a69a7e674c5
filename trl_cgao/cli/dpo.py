"""`trl-cgao dpo`"""

from ..trainers import CGAODPOTrainer
from .model_options import ModelOptions
from .training import Job, prepare_on_pairs


def prepare(argv: list[str]) -> Job:
    return prepare_on_pairs("dpo", argv, CGAODPOTrainer, ModelOptions)
