"""What was trained is what is loaded, and an adapter for which that cannot hold is refused at set-up."""

import json

import peft
import pytest
import torch
import transformers
from datasets import Dataset
from safetensors.torch import load_file, save_file
from tiny import (
    ADAM,
    any_trainer,
    build,
    labelled_pairs,
    lora,
    random_pairs,
    save_tiny_model,
    tiny_tokenizer,
    trainable,
)

from trl_cgao import RewardModel, Stakeholder, evaluate
from trl_cgao.evaluation.policy import before_training, load_policy
from trl_cgao.rewards.sources import RewardSources

IDS = torch.tensor([[5, 70, 71, 9, 72, 33, 44]])
HELD_OUT = Dataset.from_list(random_pairs(12, seed=1, prompt_length=(21, 25)))


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=IDS, attention_mask=torch.ones_like(IDS)).logits.float()


def trained(trainer):
    trainer.writes_report = False
    trainer.train()
    trainer.save_model()
    return trainer


def gain_in_evaluate(folder):
    return evaluate(folder, HELD_OUT, max_prompts=0)["models"][0]["pairs"]["stakeholders"]["default"]["gain"]["value"]


@pytest.fixture(scope="module")
def qwen_with_vision(tmp_path_factory):
    pytest.importorskip("transformers.models.qwen3_5")
    sizes = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 32}
    text = sizes | {"num_attention_heads": 2, "num_key_value_heads": 2, "layer_types": ["full_attention"]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    folder = tmp_path_factory.mktemp("qwen")
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("given", ["by name", "as a language model", "whole"])
def test_a_model_is_evaluated_as_the_class_that_was_trained(qwen_with_vision, tmp_path, given):
    model = qwen_with_vision
    if given == "as a language model":
        model = transformers.AutoModelForCausalLM.from_pretrained(model)
    options = {"peft": given != "whole" and lora(target_modules=["v_proj"]), "learning_rate": 0.03}
    tokenizer = {"processing_class": tiny_tokenizer()}
    trainer = trained(build("DPO", model, random_pairs(32), tmp_path, trainer_options=tokenizer, **ADAM | options))
    expected = trainer.evaluate(HELD_OUT)["eval_cgao/gain/default"]
    assert abs(expected) > 1e-3
    assert gain_in_evaluate(tmp_path) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("method", ["DPO", "Reward"])
@pytest.mark.parametrize("fault", ["missing", "unused"])
def test_an_adapter_weight_that_is_missing_or_unused_is_an_error(tiny_neo, tmp_path, method, fault):
    trained(any_trainer(method, tiny_neo, tmp_path / "first", max_steps=1))
    weights = load_file(file := tmp_path / "first/adapter_model.safetensors")
    name = next(name for name in weights if "lora_B" in name)
    weights[name.replace(".h.0.", ".h.9.")] = weights[name].clone()
    if fault == "missing":
        del weights[name], weights[name.replace(".h.0.", ".h.9.")]
    save_file(weights, file)
    for load in (
        load_policy if method == "DPO" else RewardModel,
        lambda name: any_trainer(method, name, tmp_path, peft=False),
    ):
        with pytest.raises(ValueError, match="does not fit its base model"):
            load(str(tmp_path / "first"))


def test_a_whole_reward_model_is_no_language_model(tmp_path):
    base = save_tiny_model(tmp_path / "base", "llama")
    trained(any_trainer("Reward", base, tmp_path / "reward", peft=False, max_steps=1))
    with pytest.raises(ValueError, match="is a classifier, not a language model"):
        load_policy(str(tmp_path / "reward"))


@pytest.mark.parametrize("method", ["DPO", "GRPO", "PPO", "Reward"])
def test_every_trainer_continues_a_saved_adapter_by_name(tiny_neo, tmp_path, method):
    first = trained(any_trainer("DPO", tiny_neo, tmp_path / "first"))
    second = any_trainer(method, tmp_path / "first", tmp_path / "second", peft=False)
    adapters = (peft.get_peft_model_state_dict(trainer.model) for trainer in (first, second))
    earlier, later = next(adapters), next(adapters)
    assert all(torch.equal(weight, later[name]) for name, weight in earlier.items())
    trained(second)
    if method == "Reward":
        torch.testing.assert_close(logits(RewardModel(tmp_path / "second").model), logits(second.model))
        return
    policy = load_policy(str(tmp_path / "second"))
    torch.testing.assert_close(logits(policy.model), logits(second.model))
    with before_training(policy).context():
        torch.testing.assert_close(logits(policy.model), logits(first.model))


def test_an_adapter_on_a_grown_vocabulary_loads(tiny_neo, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_neo)
    model.resize_token_embeddings(320)
    trainer = trained(any_trainer("DPO", model, tmp_path))
    torch.testing.assert_close(logits(load_policy(str(tmp_path)).model), logits(trainer.model))


def test_an_adapter_names_the_revision_that_it_was_trained_on(tiny_neo, tmp_path):
    trained(any_trainer("DPO", tiny_neo, tmp_path, model_init_kwargs={"revision": "step1000"}, max_steps=1))
    assert json.loads((tmp_path / "adapter_config.json").read_text())["revision"] == "step1000"


@pytest.mark.parametrize("is_adapter", [True, False])
@pytest.mark.parametrize("model_type", ["gpt_neo", "opt"])
def test_a_reward_head_keeps_float32_on_a_bfloat16_backbone(tmp_path, is_adapter, model_type):
    base = save_tiny_model(tmp_path / "base", model_type)
    trainer = trained(any_trainer("Reward", base, tmp_path / "reward", peft=is_adapter))
    head = list(trainer.model.score.parameters())[-1]
    assert not torch.equal(head, head.bfloat16().float())
    model = RewardModel(tmp_path / "reward", dtype="bfloat16")
    assert model.model.get_input_embeddings().weight.dtype == torch.bfloat16
    assert torch.equal(list(model.model.score.parameters())[-1], head)
    sources = RewardSources("cpu", {"dtype": "bfloat16"})
    reward = sources.function_for(Stakeholder("a", reward=str(tmp_path / "reward")))
    exact = RewardModel(trainer.model).score(["ab"], ["cd"])[0, 0].item()
    # A whole model of ours is not rounded at all.
    tolerance = 0.2 if is_adapter else 1e-5
    assert reward(prompts=["ab"], completions=["cd"], completion_ids=[[0]]) == pytest.approx([exact], abs=tolerance)
    assert model.score(["ab"], ["cd"])[0, 0].item() == pytest.approx(exact, abs=0.3)


ATTENTION = {"target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
TRAINABLE = {
    "dora": lambda: lora(use_dora=True),
    "pissa": lambda: lora(init_lora_weights="pissa"),
    "whole output layer": lambda: lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    "embeddings": lambda: lora(target_modules=["embed_tokens", "q_proj"]),
    "no task": lambda: lora(task_type=None),
    "ia3": lambda: peft.IA3Config(**ATTENTION, feedforward_modules=[]),
    "vera": lambda: peft.VeraConfig(**ATTENTION),
    "prefix": lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
}
REFUSED = {
    "reference policy would move": lambda: lora(bias="all"),
    "loading the adapter does not repeat": lambda: lora(init_lora_weights="pissa_niter_2"),
    "needs `task_type='CAUSAL_LM'`": lambda: lora(task_type="SEQ_2_SEQ_LM"),
    "is frozen": lambda: lora(inference_mode=True),
    "LoraConfig cannot be trained": lambda: lora(trainable_token_indices=[70]),
    "PolyConfig cannot be trained": lambda: peft.PolyConfig(**ATTENTION),
}


@pytest.fixture(scope="module")
def tied_llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"), "llama", tie_word_embeddings=True, attention_bias=True)


@pytest.mark.parametrize("method", ["DPO", "PPO"])
@pytest.mark.parametrize("option", TRAINABLE)
def test_peft_options_train_against_a_fixed_reference_and_load(tied_llama, tmp_path, method, option):
    start = logits(transformers.AutoModelForCausalLM.from_pretrained(tied_llama))
    trainer = trained(any_trainer(method, tied_llama, tmp_path, peft=TRAINABLE[option](), weighting="fixed"))
    policy = load_policy(str(tmp_path))
    assert not torch.equal(logits(trainer.model), start)
    torch.testing.assert_close(logits(policy.model), logits(trainer.model), atol=1e-4, rtol=0)
    for model, context in (trainer.as_reference(), (policy.model, before_training(policy).context())):
        with context:
            torch.testing.assert_close(logits(model), start, atol=1e-4, rtol=0)


@pytest.mark.parametrize("method", ["DPO", "PPO"])
@pytest.mark.parametrize("message", REFUSED)
def test_other_peft_options_are_refused_at_set_up(tied_llama, tmp_path, method, message):
    with pytest.raises(ValueError, match=message):
        any_trainer(method, tied_llama, tmp_path, peft=REFUSED[message](), weighting="fixed")


def test_a_trained_weight_that_the_adapter_would_not_save_is_refused(tied_llama, tmp_path):
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tied_llama), lora())
    model.get_base_model().model.norm.requires_grad_()
    with pytest.raises(ValueError, match="norm.weight would be trained, but not saved"):
        any_trainer("DPO", model, tmp_path, peft=False)


