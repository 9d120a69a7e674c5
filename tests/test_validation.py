"""What DPO does with validation pairs: setting them aside, honest gains, and the final correction."""

import json
import random

import numpy as np
import pytest
import torch
from datasets import Dataset
from tiny import ADAM, dpo_trainer, labelled_pairs, logged, random_pairs, relative_error, tastes, trainable, update_of

from trl_cgao.report import Result, summary
from trl_cgao.trainers.dpo.correction import Evidence, correct
from trl_cgao.trainers.held_out import prompts_in


def coin_flips(count, seed):
    rng = random.Random(seed)
    labels = [{name: float(rng.random() < 0.5) for name in "ab"} for _ in range(count)]
    return [row | {"preferences": label} for row, label in zip(random_pairs(count, seed), labels, strict=True)]


def numbered(rows, prefix):
    """With a prompt of its own for each row."""
    return Dataset.from_list([row | {"prompt": f"{prefix}{i}"} for i, row in enumerate(rows)])


def test_validation_pairs_correct_the_gains_of_memorised_ones(tiny_neo, tmp_path):
    options = ADAM | {"max_steps": 41, "per_device_train_batch_size": 16, "final_correction": False}
    with pytest.warns(UserWarning, match="memorised"):
        (alone := dpo_trainer(tiny_neo, coin_flips(16, 0), tmp_path, **options)).train()
    held_out = {"eval_dataset": numbered(coin_flips(160, 1), "v")}
    (corrected := dpo_trainer(tiny_neo, coin_flips(16, 0), tmp_path, trainer_options=held_out, **options)).train()
    assert alone.negotiator.gains.mean() > 0.2
    truth = [corrected.evaluate()[f"eval_cgao/gain/{name}"] for name in "ab"]
    assert corrected.negotiator.gains == pytest.approx(truth, abs=0.01)


@pytest.mark.slow
def test_memorising_is_neither_logged_as_gain_nor_called_healthy(tiny_neo, tmp_path):
    options = ADAM | {"num_train_epochs": 12, "per_device_train_batch_size": 32, "beta": 0.5, "learning_rate": 0.02}
    (trainer := dpo_trainer(tiny_neo, coin_flips(100, 0), tmp_path, **options)).train()
    assert np.mean(logged(trainer, "loss")[-6:]) < 0.55
    assert abs(trainer.negotiator.gains.mean()) < 0.2
    lines = " ".join(summary([Result("", trainer.record())]))
    assert "healthy" not in lines and "Better off" not in lines and "Every stakeholder" not in lines


@pytest.mark.parametrize(
    ("options", "sets_aside"),
    [
        ({"num_train_epochs": 2}, True),
        ({"max_steps": 3}, True),
        ({"num_train_epochs": 1}, False),
        ({"num_train_epochs": 2, "weighting": "pooled"}, False),
        ({"num_train_epochs": 2, "trainer_options": {"eval_dataset": numbered(labelled_pairs(12), "v")}}, False),
    ],
)
def test_pairs_are_set_aside_only_if_the_negotiation_needs_them(tiny_neo, tmp_path, options, sets_aside):
    rows = numbered(labelled_pairs(96), "t")
    (trainer := dpo_trainer(tiny_neo, rows, tmp_path, per_device_train_batch_size=48, **options)).train()
    left_out = prompts_in(rows) - trainer.seen_prompts.trained
    assert 10 <= len(left_out) <= 30 if sets_aside else not left_out
    assert left_out <= trainer.seen_prompts.validated
    assert len(trainer.train_dataset) == 96


def test_a_run_that_set_pairs_aside_resumes_exactly(tiny_neo, tmp_path):
    def trainer():
        options = {"per_device_train_batch_size": 16, "num_train_epochs": 3, "save_strategy": "steps", "save_steps": 7}
        return dpo_trainer(tiny_neo, numbered(tastes(96), "t"), tmp_path, **options)

    expected = update_of(trainer())
    assert relative_error(update_of(trainer(), resume_from_checkpoint=str(tmp_path / "checkpoint-7")), expected) < 1e-4


