"""`trl-cgao ppo`"""

from ..trainers import CGAOPPOTrainer
from .training import Job, prepare_on_prompts


def prepare(argv: list[str]) -> Job:
    return prepare_on_prompts("ppo", argv, CGAOPPOTrainer)
