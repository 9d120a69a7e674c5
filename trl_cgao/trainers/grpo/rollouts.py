"""GRPO's sampling and scoring, on the fast forward pass where it applies and free of padding effects everywhere."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from accelerate.utils import is_peft_model
from datasets import Dataset
from peft import PeftModel
from torch import Tensor
from transformers import GenerationConfig, TrainerCallback
from trl import GRPOTrainer
from trl.trainer.utils import add_fused_lm_head, split_tensor_dict

from ...checks import InputError
from ...data.load import describe_counts
from ...data.rows import Row
from ...data.tokens import RowTokenizer, Tokens
from ...forward import Packing, Sampling, all_but_last, generate_replies, group_equal, is_seq2seq, sample_replies
from ...forward.placement import frozen_copy
from ..adapters import starting_point
from ..negotiating import NegotiatingTrainer
from .prompts import encode_prompts, fitting_prompts

_OVERRIDDEN_OR_HARMLESS = {
    "_from_model_config",
    "transformers_version",
    "bos_token_id",
    "decoder_start_token_id",
    "pad_token_id",
    "use_cache",
    "do_sample",
    "max_length",
}


class RolloutTrainer(NegotiatingTrainer, GRPOTrainer):
    """TRL's `GRPOTrainer` with a reference policy that can be sampled. It knows nothing of rewards."""

    ref_model: Any
    _buffered_inputs: list[dict[str, Any]] | None
    # The rows whose prompts are being answered. TRL hands on the prompts alone, without their tools and options.
    _rows: list[Row]

    def __init__(
        self,
        model: Any,
        reward_funcs: list[Callable],
        args: Any,
        train_dataset: Any,
        eval_dataset: Any,
        processing_class: Any,
        *trl_args: Any,
        **trl_kwargs: Any,
    ) -> None:
        for name in ("tools", "environment_factory"):
            if trl_kwargs.get(name):
                raise ValueError(f"`{name}` is not supported: the reference policy would have to act in it too.")
        start = starting_point(model, processing_class, args, trl_kwargs)
        model, processing_class, args, _ = start
        # TRL keeps a frozen copy of a pretrained adapter only if there is a KL term, but gains always need it.
        beta = args.beta
        if isinstance(model, PeftModel) or trl_kwargs.get("peft_config") is not None:
            args.beta = beta or 1.0
        try:
            super().__init__(
                model, reward_funcs, args, train_dataset, eval_dataset, processing_class, *trl_args, **trl_kwargs
            )
        finally:
            self.beta = args.beta = beta
        if self.is_sharded:
            raise ValueError("PPO and GRPO need whole weights in each process. Use DDP, or DeepSpeed up to stage 2.")
        self._start_from(start, is_own_reference=True)
        if self.ref_model is None and not is_peft_model(self.model):
            self.ref_model = self._frozen_copy()
        self._finish_set_up()
        self._set_up_prompts()
        self._sampling = self._own_sampling() if self.packs else None
        if is_seq2seq(self.model) and (self._samples_elsewhere or self._needs_trls_head):
            raise ValueError(
                "An encoder-decoder model supports no vLLM, `generation_kwargs`, entropy bonus or other option that "
                "needs TRL's own sampling or output layer."
            )
        self.add_callback(_SaveBetweenRollouts())

    def _set_up_prompts(self) -> None:
        self._max_prompt_length = self._prompt_limit()
        self._row_tokenizer = RowTokenizer(self.processing_class, self.args.style, self.chat_template_kwargs)
        self.row_format = self._row_tokenizer.format_of(self.train_dataset)
        # In place, since TRL has handed the list to `generate` and vLLM.
        self.eos_token_ids[:] = self._row_tokenizer.stop_tokens(self.model, next(iter(self.train_dataset)))
        self.train_dataset: Any = self._fitting(self.train_dataset, "train")
        if isinstance(self.train_dataset, Dataset):
            per_rollout = self.args.generation_batch_size // self.num_generations
            if (usable := len(self.train_dataset)) < per_rollout:
                dropped = describe_counts(self.dropped_rows["train"])
                raise InputError(
                    f"One rollout needs {per_rollout} prompts, and {usable} are usable: dropped {dropped}."
                )

    def _fitting(self, dataset: Any, name: str) -> Any:
        rows, dropped, cut = fitting_prompts(dataset, self._row_tokenizer, self._max_prompt_length)
        self._note_unfit_rows(name, dropped, cut)
        return rows

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        name = eval_dataset if isinstance(eval_dataset, str) else "eval"
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        fitting = dataset if dataset is None else self._fitting(dataset, name)
        return super().get_eval_dataloader(eval_dataset if fitting is dataset else fitting)

    def _frozen_copy(self) -> Any:
        model = frozen_copy(self.model, self.accelerator.device)
        if casts := self.args.cast_lm_head_to_fp32:
            model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: (inputs[0].float(),))
        add_fused_lm_head(model, temperature=self.temperature, cast_lm_head_to_fp32=casts)
        return model

    @property
    def _samples_elsewhere(self) -> bool:
        backend = self.use_vllm or self.use_transformers_continuous_batching or self.args.cache_implementation
        return bool(self._sampling is None or backend or self.args.cast_lm_head_to_fp32)

    @property
    def _needs_trls_head(self) -> bool:
        """Our output layer has no gradient for the entropy."""
        return self._entropy_bonus_enabled or self.args.cast_lm_head_to_fp32

    def _batch_is_fresh(self) -> bool:
        return _micro_batches_into_rollout(self.args, self.state) < self.args.steps_per_generation

    def _prompt_limit(self) -> int | None:
        positions = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        if positions is None or self.max_completion_length is None:
            return self.args.max_prompt_length
        if self.max_completion_length >= positions:
            raise ValueError(
                f"Replies of {self.max_completion_length} tokens fill all the model's {positions} positions."
            )
        return min(positions - self.max_completion_length, self.args.max_prompt_length or positions)

    def _own_sampling(self) -> Sampling | None:
        """None if the generation options go beyond what our sampler does."""
        extra = self.args.generation_kwargs or {}
        saved = {name for name, value in self.model.generation_config.to_diff_dict().items() if value}
        unsupported = (
            extra.keys() - {"min_new_tokens"} or saved - _OVERRIDDEN_OR_HARMLESS - self._sampling_options().keys()
        )
        if unsupported or self.max_completion_length is None or not self.temperature:
            return None
        return Sampling(**self._sampling_options(), min_new_tokens=extra.get("min_new_tokens", 0))

    def _sampling_options(self) -> dict[str, Any]:
        names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
        limits = {"max_new_tokens": self.max_completion_length, "eos_token_id": self.eos_token_ids}
        return {name: getattr(self.args, name) for name in names} | limits

    def _tokenize_prompts(self, prompts: list) -> tuple[list[list[int]], None]:
        rows = [row | {"prompt": prompt} for row, prompt in zip(self._rows, prompts, strict=True)]
        encoded = encode_prompts(self._row_tokenizer, rows, self._max_prompt_length)
        # Unusable rows were left out of the data sets.
        return [own.prompt for own in encoded if isinstance(own, Tokens)], None

    def _generate_single_turn(self, prompt_ids: list[list[int]], images: None, num_generations: int) -> tuple:
        if self._sampling is None or self._samples_elsewhere:
            return super()._generate_single_turn(prompt_ids, images, num_generations)
        with self.accelerator.autocast():
            return sample_replies(self.model, prompt_ids, self._sampling), None, None

    def _sample_reference(self, seed: int, prompt_ids: list[list[int]], *_: Any) -> tuple:
        """`_generate_single_turn` for the reference policy, which leaves the random state of training as it was."""
        (model, context), device = self.as_reference(), self.accelerator.device
        with context, self.accelerator.autocast():
            if self._sampling is not None:
                generator = torch.Generator(device).manual_seed(seed)
                return sample_replies(model, prompt_ids, self._sampling, generator), None, None
            with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
                torch.manual_seed(seed)
                return generate_replies(model, prompt_ids, self._sampler_config()), None, None

    def _sampler_config(self) -> GenerationConfig:
        """How replies are sampled, in transformers' terms. With vLLM, TRL makes no such config."""
        if not self.use_vllm:
            return self.generation_config
        least = (self.args.generation_kwargs or {}).get("min_tokens")
        options = self._sampling_options() | {"min_new_tokens": least}
        return GenerationConfig(do_sample=True, pad_token_id=self._tokenizer.pad_token_id, **options)

    def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> tuple:
        statistics = kwargs.get("compute_entropy", False)
        return super()._get_per_token_logps_and_entropies(partial(self._forward, model, statistics), *args, **kwargs)

    def _forward(
        self, model: Any, statistics: bool, input_ids: Tensor, attention_mask: Tensor, labels: Tensor, **kwargs: Any
    ) -> Any:
        # Of prompts of one token whose replies are all masked, there would be nothing to pack.
        keep = all_but_last(attention_mask)
        if not self.packs or self._needs_trls_head or kwargs.keys() - {"fused_lm_head"} or not keep.any():
            # TRL passes no positions, so left padding would shift them.
            positions = (attention_mask.cumsum(dim=1) - 1).clamp(min=0)
            return model(
                input_ids=input_ids, attention_mask=attention_mask, position_ids=positions, labels=labels, **kwargs
            )
        prompts = input_ids.masked_fill((attention_mask == 0) | (labels != -100), -1).tolist()
        packing = Packing.from_padded(input_ids, keep, group_equal(prompts))
        return model(packing=packing, labels=labels, statistics=statistics, temperature=self.temperature)

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        self._rows = inputs
        self._rollout = super()._generate_and_score_completions(inputs)
        return self._rollout

    def _prepare_inputs(self, generation_batch: Any) -> dict[str, Any]:
        earlier = self._buffered_inputs
        inputs = super()._prepare_inputs(generation_batch)
        chunks = self.args.steps_per_generation
        if self._buffered_inputs is earlier or not self.packs or self.args.gradient_accumulation_steps % chunks:
            return inputs
        # TRL shuffles the rollout. Within one optimizer step that only parts the replies that could share a prompt.
        self._buffered_inputs = split_tensor_dict(self._rollout, chunks)
        return self._buffered_inputs[self._step % chunks]


class _SaveBetweenRollouts(TrainerCallback):
    """A checkpoint does not hold the rollout in use, so one that falls due in the middle of it waits for its end."""

    waiting = False

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        between = _micro_batches_into_rollout(args, state) == 0 or control.should_training_stop
        # Under `best`, it is an evaluation that brings a checkpoint.
        trigger = "should_evaluate" if args.save_strategy == "best" else "should_save"
        due = self.waiting or getattr(control, trigger)
        self.waiting = due and not between
        setattr(control, trigger, due and between)
        if args.load_best_model_at_end and due:
            control.should_evaluate = between


def _micro_batches_into_rollout(args: Any, state: Any) -> int:
    return state.global_step * args.gradient_accumulation_steps % (args.steps_per_generation * args.num_iterations)
