"""What the study runs. Each part gives, for each of its settings, one record of all methods for each seed."""

from collections.abc import Callable
from itertools import product

import real_dpo
import real_ppo
from bandit import Bandit
from contest import own_gains, tune
from methods import ABLATIONS, ALTERNATIVES
from real_data import SOURCES
from real_dpo import RealPairs
from reward_models import train_reward_models
from store import Store
from tastes import SETTINGS
from tiny_trainers import TinyTrainers

from trl_cgao.records import Record

Results = dict[str, list[Record]]

LEARNERS = ("DPO", "GRPO")
SMALL_BATCH, LARGE_BATCH = 32, 256
_MANY_SEEDS, _FEW_SEEDS = range(12), range(3)
# The defaults were chosen on draws from 1000 up too.
_TUNING_SEEDS = range(1000, 1003)


def simulation(store: Store) -> Results:
    results = {}
    for batch, learner, setting in product((LARGE_BATCH, SMALL_BATCH), LEARNERS, SETTINGS):
        name, case = f"{learner} {batch}/{setting}", (setting, learner, batch)
        tuned = store.once(f"simulation/{name}/tuned", tune, [Bandit(*case, seed) for seed in _TUNING_SEEDS])
        results[name] = [
            store.once(f"simulation/{name}/{seed}", Bandit(*case, seed).rivals, tuned) for seed in _MANY_SEEDS if tuned
        ]
    return results


def ablation(store: Store) -> Results:
    """Its runs are on the draws of `simulation`, whose records hold those of CGAO and of training alone."""

    def variants(*case: object) -> Record:
        bandit, changes = Bandit(*case), ABLATIONS | ALTERNATIVES
        return {name: bandit.measure(bandit.negotiate(name, **options)) for name, options in changes.items()}

    return {
        f"{learner} {LARGE_BATCH}/{setting}": [
            store.once(f"ablation/{learner}/{setting}/{seed}", variants, setting, learner, LARGE_BATCH, seed)
            for seed in _MANY_SEEDS[:6]
        ]
        for learner, setting in product(LEARNERS, SETTINGS)
    }


def tiny(store: Store) -> Results:
    return {
        f"{learner}/{setting}": [
            store.once(f"tiny/{learner}/{setting}/{seed}", TinyTrainers(setting, learner, seed).ablate)
            for seed in _FEW_SEEDS
        ]
        for setting, learner in product(SETTINGS, LEARNERS)
    }


def linearised(store: Store) -> Results:
    return {
        setting: [
            store.once(f"linearised/{setting}/{seed}", RealPairs(setting, seed, store).rivals, _tuned(setting, store))
            for seed in _MANY_SEEDS
        ]
        for setting in real_dpo.SETTINGS
    }


def dpo(store: Store) -> Results:
    """The runs for one stakeholder alone, and so the soup, have one seed."""
    results: Results = {setting: [] for setting in real_dpo.SETTINGS}
    for seed, setting in product(_FEW_SEEDS, real_dpo.SETTINGS):
        pairs, name = RealPairs(setting, seed, store), f"dpo/{setting}/{seed}"
        methods = {"uniform": {"weighting": "fixed"}, "worst_group": _tuned(setting, store)["worst_group"], "cgao": {}}
        runs = {key: store.once(f"{name}-{key}", pairs.run_trainer, **options) for key, options in methods.items()}
        if seed == 0:
            alone = [store.once(f"{name}-{own}", pairs.run_trainer_alone, own) for own in pairs.pairs.names]
            runs["soup"] = all(alone) and store.once(f"{name}-soup", pairs.run_soup)
        if all(runs.values()):
            figures = {key: pairs.figures(run["margins"]) for key, run in runs.items()}
            own = {"alone": own_gains([pairs.figures(run["margins"]) for run in alone])} if seed == 0 else {}
            results[setting].append(figures | own)
    return results


def ppo(store: Store) -> Results:
    """The runs for one stakeholder alone, and for the principle, have one seed."""
    results = []
    accuracies = store.once("ppo/reward_models", train_reward_models, store)
    for seed in _FEW_SEEDS if accuracies else ():
        methods = [*real_ppo.METHODS, *(["principle", *SOURCES] if seed == 0 else ())]
        trained = [store.once(f"ppo/{name}-{seed}", real_ppo.train, name, seed, store) for name in methods]
        if all(trained) and (runs := store.once(f"ppo/judged-{seed}", real_ppo.judge, methods, seed, store)):
            results.append(runs | ({"alone": own_gains([runs[name] for name in SOURCES])} if seed == 0 else {}))
    benchmarks = store.once("ppo/benchmarks", real_ppo.benchmark, store) if results else None
    return {"runs": results, "reward_models": [accuracies], "benchmarks": [benchmarks]}


def _tuned(setting: str, store: Store) -> dict[str, dict]:
    """On the linearised model's validation pairs. The real trainer takes the same options."""
    contests = [RealPairs(setting, seed, store) for seed in range(6)]
    return store.patient.once(f"linearised/{setting}/tuned", tune, contests)


PARTS: dict[str, Callable[[Store], Results]] = {
    part.__name__: part for part in (simulation, ablation, tiny, linearised, dpo, ppo)
}
