from dataclasses import dataclass

from trl import DPOConfig

from ...checks import check_choice, check_range, option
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
    """Configuration of `CGAODPOTrainer`. It has all the options of TRL's `DPOConfig`, and these.

    Args:
        weighting: The rule that chooses the weights: `cgao`, `pooled` (stock TRL's update), `fixed`, `nash`,
            `worst_group`, or a `Weighting` of your own.
        fairness_weight: Raise it to give more weight to each stakeholder who has gained less.
        consensus_weight: Raise it to give a lone dissenter more, and a majority of allies less.
        inequality_aversion: Raise it to give more weight to whoever gains, but less than the others.
        conflict_weight: Raise it to keep opponents in separate coalitions. It hardly ever changes the weights.
        voting_weight: Raise it from 0 to 1 to replace the Shapley values in the shares with Banzhaf values.
        gain_floor: Gains much smaller than this count as equal. Raise it to react less to small gains.
        decay: The part of the running means that each update keeps. Raise it for steadier weights that react later.
        worst_group_rate: Raise it to make `worst_group` move weight to the worst off faster.
        final_correction: Whether `cgao` ends by moving an adapter that leaves someone without a clear gain.
        use_muon: Whether to train LoRA with Muon instead of `optim`. Opponents then gain more together.
        style: How rows are written for the model: `plain` (the default), `dialogue` or `chat`.
        save_samples: Whether the record and the report show four prompts with replies.
        fast_forward: Whether to compute each prompt once and skip padding, where that is exact.
        early_stopping_patience: Stop after this many evaluations without progress. Raise it to wait longer.
        early_stopping_threshold: The smallest rise in validation welfare that is progress. Raise it to stop sooner.
        early_stopping_requires_core: Whether to stop early only while no coalition objects to the Shapley values.
        l1_penalty: Raise it for a sparser LoRA adapter.
        l2_penalty: Raise it for a smaller LoRA adapter.

    Example:
        ```python
        from trl_cgao import CGAODPOConfig

        args = CGAODPOConfig("runs/dpo", learning_rate=2e-4, beta=0.1, consensus_weight=2)
        ```
    """

    final_correction: bool = option(
        True,
        "After training under `cgao`, move the adapter by the least that leaves every stakeholder clearly above the "
        "reference on the validation data.",
    )
    use_muon: bool = option(
        False,
        "Train the LoRA adapter with Muon instead of `optim`, at the same learning rate. It finds more of what "
        "opposed stakeholders have in common.",
    )
    # DPO's gains are smaller and noisier than those of rewards.
    gain_floor: float = with_default("gain_floor", 0.02)
    decay: float = with_default("decay", 0.95)

    def __post_init__(self) -> None:
        self.check_negotiation_options()
        super().__post_init__()
        for loss_type in self.loss_type:
            check_choice("loss_type", loss_type, LOSS_TYPES)
        check_choice("f_divergence_type", self.f_divergence_type, F_DIVERGENCES)
        check_choice("truncation_mode", self.truncation_mode, ("keep_start", "keep_end"))
        if self.max_length is not None:
            check_range("max_length", self.max_length, lowest=2)

    @property
    def corrects_at_end(self) -> bool:
        return self.final_correction and self.weighting == "cgao"
