"""What all our trainers add around the optimizer's step."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback

from ..negotiation.running_mean import add_gradients, empty_gradient_sums, products_across_steps, ratio

# The key of a log entry that names the settings after whose change earlier evaluations no longer count.
NEW_MEASURE = "changed_settings"
_LORA_MATRICES = {"lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B"}
_NOISE_COORDINATES = 1 << 15
_NOISE_DECAY = 0.95


class EarlyStopping(TrainerCallback):
    """Unlike transformers' own, it counts from the logs, so that a resumed run stops where an unbroken one does.

    Args:
        may_stop: Asked once patience has run out.
    """

    def __init__(self, may_stop: Callable[[], bool]) -> None:
        self._may_stop = may_stop

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if is_out_of_patience(args, state) and self._may_stop():
            control.should_training_stop = True


def is_out_of_patience(args: Any, state: Any) -> bool:
    if args.early_stopping_patience is None:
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
    """The proximal operator of l1·‖θ‖₁ + l2·‖θ‖²/2 on LoRA's matrices, after each step of the optimizer."""

    def __init__(self, model: nn.Module) -> None:
        if not _lora_matrices(model):
            raise ValueError("`l1_penalty` and `l2_penalty` shrink a LoRA adapter, and the model trains none.")

    @torch.no_grad()
    def on_optimizer_step(self, args: Any, state: Any, control: Any, model: Any, optimizer: Any, **kwargs: Any) -> None:
        if optimizer.step_was_skipped:
            return
        rates = {id(weight): group["lr"] for group in optimizer.param_groups for weight in group["params"]}
        for weight in _lora_matrices(model):
            rate = rates.get(id(weight), 0)
            weight.sub_(weight.clamp(-rate * args.l1_penalty, rate * args.l1_penalty)).div_(1 + rate * args.l2_penalty)


class GradientNoise(TrainerCallback):
    """Compares the noise in the gradients that the optimizer gets with their mean, on a fixed sample of coordinates.

    Args:
        is_fresh: Whether a step's batch is independent of the earlier ones.
    """

    def __init__(self, is_fresh: Callable[[], bool]) -> None:
        self._is_fresh = is_fresh
        self.sums = empty_gradient_sums(1, _NOISE_COORDINATES)

    @property
    def noise_to_signal(self) -> float | None:
        """E‖g − ḡ‖² / ‖ḡ‖² for one step's gradient g. None while the mean ḡ cannot be told from 0."""
        signal = products_across_steps(self.sums).item()
        energy = ratio(self.sums["same_step_gradients"], self.sums["same_step_counts"]).item()
        return max(0.0, energy / signal - 1) if signal > 0 else None

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        gradients = [_local(weight.grad).flatten() for weight in model.parameters() if weight.grad is not None]
        if not gradients or not self._is_fresh():
            return
        # An odd stride visits all columns of matrices whose width is a power of 2.
        stride = math.ceil(sum(map(len, gradients)) / _NOISE_COORDINATES) | 1
        sample = torch.cat([gradient[::stride].to(gradients[0].device, torch.float) for gradient in gradients])
        padded = nn.functional.pad(sample, (0, _NOISE_COORDINATES - len(sample))).cpu().double().numpy()
        if np.isfinite(padded).all():
            self.sums = add_gradients(self.sums, padded[None], np.ones(1), _NOISE_DECAY)


def _lora_matrices(model: nn.Module) -> list[Tensor]:
    return [w for name, w in model.named_parameters() if w.requires_grad and _LORA_MATRICES & set(name.split("."))]


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
