"""`trl-cgao reward`"""

from dataclasses import dataclass
from typing import Any

from ..rewards.loading import load_classifier
from ..trainers import CGAORewardTrainer
from .model_options import ModelOptions
from .training import Job, prepare_on_pairs


@dataclass
class _RewardModelOptions(ModelOptions):
    lora_task_type: str = "SEQ_CLS"

    def load_adapter(self, name: str, **loading: Any) -> Any:
        return load_classifier(name, is_trainable=True, **loading)


def prepare(argv: list[str]) -> Job:
    return prepare_on_pairs("reward", argv, CGAORewardTrainer, _RewardModelOptions)
