"""What a run's curves say about its optimisation, and what to do about it."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from ..checks import check_confidence, check_range
from ..records import Record
from .history import Curve, curve, mean_curve, progress_metric, training_curve, training_logs, validation_logs
from .result import Result
from .verdict import clear_winners

_FEWEST_LOGS = 8
_STANDARD_ERRORS = 2.5
# Smaller changes count as none: in nats of loss, and in standard deviations of reward.
_SMALLEST_CHANGE = {"loss": 0.01, "gain": 0.15}
# As fractions of a run's progress: less in the last quarter means saturated, and losing more means overfitted.
_SATURATED_FRACTION = _OVERFITTED_FRACTION = 0.15
# A loss has blown up if it reaches this many times its starting value.
_BLOW_UP = 2


class Diagnosis(NamedTuple):
    """The result of `diagnose`: its `kind` as one word, a `text` that explains it, and any `remedy`."""

    kind: str
    text: str
    remedy: str = ""


_UNKNOWN = Diagnosis(
    "unknown", f"A diagnosis needs {_FEWEST_LOGS} logs, and the run has fewer.", "Lower `logging_steps`."
)
_HEALTHY = Diagnosis("healthy", "Training is healthy: it made progress, and was still improving at the end.")
_UNCONFIRMED = Diagnosis(
    "unconfirmed",
    "Training made progress on its own rows, but no other data confirms that the model got better.",
    "Evaluate on more held-out data. If that shows no gain either, add training data or train for fewer epochs.",
)
_DIVERGED = Diagnosis(
    "diverged",
    "Training diverged: its loss blew up, it ended worse than it began, or it lost most of what it had reached.",
    "Lower `learning_rate`, by a factor of 3 to 10, and keep `max_grad_norm` above 0.",
)
_OVERFITTED = Diagnosis(
    "overfitted",
    "Training overfitted: validation got worse while training went on improving.",
    "Set `early_stopping_patience`, add data, or set `l2_penalty`.",
)
_STALLED = Diagnosis(
    "stalled",
    "Training stalled: it made no progress beyond noise.",
    "Raise `learning_rate`. If gradient noise is high, use larger batches and more data instead.",
)
_SATURATED = Diagnosis(
    "saturated",
    "Training saturated: it made progress and then levelled off.",
    "Fewer steps would do. To get further, use harder data, a higher LoRA rank or a lower `beta` or KL penalty.",
)


def diagnose(run: Record) -> Diagnosis:
    """Judge from a run's training and validation curves how its optimisation went.

    Args:
        run: The contents of the run's `cgao_run.json`.

    Returns:
        A `Diagnosis`, whose `kind` is `healthy`, `diverged`, `overfitted`, `stalled` or `saturated`. It is
        `unconfirmed` if only the training rows show progress, and `unknown` if the run has fewer than 8 logs.

    Example:

    ```python
    import json
    from pathlib import Path

    from trl_cgao.report import diagnose

    print(diagnose(json.loads(Path("runs/dpo/cgao_run.json").read_text())).kind)
    ```
    """
    metric, (steps, values) = progress_metric(run), training_curve(run)
    if not np.isfinite(values).all():
        return _DIVERGED
    if len(values) < _FEWEST_LOGS:
        return _UNKNOWN
    scores = -values if metric == "loss" else values
    # The first log is a mean over some steps, which can hide a fall or a blow-up.
    start = -run.get("starting_loss", values[0]) if metric == "loss" else 0.0
    # Time is measured as the sum of the learning rates. In steps, any run whose rate decays would seem to level off.
    rates = np.interp(steps, *curve(training_logs(run), "learning_rate"))
    spent = np.cumsum(np.diff(steps, prepend=0) * np.maximum(rates, 1e-30))
    parts = np.minimum(4 * spent / spent[-1], 3).astype(int)
    quarters = [scores[parts == part] for part in np.unique(parts)]
    levels, errors = np.array([(part.mean(), _standard_error(part, steps, run)) for part in quarters]).T
    margin = max(_SMALLEST_CHANGE[metric], _STANDARD_ERRORS * errors[-1])
    progress, lost = levels[-1] - start, levels.max() - levels[-1]

    blew_up = metric == "loss" and levels.min() < _BLOW_UP * start - margin
    if blew_up or progress < -margin or lost > max(margin + _STANDARD_ERRORS * errors[levels.argmax()], progress):
        return _DIVERGED
    if _overfits(run, Curve(steps, scores), start, margin):
        return _OVERFITTED
    if progress <= margin:
        return _STALLED
    if not _is_confirmed(run):
        return _UNCONFIRMED
    late_progress = levels[-1] - levels[-2:][0] + math.hypot(*errors[-2:])
    # A loss near 0 cannot fall much further, however fast it has been falling.
    if metric == "loss":
        late_progress = min(late_progress, -levels[-1])
    return _SATURATED if len(levels) > 2 and late_progress < _SATURATED_FRACTION * progress else _HEALTHY


def batches_needed(noise_to_signal: float, tolerance: float = 0.5, confidence: float = 0.95) -> int:
    """Work out how many batches' gradients must be averaged to come close to the true gradient.

    The noise in a mean of k gradients falls as 1/√k. If it is Gaussian, the worst case is that it all lies in one
    direction (Székely and Bakirov, 2003). That gives k = z²·noise_to_signal / tolerance², where z is the two-sided
    normal quantile of `confidence`.

    Args:
        noise_to_signal: The squared length of one gradient's noise, divided by that of the true gradient. A run's
            record has it as `gradient_noise`. The result grows in proportion to it.
        tolerance: The largest acceptable error, as a fraction of the true gradient's length. Doubling it cuts the
            result to a quarter.
        confidence: The probability that the error is within `tolerance`. Raising it raises the result.

    Returns:
        The number of batches.

    Example:

    ```python
    from trl_cgao.report import batches_needed

    print(batches_needed(noise_to_signal=9, tolerance=0.5, confidence=0.95))  # 139
    ```
    """
    check_range("tolerance", tolerance, above=True)
    check_confidence(confidence)
    # That worst case is proven from z² = 1.54 up.
    return max(1, math.ceil(max(1.54, ndtri((1 + confidence) / 2) ** 2) * noise_to_signal / tolerance**2))


def _is_confirmed(run: Record) -> bool:
    """Whether the progress is more than memorising: other data shows a gain, or the curve itself is on new data."""
    source = Result("", run).source
    if source.gains and not source.trained_prompts and not source.is_running:
        return bool(clear_winners(source.gains))
    is_one_epoch = all(logs.get("epoch", 0) <= 1 for logs in training_logs(run).values())
    return progress_metric(run) == "gain" or (is_one_epoch and not run.get("trained_again"))


def _standard_error(scores: np.ndarray, steps: np.ndarray, run: Record) -> float:
    """The standard error of the mean of `scores`. It uses neighbours' differences, so a trend adds little."""
    if len(scores) < 3:
        return float(np.ptp(scores)) / 2
    # Logged gains are running averages, so the noise of neighbouring logs is correlated.
    memory = min(0.98, run["options"]["decay"] ** np.diff(steps).mean()) if progress_metric(run) == "gain" else 0
    independent = max(1, len(scores) * (1 - memory) / (1 + memory))
    return float(np.diff(scores).std(ddof=1) / math.sqrt(2 * (1 - memory) * independent))


def _overfits(run: Record, training: Curve, start: float, training_margin: float) -> bool:
    metric, logs = progress_metric(run), validation_logs(run)
    steps, values = mean_curve(logs, metric, run)
    if len(values) < 2:
        return False
    scores = -values if metric == "loss" else values
    # A held-out loss is exact, and a held-out gain is sampled.
    errors = mean_curve(logs, "gain_error", run).values[-1:] if metric == "gain" else np.zeros(0)
    margin = max(
        [2 * _SMALLEST_CHANGE[metric], _OVERFITTED_FRACTION * (scores.max() - start), *(_STANDARD_ERRORS * errors)]
    )
    before, since = np.split(training.values, [training.steps.searchsorted(steps[scores.argmax()], side="right")])
    if not len(since) or scores.max() - scores[-1] <= margin:
        return False
    then = before[-1 - len(before) // 4 :].mean() if len(before) else since[0]
    return bool(since[-1 - len(since) // 4 :].mean() - then > training_margin)
