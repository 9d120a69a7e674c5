"""What `CGAOGRPOTrainer` and `CGAOPPOTrainer` must both do, and GRPO against stock TRL."""

import json
import string
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import PeftModel, get_peft_model
from tiny import (
    ADAM,
    last_rollout,
    logged,
    lora,
    online_trainer,
    relative_error,
    share_of,
    tiny_model,
    trainable,
    update_of,
)
from transformers import AutoModelForCausalLM

from trl_cgao import Stakeholder

both = pytest.mark.parametrize("method", ["GRPO", "PPO"])
lower, upper, digits = map(
    share_of, (string.ascii_lowercase, string.ascii_uppercase, string.digits + string.punctuation)
)
EQUAL_PROMPTS = [f"say {i:02}" for i in range(16)]


def mix(*parts, offset=0):
    def reward(**batch):
        return (offset + sum(weight * np.array(part(**batch)) for weight, part in parts)).tolist()

    return reward


def three_against_one():
    """The allies like lower case and the dissenter dislikes it. Upper case pleases the allies, digits the dissenter."""
    allies = [Stakeholder(f"ally{i}", reward=mix((1, lower), (0.5 + 0.1 * i, upper))) for i in range(3)]
    return [*allies, Stakeholder("dissenter", reward=mix((-1, lower), (0.5, digits)))]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"fast_forward": False},
        {"peft": False, "beta": 0.1, "temperature": 0.8, "activation_checkpointing": True},
        {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "loss_type": "grpo", "top_p": 0.9},
        {"per_device_train_batch_size": 4, "steps_per_generation": 2, "num_iterations": 2, "max_steps": 6, "beta": 0.1},
        {"entropy_coef": 0.1, "generation_kwargs": {"suppress_tokens": [7]}, "mask_truncated_completions": False},
    ],
    ids=str,
)
def test_grpo_with_one_fixed_reward_gives_trls_update(tiny_neo, tmp_path, options):
    shared = {"rewards": lower, "prompts": EQUAL_PROMPTS, "length": 24} | options
    stock = online_trainer(
        "GRPO", tiny_neo, tmp_path, stock=True, **{k: v for k, v in shared.items() if k != "fast_forward"}
    )
    expected = update_of(stock)
    ours = online_trainer("GRPO", tiny_neo, tmp_path, weighting="fixed", **shared)
    assert relative_error(update_of(ours), expected) < 1e-4
    for key in ("reward", "entropy", "num_tokens"):
        assert logged(ours, key) == pytest.approx(logged(stock, key), rel=1e-4)


@both
@pytest.mark.parametrize("fast_forward", [True, False])
def test_log_probs_do_not_depend_on_padding(tiny_neo, tmp_path, method, fast_forward):
    trainer = online_trainer(method, tiny_neo, tmp_path, lower, fast_forward=fast_forward, temperature=0.7)
    ids = torch.randint(1, 257, (1, 300), generator=torch.Generator().manual_seed(0))
    expected = (trainer.model(ids).logits[0, -6:-1] / 0.7).log_softmax(1).gather(1, ids[0, -5:, None]).T
    padded = torch.nn.functional.pad(ids, (9, 2))
    actual = trainer._get_per_token_logps_and_entropies(trainer.model, padded, (padded > 0).long(), 7)[0]
    torch.testing.assert_close(actual[:, :5], expected, atol=1e-4, rtol=1e-4)


@both
@pytest.mark.parametrize("generations", [4, 1])
@pytest.mark.parametrize(("factor", "offset"), [(100, 0), (1, 50)])
def test_scaling_or_shifting_a_reward_changes_nothing(tiny_neo, tmp_path, method, generations, factor, offset):
    options = {"max_steps": 6, "num_generations": generations if method == "PPO" else 2 * generations}
    options |= {"num_ppo_epochs": 2, "missing_eos_penalty": 0.5} if method == "PPO" else {}
    runs = []
    for reward in (lower, mix((factor, lower), offset=offset)):
        stakeholders = [Stakeholder("a", reward=reward), Stakeholder("b", reward=mix((-1, lower), (1, upper)))]
        # With an ally, the agreement moves the weights even in so short a run.
        stakeholders.append(Stakeholder("ally", reward=upper))
        trainer = online_trainer(method, tiny_neo, tmp_path, stakeholders=stakeholders, **options)
        runs.append((update_of(trainer), logged(trainer, "cgao/weight/a"), logged(trainer, "cgao/gain/a")))
    assert relative_error(runs[1][0], runs[0][0]) < 1e-3
    np.testing.assert_allclose(runs[1][1:], runs[0][1:], atol=1e-3)
    assert np.ptp(runs[0][1]) > 0.01


