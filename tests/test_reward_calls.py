"""One way to call a reward function, and what happens when it misbehaves."""

import asyncio

import numpy as np
import pytest
import torch
from datasets import Dataset
from tiny import build, logged, online_trainer, share_of
from transformers import AutoModelForCausalLM

from trl_cgao import Stakeholder, evaluate

lower = share_of("abcdefghijklmnopqrstuvwxyz")
HELD_OUT = Dataset.from_list([{"prompt": f"new {i}", "answer": i} for i in range(3)])


def grpo(model, folder, stakeholders, rows=8, **options):
    prompts = [{"prompt": f"q{i}", "answer": i} for i in range(rows)]
    settings = {"num_generations": 4, "max_completion_length": 4, "max_steps": 2} | options
    return build("GRPO", model, prompts, folder, stakeholders=stakeholders, **settings)


def test_a_reward_may_be_annotated_with_a_type_that_is_not_imported(tiny_neo, tmp_path):
    def annotated(completion_ids: OnlyForTypeCheckers, **_):  # noqa: F821
        return lower(completion_ids)

    assert grpo(tiny_neo, tmp_path, [Stakeholder("s", reward=annotated)]).train().global_step == 2


@pytest.mark.parametrize("in_median", [False, True])
def test_training_and_evaluate_call_a_reward_alike_even_inside_an_event_loop(tiny_neo, tmp_path, in_median):
    calls, loops = [], set()

    async def scheduled(completion_ids, trainer_state, **more):
        calls.append((sorted(more), trainer_state.global_step, trainer_state.max_steps))
        loops.add(asyncio.get_running_loop())
        return np.array(lower(completion_ids)) * (1 + trainer_state.global_step / trainer_state.max_steps)

    async def notebook():
        stakeholders = [Stakeholder("s", reward=[scheduled, lower, lower] if in_median else scheduled)]
        (trainer := grpo(tiny_neo, tmp_path, stakeholders)).train()
        trainer.save_model()
        evaluate(tmp_path, HELD_OUT, stakeholders, max_new_tokens=4)

    asyncio.run(notebook())
    names = ["answer", "completions", "log_extra", "log_metric", "prompts"]
    assert (calls[0], calls[-1]) == ((names, 0, 2), (names, 2, 2))
    assert len(loops) == 1


def test_async_rewards_run_side_by_side(tiny_neo, tmp_path):
    barrier = asyncio.Barrier(2)

    async def waits_for_the_other(completion_ids, **_):
        await asyncio.wait_for(barrier.wait(), 60)
        return torch.tensor(lower(completion_ids))[:, None]

    trainer = grpo(tiny_neo, tmp_path, [Stakeholder(name, reward=waits_for_the_other) for name in "ab"])
    trainer.train()
    assert logged(trainer, "rewards/a/mean") == logged(trainer, "rewards/b/mean") != []


@pytest.mark.parametrize(
    "result",
    [
        lambda n: ["0.5"] * n,
        lambda n: "x" * n,
        lambda _: 0.5,
        lambda _: None,
        lambda _: torch.tensor(1.0),
        lambda n: [[1, 2]] * n,
        lambda n: dict.fromkeys(range(n), 1),
        lambda _: [1.0],
    ],
    ids=["texts", "a text", "a scalar", "nothing", "a tensor scalar", "lists", "a mapping", "too few"],
)
def test_a_reward_that_returns_no_scores_is_named_before_the_first_step(tiny_neo, tmp_path, result):
    stakeholders = [
        Stakeholder("fine", reward=lower),
        Stakeholder("odd", reward=lambda prompts, **_: result(len(prompts))),
    ]
    trainer = grpo(tiny_neo, tmp_path, stakeholders)
    with pytest.raises(ValueError, match="The reward of 'odd'"):
        trainer.train()
    assert trainer.state.global_step == 0
    with pytest.raises(ValueError, match="The reward of 'odd'"):
        evaluate(tiny_neo, HELD_OUT, stakeholders, reference=tiny_neo, max_new_tokens=2)


def test_a_reward_that_cannot_take_its_arguments_is_told_what_they_are(tiny_neo, tmp_path):
    trainer = grpo(tiny_neo, tmp_path, [Stakeholder("odd", reward=lambda completions, solution, **_: solution)])
    with pytest.raises(ValueError, match="'odd' cannot be called: .*'solution'.*given .'answer'"):
        trainer.train()


def silent(prompts, **_):
    return [None] * len(prompts)


@pytest.mark.parametrize(("steps", "stops_at"), [(100, 0), (8, 2)])
def test_a_reward_that_never_scores_stops_the_run_early(tiny_neo, tmp_path, steps, stops_at):
    stakeholders = [Stakeholder("fine", reward=lower), Stakeholder("mute", reward=silent)]
    trainer = grpo(tiny_neo, tmp_path, stakeholders, rows=400, max_steps=steps, per_device_train_batch_size=32)
    with pytest.raises(ValueError, match="'mute' never gives a score"):
        trainer.train()
    assert trainer.state.global_step == stops_at


def test_a_reward_for_a_rare_task_or_one_that_is_only_watched_does_not(tiny_neo, tmp_path):
    def rare(answer, **_):
        return [1.0 if own == 399 else None for own in answer]

    stakeholders = [Stakeholder("fine", reward=lower), Stakeholder("rare", reward=rare), Stakeholder("log", 0, silent)]
    trainer = grpo(tiny_neo, tmp_path, stakeholders, rows=400, max_steps=4, shuffle_dataset=False)
    assert trainer.train().global_step == 4


@pytest.mark.parametrize("method", ["GRPO", "PPO"])
def test_bfloat16_lora_runs_outside_our_sampler(tiny_neo, tmp_path, method):
    def asks_the_policy(completion_ids, **_):
        """A user's own code runs without autocast."""
        return [trainer.model(input_ids=torch.tensor([ids])).logits.mean().item() for ids in completion_ids]

    model, options = AutoModelForCausalLM.from_pretrained(tiny_neo, dtype="bfloat16"), {"bf16": True}
    options |= {"generation_kwargs": {"suppress_tokens": [5]}, "activation_checkpointing": True}
    trainer = online_trainer(method, model, tmp_path, [asks_the_policy], **options)
    trainer.train()
    assert all(norm > 0 for norm in logged(trainer, "grad_norm"))
