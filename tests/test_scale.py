"""What makes large jobs fit and go fast must not change their results."""

import numpy as np
import pytest
import torch
from datasets import Dataset
from tiny import (
    build,
    dpo_trainer,
    labelled_pairs,
    logged,
    online_trainer,
    relative_error,
    share_of,
    tiny_model,
    update_of,
)
from torch.nn.functional import scaled_dot_product_attention
from transformers import BitsAndBytesConfig

from trl_cgao import CGAODPOTrainer, RewardModel
from trl_cgao.forward import attention, enable_packing, packing, reply_log_probs


def documented_varlen_attn(
    query, key, value, query_starts, key_starts, max_q, max_k, *, scale, window_size, enable_gqa
):
    """FlashAttention's contract: sequences lie end to end, and a sequence's last query is level with its last key."""
    assert (query_starts.dtype, query_starts.diff().max(), key_starts.diff().max()) == (torch.int32, max_q, max_k)
    outputs = []
    for parts in zip(
        query.split(query_starts.diff().tolist()),
        *(x.split(key_starts.diff().tolist()) for x in (key, value)),
        strict=True,
    ):
        ahead = torch.arange(len(parts[1])) - torch.arange(len(parts[1]) - len(parts[0]), len(parts[1]))[:, None]
        visible = (ahead <= window_size[1]) & ((ahead >= -window_size[0]) | (window_size[0] < 0))
        heads_first = (part.transpose(0, 1).float() for part in parts)
        outputs.append(
            scaled_dot_product_attention(*heads_first, visible, scale=scale, enable_gqa=enable_gqa).transpose(0, 1)
        )
    return torch.cat(outputs).to(value.dtype)


@pytest.mark.parametrize("model_type", ["gpt_neo", "llama", "qwen3"])
def test_the_gpu_layout_is_exact_under_a_stand_in_for_the_kernel(model_type, monkeypatch):
    model, rng, calls = tiny_model(model_type).half(), np.random.default_rng(0), []
    enable_packing(model)
    prompts = [prompt for length in (1, 7, 270) for prompt in [rng.integers(257, size=length).tolist()] * 3]
    replies = [rng.integers(257, size=rng.integers(1, 30)).tolist() for _ in prompts]

    def scores_and_gradient(packs):
        scores = reply_log_probs(model, prompts, replies, packs)
        return scores.detach(), torch.autograd.grad(scores.mean(), model.get_input_embeddings().weight)[0].float()

    expected = scores_and_gradient(packs=False)
    for module in (attention, packing):
        monkeypatch.setattr(module, "has_varlen_kernel", lambda _: True)
    monkeypatch.setattr(attention, "varlen_attn", lambda *a, **k: calls.append(1) or documented_varlen_attn(*a, **k))
    actual = scores_and_gradient(packs=True)
    assert len(calls) == model.config.num_hidden_layers
    assert relative_error(actual[0], expected[0]) < 1e-3
    assert relative_error(actual[1], expected[1]) < 2e-2


def test_the_reference_scores_each_pair_once_across_epochs_and_evaluations(tiny_neo, tmp_path, monkeypatch):
    def train():
        held_out = {"eval_dataset": Dataset.from_list(labelled_pairs(8, seed=1))}
        options = {"num_train_epochs": 3, "eval_strategy": "epoch"}
        return update_of(dpo_trainer(tiny_neo, labelled_pairs(24), tmp_path, trainer_options=held_out, **options))

    scored, compute = [], CGAODPOTrainer.compute_ref_log_probs
    monkeypatch.setattr(
        CGAODPOTrainer, "compute_ref_log_probs", lambda *a: scored.append(len(a[2]["input_ids"]) // 2) or compute(*a)
    )
    cached = train()
    assert sum(scored) == 24 + 8
    monkeypatch.setattr(CGAODPOTrainer, "_caches_reference", lambda *_: False)
    assert relative_error(cached, train()) < 1e-3


@pytest.fixture(scope="module")
def reward_adapter(tiny_neo, tmp_path_factory):
    trainer = build("Reward", tiny_neo, labelled_pairs(16), folder := tmp_path_factory.mktemp("reward"))
    trainer.train()
    trainer.save_model()
    return str(folder)


def quantized(bits):
    return {"quantization_config": BitsAndBytesConfig(**{f"load_in_{bits}bit": True})} if bits else {}


@pytest.mark.parametrize("bits", [None, 4, 8])
def test_ppo_keeps_one_backbone_for_the_policy_and_its_rewards(tiny_neo, reward_adapter, tmp_path, bits):
    trainer = online_trainer("PPO", tiny_neo, tmp_path, reward_adapter, trainer_options=quantized(bits))
    assert update_of(trainer).abs().max() > 0
    (scorer,) = trainer.reward_sources._loaded.values()
    in_policy = {weight.data_ptr() for weight in trainer.model.parameters()}
    assert all(
        "lora_" in name or "score" in name
        for name, w in scorer.model.named_parameters()
        if w.data_ptr() not in in_policy
    )
    texts = ["Is it", "Why"], [" so?", " not."]
    torch.testing.assert_close(scorer.score(*texts), RewardModel(reward_adapter, **quantized(bits)).score(*texts))


def test_merging_the_policy_leaves_its_rewards_as_they_were(tiny_neo, reward_adapter, tmp_path):
    trainer = online_trainer("GRPO", tiny_neo, tmp_path, reward_adapter)
    trainer.train()
    trainer.model.merge_and_unload()
    (scorer,) = trainer.reward_sources._loaded.values()
    torch.testing.assert_close(scorer.score(["a"], ["b"]), RewardModel(reward_adapter).score(["a"], ["b"]))


def test_a_model_with_a_critic_loads_its_own_state_strictly(tiny_neo, tmp_path):
    model = online_trainer("PPO", tiny_neo, tmp_path, [share_of("a")], peft=False).model
    assert not model.load_state_dict(model.state_dict(), strict=True).missing_keys


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", ["DPO", "Reward"])
def test_tokenising_in_several_processes(tiny_neo, tmp_path, method):
    one, two = (build(method, tiny_neo, labelled_pairs(8), tmp_path, dataset_num_proc=n) for n in (None, 2))
    assert one.train_dataset.to_list() == two.train_dataset.to_list()


def test_a_policy_that_trains_its_backbone_shares_none_of_it(tiny_neo, reward_adapter, tmp_path):
    trainer = online_trainer("GRPO", tiny_neo, tmp_path, reward_adapter, peft=False)
    trainer.train()
    (scorer,) = trainer.reward_sources._loaded.values()
    torch.testing.assert_close(scorer.score(["a"], ["b"]), RewardModel(reward_adapter).score(["a"], ["b"]))


@pytest.mark.parametrize("method", ["DPO", "Reward"])
@pytest.mark.parametrize("bits", [4, 8])
def test_quantised_training_follows_the_plain_pass(tiny_neo, tmp_path, method, bits):
    runs = [
        build(
            method,
            tiny_neo,
            labelled_pairs(16),
            tmp_path,
            trainer_options=quantized(bits),
            fast_forward=fast,
            max_steps=1,
        )
        for fast in (True, False)
    ]
    assert runs[0].uses_fast_forward
    assert relative_error(*map(update_of, runs)) < 0.1
    assert logged(runs[0], "loss") == pytest.approx(logged(runs[1], "loss"), abs=1e-3)
