"""Measuring each stakeholder's gain and gradient while one weighted backward pass trains on a batch of pairs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch import Tensor
from torch.nn.functional import normalize

from ...forward import SKETCH_WIDTH, GradientProbe
from ...forward.gradient_probe import Split
from ...negotiation import Measurement, sum_clues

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

    Attributes:
        tastes: (n, width) for each stakeholder, the sum of the unit directions that would have raised the margins of
            the replies that it preferred. Unlike its gradient, this has mean 0 if its labels are random.
    """

    # Of the micro-batch in hand, each (B, n) or (B, 1).
    _gains: Tensor
    _votes: Tensor
    _multiples: Tensor
    _towards_chosen: Tensor

    def __init__(self, n: int, probe: GradientProbe | None, half_precision: bool) -> None:
        self.probe = probe
        self.width = SKETCH_WIDTH if probe else 0
        self._faint = _CANCELLED if half_precision else 1e-9
        self.tastes = torch.zeros(n, self.width)
        self._sums = {name: torch.zeros(n) for name in ("counts", "gains")} | {"clues": torch.zeros(n, 2, 2)}
        self._sums |= {name: torch.zeros(n, self.width) for name in ("pulls", "tastes")}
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
        # In float16 the loss scaler overflows on purpose now and then, and skips that step.
        if sketches is not None and (sketches := sketches.cpu()).isfinite().all():
            self._add_gradients(sketches)

    def restart(self, tastes: Tensor) -> None:
        """Go on from saved `tastes`, without any step that was left unfinished."""
        self.tastes, self._sums = tastes, {name: torch.zeros_like(value) for name, value in self._sums.items()}

    def watch_forward(self, split: Split) -> None:
        if self._measuring and self.probe:
            self.probe.start(split)

    def count(self, labels: Tensor, margins: Tensor) -> None:
        """Add the gains from `labels` (B, n), with NaN for no opinion, and `margins` (B, 1)."""
        if self._measuring:
            gains = pair_gains(labels, margins).cpu()
            self._sums["counts"] += (~gains.isnan()).sum(dim=0)
            self._sums["gains"] += gains.nansum(dim=0)
            self._gains, self._votes = gains, (2 * labels.cpu() - 1).nan_to_num()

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

    def finish_step(self, accelerator: Accelerator, first_epoch: bool) -> Measurement:
        """After the `first_epoch` even random labels are predictable, so there are no more clues."""
        sums, self._sums = self._sums, {name: torch.zeros_like(value) for name, value in self._sums.items()}
        if accelerator.num_processes > 1:
            sums = send_to_device(accelerator.reduce(send_to_device(sums, accelerator.device), "sum"), "cpu")
        self.tastes += sums.pop("tastes")
        measurement = Measurement(**{name: value.double().numpy() for name, value in sums.items()})
        return measurement if first_epoch else measurement._replace(clues=None)

    def _add_gradients(self, sketches: Tensor) -> None:
        self._sums["pulls"] += self._multiples.to(sketches).T @ sketches
        directions = normalize(sketches, dim=1, eps=1e-30) * self._towards_chosen.to(sketches)
        self._sums["tastes"] += self._votes.T @ directions
        clues = torch.stack([self._gains, self._votes * (directions @ self.tastes.T)], dim=2)
        self._sums["clues"] += torch.from_numpy(sum_clues(clues.float().numpy()))

    def _find_multiples(self, slopes: Tensor, arrived: Tensor) -> None:
        """`arrived` is the gradient that really enters the model, with any loss scaling."""
        squared_norms = arrived.square().sum(dim=1, keepdim=True)
        self._multiples = torch.einsum("bnt,bt->bn", slopes, arrived) / squared_norms.where(squared_norms > 0, 1)
        self._towards_chosen = torch.sub(*arrived.chunk(2, dim=1)).sum(dim=1, keepdim=True).sign()
