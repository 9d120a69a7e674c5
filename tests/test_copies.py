"""`copy.deepcopy` of a model that we have touched is a model of its own."""

import copy
import gc
import weakref

import pytest
import torch
from peft import get_peft_model
from tiny import any_trainer, lora, save_tiny_model, tiny_model, tiny_tokenizer
from transformers import AutoModelForSequenceClassification

from trl_cgao import RewardModel
from trl_cgao.forward import base_of, enable_packing, isolate_copies, reply_log_probs

IDS = torch.tensor([[5, 70, 71, 9, 72, 33, 44]])
INPUTS = {"input_ids": IDS, "attention_mask": torch.ones_like(IDS)}


@pytest.fixture(scope="module", autouse=True)
def bitsandbytes_is_imported():
    """PEFT imports it with the first adapter. Its import can keep a traceback, and with it the trainer of that time."""
    get_peft_model(tiny_model("llama"), lora())


@torch.no_grad()
def outputs(model):
    """The logits of a call, and of each step of `generate`."""
    logits = model.eval()(**INPUTS).logits.flatten()
    if not base_of(model).can_generate():
        return logits
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    return torch.cat([logits, *(step[0] for step in model.generate(**INPUTS, **options, pad_token_id=0).logits)])


@torch.no_grad()
def disturb(model):
    for weight in model.parameters():
        weight.add_(0.1 * torch.randn_like(weight))


def checked_copy(model):
    model.zero_grad()
    twin = copy.deepcopy(model)
    for changed, other in ((model, twin), (twin, model)):
        before = outputs(changed), outputs(other)
        disturb(changed)
        assert not torch.allclose(outputs(changed), before[0])
        assert torch.equal(outputs(other), before[1])
    twin.requires_grad_()(**INPUTS).logits.sum().backward()
    assert twin.get_input_embeddings().weight.grad.any()
    assert all(weight.grad is None for weight in model.parameters())
    return twin


def classifier(model_type):
    return AutoModelForSequenceClassification.from_config(tiny_model(model_type, num_labels=1).config)


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_neo", "llama"])
@pytest.mark.parametrize("times", [1, 2])
def test_a_copy_of_a_reward_model_has_its_own_weights(model_type, times):
    model = classifier(model_type)
    expected = outputs(model)
    for _ in range(times):
        RewardModel(model, tiny_tokenizer())
    torch.testing.assert_close(outputs(copy.deepcopy(model)), expected)
    twin = checked_copy(model)
    tokens = torch.tensor([tiny_tokenizer().encode("abcd")])
    score = RewardModel(twin, tiny_tokenizer(), "plain").score(["ab"], ["cd"])
    torch.testing.assert_close(score, twin(tokens).logits)
    original = weakref.ref(model)
    del model
    gc.collect()
    assert original() is None


def test_packing_is_enabled_once_and_a_copy_packs_with_its_own_weights():
    enable_packing(model := tiny_model("gpt2"))
    forward = model.forward
    enable_packing(model)
    isolate_copies(model)
    assert model.forward is forward
    twin = checked_copy(model)
    packed, plain = (reply_log_probs(twin, [[5, 6]], [[7, 8]], packs) for packs in (True, False))
    torch.testing.assert_close(packed, plain)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("DPO", {}),
        ("DPO", {"peft": False, "bf16": True}),
        ("DPO", {"peft": False, "fast_forward": False, "bf16": True}),
        ("Reward", {}),
        ("GRPO", {"fast_forward": False}),
        ("GRPO", {"peft": False, "cast_lm_head_to_fp32": True, "beta": 0.1}),
        ("PPO", {"bf16": True}),
        ("PPO", {"peft": False}),
    ],
    ids=str,
)
def test_copies_of_a_trainers_models_have_their_own_weights(tmp_path, method, options):
    trainer = any_trainer(method, save_tiny_model(tmp_path / "base", "llama"), tmp_path, max_steps=1, **options)
    trainer.writes_report = False
    models = [model for model in (trainer.model, getattr(trainer, "ref_model", None)) if model is not None]
    trainer.train()
    twins = [checked_copy(model) for model in models]
    originals = [weakref.ref(weight) for model in models for weight in model.parameters()]
    del trainer, models
    gc.collect()
    assert not any(weight() is not None for weight in originals)
    assert all(outputs(twin).isfinite().all() for twin in twins)


def test_a_model_that_went_through_two_trainers_has_independent_copies(tmp_path):
    model, tokenizer = tiny_model("llama"), {"processing_class": tiny_tokenizer()}
    for method in ("PPO", "GRPO"):
        any_trainer(method, model, tmp_path, peft=False, trainer_options=tokenizer)
    checked_copy(model)