def test_figures_from_pairs_that_were_trained_on_or_steered_are_not_called_held_out(tiny_neo, tmp_path):
    rows, validation, test = (numbered(tastes(24, seed), prefix) for seed, prefix in enumerate("tvx"))
    (trainer := dpo_trainer(tiny_neo, rows, tmp_path, trainer_options={"eval_dataset": validation})).train()

    def verdict_on(pairs):
        trainer.evaluate(pairs, metric_key_prefix="test")
        return summary([Result("", trainer.record())])[0]

    assert "may have steered the run" in verdict_on(validation)
    assert "steered" not in (verdict := verdict_on(test)) and "not held out" not in verdict
    (untold := dpo_trainer(tiny_neo, rows, tmp_path, weighting="fixed")).train()
    untold.evaluate(rows)
    assert summary([Result("", untold.record())])[0].startswith("These figures are not held out: 24 of their prompts")


def test_a_finished_run_that_set_pairs_aside_refuses_a_change_that_it_would_ignore(tiny_neo, tmp_path):
    options = {"per_device_train_batch_size": 16, "num_train_epochs": 2, "save_strategy": "epoch"}
    dpo_trainer(tiny_neo, numbered(tastes(96), "t"), tmp_path, **options).train()
    with pytest.raises(ValueError, match="beta would have no effect"):
        dpo_trainer(tiny_neo, numbered(tastes(96), "t"), tmp_path, beta=0.7, **options).train(True)


def test_training_again_on_the_same_pairs_claims_no_gain(tiny_neo, tmp_path):
    (trainer := dpo_trainer(tiny_neo, coin_flips(24, 0), tmp_path)).train()
    with pytest.warns(UserWarning, match="memorised"):
        trainer.train()
    assert summary([Result("", trainer.record())])[0].startswith("There is too little held-out data")


def test_an_entry_named_test_does_not_steer(tiny_neo, tmp_path):
    named = {name: numbered(tastes(12), name) for name in ("validation", "test")}
    (trainer := dpo_trainer(tiny_neo, tastes(8), tmp_path, trainer_options={"eval_dataset": named})).train()
    assert trainer.seen_prompts.validated == prompts_in(named["validation"])


def test_streamed_pairs_that_were_trained_on_are_not_held_out(tiny_neo, tmp_path):
    rows, names = numbered(labelled_pairs(16), "t"), ["a", "b", "c"]
    options = {"max_steps": 2, "stakeholders": names, "trainer_options": {"eval_dataset": rows}}
    (trainer := dpo_trainer(tiny_neo, rows.to_iterable_dataset(), tmp_path, **options)).train()
    assert "validation" not in trainer.record()
    assert trainer.evaluate(rows.to_iterable_dataset())["eval_cgao/trained_prompts"] == 16
    assert trainer.predict(trainer.eval_dataset).metrics["test_cgao/trained_prompts"] == 16


class LinearModel:
    """Margins that are linear in two weights. Each stakeholder prefers the reply that is further in its direction."""

    def __init__(self, directions, weights, seed=0):
        self.features = np.random.default_rng(seed).normal(size=(2000, 2))
        self.directions, self.weights = np.array(directions), torch.tensor(weights, dtype=torch.float64)
        self.labels = 1.0 * (self.features @ self.directions.T > 0)

    prompt_counts = (2000, 2000)

    def margins(self):
        return self.features @ self.weights.numpy()

    def gains(self):
        return np.tanh(self.margins() / 2) @ (2 * self.labels - 1) / len(self.labels)

    def correct(self, running_gains=(0, 0), running_counts=(0, 0)):
        by_stakeholder = map(np.array, (running_gains, running_counts, [np.nan] * 2, [True] * 2, self.prompt_counts))
        evidence = Evidence(self.labels, np.arange(2000), self.margins(), *by_stakeholder)
        return correct([self.weights], evidence, lambda i: [torch.from_numpy(self.directions[i])], self.margins)


