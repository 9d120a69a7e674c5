"""What all our configs add to TRL's."""

import re
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from ..checks import check_range, option
from ..compat.contracts import check_contracts
from ..data.styles import check_style_option
from ..hardware import has_accelerator, has_fast_bfloat16

# transformers minimises only a metric whose name ends in "loss".
_LOWER_IS_BETTER = "cgao/(loss|calibration_error|gain_error)/"


@dataclass
class StyleOption:
    """The one option that SFT shares with the other trainers. It goes before one of TRL's configs."""

    style: str | None = option(
        None,
        "How rows are written for the model: `chat` goes through its chat template, `dialogue` is HH-RLHF's text, and "
        "`plain` leaves them as they are. The default is `plain`, but in the commands `chat` if there is a template.",
    )

    def __post_init__(self: Any) -> None:
        check_contracts(self)
        check_style_option(self.style)
        # TRL refuses a CPU unless it is told of it, and would emulate bfloat16 where the hardware has none.
        self.use_cpu = self.use_cpu or not has_accelerator()
        self.precision_is_default = self.bf16 is None and not self.fp16
        if self.bf16 is None and not has_fast_bfloat16(self.use_cpu):
            self.bf16 = False
        super().__post_init__()  # type: ignore[misc]


@dataclass
class SharedOptions(StyleOption):
    """The options of all four trainers. Each field's `help` says what it does."""

    save_samples: bool = option(
        False, "Show four prompts with replies in the record and the report, which are saved beside the model."
    )
    fast_forward: bool = option(
        True, "Compute each prompt once and skip padding, on models for which tests prove that exact."
    )
    early_stopping_patience: int | None = option(
        None,
        "Stop after this many evaluations in which the validation welfare did not rise, and keep the best weights. "
        "Raise it to wait longer. It sets `load_best_model_at_end`, and saves a checkpoint at each new best instead of "
        "by `save_strategy`.",
    )
    early_stopping_threshold: float = option(
        0.0, "The smallest rise in the validation welfare that counts as progress. Raise it to stop sooner."
    )
    early_stopping_requires_core: bool = option(
        False, "Stop early only while no coalition of stakeholders could do better than its Shapley values."
    )
    l1_penalty: float = option(
        0.0,
        "After each step, move LoRA's weights towards 0 by this times the learning rate. Raise it for a sparser "
        "adapter, which stays closer to the starting model.",
    )
    l2_penalty: float = option(
        0.0,
        "After each step, divide LoRA's weights by 1 plus this times the learning rate. Raise it to stay closer to the "
        "starting model.",
    )

    def __post_init__(self: Any) -> None:
        if self.greater_is_better is None and re.search(_LOWER_IS_BETTER, self.metric_for_best_model or ""):
            self.greater_is_better = False
        for name in ("early_stopping_threshold", "l1_penalty", "l2_penalty"):
            check_range(name, getattr(self, name))
        if self.early_stopping_patience is not None:
            check_range("early_stopping_patience", self.early_stopping_patience, lowest=1)
            if self.eval_strategy == "no":
                raise ValueError(
                    "`early_stopping_patience` needs evaluations. Set `eval_strategy` to `steps` or `epoch`."
                )
            self.load_best_model_at_end, self.save_strategy = True, "best"
            self.metric_for_best_model = self.metric_for_best_model or "cgao/welfare"
        elif self.early_stopping_threshold or self.early_stopping_requires_core:
            raise ValueError("The other `early_stopping_` options need `early_stopping_patience`.")
        super().__post_init__()

    def to_dict(self: Any) -> dict[str, Any]:
        """Loggers write this as JSON, so a user's own weighting appears by its name."""
        options = super().to_dict()  # type: ignore[misc]
        return options | ({"weighting": self.weighting_name} if "weighting" in options else {})


def checked_config(args: Any, config_class: Any, model: Any, method: str) -> Any:
    """A trainer's `args`, or the defaults with an `output_dir` that is named as TRL names it."""
    if args is None:
        args = config_class(f"{PurePath(getattr(model, 'name_or_path', model)).name}-{method}")
    elif not isinstance(args, config_class):
        raise TypeError(f"`args` must be a `{config_class.__name__}`, got {type(args).__name__}.")
    if args.parallelism_config is not None and args.parallelism_config.non_data_parallel_size > 1:
        raise ValueError("Tensor, context and sequence parallelism are not supported: each rank needs whole rows.")
    return args
