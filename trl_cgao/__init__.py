"""Fine-tune one language model for several stakeholders who disagree."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .data import load_preferences, split_by_prompt
    from .evaluation import evaluate
    from .negotiation import negotiate
    from .report import write_report
    from .rewards import Classifier, Principle, RewardModel
    from .stakeholder import Stakeholder
    from .trainers.dpo.config import CGAODPOConfig
    from .trainers.dpo.trainer import CGAODPOTrainer
    from .trainers.grpo.config import CGAOGRPOConfig
    from .trainers.grpo.trainer import CGAOGRPOTrainer
    from .trainers.ppo.config import CGAOPPOConfig
    from .trainers.ppo.trainer import CGAOPPOTrainer
    from .trainers.reward.config import CGAORewardConfig
    from .trainers.reward.trainer import CGAORewardTrainer

__all__ = [
    "CGAODPOConfig",
    "CGAODPOTrainer",
    "CGAOGRPOConfig",
    "CGAOGRPOTrainer",
    "CGAOPPOConfig",
    "CGAOPPOTrainer",
    "CGAORewardConfig",
    "CGAORewardTrainer",
    "Classifier",
    "Principle",
    "RewardModel",
    "Stakeholder",
    "evaluate",
    "load_preferences",
    "negotiate",
    "split_by_prompt",
    "write_report",
]

# Imported on first use, so that the maths and `--help` do not wait for torch.
_MODULES = {
    "Stakeholder": "stakeholder",
    "evaluate": "evaluation",
    "negotiate": "negotiation",
    "write_report": "report",
    **dict.fromkeys(["load_preferences", "split_by_prompt"], "data"),
    **dict.fromkeys(["Classifier", "Principle", "RewardModel"], "rewards"),
    **{
        f"CGAO{method}{part}": f"trainers.{method.lower()}.{part.lower()}"
        for method in ("DPO", "GRPO", "PPO", "Reward")
        for part in ("Config", "Trainer")
    },
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
