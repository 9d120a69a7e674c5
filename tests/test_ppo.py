import json
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import get_peft_model
from safetensors.torch import load_file
from tiny import any_trainer, logged, lora, online_trainer, relative_error, share_of, tiny_model, update_of
from transformers import AutoModelForCausalLM
from trl import GRPOTrainer
from trl.generation.vllm_generation import VLLMGeneration

from trl_cgao import CGAOPPOConfig
from trl_cgao.trainers.ppo import losses

lower = share_of("abcdefghijklmnopqrstuvwxyz")
OPTIONS = {"kl_coef": 0.3, "gamma": 0.9, "lam": 0.8, "cliprange": 0.05, "cliprange_value": 0.1, "vf_coef": 0.4}
PROMPTS, REPLIES = ["ab", "cdefg", "h", "ijk"], [[70, 71, 0], [72, 5, 73, 74, 75], [0], [76, 6, 7, 77, 0]]


def nudge(trainer, seed):
    """Moves the adapter and the critic."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in trainer.model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.03 * torch.randn(parameter.shape, generator=generator)


@torch.no_grad()
def log_probs_and_values(trainer, prompt, reply):
    ids = torch.tensor([trainer.processing_class.encode(prompt) + reply])
    output = trainer.model(ids, output_hidden_states=True)
    log_probs = (output.logits[0, :-1] / 0.7).log_softmax(1).gather(1, ids[0, 1:, None])[-len(reply) :, 0]
    return log_probs, trainer.critic.heads(output.hidden_states[-1][0, -len(reply) - 1 : -1])[:, 0]


@pytest.mark.parametrize("fast_forward", [True, False])
def test_advantages_and_losses_equal_a_textbook_computation(tiny_neo, tmp_path, fast_forward):
    settings = OPTIONS | {"num_generations": 1, "per_device_train_batch_size": 4, "missing_eos_penalty": 0.7}
    trainer = online_trainer("PPO", tiny_neo, tmp_path, lower, PROMPTS, fast_forward=fast_forward, **settings)
    trainer._generate_single_turn = lambda *_: (REPLIES, None, None)
    reference = [log_probs_and_values(trainer, *pair)[0] for pair in zip(PROMPTS, REPLIES, strict=True)]
    nudge(trainer, 0)
    trainer.model.train()
    rollout = trainer._generate_and_score_completions([{"prompt": prompt} for prompt in PROMPTS])
    old = [log_probs_and_values(trainer, *pair) for pair in zip(PROMPTS, REPLIES, strict=True)]

    # Lone replies in the first rollout are their own baseline.
    rewards, advantages = np.array(lower(REPLIES)), []
    scores = (rewards - rewards.mean()) / rewards.std(ddof=1)
    for (log_probs, values), start, reply, score in zip(old, reference, REPLIES, scores.tolist(), strict=True):
        rewards = -0.3 * (log_probs - start)
        rewards[-1] += score - (0 if reply[-1] == 0 else 0.7)
        advantage, next_value, backwards = 0, 0, []
        for t in reversed(range(len(reply))):
            advantage = rewards[t] + 0.9 * next_value - values[t] + 0.9 * 0.8 * advantage
            next_value = values[t]
            backwards.append(advantage)
        advantages += reversed(backwards)
    advantages, (old_log_probs, old_values) = torch.stack(advantages), map(torch.cat, zip(*old, strict=True))
    returns, whitened = advantages + old_values, (advantages - advantages.mean()) / advantages.std()
    torch.testing.assert_close(rollout["advantages"][rollout["completion_mask"] > 0], whitened, atol=1e-4, rtol=1e-4)

    nudge(trainer, 1)
    new = [log_probs_and_values(trainer, *pair) for pair in zip(PROMPTS, REPLIES, strict=True)]
    log_probs, values = map(torch.cat, zip(*new, strict=True))
    ratio, clipped = (log_probs - old_log_probs).exp(), old_values + (values - old_values).clamp(-0.1, 0.1)
    assert (ratio - 1).abs().max() > 0.05
    assert (values - old_values).abs().max() > 0.1
    policy_loss = -torch.minimum(ratio * whitened, ratio.clamp(0.95, 1.05) * whitened).mean()
    value_loss = torch.maximum((values - returns) ** 2, (clipped - returns) ** 2).mean() / 2
    trainer.current_gradient_accumulation_steps = 1
    assert trainer.compute_loss(trainer.model, rollout).item() == pytest.approx(
        float(policy_loss + 0.4 * value_loss), rel=1e-4
    )


def test_advantages_and_losses_agree_with_trl_1_12_given_its_extra_slot(tiny_neo, tmp_path):
    """TRL 1.12 puts a short reply's reward one slot after its last token, so its mask for rewards is used here."""
    recorded = json.loads((Path(__file__).parent / "recorded" / "trl_1_12_ppo.json").read_text())
    options, trl = recorded.pop("options"), {name: torch.tensor(value) for name, value in recorded.items()}
    mask, late_mask, values = ~trl["padding_mask"], ~trl["padding_mask_p1"], trl["values"][..., None]
    assert mask.all(dim=1).any()
    assert not torch.equal(mask, late_mask)

    kl = losses.kl_penalties(trl["logprobs"], trl["ref_logprobs"], "k1")
    rewards = losses.token_rewards(trl["scores"][:, None], options["kl_coef"] * kl, late_mask)
    rewards = losses.whiten(rewards, late_mask[..., None], torch.clone, shift_mean=False)
    advantages = losses.generalized_advantages(rewards, values, late_mask, options["gamma"], options["lam"])
    torch.testing.assert_close((advantages + values)[..., 0], trl["returns"])
    torch.testing.assert_close(losses.whiten(advantages[..., 0], mask, torch.clone), trl["advantages"])

    rows = trl["micro_batch_inds"]
    value_losses = losses.clipped_value_losses(
        trl["vpred"], trl["values"][rows], trl["returns"][rows], options["cliprange_value"]
    )
    torch.testing.assert_close(value_losses[late_mask[rows]].mean(), trl["vf_loss"])
    trainer = online_trainer("PPO", tiny_neo, tmp_path, lower, **options)
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (trl["new_logprobs"], trl["new_logprobs"], None)
    trainer.model.eval()
    inputs = dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], mask[rows].long())
    inputs |= {"advantages": trl["advantages"][rows], "old_per_token_logps": trl["logprobs"][rows]}
    policy_loss = GRPOTrainer._compute_loss(trainer, None, inputs | {"num_items_in_batch": mask.sum()})
    torch.testing.assert_close(policy_loss, trl["pg_loss"])
    assert trainer._metrics["eval"]["clip_ratio/region_mean"][0] > 0


