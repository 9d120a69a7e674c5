"""What users add themselves: a weighting, or a subclass of a trainer."""

import inspect
import json
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import trl
from datasets import Dataset
from huggingface_hub import HfApi
from tiny import any_trainer, dpo_trainer, labelled_pairs, logged, online_trainer, relative_error, share_of, update_of

import trl_cgao
from trl_cgao import CGAODPOConfig, Weighting, negotiate

lower, upper = share_of("abcdefghijklmnopqrstuvwxyz"), share_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ")
online = pytest.mark.parametrize("method", ["GRPO", "PPO"])


def constant(weights):
    class Constant(Weighting):
        def weights(self, standing):
            return weights

    return Constant()


@pytest.mark.parametrize("method", ["DPO", "GRPO", "PPO"])
def test_a_users_weighting_decides_the_update_and_is_saved_by_name(tiny_neo, tmp_path, method):
    weights = (3.0, 1.0, 4.0) if method == "DPO" else (3.0, 1.0)
    claims = (
        {"stakeholders": dict(zip("abc", weights, strict=True))} if method == "DPO" else {"reward_weights": weights}
    )
    expected = update_of(any_trainer(method, tiny_neo, tmp_path, weighting="fixed", **claims))
    saving = {"save_strategy": "steps", "save_steps": 1, "report_to": "tensorboard"}
    trainer = any_trainer(method, tiny_neo, tmp_path, weighting=constant(weights), **saving)
    assert relative_error(update_of(trainer), expected) < 1e-4
    trainer.save_model()
    assert json.loads((tmp_path / "cgao_run.json").read_text())["options"]["weighting"] == "Constant"
    assert isinstance(trainer.args.weighting, Weighting)

    resumed = any_trainer(method, tiny_neo, tmp_path, weighting=constant(weights), **saving)
    assert relative_error(update_of(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-1")), expected) < 1e-4
    assert resumed.changed_settings == []


@pytest.mark.parametrize("needs_agreement", [True, False])
def test_a_weighting_sees_the_logged_gains_and_the_agreement_that_it_asks_for(tiny_neo, tmp_path, needs_agreement):
    seen = []

    class Watching(Weighting):
        def weights(self, standing):
            seen.append(standing)
            return standing.previous_weights * [2, 1, 1]

    Watching.needs_agreement = needs_agreement
    # Without decay, the recent gains are the logged ones.
    trainer = dpo_trainer(tiny_neo, labelled_pairs(32), tmp_path, weighting=Watching(), decay=1.0)
    trainer.train()
    assert seen[-1].gains.tolist() == [logged(trainer, f"cgao/gain/{name}")[-1] for name in "abc"]
    assert seen[-1].names == ["a", "b", "c"]
    assert seen[-1].agreement.any() == needs_agreement
    assert logged(trainer, "cgao/weight/a") == pytest.approx([2**k / (2**k + 2) for k in range(1, 5)])


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ((1, 1, 1), r"shape \(2,\)"),
        ((1, -1), "at least 0"),
        ((0, 0), "not all 0"),
        ((np.nan, 1), "finite"),
        ({"0": 1}, "a list or an array"),
        (None, "a list or an array"),
    ],
)
def test_weights_that_are_none_are_refused(weights, message):
    with pytest.raises(ValueError, match=f"The weights from Constant, one for each of .* must .*{message}"):
        negotiate(np.eye(2), [0, 0], weighting=constant(weights))


def test_a_class_is_no_weighting(tmp_path):
    with pytest.raises(ValueError, match="or an instance of `Weighting`"):
        CGAODPOConfig(tmp_path, weighting=type(constant(1)))


def subclassed(trainer, **methods):
    trainer.__class__ = type("Mine", (type(trainer),), methods)
    return trainer


@online
@pytest.mark.parametrize("hook", ["_generate_and_score_completions", "make_rollout"])
@pytest.mark.parametrize("options", [{}, {"fast_forward": False}, {"gradient_accumulation_steps": 2}], ids=str)
def test_a_subclasss_rollout_is_what_is_trained_on(tiny_neo, tmp_path, method, hook, options):
    def without_advantages(self, rows):
        rollout = getattr(super(type(self), self), hook)(rows)
        return rollout | {"advantages": 0 * rollout["advantages"]}

    options = options | ({"vf_coef": 0.0} if method == "PPO" else {})
    assert update_of(online_trainer(method, tiny_neo, tmp_path, lower, **options)).any()
    trainer = subclassed(online_trainer(method, tiny_neo, tmp_path, lower, **options), **{hook: without_advantages})
    assert not update_of(trainer).any()


