"""What a weighting is given, and what it must return."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True)
class Standing:
    """Where the n stakeholders stand before an update. Arrays are (n,), in the order of `names`.

    Attributes:
        names: The stakeholders' names.
        entitlements: Each one's claim to gain. They sum to 1, and a stakeholder with 0 is only monitored.
        gains: Each one's recent mean gain over the reference policy. It lags less than the logged `cgao/gain/<name>`.
        scaled_gains: `gains` over their mean size plus `gain_floor`, so that they are of the order of 1 in any run.
        agreement: (n, n) inner products of the stakeholders' gradients (DPO) or advantages (PPO and GRPO), scaled to a
            mean diagonal of 1. An entry is negative where two conflict. A row is 0 until it has been measured.
        has_signal: Who is entitled, has a measured direction, and has labels that do not look random.
        shares: Each one's Shapley share of what the next step can gain. They sum to 1.
        powers: Bargaining powers, of which allies split one between them. They sum to 1.
        claims: `fairness_weight` times the entitlements, plus `consensus_weight` times the powers.
        priorities: Above 1 for whoever has been falling short of a fair gain, and below 1 for whoever is ahead.
        previous_weights: The weights of the last update, or the entitlements before the first.
        options: The `NegotiationOptions`, such as `fairness_weight`.
    """

    names: list[str]
    entitlements: np.ndarray
    gains: np.ndarray
    scaled_gains: np.ndarray
    agreement: np.ndarray
    has_signal: np.ndarray
    shares: np.ndarray
    powers: np.ndarray
    claims: np.ndarray
    priorities: np.ndarray
    previous_weights: np.ndarray
    options: Any

    def divide(self, values: np.ndarray) -> np.ndarray:
        """Weights in proportion to `values`, one for each who `has_signal`. The others keep their entitlements."""
        return redistribute(self.entitlements, self.has_signal, values)


def redistribute(entitlements: np.ndarray, active: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Divide the `active` stakeholders' entitlements in proportion to their `values`. The others keep their own."""
    result, positive = entitlements.copy(), np.maximum(values, 0)
    if positive.any():
        result[active] = entitlements[active].sum() * positive / positive.sum()
    return result


class Weighting(ABC):
    """A rule that chooses the stakeholders' weights before each update. Give an instance as a config's `weighting`.

    Attributes:
        needs_agreement: Set it to `True` if the rule reads `agreement`, or anything from `has_signal` to
            `priorities`. Only then does DPO measure each stakeholder's gradient, and are random labels looked for.
        needs_gains: Set it to `False` if the rule reads no gains. DPO then sets no pairs aside to measure them.

    Example:
        ```python
        import numpy as np
        from trl_cgao import CGAODPOConfig, Weighting

        class FavourWhoIsBehind(Weighting):
            def weights(self, standing):
                return standing.entitlements * np.exp(-standing.scaled_gains)

        args = CGAODPOConfig("runs/mine", weighting=FavourWhoIsBehind())
        ```
    """

    needs_agreement = False
    needs_gains = True

    @abstractmethod
    def weights(self, standing: Standing) -> ArrayLike:
        """Choose the weights of the next update.

        Checkpoints do not save a weighting, and it may be asked twice about one update. So keep no state in it, and
        build on `standing.previous_weights` instead.

        Args:
            standing: The stakeholders' entitlements, gains and agreement.

        Returns:
            One weight for each stakeholder, at least 0 and at any scale. They are then scaled to sum to 1.
        """