@pytest.mark.parametrize("fast_forward", [True, False])
def test_the_first_ratio_is_1_and_the_first_kl_0(tiny_neo, tmp_path, fast_forward):
    trainer = online_trainer("PPO", tiny_neo, tmp_path, lower, cliprange=1e-4, max_steps=5, fast_forward=fast_forward)
    trainer.train()
    clipped, kl = logged(trainer, "clip_ratio/region_mean"), logged(trainer, "objective/kl")
    assert clipped[0] == clipped[4] == kl[0] == 0
    assert clipped[1] > 0
    assert kl[1] != 0


def test_micro_batches_of_unequal_lengths_give_the_whole_batchs_update(tiny_neo, tmp_path):
    """Without packing, TRL trims each micro-batch's padding, but not that of our tensors."""
    options = {"length": 150, "max_steps": 2, "fast_forward": False, "whiten_rewards": True}
    expected = update_of(online_trainer("PPO", tiny_neo, tmp_path, lower, **options))
    split = online_trainer(
        "PPO", tiny_neo, tmp_path, lower, per_device_train_batch_size=2, gradient_accumulation_steps=4, **options
    )
    assert relative_error(update_of(split), expected) < 1e-4
    assert len({batch["completion_ids"].size(1) for batch in split._buffered_inputs}) > 1


