from dataclasses import dataclass, field

from trl import GRPOConfig

from ...negotiation import NegotiationOptions
from ..config import ForwardOptions, check_choice, pick_hardware

# TRL checks these names only at the first step, long after the model has loaded.
LOSS_TYPES = ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo")


@dataclass
class CGAOGRPOConfig(ForwardOptions, NegotiationOptions, GRPOConfig):
    """Configuration of `CGAOGRPOTrainer`: TRL's `GRPOConfig`, the `NegotiationOptions`, and two more options."""

    max_prompt_length: int | None = field(
        default=None,
        metadata={"help": "Longer prompts lose their oldest tokens. By default, what leaves the model room to reply."},
    )

    def __post_init__(self) -> None:
        NegotiationOptions.__post_init__(self)
        pick_hardware(self)
        GRPOConfig.__post_init__(self)
        check_choice("loss_type", self.loss_type, LOSS_TYPES)
        check_choice("scale_rewards", self.scale_rewards, ("group", "batch", "none"))
        aggregations = ("sum_then_normalize", "normalize_then_sum")
        check_choice("multi_objective_aggregation", self.multi_objective_aggregation, aggregations)
        if self.max_prompt_length is not None and self.max_prompt_length < 1:
            raise ValueError(f"`max_prompt_length` must be at least 1, got {self.max_prompt_length}.")
        if self.sync_ref_model:
            raise ValueError("`sync_ref_model` is not supported: gains are measured against a fixed reference policy.")
