from dataclasses import dataclass

from trl import DPOConfig

from ...checks import check_choice, check_range
from ...negotiation.options import NegotiationOptions, with_default
from ..config import SharedOptions

# TRL checks these names only at the first step, long after the model has loaded.
LOSS_TYPES = (
    *("sigmoid", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "aot", "aot_unpaired"),
    *("apo_zero", "apo_down", "discopop", "sft", "sigmoid_norm", "udpo"),
)
F_DIVERGENCES = ("reverse_kl", "forward_kl", "js_divergence", "alpha_divergence")


@dataclass
class CGAODPOConfig(SharedOptions, NegotiationOptions, DPOConfig):
    """Configuration of `CGAODPOTrainer`: TRL's `DPOConfig`, the `NegotiationOptions`, and the `SharedOptions`."""

    # DPO's gains are smaller and noisier than those of rewards.
    gain_floor: float = with_default("gain_floor", 0.02)
    decay: float = with_default("decay", 0.95)
    # Its agreement is that of real gradients, so it predicts a step better.
    lookahead: float = with_default("lookahead", 0.05)

    def __post_init__(self) -> None:
        NegotiationOptions.__post_init__(self)
        self._settle_shared_options()
        DPOConfig.__post_init__(self)
        for loss_type in self.loss_type:
            check_choice("loss_type", loss_type, LOSS_TYPES)
        check_choice("f_divergence_type", self.f_divergence_type, F_DIVERGENCES)
        check_choice("truncation_mode", self.truncation_mode, ("keep_start", "keep_end"))
        if self.max_length is not None:
            check_range("max_length", self.max_length, lowest=2)
