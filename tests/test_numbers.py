"""Rounding, offsets, outliers and sampling options do not change what the figures mean."""

import math

import numpy as np
import pytest
import torch
from datasets import Dataset
from tiny import (
    any_trainer,
    dpo_trainer,
    labelled_pairs,
    last_rollout,
    logged,
    online_trainer,
    random_pairs,
    share_of,
    tiny_model,
    tiny_tokenizer,
)
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from trl_cgao import Stakeholder
from trl_cgao.cli import prepare
from trl_cgao.evaluation.replies import reward_fairness
from trl_cgao.forward import rounds_too_coarsely
from trl_cgao.report import Result, findings
from trl_cgao.rewards.meter import RewardMeter
from trl_cgao.rewards.sources import RewardSources

lower, upper = share_of("abcdefghijklmnopqrstuvwxyz"), share_of("ABCDEFGHIJKLMNOPQRSTUVWXYZ")


@pytest.fixture(autouse=True)
def bfloat16_is_the_default(monkeypatch):
    monkeypatch.setattr("trl_cgao.trainers.config.has_fast_bfloat16", lambda _: True)


@pytest.fixture(scope="module")
def large_logits(tmp_path_factory):
    """Like Pythia's, all its logits share an offset of about 1,000, to which bfloat16 is accurate within 4."""
    model, folder = tiny_model("gpt_neox"), tmp_path_factory.mktemp("large_logits")
    with torch.no_grad():
        model.base_model.final_layer_norm.bias[0] = 250
        model.get_output_embeddings().weight[:, 0] = 4
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("name", "is_coarse"),
    [
        ("EleutherAI/pythia-70m", True),
        ("EleutherAI/gpt-neo-125m", False),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", False),
    ],
)
@pytest.mark.slow
def test_the_rounding_of_pretrained_models_is_measured(name, is_coarse):
    tokenizer = AutoTokenizer.from_pretrained(name)
    for kind in (AutoModelForCausalLM, AutoModelForSequenceClassification):
        assert rounds_too_coarsely(kind.from_pretrained(name, dtype="bfloat16"), tokenizer) == is_coarse


@pytest.mark.parametrize("options", [{}, {"peft": False}, {"precompute_ref_log_probs": True}], ids=str)
def test_the_default_precision_gives_the_float32_run_where_bfloat16_is_too_coarse(large_logits, tmp_path, options):
    def losses(bf16):
        trainer = any_trainer("DPO", large_logits, tmp_path, bf16=bf16, learning_rate=1e-4, max_steps=4, **options)
        trainer.train()
        return logged(trainer, "loss"), " ".join(finding.text for finding in findings(Result("", trainer.record())))

    (default, notes), (exact, _), (rounded, complaint) = map(losses, (None, False, True))
    assert default == exact
    assert np.abs(np.subtract(rounded, exact)).max() > 1e-3
    assert "Half precision" in complaint
    assert "Half precision" not in notes


@pytest.mark.parametrize("method", ["DPO", "Reward", "GRPO", "PPO"])
def test_an_ordinary_model_keeps_bfloat16(tiny_neo, tmp_path, method):
    assert any_trainer(method, tiny_neo, tmp_path, bf16=None).accelerator.native_amp


def test_a_command_loads_the_unrounded_weights_of_such_a_model(large_logits, tmp_path, monkeypatch):
    Dataset.from_list(random_pairs(8)).to_json(tmp_path / "pairs.jsonl")
    trainers = []
    monkeypatch.setattr("trl_cgao.cli.training.Training.run", lambda _, trainer: trainers.append(trainer))
    options = {"model_name_or_path": large_logits, "data": tmp_path / "pairs.jsonl", "output_dir": tmp_path / "out"}
    prepare("dpo", [*(f"--{name}={value}" for name, value in options.items()), "--use_peft"])()
    saved = AutoModelForCausalLM.from_pretrained(large_logits).get_input_embeddings().weight
    assert torch.equal(trainers[0].model.get_input_embeddings().weight, saved)
    assert not trainers[0].accelerator.native_amp


def test_a_reward_model_that_bfloat16_would_spoil_runs_in_float32(tmp_path):
    name = "EleutherAI/pythia-70m"
    (model := AutoModelForSequenceClassification.from_pretrained(name, num_labels=1, dtype="float32")).save_pretrained(
        tmp_path
    )
    (tokenizer := AutoTokenizer.from_pretrained(name)).save_pretrained(tmp_path)
    sources = RewardSources("cpu", {"dtype": "bfloat16"})
    reward = sources.function_for(Stakeholder("a", reward=tmp_path))
    sources.place_models()
    expected = model(**tokenizer("Is it safe? Yes.", return_tensors="pt")).logits.item()
    assert reward(prompts=["Is it safe?"], completions=[" Yes."], completion_ids=[[0]]) == pytest.approx(
        [expected], abs=1e-2
    )


