"""Which entitlements a sweep tries, and the frontier and sensitivities that its runs show."""

from collections.abc import Sequence

import numpy as np
from scipy.stats import qmc

from ..checks import import_extra
from ..records import Record

_FACTOR = 3


def entitlements_to_try(given: Sequence[float], points: int) -> np.ndarray:
    """(points, n) rows that sum to 1. More `points` only add rows.

    First `given`, then each stakeholder with three times and with a third of its claim, then an even cover of all
    mixes. Those with an entitlement of 0 keep it.
    """
    start = np.array(given, dtype=float)
    entitled = np.eye(len(start))[start > 0]
    if len(entitled) < 2:
        raise ValueError("A sweep needs two stakeholders whose entitlement is above 0.")
    # Between two, a third for one is the same as three times for the other.
    factors = [_FACTOR, _FACTOR**2 if len(entitled) == 2 else 1 / _FACTOR]
    nearby = [start * factor**one for factor in factors for one in entitled]
    # The gaps between n − 1 evenly spread cuts of [0, 1] are evenly spread mixes.
    cuts = np.sort(qmc.Halton(len(entitled) - 1, rng=0).random(points))
    rows = np.vstack([start, *nearby, np.diff(cuts, prepend=0, append=1) @ entitled])[:points]
    return rows / rows.sum(axis=1, keepdims=True)


def analyse(names: list[str], runs: list[Record]) -> Record:
    """Marks the runs that no other beats for everyone, and adds the hypervolume above 0 and the sensitivities.

    Args:
        runs: Each with its `entitlements`, mean `weights` and held-out `gains`, by name.
    """
    moocore = import_extra("moocore", "pareto")
    claims, weights, gains = (
        np.array([[run[key][name] for name in names] for run in runs]) for key in ("entitlements", "weights", "gains")
    )
    efficient = moocore.is_nondominated(gains, maximise=True, keep_weakly=True)
    # Entitlements sum to 1, so the least-norm slopes are those along the directions in which they can move.
    inverse = np.linalg.pinv(claims - claims.mean(axis=0), rtol=1e-9)
    slopes = {"weights": (inverse @ weights).T, "gains": (inverse @ gains).T} if len(runs) >= len(names) else {}
    return {
        "stakeholders": names,
        "runs": [run | {"on_frontier": bool(kept)} for run, kept in zip(runs, efficient, strict=True)],
        "hypervolume": moocore.hypervolume(gains, ref=np.zeros(len(names)), maximise=True),
        "sensitivity": {kind: {"jacobian": j.tolist(), "norm": np.linalg.norm(j)} for kind, j in slopes.items()},
    }
