"""`trl-cgao grpo`"""

from ..trainers import CGAOGRPOTrainer
from .training import Job, prepare_on_prompts


def prepare(argv: list[str]) -> Job:
    return prepare_on_prompts("grpo", argv, CGAOGRPOTrainer)
