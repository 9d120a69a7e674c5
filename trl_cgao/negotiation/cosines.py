"""The cosines between stakeholders' directions over a whole run, with the uncertainty that the report shows."""

import numpy as np

from ..intervals import standard_errors_for

# Updates take turns among this many bins, whose differences show the noise.
BINS = 10


def add_products(bins: np.ndarray, products: np.ndarray) -> np.ndarray:
    """`bins` (BINS, n, n) after an update with these inner `products` (n, n) of the directions."""
    bins = np.roll(bins, 1, axis=0)
    bins[0] += (products + products.T) / 2
    return bins


def cosine_intervals(bins: np.ndarray, hidden_noise: float) -> np.ndarray:
    """(n, n, 2) each cosine and the half-width of its 95% interval, by the jackknife.

    They are NaN for a stakeholder whose own direction cannot be told from noise, since a cosine divides by its length.
    `hidden_noise` is how many times larger the errors are than the differences between the bins suggest.
    """
    reach, own = standard_errors_for(BINS), np.einsum("bii->bi", bins)
    is_clear = own.mean(axis=0) > reach * own.std(axis=0, ddof=1) / BINS**0.5
    # All bins together, and then all but one in turn.
    sums = bins.sum(axis=0) - np.concatenate([np.zeros_like(bins[:1]), bins])
    squares = np.einsum("bii->bi", sums)
    lengths = np.sqrt(np.where(is_clear & (squares > 0), squares, np.nan))
    cosines = sums / (lengths[:, :, None] * lengths[:, None])
    errors = cosines[1:].std(axis=0) * (BINS - 1) ** 0.5 * hidden_noise
    return np.stack([np.clip(cosines[0], -1, 1), reach * errors], axis=2)
