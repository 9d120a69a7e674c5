"""Measuring each stakeholder's gain and gradient while one weighted backward pass trains on a batch of pairs."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor
from torch.nn.functional import normalize

from ...forward import SKETCH_WIDTH, GradientProbe
from ...forward.gradient_probe import Split
from ...negotiation.negotiator import Measurement
from ...negotiation.random_labels import sum_statistics
from ..distributed import sum_over_processes
from .losses import pair_gains

# Opposed labels count as cancelled if their gradient is less than this part of the stronger one's.
_CANCELLED = 1e-4


class PairMeter:
    """Sums one optimizer step's `Measurement` over its micro-batches.

    The probe sees each pair's gradient under the weighted loss. A stakeholder's own gradient on that pair is a multiple
    of it: exactly so if the loss depends on the margin alone or the pair has one label, and else by projection.

    Args:
        n: The number of stakeholders.
        probe: None if the weighting needs no gradients.
        is_float16: Whether gradients are in float16, in which very small ones vanish.

    Attributes:
        preference_directions: (n, width) for each stakeholder, the sum of the unit directions that would have raised
            the margins of the replies that it preferred. Unlike its gradient, this has mean 0 if its labels are random.
    """

    # These describe the micro-batch in hand until its backward pass ends. Each is (B, n) or (B, 1).
    _gains: Tensor
    _signed_labels: Tensor
    _multiples: Tensor
    _towards_chosen: Tensor

    def __init__(self, n: int, probe: GradientProbe | None, is_float16: bool) -> None:
        self.probe, self.width = probe, SKETCH_WIDTH if probe else 0
        self._faint_part = _CANCELLED if is_float16 else 1e-9
        self._is_measuring = False
        self.load_state_dict({"preference_directions": np.zeros((n, self.width), np.float32)})

    @contextmanager
    def micro_batch(self) -> Iterator[None]:
        """Measure the forward and backward pass inside. Outside, as in evaluation, the methods below record nothing."""
        self._is_measuring = True
        try:
            yield
        finally:
            self._is_measuring = False
            sketches = self.probe.stop() if self.probe else None
        # In float16 the loss scaler overflows on purpose now and then, and skips that step.
        if sketches is not None and (sketches := sketches.cpu()).isfinite().all():
            self._add_gradients(sketches)

    def watch_forward(self, split: Split) -> None:
        """Call this before the forward pass, with the function that cuts a layer's states into pairs."""
        if self._is_measuring and self.probe:
            self.probe.start(split)

    def add_labels(self, labels: Tensor, margins: Tensor, is_trained_for: Tensor) -> None:
        """Add the gains from `labels` (B, n), with NaN for no opinion, and `margins` (B, 1)."""
        if self._is_measuring:
            self._gains, self._signed_labels = pair_gains(labels, margins), (2 * labels - 1).nan_to_num()
            self._sums["counts"] += (~labels.isnan()).sum(dim=0)
            self._sums["gains"] += self._gains.nansum(dim=0)
            self._sums["squared_gains"] += self._gains.square().nansum(dim=0)
            # When rows are pooled, those who labelled one divide it between them.
            self._sums["influence"] += normalize(1.0 * (~labels.isnan() & is_trained_for), p=1, dim=1).sum(dim=0)

    def weighted_objective(self, log_probs: Tensor, gradients: Tensor, weights: Tensor) -> Tensor:
        """A scalar whose gradient is that of the stakeholders' losses, weighted and summed.

        Args:
            log_probs: (B, tokens), attached to the model.
            gradients: (B, n, tokens) the gradient of each stakeholder's loss in `log_probs`.
            weights: (n,) what one label of each stakeholder weighs.
        """
        combined = weights @ gradients
        if self._is_measuring and self.probe:
            # Where opposed labels cancel, there would be no gradient to measure. A trace of one, too faint to train
            # on, measures just as well in floating point.
            strength, strongest = (gradients.norm(dim=2) * weights).max(dim=1)
            trace = self._faint_part * weights[strongest, None] * gradients[torch.arange(len(gradients)), strongest]
            combined = torch.where((combined.norm(dim=1) < _CANCELLED * strength)[:, None], trace, combined)
            log_probs.register_hook(lambda arrived: self._find_multiples(gradients, arrived.cpu().double()))
        return (combined.to(log_probs) * log_probs).sum()

    def finish_step(self, accelerator: Accelerator, are_pairs_new: bool) -> Measurement:
        sums = sum_over_processes(self._sums, accelerator)
        self.preference_directions += sums.pop("preference_directions")
        self._start_step()
        measurement = Measurement(**{name: value.double().numpy() for name, value in sums.items()})
        # Once pairs repeat, even random labels can be predicted.
        return measurement if are_pairs_new else measurement._replace(signal_statistics=None)

    def state_dict(self) -> dict[str, np.ndarray]:
        return {"preference_directions": self.preference_directions.numpy()}

    def load_state_dict(self, state: dict[str, np.ndarray]) -> None:
        self.preference_directions = torch.from_numpy(state["preference_directions"])
        self._start_step()

    def _start_step(self) -> None:
        n, width = self.preference_directions.shape
        shapes = {"counts": (), "gains": (), "squared_gains": (), "influence": (), "signal_statistics": (2, 2)}
        shapes |= dict.fromkeys(["directions", "preference_directions"], (width,))
        self._sums = {name: torch.zeros(n, *shape) for name, shape in shapes.items()}

    def _add_gradients(self, sketches: Tensor) -> None:
        self._sums["directions"] += self._multiples.to(sketches).T @ sketches
        towards_chosen = normalize(sketches, dim=1, eps=1e-30) * self._towards_chosen.to(sketches)
        self._sums["preference_directions"] += self._signed_labels.T @ towards_chosen
        as_predicted = self._signed_labels * (towards_chosen @ self.preference_directions.T)
        statistics = torch.stack([self._gains, as_predicted], dim=2).float().numpy()
        self._sums["signal_statistics"] += torch.from_numpy(sum_statistics(statistics))

    def _find_multiples(self, gradients: Tensor, arrived: Tensor) -> None:
        """`arrived` is the gradient that really enters the model, with any loss scaling."""
        squared_norms = arrived.square().sum(dim=1, keepdim=True)
        self._multiples = torch.einsum("bnt,bt->bn", gradients, arrived) / squared_norms.where(squared_norms > 0, 1)
        self._towards_chosen = torch.sub(*arrived.chunk(2, dim=1)).sum(dim=1, keepdim=True).sign()