def test_an_offset_that_depends_on_the_prompt_changes_nothing(tiny_neo, tmp_path):
    def offset(prompts, **batch):
        return [score + len(prompt) for prompt, score in zip(prompts, lower(**batch), strict=True)]

    updates = [update_of(online_trainer("PPO", tiny_neo, tmp_path, r, num_generations=2)) for r in (lower, offset)]
    assert relative_error(*updates) < 1e-3


def test_a_merged_model_is_the_policy_alone(tiny_neo, tmp_path):
    trainer = online_trainer("PPO", tiny_neo, tmp_path, lower, trainer_options={"ref_model": None})
    assert trainer.model.merge_and_unload().state_dict().keys() == tiny_model("gpt_neo").state_dict().keys()
    with pytest.raises(ValueError, match="Leave out `value_model`"):
        online_trainer("PPO", tiny_neo, tmp_path, lower, trainer_options={"value_model": trainer.model})


def test_total_episodes_sets_the_number_of_steps(tmp_path):
    config = CGAOPPOConfig(tmp_path, total_episodes=100, per_device_train_batch_size=5, steps_per_generation=3)
    assert (config.generation_batch_size, config.num_generations, config.max_steps) == (15, 1, 7 * 3 * 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beta": 0.1}, "`kl_coef`"),
        ({"epsilon": 0.3}, "`cliprange`"),
        ({"gradient_accumulation_steps": 4, "steps_per_generation": 1}, "whole steps"),
        ({"num_iterations": 1}, "`num_ppo_epochs`"),
        ({"max_completion_length": 64}, "`response_length`"),
        ({"loss_type": "grpo"}, "cannot honour `loss_type"),
        ({"scale_rewards": "batch"}, "cannot honour `scale_rewards"),
        ({"mask_truncated_completions": True}, "`missing_eos_penalty`"),
        ({"sync_ref_model": True}, "fixed reference"),
        ({"lam": 1.5}, "`lam` .* at least 0 and at most 1"),
    ],
)
def test_options_that_ppo_cannot_honour_are_refused(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        CGAOPPOConfig(tmp_path, **options)


@pytest.mark.parametrize("peft", [True, False])
def test_vllm_gets_the_policys_weights_without_the_critics(tiny_neo, tmp_path, monkeypatch, peft):
    """TRL's own code lists the weights. Only the engine is a stand-in."""
    monkeypatch.setattr(VLLMGeneration, "_init_vllm", lambda _: None)
    trainer = online_trainer("PPO", tiny_neo, tmp_path, [share_of("a")], peft=peft, use_vllm=True)
    sent = {name for name, _ in trainer.vllm_generation._iter_named_params()}
    assert sent == set(load_file(Path(tiny_neo, "model.safetensors")))


@pytest.mark.parametrize("start", ["continued", "pissa"])
def test_the_reference_adapter_has_no_dropout(tiny_neo, tmp_path, start):
    if start == "continued":
        base = AutoModelForCausalLM.from_pretrained(tiny_neo)
        get_peft_model(base, lora(init_lora_weights=False, lora_dropout=0.1)).save_pretrained(tmp_path / "sft")
        model, peft = str(tmp_path / "sft"), None
    else:
        model, peft = tiny_neo, lora(init_lora_weights="pissa", lora_dropout=0.1)
    trainer = online_trainer("PPO", model, tmp_path, lower, peft=peft, kl_estimator="k3", max_steps=1)
    trainer.train()
    assert logged(trainer, "objective/kl") == [0]


@pytest.mark.parametrize("method", ["DPO", "GRPO", "PPO"])
def test_a_model_with_a_critic_goes_on_to_another_trainer(tiny_neo, tmp_path, method):
    first = any_trainer("PPO", tiny_neo, tmp_path)
    first.train()
    critic = first.critic.heads.weight.clone()
    assert update_of(any_trainer(method, first.model, tmp_path, peft=None)).any()
    assert torch.equal(first.critic.heads.weight, critic)
