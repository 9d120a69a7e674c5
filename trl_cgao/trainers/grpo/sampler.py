"""Sampling replies, with our fast sampler wherever it does what the config asks."""

from typing import TYPE_CHECKING, Any

from transformers import GenerationConfig

from ...forward import Sampling, sample_replies

if TYPE_CHECKING:
    from .trainer import CGAOGRPOTrainer

# Options in a model's own generation config that TRL overrides, or that do not change which replies are drawn.
_OVERRIDDEN_OR_HARMLESS = {
    *("_from_model_config", "transformers_version", "use_cache", "do_sample", "max_length"),
    *("bos_token_id", "decoder_start_token_id", "pad_token_id"),
}
_SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class ReplySampler:
    """How a trainer's replies are sampled.

    Attributes:
        generation_config: The sampling options, as transformers' `generate` takes them.
        fast_sampling: The same for our sampler, or None if they go beyond what it does.
        replaces_trls: Whether our sampler draws the policy's replies, instead of TRL's `generate` or vLLM.
    """

    def __init__(self, trainer: CGAOGRPOTrainer) -> None:
        args, extra = trainer.args, trainer.args.generation_kwargs or {}
        options = {name: getattr(args, name) for name in _SAMPLING_OPTIONS}
        options |= {"max_new_tokens": args.max_completion_length, "eos_token_id": trainer.eos_token_ids}
        if args.use_vllm:
            # TRL then makes no such config.
            more = {
                "min_new_tokens": extra.get("min_tokens"),
                "pad_token_id": trainer.prompts.tokenizer.tokenizer.pad_token_id,
            }
            self.generation_config = GenerationConfig(do_sample=True, **options, **more)
        else:
            self.generation_config = trainer.generation_config
        saved = {name for name, value in trainer.model.generation_config.to_diff_dict().items() if value}
        unsupported = extra.keys() - {"min_new_tokens"} or saved - _OVERRIDDEN_OR_HARMLESS - options.keys()
        is_fast = trainer.uses_fast_forward and not unsupported and args.max_completion_length and args.temperature
        self.fast_sampling = Sampling(**options, min_new_tokens=extra.get("min_new_tokens", 0)) if is_fast else None
        has_other_backend = args.use_vllm or args.use_transformers_continuous_batching or args.cache_implementation
        # Sharded weights need all processes to take the same number of steps, as they do in `generate`.
        needs_trls = has_other_backend or args.cast_lm_head_to_fp32 or trainer.is_sharded
        self.replaces_trls = bool(is_fast and not needs_trls)

    def sample(self, model: Any, prompts: list[list[int]]) -> list[list[int]]:
        """One reply to each prompt. Only for a sampler that `replaces_trls`."""
        assert self.fast_sampling is not None
        return sample_replies(model, prompts, self.fast_sampling)