@pytest.mark.parametrize(("method", "model_type"), [("DPO", "gpt_neox"), ("DPO", "mixtral"), ("PPO", "gpt_neox")])
def test_a_whole_model_that_is_saved_under_other_names_resumes(tmp_path, method, model_type):
    base, options = save_tiny_model(tmp_path / "base", model_type), {"save_strategy": "steps", "save_steps": 1}
    unbroken = trained(any_trainer(method, base, tmp_path / "run", peft=False, **options))
    resumed = any_trainer(method, base, tmp_path / "again", peft=False, **options)
    resumed.train(str(tmp_path / "run/checkpoint-1"))
    torch.testing.assert_close(trainable(resumed.model), trainable(unbroken.model))


def test_reward_training_keeps_the_biases_that_it_trained(tied_llama, tmp_path):
    adapter = lora(task_type="SEQ_CLS", bias="all")
    trainer = trained(build("Reward", tied_llama, labelled_pairs(32), tmp_path, peft=adapter, **ADAM))
    torch.testing.assert_close(logits(RewardModel(tmp_path).model), logits(trainer.model))


def test_trained_biases_are_not_taken_for_the_references(tied_llama, tmp_path):
    reference = {"ref_model": transformers.AutoModelForCausalLM.from_pretrained(tied_llama)}
    options = ADAM | {"peft": lora(bias="all"), "trainer_options": reference}
    trainer = trained(build("DPO", tied_llama, random_pairs(32), tmp_path, **options))
    assert gain_in_evaluate(tmp_path) == pytest.approx(trainer.evaluate(HELD_OUT)["eval_cgao/gain/default"], abs=1e-5)
