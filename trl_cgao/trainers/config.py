"""What all our configs add to TRL's."""

import re
from dataclasses import dataclass
from typing import Any

from ..checks import check_range, option
from ..data.styles import check_style_option
from ..hardware import has_accelerator, has_fast_bfloat16, tune_cpu

# transformers minimises only a metric whose name ends in "loss".
_LOWER_IS_BETTER = "cgao/(loss|calibration_error|gain_error)/"


@dataclass
class StyleOption:
    style: str | None = option(
        None,
        "How rows are written for the model: `chat` goes through its chat template, `dialogue` is HH-RLHF's text, and "
        "`plain` leaves them as they are. The default is `plain`, but in the commands `chat` if there is a template.",
    )


@dataclass
class SharedOptions(StyleOption):
    save_samples: bool = option(
        False, "Show four prompts with replies in the record and the report, which lie beside the model."
    )
    fast_forward: bool = option(
        True, "Compute each prompt once and no padding, on models for which that is proven exact."
    )
    early_stopping_patience: int | None = option(
        None,
        "Stop after this many evaluations in which validation welfare did not rise, and keep the best weights. Sets "
        "`load_best_model_at_end`, and saves a checkpoint at each new best instead of by `save_strategy`.",
    )
    early_stopping_threshold: float = option(0.0, "A smaller rise than this does not count.")
    early_stopping_requires_core: bool = option(False, "Stop early only while no coalition objects to the shares.")
    l1_penalty: float = option(
        0.0, "After each step, move LoRA's weights towards 0 by this times the learning rate, stopping at exactly 0."
    )
    l2_penalty: float = option(0.0, "After each step, divide LoRA's weights by 1 + this times the learning rate.")

    def _settle_shared_options(self: Any) -> None:
        """To be called before TRL's `__post_init__`."""
        pick_hardware(self)
        check_style_option(self.style)
        if self.greater_is_better is None and re.search(_LOWER_IS_BETTER, self.metric_for_best_model or ""):
            self.greater_is_better = False
        for name in ("early_stopping_threshold", "l1_penalty", "l2_penalty"):
            check_range(name, getattr(self, name))
        if self.early_stopping_patience is None:
            if self.early_stopping_threshold or self.early_stopping_requires_core:
                raise ValueError("The other `early_stopping_` options need `early_stopping_patience`.")
            return
        check_range("early_stopping_patience", self.early_stopping_patience, lowest=1)
        if self.eval_strategy == "no":
            raise ValueError("`early_stopping_patience` needs evaluations. Set `eval_strategy` to `steps` or `epoch`.")
        self.load_best_model_at_end, self.save_strategy = True, "best"
        self.metric_for_best_model = self.metric_for_best_model or "cgao/welfare"


def pick_hardware(config: Any) -> None:
    """Settle the device and precision that the user left open. TRL refuses a CPU unless it is told of it."""
    config.use_cpu = config.use_cpu or not has_accelerator()
    if config.use_cpu:
        tune_cpu()
    config.precision_is_default = config.bf16 is None and not config.fp16
    if config.bf16 is None and not has_fast_bfloat16(config.use_cpu):
        config.bf16 = False
