"""Measuring each stakeholder's gain and gradient while one weighted backward pass trains on a batch of pairs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate import Accelerator
from torch import Tensor

from ...forward import SKETCH_WIDTH, GradientProbe
from ...forward.gradient_probe import Split
from ...negotiation import Measurement

_CANCELLED = 1e-4


def pair_gains(labels: Tensor, margins: Tensor) -> Tensor:
    """(2y − 1)·(2σ(margin) − 1), for margins that include β. NaN where there is no opinion."""
    return (2 * labels - 1) * torch.tanh(margins / 2)


class PairMeter:
    """Sums one optimizer step's `Measurement` over its micro-batches.

    The probe sees each pair's gradient under the weighted loss. A stakeholder's own gradient on that pair is a multiple
    of it: exactly so if the loss depends on the margin alone or the pair has one label, and else by projection.

    Args:
        n: The number of stakeholders.
        probe: None if gradients are not needed.
        half_precision: Whether gradients are in float16, in which very small ones vanish.
    """

    def __init__(self, n: int, probe: GradientProbe | None, half_precision: bool) -> None:
        self.probe = probe
        self.width = SKETCH_WIDTH if probe else 0
        self._faint = _CANCELLED if half_precision else 1e-9
        self._sums = torch.zeros(n, 2 + self.width)
        self._multiples: Tensor | None = None
        self._measuring = False

    @contextmanager
    def micro_batch(self) -> Iterator[None]:
        """Measure the forward and backward pass inside. Outside, the methods below record nothing."""
        self._measuring = True
        try:
            yield
        finally:
            self._measuring = False
            sketches = self.probe.stop() if self.probe else None
        if sketches is not None and self._multiples is not None:
            gradients = (self._multiples.to(sketches).T @ sketches).cpu()
            # In float16 the loss scaler overflows on purpose now and then, and skips that step.
            if gradients.isfinite().all():
                self._sums[:, 2:] += gradients

    def watch_forward(self, split: Split) -> None:
        if self._measuring and self.probe:
            self.probe.start(split)

    def count(self, gains: Tensor) -> None:
        """Add `gains` (B, n), with NaN for no opinion."""
        if self._measuring:
            self._sums[:, 0] += (~gains.isnan()).sum(dim=0).cpu()
            self._sums[:, 1] += gains.nansum(dim=0).cpu()

    def weighted_sum(self, log_probs: Tensor, slopes: Tensor, weights: Tensor) -> Tensor:
        """A scalar whose gradient is that of the stakeholders' losses, weighted and summed.

        Args:
            log_probs: (B, tokens), attached to the model.
            slopes: (B, n, tokens) ∂loss/∂log p for each stakeholder.
            weights: (n,)
        """
        combined = weights @ slopes
        if self._measuring and self.probe:
            # Where opposed labels cancel, there would be no gradient to measure. A trace of one, too faint to train
            # on, measures just as well in floating point.
            strength, strongest = (slopes.norm(dim=2) * weights).max(dim=1)
            trace = self._faint * weights[strongest, None] * slopes[torch.arange(len(slopes)), strongest]
            combined = torch.where((combined.norm(dim=1) < _CANCELLED * strength)[:, None], trace, combined)
            log_probs.register_hook(lambda arrived: self._find_multiples(slopes, arrived.cpu().double()))
        return (combined.to(log_probs) * log_probs).sum()

    def finish_step(self, accelerator: Accelerator) -> Measurement:
        sums = accelerator.reduce(self._sums.to(accelerator.device), "sum").cpu().double().numpy()
        self._sums = torch.zeros_like(self._sums)
        return Measurement(sums[:, 0], sums[:, 1], sums[:, 2:])

    def _find_multiples(self, slopes: Tensor, arrived: Tensor) -> None:
        """`arrived` is the gradient that really enters the model, with any loss scaling."""
        squared_norms = arrived.square().sum(dim=1, keepdim=True)
        self._multiples = torch.einsum("bnt,bt->bn", slopes, arrived) / squared_norms.where(squared_norms > 0, 1)
