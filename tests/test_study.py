"""The study's own machinery, against closed forms and the plain forward pass."""

from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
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
    contest = study("contest").Contest("two opposed", learner, 256, seed=0)
    # At equal KL, the optimum needs the full aversion, which is the default only in DPO.
    results = contest.rivals({}) | {"cgao": contest.negotiated(inequality_aversion=1)}
    worst = {method: gains.min() for method, gains in results.items()}
    # Halfway between two directions at cosine −0.6.
    assert worst["hindsight"] == pytest.approx((0.4 / 2) ** 0.5, abs=0.04)
    assert worst["cgao"] > 0.85 * worst["hindsight"] > 2 * worst["uniform"]


def test_folds_narrow_the_error_of_a_gain_and_seeds_on_the_same_prompts_do_not(study):
    runs = [{"gain": {"a": 0.1}, "gain_error": {"a": 0.02}}] * 4
    assert study("figures").gain_of("a", runs, are_folds=True) == pytest.approx((0.1, 0.01))
    assert study("figures").gain_of("a", runs, are_folds=False) == pytest.approx((0.1, 0.02))


def test_the_page_gets_its_table_and_picture_and_keeps_its_prose(study, tmp_path):
    runs = [{"gain": {"a": gain, "b": 0.2}, "gain_error": {"a": 0.0, "b": 0.01}} for gain in (-0.1, 0.3)]
    (page := tmp_path / "results.md").write_text("Before\n<!-- un_votes -->old<!-- end -->\nAfter")
    study("page").rewrite(page, {"un_votes": {"pooled": runs, "cgao": runs}})
    assert "| CGAO | +0.100 ± 0.200 | +0.200 ± 0.010 | +0.050 | +0.150 | 1 of 2 |" in (text := page.read_text("utf-8"))
    assert text.startswith("Before") and text.endswith("After") and "old" not in text
    assert (tmp_path / "un_votes.svg").exists()


def test_a_finished_run_is_not_made_again(study, tmp_path):
    store = study("store").Store(tmp_path, None)
    assert store.once("part/run", np.arange, 2) == store.once("part/run", pytest.fail) == [0, 1]