@online
def test_a_subclasss_rewards_count_for_the_policy_and_for_the_reference(tiny_neo, tmp_path, method):
    def shifted(self, *args):
        return torch.tensor([-3.0, 1.0]) * super(type(self), self)._calculate_rewards(*args) + 5

    def same(**batch):
        return [5 - 3 * score for score in lower(**batch)]

    direct = online_trainer(method, tiny_neo, tmp_path, [same, upper], max_steps=5)
    expected = update_of(direct)
    trainer = online_trainer(method, tiny_neo, tmp_path, [lower, upper], max_steps=5)
    assert relative_error(update_of(subclassed(trainer, _calculate_rewards=shifted)), expected) < 1e-4
    assert trainer.negotiator.gains == pytest.approx(direct.negotiator.gains)


@pytest.mark.parametrize("method", ["DPO", "Reward", "GRPO", "PPO"])
def test_a_subclasss_loss_is_what_is_trained_on(tiny_neo, tmp_path, method):
    def doubled(self, *args, **kwargs):
        return 2 * super(type(self), self).compute_loss(*args, **kwargs)

    options = {"optim": "sgd", "max_grad_norm": 0, "max_steps": 1, "learning_rate": 0.5}
    expected = 2 * update_of(any_trainer(method, tiny_neo, tmp_path, **options))
    trainer = subclassed(any_trainer(method, tiny_neo, tmp_path, **options), compute_loss=doubled)
    assert relative_error(update_of(trainer), expected) < 1e-4


@pytest.mark.parametrize(("method", "stock"), [("DPO", "DPO"), ("Reward", "Reward"), ("GRPO", "GRPO"), ("PPO", "GRPO")])
def test_a_trainer_takes_trls_arguments_in_trls_order(method, stock):
    ours = inspect.signature(getattr(trl_cgao, f"CGAO{method}Trainer").__init__).parameters.values()
    theirs = inspect.signature(getattr(trl, f"{stock}Trainer").__init__).parameters.values()
    assert [(p.name, p.default) for p in ours if p.kind is not p.KEYWORD_ONLY] == [(p.name, p.default) for p in theirs]


def test_the_config_that_goes_to_the_hub_has_no_token_and_names_the_weighting(tiny_neo, tmp_path, monkeypatch):
    uploads = []

    def upload(_, folder_path, token=None, **__):
        uploads.append((token, torch.load(Path(folder_path, "training_args.bin"), weights_only=False)))
        return Mock(is_done=lambda: True)

    monkeypatch.setattr(HfApi, "upload_folder", upload)
    monkeypatch.setattr("transformers.trainer.upload_folder", lambda **options: upload(None, **options), raising=False)
    secrets = {"hub_token": "first secret", "model_init_kwargs": {"token": "second secret"}}
    trainer = any_trainer("DPO", tiny_neo, tmp_path, weighting=constant([1, 1, 1]), **secrets)
    # Set afterwards, so that the trainer creates no repository.
    trainer.hub_model_id, trainer.push_in_progress = "someone/model", None
    trainer.args.push_to_hub, trainer.args.save_strategy, trainer.args.save_steps = True, "steps", 1
    monkeypatch.setattr(trainer, "_finish_current_push", lambda: None)
    trainer.train()
    token, saved = uploads[0]
    assert token == "first secret"
    assert (saved.hub_token, saved.model_init_kwargs, saved.weighting) == (None, {}, "Constant")
    assert not [file for file in tmp_path.rglob("*.*") if b" secret" in file.read_bytes()]


def test_an_override_that_would_never_run_is_refused(tiny_neo, tmp_path):
    class Mine(trl_cgao.CGAODPOTrainer):
        def _compute_loss(self, model, inputs, return_outputs):
            return 2 * super()._compute_loss(model, inputs, return_outputs)

    with pytest.raises(TypeError, match="Override `compute_loss` instead"):
        Mine(tiny_neo, args=CGAODPOConfig(tmp_path), train_dataset=Dataset.from_list(labelled_pairs(8)))
