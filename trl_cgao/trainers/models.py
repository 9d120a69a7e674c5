"""Getting a trainer's models ready: the reference policy, the precision and the forward pass."""

from typing import TYPE_CHECKING, Any

from accelerate.utils import gather_object, is_peft_model
from transformers.utils import logging
from trl import DPOTrainer, GRPOTrainer
from trl.trainer.utils import add_fused_lm_head, disable_dropout_in_model

from .. import forward
from ..forward.placement import answer_on, frozen_copy
from .adapters import check_adapter, check_adapter_runs, keep_starting_adapter
from .ppo.critic import CRITIC

if TYPE_CHECKING:
    from .base import BaseTrainer

logger = logging.get_logger(__name__)


def keep_reference(trainer: BaseTrainer) -> None:
    """Gains are measured against the starting model, which TRL keeps only where its own loss needs it."""
    model, args = trainer.model, trainer.args
    # The critic of an earlier PPO run is no part of the policy.
    if hasattr(base := forward.base_of(model), CRITIC):
        getattr(base, CRITIC).requires_grad_(False)
    is_own_reference = isinstance(trainer, DPOTrainer | GRPOTrainer) and trainer.ref_model is None
    if is_peft_model(model):
        if is_own_reference:
            keep_starting_adapter(model, trainer.continues_adapter)
            # A copy that was just added has dropout layers of its own.
            if args.disable_dropout:
                disable_dropout_in_model(model)
        check_adapter(model, is_own_reference)
    elif is_own_reference and trainer.method == "PPO" and not trainer.is_sharded:
        trainer.ref_model = reference = frozen_copy(model, trainer.accelerator.device)
        if args.cast_lm_head_to_fp32:
            reference.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: (inputs[0].float(),))
        add_fused_lm_head(reference, temperature=args.temperature, cast_lm_head_to_fp32=args.cast_lm_head_to_fp32)


def settle_precision(trainer: BaseTrainer) -> str:
    """Measure how coarsely half precision rounds the model's outputs, and train in float32 if that is too much.

    Returns:
        `kept` if the rounding is fine, `raised` after a switch to float32, and `coarse` if the user's choice stays.
    """
    # Both take their precision from accelerate's config file, and a sharded model cannot run yet.
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        return "kept"
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    with trainer.accelerator.autocast():
        is_coarse = forward.rounds_too_coarsely(trainer.model, tokenizer)
    if not any(gather_object([is_coarse])):
        return "kept"
    if not trainer.args.precision_is_default or getattr(trainer.model, "is_quantized", False):
        logger.warning("Half precision rounds this model's outputs so coarsely that losses and gains will be noise.")
        return "coarse"
    # Once, since a command builds its trainer again after this.
    logger.warning_once(
        "Half precision rounds this model's outputs too coarsely, so it trains in float32 (`bf16=False`)."
    )
    trainer.args.bf16 = trainer.accelerator.native_amp = False
    for model in models_of(trainer):
        trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False).float()
    return "raised"


def choose_forward_pass(trainer: BaseTrainer) -> bool:
    """Turn on the fast forward pass where it is exact. Returns whether it is on."""
    args, is_seq2seq = trainer.args, forward.is_seq2seq(trainer.model)
    models = [trainer.accelerator.unwrap_model(model) for model in models_of(trainer)]
    if args.torch_compile or (trainer.is_sharded and (is_seq2seq or not trainer.accelerator.is_fsdp2)):
        obstacle = "the model is sharded or compiled"
    elif args.neftune_noise_alpha:
        obstacle = "NEFTune scales its noise by the length of a padded row"
    else:
        obstacle = next(filter(None, map(forward.packing_obstacle, models)), "")
    # TRL's plain pass is for decoder-only models, so an encoder-decoder model has only ours.
    if obstacle and is_seq2seq:
        raise ValueError(f"This encoder-decoder model cannot be trained, because {obstacle}.")
    if obstacle and args.fast_forward:
        logger.warning("Using TRL's plain forward pass, because %s.", obstacle)
    is_fast = is_seq2seq or (args.fast_forward and not obstacle)
    for model in models:
        forward.keep_4bit_layout(model)
        answer_on(model, trainer.accelerator.device)
        if args.disable_dropout:
            forward.disable_attention_dropout(model)
        if is_fast:
            forward.enable_packing(model)
    # A sharded model cannot run yet.
    if is_peft_model(trainer.model) and not is_fast and not trainer.is_sharded:
        with trainer.accelerator.autocast():
            check_adapter_runs(trainer.model)
    return is_fast


def models_of(trainer: BaseTrainer) -> list[Any]:
    return [model for model in (trainer.model, getattr(trainer, "ref_model", None)) if model is not None]
