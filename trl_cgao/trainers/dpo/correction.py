"""The final correction: the least move of an adapter that leaves every stakeholder clearly above the reference."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from ...intervals import FEWEST_PROMPTS, mean_and_error
from .losses import pair_gains

# A gain is clear at this many standard errors: one more than usual, since a move is fitted to the pairs that judge it.
_CLEAR = 3.0
# Each direction costs a pass over the validation pairs, so only the worst-off stakeholders give one.
_MOST_DIRECTIONS = 8
# A trial move changes the margins by this part of their size: enough to stand out from rounding, and still linear.
_TRIAL_SIZE = 0.5
# What a change as large as the margins themselves must bring, in standard errors. A move can gain about one from the
# noise of the validation pairs alone, so a cheaper price would let it harm a good model.
_COST_OF_CHANGE = 2.0
_SMALLEST_CHANGE = 0.01


@dataclass(frozen=True)
class Evidence:
    """What is known of the gains of the n stakeholders that a correction must protect.

    Attributes:
        labels: (P, n) on the validation pairs, with NaN for no opinion.
        prompts: (P,) numbers that are equal for equal prompts.
        margins: (P,) the trained model's.
        running_gains: (n,) the gains on the last training pairs, measured before they were trained on.
        running_counts: (n,) on how many such pairs. 0 if they are no evidence.
        min_gains: (n,) with NaN for none.
        is_entitled: (n,) who must end above 0.
        prompt_counts: (n,) how many of the validation prompts each has labelled.
    """

    labels: np.ndarray
    prompts: np.ndarray
    margins: np.ndarray
    running_gains: np.ndarray
    running_counts: np.ndarray
    min_gains: np.ndarray
    is_entitled: np.ndarray
    prompt_counts: np.ndarray

    @property
    def aims(self) -> np.ndarray:
        """(n,) the z-scores to reach. On a few prompts, only fitting their noise could make a gain clear."""
        return np.where(self.prompt_counts >= FEWEST_PROMPTS, _CLEAR, 0)

    def worst_off(self) -> int | None:
        """Who is furthest below its aim, if anyone is below it."""
        surpluses = self.z_scores()(self.margins) - self.aims
        return int(surpluses.argmin()) if surpluses.min() < -1e-6 else None

    def z_scores(self) -> Callable[[np.ndarray], np.ndarray]:
        """A function of new margins (P,): by how many standard errors each gain would be above what it must be."""
        gains, errors = self._gains(self.margins)
        # The validation pairs may flatter someone by chance, so lower running gains count too, by their number.
        # Higher ones do not: training pairs often resemble each other, which inflates them even in the first epoch.
        trust = self.running_counts / (self.running_counts + (~np.isnan(self.labels)).sum(axis=0))
        offsets = trust * np.minimum(self.running_gains - gains, 0)
        # A minimum gain is kept as far as it is met. Chasing one that is out of reach would sacrifice the others.
        kept = np.minimum(self.min_gains, gains + offsets - self.aims * errors)
        bars = np.where(self.is_entitled, np.fmax(kept, 0), kept)

        def of(margins: np.ndarray) -> np.ndarray:
            gains, errors = self._gains(margins)
            return (gains + offsets - bars) / np.maximum(errors, 1e-9)

        return of

    def _gains(self, margins: np.ndarray) -> np.ndarray:
        """(2, n) each mean gain and its standard error."""
        gains = pair_gains(torch.from_numpy(self.labels), torch.from_numpy(margins)[:, None]).numpy()
        known = ~np.isnan(gains)
        return np.array(
            [mean_and_error(own[has], self.prompts[has]) for own, has in zip(gains.T, known.T, strict=True)]
        ).T


def correct(
    weights: list[Tensor],
    evidence: Evidence,
    gradient_for: Callable[[int], list[Tensor]],
    measure_margins: Callable[[], np.ndarray],
) -> np.ndarray | None:
    """Move `weights` if someone is not clearly above the reference, and a move helps.

    Args:
        gradient_for: The gradient in `weights` of the mean margin of the replies that a stakeholder prefers.
        measure_margins: (P,) the margins of the validation pairs under the present `weights`.

    Returns:
        The margins after the move, or None if `weights` are as they were.
    """
    z_scores, aims, margins = evidence.z_scores(), evidence.aims, evidence.margins
    surpluses, size = z_scores(margins) - aims, np.sqrt(np.mean(margins**2))
    if evidence.worst_off() is None or size == 0:
        return None
    trained = [weight.detach().clone() for weight in weights]

    def move_by(step: list[Tensor]) -> None:
        for weight, start, change in zip(weights, trained, step, strict=True):
            weight.data.copy_(start + change)

    def is_worthwhile(moved: np.ndarray) -> bool:
        change = np.sqrt(np.mean((moved - margins) ** 2)) / size
        improvement = (z_scores(moved) - aims).min() - surpluses.min()
        return change > _SMALLEST_CHANGE and improvement > _COST_OF_CHANGE * change

    gradients = map(gradient_for, np.argsort(surpluses)[:_MOST_DIRECTIONS].tolist())
    directions = [_scaled_to_raise(gradient, _TRIAL_SIZE * size) for gradient in gradients]
    result = None
    try:
        effects = np.zeros((len(margins), len(directions)))
        for index, direction in enumerate(directions):
            move_by(direction)
            effects[:, index] = measure_margins() - margins
        amounts = least_repair(z_scores, aims, margins, effects)
        if is_worthwhile(margins + effects @ amounts):
            stacks = (torch.stack(parts, dim=-1) for parts in zip(*directions, strict=True))
            move_by([stack @ torch.from_numpy(amounts).to(stack) for stack in stacks])
            result = moved if is_worthwhile(moved := measure_margins()) else None
    finally:
        if result is None:
            move_by([torch.zeros_like(weight) for weight in trained])
    return result


def least_repair(
    z_scores: Callable[[np.ndarray], np.ndarray], aims: np.ndarray, margins: np.ndarray, effects: np.ndarray
) -> np.ndarray:
    """How far to go in each of k directions, whose `effects` (P, k) on the margins are taken to add up.

    It raises the z-scores to their `aims`, the furthest behind first, with the least change to the margins. It never
    changes them by more than their own size, and never turns a gain into a loss.
    """
    lowest_allowed = np.minimum(z_scores(margins), 0)
    squared_change = effects.T @ effects / (margins @ margins)

    def change(amounts: np.ndarray) -> float:
        # The small terms keep the solution unique, and the root smooth at 0.
        return np.sqrt(amounts @ squared_change @ amounts + 1e-3 * amounts @ amounts + _SMALLEST_CHANGE**2)

    # The last variable is the lowest of the z-scores less their aims.
    def slack(x: np.ndarray) -> np.ndarray:
        moved = z_scores(margins + effects @ x[:-1])
        return np.concatenate([moved - aims - x[-1], moved - lowest_allowed, [1 - change(x[:-1])]])

    solution = minimize(
        lambda x: _COST_OF_CHANGE * change(x[:-1]) - x[-1],
        np.append(np.zeros(effects.shape[1]), (z_scores(margins) - aims).min()),
        bounds=[(None, None)] * effects.shape[1] + [(None, 0)],
        constraints={"type": "ineq", "fun": slack},
        method="SLSQP",
    )
    return solution.x[:-1]


def _scaled_to_raise(gradient: list[Tensor], rise: float) -> list[Tensor]:
    """The step along `gradient` that raises its function by `rise`, to first order."""
    squared_norm = sum(part.float().square().sum().item() for part in gradient)
    return [part * (rise / squared_norm if squared_norm else 0) for part in gradient]
