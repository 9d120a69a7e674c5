from dataclasses import dataclass

from trl import GRPOConfig

from ...checks import check_choice, check_range, option
from ...negotiation import NegotiationOptions
from ..config import SharedOptions

# TRL checks these names only at the first step, long after the model has loaded.
LOSS_TYPES = ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")


@dataclass
class CGAOGRPOConfig(SharedOptions, NegotiationOptions, GRPOConfig):
    """Configuration of `CGAOGRPOTrainer`: TRL's `GRPOConfig`, `NegotiationOptions`, `SharedOptions` and one more."""

    max_prompt_length: int | None = option(
        None, "Longer prompts lose their oldest tokens. By default, what leaves the model room to reply."
    )

    def __post_init__(self) -> None:
        NegotiationOptions.__post_init__(self)
        self._settle_shared_options()
        GRPOConfig.__post_init__(self)
        check_choice("loss_type", self.loss_type, LOSS_TYPES)
        check_choice("scale_rewards", self.scale_rewards, ("group", "batch", "none"))
        aggregations = ("sum_then_normalize", "normalize_then_sum")
        check_choice("multi_objective_aggregation", self.multi_objective_aggregation, aggregations)
        if self.max_prompt_length is not None:
            check_range("max_prompt_length", self.max_prompt_length, lowest=1)
        if self.sync_ref_model:
            raise ValueError("`sync_ref_model` is not supported: gains are measured against a fixed reference policy.")
