"""What all our configs add to TRL's."""

from dataclasses import dataclass, field
from typing import Any

from ..hardware import has_accelerator, has_fast_bfloat16, reclaim_cpu_cores


@dataclass
class ForwardOptions:
    fast_forward: bool = field(
        default=True,
        metadata={"help": "Compute each prompt once and no padding, on models for which that is proven exact."},
    )


def pick_hardware(config: Any) -> None:
    """Settle the device and precision that the user left open. TRL refuses a CPU unless it is told of it."""
    config.use_cpu = config.use_cpu or not has_accelerator()
    if config.use_cpu:
        reclaim_cpu_cores()
    if config.bf16 is None and not has_fast_bfloat16(config.use_cpu):
        config.bf16 = False


def check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {list(choices)}, got {value!r}.")
