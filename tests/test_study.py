"""The study's own machinery, against closed forms and the plain forward pass."""

from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from tiny import dpo_trainer, labelled_pairs, lora, relative_error, update_of


@pytest.fixture
def study(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "recipes/study")
    return import_module


def test_reusing_the_trunk_changes_no_update(study, tiny_neo, tmp_path):
    def update(states):
        trainer = dpo_trainer(
            tiny_neo, labelled_pairs(16), tmp_path, peft=lora(target_modules=["v_proj"], layers_to_transform=[1])
        )
        if states is not None:
            study("frozen_trunk").reuse_trunk(trainer.model, 1, states)
        return update_of(trainer)

    plain, states = update(None), {}
    assert relative_error(update(states), plain) < 1e-5
    assert len(states) == 16
    assert relative_error(update(states), plain) < 1e-5


@pytest.mark.parametrize("learner", ["DPO", "GRPO"])
def test_the_simulation_finds_the_known_optimum_and_cgao_comes_near_it(study, learner):
    bandit = study("bandit").Bandit("two opposed", learner, 256, seed=0)
    runs = study("figures").Runs([bandit.rivals({})])
    worst = {method: runs.worst(method).item() for method in ("uniform", "cgao", "hindsight")}
    # Halfway between two directions at cosine −0.6.
    assert worst["hindsight"] == pytest.approx((0.4 / 2) ** 0.5, abs=0.04)
    assert worst["cgao"] > 0.85 * worst["hindsight"] > 2 * worst["uniform"]
    assert bandit.kl(bandit.at_budget(bandit.alone[0])) == pytest.approx(0.3, rel=1e-3)


def test_an_interval_over_seeds_is_students(study):
    values = np.array([0.1, 0.5, 0.2])
    low, high = stats.ttest_1samp(values, 0).confidence_interval()
    assert study("figures").half_width(values[:, None]) == pytest.approx((high - low) / 2)


def test_a_finished_run_is_not_made_again(study, tmp_path):
    store = study("store").Store(tmp_path, None)
    assert store.once("part/run", np.arange, 2) == store.once("part/run", pytest.fail) == [0, 1]