AT_120_DEGREES = [[1.0, 0.0], [-0.5, 0.75**0.5]]


@pytest.mark.parametrize("seed", range(3))
def test_the_correction_is_the_least_move_that_makes_a_gain_clear(seed):
    model = LinearModel(AT_120_DEGREES, [1.0, 0.3], seed)
    model.correct()
    # The nearest point that serves the second stakeholder lies along its direction, just past the border at 0.
    step = model.weights.numpy() - [1.0, 0.3]
    assert step @ model.directions[1] / np.linalg.norm(step) > 0.95
    assert 0.01 < model.gains()[1] < 0.04 < 0.2 < model.gains()[0]


@pytest.mark.parametrize(
    ("directions", "weights"), [(AT_120_DEGREES, [0.5, 0.8]), (AT_120_DEGREES, [0.0, 0.0])], ids=["clear", "untrained"]
)
def test_the_correction_leaves_alone_what_needs_no_repair(directions, weights):
    model = LinearModel(directions, weights)
    assert model.correct() is None
    assert model.weights.tolist() == weights


def test_a_stakeholder_with_few_prompts_is_only_lifted_to_zero():
    model = LinearModel(AT_120_DEGREES, [1.0, 0.3])
    model.prompt_counts = (2000, 9)
    model.correct()
    assert model.gains()[1] == pytest.approx(0, abs=0.003)


def test_running_gains_can_reveal_a_loss_but_not_hide_one():
    assert LinearModel(AT_120_DEGREES, [1.0, 0.3]).correct((0.3, 0.3), (2000, 2000)) is not None
    assert LinearModel(AT_120_DEGREES, [0.5, 0.5]).correct() is None
    assert LinearModel(AT_120_DEGREES, [0.5, 0.5]).correct((0.2, -0.1), (2000, 2000)) is not None


def test_a_correction_that_is_interrupted_restores_the_weights():
    model = LinearModel(AT_120_DEGREES, [1.0, 0.3])
    margins = iter([model.margins()] * 2)
    model.margins = lambda: next(margins)
    with pytest.raises(StopIteration):
        model.correct()
    assert model.weights.tolist() == [1.0, 0.3]


def unfair_trainer(model, folder, seed, **options):
    """Without the two losses, a small entitlement leaves the dissenter behind."""
    settings = ADAM | {"fairness_weight": 0, "consensus_weight": 0, "per_device_train_batch_size": 16, "beta": 0.5}
    validation = {"eval_dataset": numbered(tastes(300, seed + 10), "v")}
    settings |= {"per_device_eval_batch_size": 100, "seed": seed, "trainer_options": validation}
    stakeholders = dict.fromkeys("abc", 1) | {"dissenter": 0.1}
    return dpo_trainer(model, numbered(tastes(160, seed), "t"), folder, stakeholders=stakeholders, **settings | options)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_the_final_correction_lifts_a_loser_and_says_so(tiny_neo, tmp_path, seed, caplog):
    gains = {}
    for is_corrected in (False, True):
        trainer = unfair_trainer(tiny_neo, tmp_path, seed, final_correction=is_corrected)
        trainer.train()
        trainer.save_model()
        gains[is_corrected] = trainer.evaluate(numbered(tastes(300, 99), "x"))["eval_cgao/gain/dissenter"]
    assert gains[False] < -0.3
    assert gains[True] > gains[False] + 0.25
    assert "Worse off: dissenter (-0." in caplog.text
    assert "A final correction moved the adapter" in caplog.text
    assert json.loads((tmp_path / "cgao_run.json").read_text())["correction"]["outcome"] == "moved"
    saved = dpo_trainer(str(tmp_path), tastes(8), tmp_path / "loaded", peft=False)
    assert relative_error(trainable(saved.model), trainable(trainer.model)) < 1e-6
