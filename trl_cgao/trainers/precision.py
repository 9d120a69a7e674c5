"""Training in float32 where the default half precision is too coarse for the model."""

from typing import Any

from accelerate.utils import gather_object
from transformers.utils import logging

from ..forward import rounds_too_coarsely

logger = logging.get_logger(__name__)


def settle_precision(trainer: Any) -> str:
    """Measure the rounding on the trainer's model, before accelerate has wrapped it.

    Returns:
        `kept` if it is fine, `raised` if the trainer was switched to float32, and `coarse` if it had to stay as it is.
    """
    # Both take their precision from accelerate's config file, and a sharded model cannot run yet.
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        return "kept"
    with trainer.accelerator.autocast():
        is_coarse = rounds_too_coarsely(trainer.model, getattr(trainer, "_tokenizer", trainer.processing_class))
    if not any(gather_object([is_coarse])):
        return "kept"
    if not trainer.args.precision_is_default or getattr(trainer.model, "is_quantized", False):
        logger.warning("Half precision rounds this model's outputs so coarsely that losses and gains will be noise.")
        return "coarse"
    # A command builds its trainer again after this.
    logger.warning_once(
        "Half precision rounds this model's outputs too coarsely, so it trains in float32 (`bf16=False`)."
    )
    trainer.args.bf16 = trainer.accelerator.native_amp = False
    trainer.model.float()
    if (reference := getattr(trainer, "ref_model", None)) is not None:
        trainer.accelerator.unwrap_model(reference, keep_fp32_wrapper=False).float()
    return "raised"
