"""Fine-tune one language model for several stakeholders who disagree."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .data import load_preferences as load_preferences
    from .data import split_by_prompt as split_by_prompt
    from .evaluation import evaluate as evaluate
    from .negotiation import Weighting as Weighting
    from .negotiation import negotiate as negotiate
    from .report import write_report as write_report
    from .rewards import Classifier as Classifier
    from .rewards import Principle as Principle
    from .rewards import RewardModel as RewardModel
    from .stakeholder import Stakeholder as Stakeholder
    from .trainers.dpo.config import CGAODPOConfig as CGAODPOConfig
    from .trainers.dpo.trainer import CGAODPOTrainer as CGAODPOTrainer
    from .trainers.grpo.config import CGAOGRPOConfig as CGAOGRPOConfig
    from .trainers.grpo.trainer import CGAOGRPOTrainer as CGAOGRPOTrainer
    from .trainers.ppo.config import CGAOPPOConfig as CGAOPPOConfig
    from .trainers.ppo.trainer import CGAOPPOTrainer as CGAOPPOTrainer
    from .trainers.reward.config import CGAORewardConfig as CGAORewardConfig
    from .trainers.reward.trainer import CGAORewardTrainer as CGAORewardTrainer
else:
    # The module of each public name. It is imported on first use, so that the maths and `--help` do not wait for torch.
    _MODULES = {
        "Stakeholder": "stakeholder",
        "evaluate": "evaluation",
        "write_report": "report",
        **dict.fromkeys(["negotiate", "Weighting"], "negotiation"),
        **dict.fromkeys(["load_preferences", "split_by_prompt"], "data"),
        **dict.fromkeys(["Classifier", "Principle", "RewardModel"], "rewards"),
        **{
            f"CGAO{method}{part}": f"trainers.{method.lower()}.{part.lower()}"
            for method in ("DPO", "GRPO", "PPO", "Reward")
            for part in ("Config", "Trainer")
        },
    }
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            return getattr(import_module(f".{_MODULES[name]}", __name__), name)
        except ImportError as error:
            error.add_note("trl_cgao may not support the installed TRL, transformers or PEFT. See docs/versions.md.")
            raise

    def __dir__() -> list[str]:
        return __all__
