"""What each stakeholder gets on held-out pairs."""

import torch
from torch import Tensor


def held_out_metrics(names: list[str], labels: Tensor, gains: Tensor, losses: Tensor) -> dict[str, float]:
    """Metrics of each stakeholder that has an opinion on some pair. The tensors are (pairs, n)."""
    metrics = {}
    for name, label, gain, loss in zip(names, labels.T, gains.T, losses.T, strict=True):
        if not (labelled := ~label.isnan()).any():
            continue
        gain, decided = gain[labelled].double(), label[labelled] != 0.5
        values = {"gain": gain.mean(), "loss": loss[labelled].mean(), "pairs": labelled.sum()}
        if len(gain) > 1:
            values["gain_error"] = gain.std() / len(gain) ** 0.5
        if decided.any():
            # A margin of exactly 0, as before training, is half right.
            values["accuracy"] = (torch.sign(gain[decided]).mean() + 1) / 2
        metrics |= {f"cgao/{metric}/{name}": value.item() for metric, value in values.items()}
    return metrics
