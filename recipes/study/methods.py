"""CGAO, its rivals and its variants, each as the options of a trainer."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields
from importlib import import_module
from typing import Any
from unittest.mock import patch

import numpy as np

from trl_cgao import CGAODPOConfig, CGAOGRPOConfig, Stakeholder
from trl_cgao.negotiation import controller
from trl_cgao.negotiation.negotiator import GradientNegotiator, Negotiator, RewardNegotiator
from trl_cgao.negotiation.options import NegotiationOptions

# Every rival that has something to tune gets this many tries in each setting. CGAO keeps its defaults.
TRIALS = 5
GRIDS = {
    "worst_group": [{"weighting": "worst_group", "worst_group_rate": rate} for rate in (0.01, 0.1, 1, 10, 100)],
    "nash": [{"weighting": "nash", "decay": decay} for decay in (0.7, 0.9, 0.97, 0.995, 1)],
}
ON_REAL_DATA = {
    "pooled": {"weighting": "pooled"},
    "uniform": {"weighting": "fixed"},
    # The best of 0.03, 0.1, 0.3 and 1 on the validation split of the UN votes.
    "worst_group": {"weighting": "worst_group", "worst_group_rate": 0.03},
    "cgao": {},
}
ON_REWARDS = {
    "gdpo": {"weighting": "pooled", "multi_objective_aggregation": "normalize_then_sum"},
    "cgao": {},
}
ABLATIONS = {
    "without Shapley": {},
    "without coalitions": {},
    "without fairness": {"fairness_weight": 0},
    "without consensus": {"consensus_weight": 0},
    "without debts": {},
    "Shapley alone": {"fairness_weight": 0, "consensus_weight": 0},
}

_negotiate = import_module("trl_cgao.negotiation.negotiate")


def negotiator(learner: str, n: int, width: int, **options: Any) -> Negotiator:
    """With the defaults of the `learner`'s trainer."""
    stakeholders = [Stakeholder(str(index)) for index in range(n)]
    config = CGAODPOConfig if learner == "DPO" else CGAOGRPOConfig
    own = NegotiationOptions(
        **{entry.name: getattr(config, entry.name) for entry in fields(NegotiationOptions)} | options
    )
    return GradientNegotiator(stakeholders, own, width) if learner == "DPO" else RewardNegotiator(stakeholders, own)


def altered(variant: str) -> AbstractContextManager:
    """Variants that no option gives are patched in, since users have no need of them."""
    patches = {
        "without Shapley": patch.object(_negotiate, "divide", lambda game, *_: np.ones(game.n)),
        "without coalitions": patch.multiple(_negotiate, form_coalitions=_everyone, divide=_sampled_beyond_ten),
        "without debts": patch.object(controller, "_INTEGRAL_RATE", 0),
    }
    return patches.get(variant, nullcontext())


def _everyone(game: Any) -> list[tuple[int, ...]]:
    return [tuple(range(game.n))]


def _sampled_beyond_ten(game: Any, _: Any, rule: Any) -> np.ndarray:
    return rule(game, samples=None if game.n <= 10 else 64)
