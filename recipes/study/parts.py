"""What the study runs. Each part gives, for each method, its results in all seeds or cases."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import product

import real_data
import real_dpo
import real_online
import real_rewards
import tastes
from contest import Contest, tune
from methods import ABLATIONS, ON_REAL_DATA, ON_REWARDS
from store import Store

Results = dict[str, list]

_LEARNERS, _LARGE_BATCH, _SMALL_BATCH = ("DPO", "GRPO"), 256, 32
_SEEDS, _FEW_SEEDS = range(12), range(3)
# The defaults were chosen on draws from 1000 up too.
_TUNING_SEEDS = range(1000, 1003)


def on_real_data(setting: str, store: Store) -> Results:
    seeds = range(real_data.SETTINGS[setting].seeds)
    return {
        method: [_run(setting, method, seed, store, **options) for seed in seeds]
        for method, options in ON_REAL_DATA.items()
    }


def on_rewards(setting: str, store: Store) -> Results:
    """Under `alone`, there is one run for each stakeholder."""

    def run(name: str, seed: int, **options: object) -> dict:
        return store.once(
            f"{setting}/test GRPO {name}-{seed}", real_online.run, setting, "GRPO", seed, store, **options
        )

    own = real_rewards.SETTINGS[setting]
    alone = [run(stakeholder.name, 0, only=stakeholder.name, weighting="fixed") for stakeholder in own.stakeholders]
    return {"alone": alone} | {
        method: [run(method, seed, **options) for seed in range(own.seeds)] for method, options in ON_REWARDS.items()
    }


def optimisers(store: Store) -> Results:
    return {
        "adamw": [_run("un_votes", "adamw", seed, store, use_muon=False) for seed in _FEW_SEEDS],
        "muon": [_run("un_votes", "cgao", seed, store) for seed in _FEW_SEEDS],
    }


def simulation(store: Store) -> Results:
    """For each seed, a method has the normalised gains of each case."""
    runs = defaultdict(list)
    for batch, learner, setting in product((_LARGE_BATCH, _SMALL_BATCH), _LEARNERS, tastes.SETTINGS):
        name, case = f"simulation/{learner} {batch}/{setting}", (setting, learner, batch)
        if tuned := store.once(f"{name}/tuned", tune, [Contest(*case, seed) for seed in _TUNING_SEEDS]):
            for seed in _SEEDS:
                runs[seed].append(store.once(f"{name}/{seed}", Contest(*case, seed).rivals, tuned))
    return _by_method(runs)


def ablation(store: Store) -> Results:
    def variants(*case: object) -> dict:
        contest = Contest(*case)
        return {name: contest.negotiated(name, **options) for name, options in ({"cgao": {}} | ABLATIONS).items()}

    runs = defaultdict(list)
    for seed, learner, setting in product(_FEW_SEEDS, _LEARNERS, tastes.SETTINGS):
        name = f"ablation/{learner}/{setting}/{seed}"
        runs[seed].append(store.once(name, variants, setting, learner, _LARGE_BATCH, seed))
    return _by_method(runs)


def _run(setting: str, name: str, seed: int, store: Store, **options: object) -> dict:
    return store.once(f"{setting}/{name}-{seed}", real_dpo.run, setting, seed, store, **options)


def _by_method(runs: dict[int, list[dict]]) -> Results:
    """Empty while another process still has a run in hand."""
    if not runs or not all(map(all, runs.values())):
        return {}
    return {method: [[case[method] for case in cases] for cases in runs.values()] for method in runs[0][0]}


PARTS: dict[str, Callable[[Store], Results]] = {
    **{setting: partial(on_real_data, setting) for setting in real_data.SETTINGS},
    **{setting: partial(on_rewards, setting) for setting in real_rewards.SETTINGS},
    **{part.__name__: part for part in (optimisers, simulation, ablation)},
}
