"""Running means of gradients, whose inner products are free of the noise's own energy."""

import numpy as np

State = dict[str, np.ndarray]


def empty_gradient_sums(n: int, width: int) -> State:
    squares = {name: np.zeros((n, n)) for name in ("same_step_counts", "same_step_gradients")}
    return {"counts": np.zeros(n), "gradients": np.zeros((n, width))} | squares


def add_gradients(sums: State, gradients: np.ndarray, counts: np.ndarray, decay: float) -> State:
    """`sums` after a step with the `gradients` (n, width), each a sum over `counts` (n,) samples."""
    return {
        "counts": decay * sums["counts"] + counts,
        "gradients": decay * sums["gradients"] + gradients,
        "same_step_counts": decay**2 * sums["same_step_counts"] + np.outer(counts, counts),
        "same_step_gradients": decay**2 * sums["same_step_gradients"] + gradients @ gradients.T,
    }


def products_across_steps(sums: State) -> np.ndarray:
    """(n, n) the mean inner products of gradients from different steps, whose noise is independent and cancels."""
    all_pairs = np.outer(sums["counts"], sums["counts"])
    pairs = all_pairs - sums["same_step_counts"]
    products = sums["gradients"] @ sums["gradients"].T - sums["same_step_gradients"]
    return ratio(products, np.where(pairs > 1e-6 * all_pairs, pairs, 0))


def ratio(total: np.ndarray, count: np.ndarray) -> np.ndarray:
    return np.divide(total, count, out=np.zeros_like(total), where=count > 0)
