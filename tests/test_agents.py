"""Tools, environments, `rollout_func` and images in PPO and GRPO, against stock TRL."""

import asyncio
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import trl
from datasets import Dataset
from PIL import Image
from tiny import (
    build,
    last_rollout,
    logged,
    lora,
    online_trainer,
    relative_error,
    share_of,
    tiny_model,
    tiny_tokenizer,
    update_of,
)

from trl_cgao import Stakeholder
from trl_cgao.trainers.ppo.losses import generalized_advantages

pytestmark = pytest.mark.filterwarnings("ignore:You are using `")

both = pytest.mark.parametrize("method", ["GRPO", "PPO"])
ROWS = [{"prompt": [{"role": "user", "content": f"Double {i}."}], "number": i} for i in range(4)]
lower = share_of("abcdefghijklmnopqrstuvwxyz")


def double(number: int) -> int:
    """Doubles a number.

    Args:
        number: The number.
    """
    return 2 * number


class Counter:
    made = 0

    def __init__(self):
        Counter.made += 1

    def reset(self, **_):
        self.total = 0
        return " Go."

    def double(self, number: int) -> int:
        """Doubles a number.

        Args:
            number: The number.
        """
        self.total += 2 * number
        return self.total

    def get_reward(self):
        return self.total


class SlowCounter(Counter):
    async def get_reward(self):
        await asyncio.sleep(0)
        return -self.total