SAMPLERS = {
    "min_new_tokens": {"generation_kwargs": {"min_new_tokens": 3}},
    "suppress_tokens": {"generation_kwargs": {"suppress_tokens": list(range(100))}},
    "top_k": {"top_k": 5},
    "plain pass": {"generation_kwargs": {"min_new_tokens": 3}, "fast_forward": False},
}


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_ppos_kl_is_that_between_the_two_samplers(tiny_neo, tmp_path, sampler):
    options = SAMPLERS[sampler] | {"temperature": 0.7, "length": 5, "max_steps": 1, "learning_rate": 0.0}
    trainer = online_trainer("PPO", tiny_neo, tmp_path, [lower], **options)
    for name, weight in trainer.model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=0.1)
    with torch.no_grad():
        # The EOS is likely, so that it matters whether it is allowed.
        trainer.model.base_model.transformer.ln_f.bias += trainer.model.get_input_embeddings().weight[0] * 4
    trainer.train()

    rollout, ratios = last_rollout(trainer), []
    for prompt, in_prompt, reply, in_reply in zip(
        *(rollout[f"{part}_{kind}"] for part in ("prompt", "completion") for kind in ("ids", "mask")), strict=True
    ):
        prompt, reply = prompt[in_prompt.bool()], reply[in_reply.bool()]
        ids = torch.cat([prompt, reply])[None]
        own = trainer.model.eval()(input_ids=ids).logits[0, len(prompt) - 1 : -1]
        with trainer.model.disable_adapter():
            reference = trainer.model(input_ids=ids).logits[0, len(prompt) - 1 : -1]
        banned = own < own.topk(5).values[:, -1:] if sampler == "top_k" else torch.zeros_like(own, dtype=torch.bool)
        if sampler == "suppress_tokens":
            banned[:, :100] = True
        elif sampler != "top_k":
            banned[:3, 0] = True
        own, reference = ((x / 0.7).masked_fill(banned, -math.inf).log_softmax(1) for x in (own, reference))
        ratios.append((own - reference).gather(1, reply[:, None]).sum().item())
    assert logged(trainer, "objective/kl") == pytest.approx([np.mean(ratios)], abs=1e-4)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("GRPO", {}),
        ("GRPO", {"scale_rewards": "batch"}),
        ("GRPO", {"multi_objective_aggregation": "normalize_then_sum"}),
        ("PPO", {"num_generations": 1}),
    ],
    ids=str,
)
def test_neither_the_offset_nor_the_scale_of_a_reward_changes_an_advantage(tiny_neo, tmp_path, method, options):
    def advantages(offset, scale):
        def shifted(completion_ids, **_):
            return [offset + scale * (ids[0] % 4) for ids in completion_ids]

        trainer = online_trainer(method, tiny_neo, tmp_path, [shifted, lower], max_steps=1, **options)
        trainer.train()
        return last_rollout(trainer)["advantages"]

    expected = advantages(0, 1)
    for offset, scale in ((1, 2**-24), (1e9, 1)):
        torch.testing.assert_close(advantages(offset, scale), expected, atol=1e-4, rtol=0)


def test_one_failure_of_a_nearly_constant_reward_is_no_huge_loss():
    rng = np.random.default_rng(0)
    baseline, rewards = 1 - 1e-5 * rng.random((2, 16, 4, 1))
    rewards[0, 0] = 0
    keys, meter = np.repeat(np.arange(16), 4).tolist(), RewardMeter(1)
    reference = meter.reference
    reference.add(keys, baseline.reshape(-1, 1))
    # In training, a reply may be 10 standard deviations off, of which some come from its prompt.
    farthest = 10 * np.hypot(1, baseline.mean(axis=1).std() / reference.scales[0])
    counts, gains, _, directions, *_ = meter.measure(keys, rewards.reshape(-1, 1), 4, np.zeros(1))
    assert gains / counts == pytest.approx([-farthest / 64], abs=1e-3)
    assert np.abs(directions).max() < 10
    measured = reward_fairness(rewards, baseline, {"safe": 1.0}, [None] * 16, seed=0)
    assert measured["stakeholders"]["safe"]["gain"]["value"] == pytest.approx(-10 / 64, abs=1e-3)
    # A rollout in which all fail counts for 10 beyond the running gain.
    failures = np.zeros((4, 1))
    assert 1 / reference.units(keys[:4], failures, gains_so_far=np.array([2.0])) == pytest.approx(
        [1.2 * farthest], abs=1e-3
    )
    # A change in all replies is no outlier, however large.
    counts, gains, *_ = meter.measure(keys, baseline.reshape(-1, 1) + 50 * reference.scales, 4, np.full(1, 50))
    assert gains / counts == pytest.approx([50])


def test_held_out_losses_do_not_depend_on_the_batch(tiny_neo, tmp_path):
    (trainer := dpo_trainer(tiny_neo, labelled_pairs(16), tmp_path)).train()
    rows = labelled_pairs(13, seed=1)

    def losses(batch_size):
        trainer.args.per_device_eval_batch_size = batch_size
        return {key: value for key, value in trainer.evaluate(Dataset.from_list(rows)).items() if "loss" in key}

    assert losses(13) == pytest.approx(losses(1), abs=1e-5)