def test_grpo_applies_the_weights_and_rewards_that_it_logs(tiny_neo, tmp_path):
    options = {"reward_weights": [2, -1, 0], "max_steps": 3, "multi_objective_aggregation": "sum_then_normalize"}
    trainer = online_trainer("GRPO", tiny_neo, tmp_path, [lower, upper, digits], **options)
    units, advantage_units = [], trainer.meter.advantage_units
    trainer.meter.advantage_units = lambda *args: units.append(advantage_units(*args)) or units[-1]
    trainer.train()
    rollout, names = last_rollout(trainer), trainer.stakeholder_names
    replies = [
        ids[mask > 0].tolist() for ids, mask in zip(rollout["completion_ids"], rollout["completion_mask"], strict=True)
    ]
    rewards = np.array([reward(replies) for reward in (lower, upper, digits)]).T
    assert [logged(trainer, f"rewards/{name}/mean")[-1] for name in names] == pytest.approx(rewards.mean(0))
    weights = np.array([logged(trainer, f"cgao/weight/{name}") for name in names]).T
    assert weights[0] == pytest.approx([2 / 3, 1 / 3, 0])
    combined = (rewards / units[-1] @ (weights[-1] * [1, -1, 1])).reshape(-1, 4)
    expected = (combined - combined.mean(1, keepdims=True)) / (combined.std(1, ddof=1, keepdims=True) + 1e-4)
    np.testing.assert_allclose(rollout["advantages"], expected.ravel(), atol=1e-4)


def test_grpo_with_several_fixed_rewards_gives_the_update_of_trls_gdpo(tiny_neo, tmp_path):
    shared = {"rewards": [lower, upper], "prompts": EQUAL_PROMPTS, "length": 24}
    gdpo = {"stock": True, "multi_objective_aggregation": "normalize_then_sum"}
    expected = update_of(online_trainer("GRPO", tiny_neo, tmp_path, **shared | gdpo))
    # TRL adds its epsilon to raw deviations, and we to standardised ones.
    assert (
        relative_error(update_of(online_trainer("GRPO", tiny_neo, tmp_path, weighting="fixed", **shared)), expected)
        < 0.01
    )


@both
def test_a_missing_reward_is_no_opinion(tiny_neo, tmp_path, method):
    """TRL counts it as 0, under which the unscored replies would win here."""

    def harsh(prompts, **_):
        return [None if i % 4 == 0 else -100.0 for i in range(len(prompts))]

    options = {"weighting": "fixed", "max_steps": 1}
    alone = update_of(online_trainer(method, tiny_neo, tmp_path, [lower, upper], **options))
    silent = online_trainer(
        method, tiny_neo, tmp_path, [lower, upper, lambda prompts, **_: [None] * len(prompts)], **options
    )
    assert torch.cosine_similarity(update_of(silent)[: len(alone) - 66], alone[:-66], dim=0) > 0.9999
    trainer = online_trainer(method, tiny_neo, tmp_path, [lower, upper, harsh], **options)
    assert torch.cosine_similarity(update_of(trainer)[: len(alone) - 66], alone[:-66], dim=0) > 0.95
    assert logged(trainer, "rewards/harsh/mean") == [-100]


@both
@pytest.mark.slow
def test_all_four_gain_by_default_and_the_dissenter_loses_under_uniform_weights(tiny_neo, tmp_path, method):
    options = (
        {"num_ppo_epochs": 2, "num_generations": 1, "max_steps": 100, "kl_coef": 0.01}
        if method == "PPO"
        else {"max_steps": 50}
    )
    options |= ADAM | {
        "per_device_train_batch_size": 32,
        "per_device_eval_batch_size": 64,
        "temperature": 1.0,
        "lr_scheduler_type": "linear",
        "length": 4,
    }
    gains = {}
    for weighting in ("cgao", "fixed"):
        trainer = online_trainer(
            method,
            tiny_neo,
            tmp_path,
            prompts=EQUAL_PROMPTS * 2,
            stakeholders=three_against_one(),
            weighting=weighting,
            peft=False,
            **options,
        )
        trainer.train()
        gains[weighting] = trainer.evaluate(Dataset.from_dict({"prompt": EQUAL_PROMPTS * 8}))
    assert gains["fixed"]["eval_cgao/gain/dissenter"] < -0.5
    assert gains["cgao"]["eval_cgao/worst_gain"] > 0.2