def turns(completions, **_):
    return [len(messages) for messages in completions]


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """A model with Qwen3's chat template, which TRL replaces for tool calls."""
    folder, tokenizer = tmp_path_factory.mktemp("agent"), tiny_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "pad_token": "<eos>"})
    tokenizer.add_tokens(["<|im_start|>", "<tool_call>", "</tool_call>", "<think>", "</think>"])
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates/qwen3.jinja").read_text()
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 2048, "eos_token_id": tokenizer.eos_token_id}
    tiny_model("llama", **sizes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def scripted(method, model, folder, rows=ROWS, stock=False, given=None, **options):
    """A random model never calls a tool, so every other reply is made to."""
    length = {"response_length" if method == "PPO" else "max_completion_length": 200}
    options = {"max_steps": 1, "num_generations": 2, "per_device_train_batch_size": 4} | length | options
    trainer = build(method, model, rows, folder, stock=stock, trainer_options=given, **options)
    tokenizer = trainer.processing_class

    def replies(prompts):
        call = '<tool_call>\n{"name": "double", "arguments": {"number": %d}}\n</tool_call>'
        is_answered = [tokenizer.decode(ids).count("<tool_response>") > 0 for ids in prompts]
        texts = ["done" if answered else "no" if i % 2 else call % (i + 1) for i, answered in enumerate(is_answered)]
        return [tokenizer.encode(text + "<|im_end|>") for text in texts]

    if stock:
        trainer._generate_single_turn = lambda prompts, *_, **__: (replies(prompts), None, None)
    else:
        assert trainer.sampler.replaces_trls
        trainer.sampler.sample = lambda _, prompts: replies(prompts)
    return trainer


def test_tools_give_trls_update(agent, tmp_path):
    given = {"reward_funcs": [turns, lower], "tools": [double]}
    expected = update_of(stock := scripted("GRPO", agent, tmp_path, stock=True, given=given))
    ours = scripted("GRPO", agent, tmp_path, given=given, weighting="pooled")
    assert relative_error(update_of(ours), expected) < 1e-3
    assert logged(ours, "num_tokens") == logged(stock, "num_tokens")
    assert logged(ours, "tools/call_frequency") == [0.5]


@both
def test_the_reference_uses_the_tools_too(agent, tmp_path, method):
    trainer = scripted(method, agent, tmp_path, given={"reward_funcs": turns, "tools": [double]})
    assert update_of(trainer).norm() > 0
    metrics = trainer.evaluate(Dataset.from_list(ROWS))
    # Half of the replies have a call, its answer and a last turn.
    assert metrics["eval_cgao/reference_reward/turns"] == metrics["eval_cgao/reward/turns"] == 2
    trainer.save_model()


def test_ppo_takes_a_tools_answer_for_no_action(agent, tmp_path):
    (trainer := scripted("PPO", agent, tmp_path, given={"reward_funcs": turns, "tools": [double]})).train()
    rollout = last_rollout(trainer)
    assert (is_answer := rollout["tool_mask"] == 0).any()
    assert not rollout["advantages"][is_answer].any()

    rewards, values = torch.randn(2, 1, 6, 1, generator=torch.Generator().manual_seed(0))
    chosen = torch.tensor([[1, 1, 0, 0, 1, 0]]).bool()
    expected = generalized_advantages(rewards[chosen][None], values[chosen][None], torch.ones(1, 3), 0.9, 0.8)
    torch.testing.assert_close(generalized_advantages(rewards, values, chosen.long(), 0.9, 0.8)[chosen], expected[0])


@pytest.mark.parametrize("kind", ["one", "several", "without data"])
def test_environments_give_trls_update_and_their_rewards_are_stakeholders(agent, tmp_path, kind):
    def seen(prompts, environments, **_):
        assert all(prompt[0]["content"].endswith(" Go.") for prompt in prompts)
        return [own.total % 4 for own in environments]

    factory = {"quick": Counter, "slow": SlowCounter} if kind == "several" else Counter
    rows = [row | {"environment": ["quick", "slow"][row["number"] % 2]} for row in ROWS[:2]]
    updates, made = [], []
    for options in ({"stock": True}, {"weighting": "pooled"}):
        Counter.made, given = 0, {"reward_funcs": [seen], "environment_factory": factory}
        trainer = scripted("GRPO", agent, tmp_path, None if kind == "without data" else rows, given=given, **options)
        updates.append(update_of(trainer))
        made.append(Counter.made)
    assert relative_error(*updates) < 1e-3
    assert made[0] == made[1]
    assert trainer.stakeholder_names == ["seen", "Counter", *["SlowCounter"] * (kind == "several")]


@both
def test_an_environments_reward_can_have_a_goal(agent, tmp_path, method):
    stakeholders = [Stakeholder("lower", reward=lower), Stakeholder("Counter", 0, at_least=100)]
    given = {"environment_factory": Counter}
    trainer = scripted(method, agent, tmp_path, given=given, stakeholders=stakeholders, max_steps=8)
    trainer.train()
    assert logged(trainer, "cgao/weight/Counter")[-1] > 0.5
    metrics = trainer.evaluate(Dataset.from_list([{"number": 0}] * 2))
    assert (metrics["eval_cgao/reward/Counter"], metrics["eval_cgao/prompts/Counter"]) == (2, 2)


def test_tools_need_messages(agent, tmp_path):
    with pytest.raises(ValueError, match="list of messages"):
        scripted("GRPO", agent, tmp_path, [{"prompt": "a"}] * 4, given={"reward_funcs": lower, "tools": [double]})


@both
def test_a_rollout_func_samples_the_reference_too_and_rewards_get_its_fields(tiny_neo, tmp_path, method):
    def rollout(prompts, trainer):
        moved = sum(weight.abs().sum().item() for name, weight in trainer.model.named_parameters() if "lora_B" in name)
        replies = [[70 + i, 5, 0] for i in range(len(prompts))]
        fields = {
            "grade": [i % 2 + 10 * (moved > 0) for i in range(len(prompts))],
            "env_mask": [[1, 0, 1]] * len(prompts),
        }
        return {"prompt_ids": [[9, 8]] * len(prompts), "completion_ids": replies, "logprobs": None} | fields

    def graded(grade, **_):
        return grade

    given = {"reward_funcs": graded, "rollout_func": rollout}
    trainer = online_trainer(method, tiny_neo, tmp_path, trainer_options=given, num_generations=2)
    trainer.train()
    metrics = trainer.evaluate(Dataset.from_dict({"prompt": list("abcd")}))
    assert (metrics["eval_cgao/reference_reward/graded"], metrics["eval_cgao/reward/graded"]) == (0.5, 10.5)


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("llava"), tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    template = (
        "{% for m in messages %}{{ m.role }}:{% for p in m.content %}{{ p.text if p.type == 'text' else '<image>' }}"
        "{% endfor %}<eos>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size=8)
    processor = transformers.LlavaProcessor(
        images, tokenizer, 4, "default", template, "<image>", num_additional_image_tokens=1
    )
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=8, patch_size=4, **vision),
        text_config=tiny_model("llama", vocab_size=258).config,
        image_token_index=257,
    )
    model = transformers.LlavaForConditionalGeneration(config)
    model.generation_config.suppress_tokens = [257]
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def pictures(seed):
    pixels = np.random.default_rng(seed).integers(256, size=(4, 8, 8, 3), dtype=np.uint8)
    return Dataset.from_list([{"prompt": ROWS[0]["prompt"], "image": Image.fromarray(own)} for own in pixels])


def test_images_give_trls_update_and_tell_prompts_apart(llava, tmp_path):
    options = {"trainer_options": {"reward_funcs": lower}, "peft": lora(target_modules=["v_proj"])}
    options |= {"max_steps": 2, "num_generations": 4, "max_completion_length": 6}
    expected = update_of(build("GRPO", llava, pictures(0), tmp_path, stock=True, **options))
    trainer = build("GRPO", llava, pictures(0), tmp_path, weighting="pooled", **options)
    assert relative_error(update_of(trainer), expected) < 1e-3
    metrics = trainer.evaluate(pictures(1))
    assert (metrics["eval_cgao/prompts/share"], metrics["eval_cgao/trained_prompts"]) == (4, 0)
    assert trainer.evaluate(pictures(0))["eval_cgao/trained_prompts"] == 4
    trainer.save_model()
