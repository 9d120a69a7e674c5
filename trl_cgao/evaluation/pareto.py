"""Which entitlements a sweep tries, and the frontier and sensitivities that its runs show."""

from collections.abc import Sequence

import numpy as np
from scipy.stats import qmc

from ..checks import import_extra
from ..records import Record

_STEP_FACTOR = 3


def entitlements_to_try(given: Sequence[float], points: int) -> np.ndarray:
    """The entitlements for each run of a sweep, as rows that sum to 1. Raising `points` only adds rows at the end.

    The first row is `given`. Then each stakeholder's entitlement is tripled, then each is cut to a third, and the
    remaining rows cover all mixes evenly. An entitlement of 0 stays 0.
    """
    start = np.array(given, dtype=float)
    entitled = np.eye(len(start))[start > 0]
    if len(entitled) < 2:
        raise ValueError("A sweep needs two stakeholders whose entitlement is above 0.")
    # With two stakeholders, a third for one is the same as three times for the other, so nine times is used instead.
    factors = [_STEP_FACTOR, _STEP_FACTOR**2 if len(entitled) == 2 else 1 / _STEP_FACTOR]
    nearby = [start * factor**one for factor in factors for one in entitled]
    # The gaps between n − 1 evenly spread cuts of [0, 1] are evenly spread mixes.
    cuts = np.sort(qmc.Halton(len(entitled) - 1, rng=0).random(points))
    rows = np.vstack([start, *nearby, np.diff(cuts, prepend=0, append=1) @ entitled])[:points]
    return rows / rows.sum(axis=1, keepdims=True)


def analyse(names: list[str], runs: list[Record]) -> Record:
    """Find the runs on the Pareto frontier, its hypervolume above 0, and the sensitivity to the entitlements.

    Args:
        runs: Each with its `entitlements`, mean `weights` and held-out `gains`, by name.
    """
    moocore = import_extra("moocore", "pareto")
    entitlements, weights, gains = (
        np.array([[run[key][name] for name in names] for run in runs]) for key in ("entitlements", "weights", "gains")
    )
    efficient = moocore.is_nondominated(gains, maximise=True, keep_weakly=True)
    # Entitlements sum to 1, so the least-norm slopes are those along the directions in which they can move.
    inverse = np.linalg.pinv(entitlements - entitlements.mean(axis=0), rtol=1e-9)
    slopes = {"weights": (inverse @ weights).T, "gains": (inverse @ gains).T} if len(runs) >= len(names) else {}
    return {
        "stakeholders": names,
        "runs": [run | {"on_frontier": bool(kept)} for run, kept in zip(runs, efficient, strict=True)],
        "hypervolume": moocore.hypervolume(gains, ref=np.zeros(len(names)), maximise=True),
        "sensitivity": {kind: {"jacobian": j.tolist(), "norm": np.linalg.norm(j)} for kind, j in slopes.items()},
    }