@both
@pytest.mark.parametrize("peft", [True, False], ids=["lora", "full"])
@pytest.mark.slow
def test_resuming_is_exact_and_checkpoints_wait_for_the_end_of_a_rollout(tiny_neo, tmp_path, method, peft):
    def run(checkpoint):
        options = {
            "num_ppo_epochs" if method == "PPO" else "num_iterations": 3,
            "save_strategy": "steps",
            "save_steps": 4,
        }
        trainer = online_trainer(
            method,
            tiny_neo,
            tmp_path,
            prompts=EQUAL_PROMPTS[:4],
            stakeholders=three_against_one(),
            peft=peft,
            max_steps=15,
            **options | ADAM,
        )
        trainer.train(checkpoint and str(tmp_path / checkpoint))
        return trainer

    unbroken = run(None)
    assert {path.name for path in tmp_path.glob("checkpoint-*")} == {f"checkpoint-{step}" for step in (6, 9, 12, 15)}
    for checkpoint in ("checkpoint-6", "checkpoint-9"):
        resumed = run(checkpoint)
        assert torch.equal(trainable(resumed.model), trainable(unbroken.model))
        assert resumed.record()["weights"] == unbroken.record()["weights"]


@both
def test_an_sft_adapter_is_the_reference_even_without_a_kl_term(tiny_neo, tmp_path, method):
    get_peft_model(tiny_model("gpt_neo"), lora(init_lora_weights=False)).save_pretrained(tmp_path / "sft")
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(tiny_neo), tmp_path / "sft", is_trainable=True
    )
    ids = torch.tensor([[5, 6, 7]])
    start = model(ids).logits
    (trainer := online_trainer(method, model, tmp_path, lower, peft=False)).train()
    reference, context = trainer.as_reference()
    with context:
        torch.testing.assert_close(reference(ids).logits, start)
    assert relative_error(model(ids).logits.detach(), start.detach()) > 1e-3
    assert trainer.beta == 0


@both
def test_an_overlong_prompt_loses_its_start(tiny_neo, tmp_path, method):
    (trainer := online_trainer(method, tiny_neo, tmp_path, lower, prompts=["a" * 600 + "end"] * 2, max_steps=1)).train()
    assert trainer.processing_class.decode(last_rollout(trainer)["prompt_ids"][0]) == "a" * (512 - 8 - 3) + "end"


@both
def test_the_output_is_an_adapter_that_plain_peft_loads(tiny_neo, tmp_path, method):
    (trainer := online_trainer(method, tiny_neo, tmp_path, [lower, upper])).train()
    trainer.save_model()
    reloaded, ids = (
        PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_neo), tmp_path),
        torch.tensor([[5, 6]]),
    )
    torch.testing.assert_close(reloaded(ids).logits, trainer.model(ids).logits)
    assert json.loads((tmp_path / "cgao_run.json").read_text())["method"] == method


@both
def test_mixed_precision(tiny_neo, tmp_path, method):
    precision = {"bf16": True, "model_init_kwargs": {"dtype": "bfloat16"}, "activation_checkpointing": True}
    update = update_of(online_trainer(method, tiny_neo, tmp_path, [lower, upper], **precision))
    assert update.isfinite().all()
    assert update.norm() > 0


@both
def test_the_logged_reward_is_the_sum_by_entitlement(tiny_neo, tmp_path, method):
    trainer = online_trainer(
        method, tiny_neo, tmp_path, [lower, mix((1, upper), offset=50)], reward_weights=[2, -1], max_steps=5
    )
    trainer.train()
    first, second = (np.array(logged(trainer, f"rewards/{name}/mean")) for name in trainer.stakeholder_names)
    assert logged(trainer, "reward") == pytest.approx(2 * first - second)


def test_sampling_respects_the_models_own_generation_config(tiny_neo, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_neo)
    model.generation_config.suppress_tokens = list(range(20, 257))
    (trainer := online_trainer("GRPO", model, tmp_path, lower)).train()
    assert last_rollout(trainer)["completion_ids"].max() < 20
    assert online_trainer("GRPO", tiny_neo, tmp_path, lower).sampler.replaces_trls


@both
def test_vllm_generates_the_policys_replies(tiny_neo, tmp_path, method, monkeypatch):
    """With a stand-in for vLLM, which needs a GPU."""
    replies = [[70 + i, 40 + 9 * i, 0] for i in range(8)]
    engine = Mock(return_sampling_mask=False)
    engine.generate.return_value = None, replies, [[[-5.5]] * 3] * 8, None, None
    monkeypatch.setattr("trl.trainer.grpo_trainer.VLLMGeneration", lambda **_: engine)
    trainer = online_trainer(
        method, tiny_neo, tmp_path, [lower, upper], use_vllm=True, vllm_importance_sampling_mode="token_truncate"
    )
    assert update_of(trainer).norm() > 0
    assert last_rollout(trainer)["completion_ids"].tolist() == replies
    assert engine.sync_weights.called
    assert logged(trainer, "sampling/importance_sampling_ratio/mean")
