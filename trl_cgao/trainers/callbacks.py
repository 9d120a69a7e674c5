"""What our trainers add around the optimizer's step and around evaluations."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback

from ..negotiation.running_mean import State, add_gradients, empty_gradient_sums, products_across_steps, ratio

if TYPE_CHECKING:
    from .base import BaseTrainer

# The key of a log entry that names the settings after whose change earlier evaluations no longer count.
NEW_MEASURE = "changed_settings"
_LORA_MATRICES = {"lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B"}
_NOISE_COORDINATES = 1 << 15
_NOISE_DECAY = 0.95


def optional_callbacks(trainer: BaseTrainer) -> list[TrainerCallback]:
    """Those that the `SharedOptions` ask for."""
    args, callbacks = trainer.args, [trainer.gradient_noise]
    if args.l1_penalty or args.l2_penalty:
        if trainer.is_deepspeed_enabled:
            raise ValueError("DeepSpeed would undo `l1_penalty` and `l2_penalty` from its own copy of the weights.")
        if not _lora_matrices(trainer.model):
            raise ValueError("`l1_penalty` and `l2_penalty` shrink a LoRA adapter, and the model trains none.")
        callbacks.append(ProximalStep())
    if args.early_stopping_patience is not None:
        if isinstance(trainer.eval_dataset, dict) and args.metric_for_best_model == "cgao/welfare":
            example = f"{next(iter(trainer.eval_dataset))}_cgao/welfare"
            raise ValueError(f"With several evaluation sets, choose a `metric_for_best_model` such as {example!r}.")
        callbacks.append(EarlyStopping(trainer))
    return callbacks


class EarlyStopping(TrainerCallback):
    """Unlike transformers' own, it counts from the logs, so that a resumed run stops where an unbroken one does."""

    def __init__(self, trainer: BaseTrainer) -> None:
        self._trainer = trainer

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if is_out_of_patience(args, state) and not (
            args.early_stopping_requires_core and self._trainer.negotiator.outcome.objection
        ):
            control.should_training_stop = True


def is_out_of_patience(args: Any, state: Any) -> bool:
    if getattr(args, "early_stopping_patience", None) is None:
        return False
    key = "eval_" + args.metric_for_best_model.removeprefix("eval_")
    best, waited = -math.inf, 0
    since = max((entry["step"] for entry in state.log_history if NEW_MEASURE in entry), default=0)
    # An evaluation at step 0 has no checkpoint to go back to.
    values = {entry["step"]: entry[key] for entry in state.log_history if key in entry and entry["step"] > since}
    for value in values.values():
        score = value if args.greater_is_better else -value
        best, waited = (score, 0) if score > best + args.early_stopping_threshold else (best, waited + 1)
    return waited >= args.early_stopping_patience


class FiniteGradients(TrainerCallback):
    """Stops a run before its weights are spoilt, since their checkpoints would push the good ones out."""

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        gradients = [_local(weight.grad) for weight in model.parameters() if weight.grad is not None]
        # In float16 the loss scaler overflows on purpose now and then, and skips that step.
        if getattr(kwargs["optimizer"], "scaler", None) is None and not nn.utils.get_total_norm(gradients).isfinite():
            raise FloatingPointError(f"The gradient is not finite after step {state.global_step}.")


class ProximalStep(TrainerCallback):
    """Shrinks LoRA's matrices after each optimizer step, by the proximal operator of the L1 and L2 penalties."""

    @torch.no_grad()
    def on_optimizer_step(self, args: Any, state: Any, control: Any, model: Any, optimizer: Any, **kwargs: Any) -> None:
        if optimizer.step_was_skipped:
            return
        rates = {id(weight): group["lr"] for group in optimizer.param_groups for weight in group["params"]}
        for weight in _lora_matrices(model):
            rate = rates.get(id(weight), 0)
            weight.sub_(weight.clamp(-rate * args.l1_penalty, rate * args.l1_penalty)).div_(1 + rate * args.l2_penalty)


class GradientNoise(TrainerCallback):
    """Compares the noise in the gradients that the optimizer gets with their mean, on a sample of coordinates."""

    def __init__(self) -> None:
        self.sums = empty_gradient_sums(1, _NOISE_COORDINATES)

    def state_dict(self) -> State:
        return self.sums

    def load_state_dict(self, state: State) -> None:
        self.sums = state

    @property
    def noise_to_signal(self) -> float | None:
        """E‖g − ḡ‖² / ‖ḡ‖² for one step's gradient g. None while the mean ḡ cannot be told from 0."""
        signal = products_across_steps(self.sums).item()
        energy = ratio(self.sums["same_step_gradients"], self.sums["same_step_counts"]).item()
        return max(0.0, energy / signal - 1) if signal > 0 else None

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        gradients = [_local(weight.grad).flatten() for weight in model.parameters() if weight.grad is not None]
        # A second pass over one rollout is not independent of the first.
        is_repeat = (
            hasattr(args, "num_iterations") and _micro_batches_into_rollout(args, state) >= args.steps_per_generation
        )
        if not gradients or is_repeat:
            return
        # An odd stride visits all columns of matrices whose width is a power of 2.
        stride = math.ceil(sum(map(len, gradients)) / _NOISE_COORDINATES) | 1
        sample = torch.cat([gradient[::stride].to(gradients[0].device, torch.float) for gradient in gradients])
        padded = nn.functional.pad(sample, (0, _NOISE_COORDINATES - len(sample))).cpu().double().numpy()
        if np.isfinite(padded).all():
            self.sums = add_gradients(self.sums, padded[None], np.ones(1), _NOISE_DECAY)


class SaveBetweenRollouts(TrainerCallback):
    """A checkpoint does not hold the rollout in use, so one that falls due in the middle of it waits for its end."""

    is_waiting = False

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        is_between = _micro_batches_into_rollout(args, state) == 0 or control.should_training_stop
        # Under `best`, it is an evaluation that brings a checkpoint.
        trigger = "should_evaluate" if args.save_strategy == "best" else "should_save"
        is_due = self.is_waiting or getattr(control, trigger)
        self.is_waiting = is_due and not is_between
        setattr(control, trigger, is_due and is_between)
        if args.load_best_model_at_end and is_due:
            control.should_evaluate = is_between


def _micro_batches_into_rollout(args: Any, state: Any) -> int:
    return state.global_step * args.gradient_accumulation_steps % (args.steps_per_generation * args.num_iterations)


def _lora_matrices(model: nn.Module) -> list[Tensor]:
    return [w for name, w in model.named_parameters() if w.requires_grad and _LORA_MATRICES & set(name.split("."))]


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
