"""The trainers on the stand-ins for GPUs. test_gpu.py repeats these scenarios on a real one."""

import pytest
from scenarios import (
    BFLOAT16_LORA,
    FULL_FINE_TUNING,
    METHODS,
    check_close,
    check_equal,
    check_resumed,
    check_samples_like_generate,
    devices_with_flash_attention,
    run,
    run_and_resume,
    scripted_replies,
)
from second_device import FIRST_GPU, GPUS, SECOND_GPU, simulated_gpus
from tiny import save_tiny_model
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from trl_cgao.forward import share_frozen_weights

pytestmark = pytest.mark.slow

ON_BOTH = [str(device) for device in GPUS]
# As `device_map="auto"` splits a model: the later layers go to the second device, and a tied output layer to the first.
SPLITS = {
    "gpt_neo": (
        ["transformer.wte", "transformer.wpe", "transformer.drop", "transformer.h.0", "lm_head"],
        ["transformer.h.1", "transformer.ln_f", "score"],
    ),
    "llama": (
        ["model.embed_tokens", "model.layers.0"],
        ["model.layers.1", "model.norm", "model.rotary_emb", "lm_head", "score"],
    ),
    "t5": (
        ["shared", "encoder.embed_tokens", "encoder.block", "decoder.embed_tokens", "lm_head"],
        ["encoder.final_layer_norm", "encoder.dropout", "decoder.block", "decoder.final_layer_norm", "decoder.dropout"],
    ),
}


def device_map(model_type):
    return {name: device for device, names in zip(GPUS, SPLITS[model_type], strict=True) for name in names}


def split(model_type, method, **loading):
    """The option that has a trainer load its model over both devices."""
    places = device_map(model_type)
    if (model_type, method) == ("t5", "Reward"):
        places = {f"transformer.{name}": device for name, device in places.items() if name != "lm_head"}
        places["classification_head"] = SECOND_GPU
    return {"model_init_kwargs": {"device_map": places} | loading}


@pytest.fixture(scope="module")
def models(tiny_neo, tiny_t5, tmp_path_factory):
    untied = save_tiny_model(tmp_path_factory.mktemp("llama"), "llama", tie_word_embeddings=False)
    return {"gpt_neo": tiny_neo, "llama": untied, "t5": tiny_t5}


@pytest.mark.parametrize("method", METHODS)
def test_one_gpu_gives_the_results_of_the_cpu(method, tiny_neo, tmp_path):
    with simulated_gpus():
        result = run_and_resume(method, tiny_neo, tmp_path)
    assert (result["devices"], result["fast"]) == ([str(FIRST_GPU)], True)
    check_equal(result, run(method, tiny_neo, tmp_path), tolerance=1e-4)
    check_resumed(result)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("model_type", "options"),
    [("gpt_neo", {}), ("t5", {}), ("llama", FULL_FINE_TUNING), ("llama", {"fast_forward": False})],
    ids=["tied", "t5", "full", "plain"],
)
def test_a_model_split_over_two_gpus_gives_the_results_of_the_cpu(method, model_type, options, models, tmp_path):
    model, options = models[model_type], options | {"max_steps": 2}
    with simulated_gpus():
        result = run(method, model, tmp_path, **split(model_type, method), **options)
    assert (result["devices"], result["fast"]) == (ON_BOTH, options.get("fast_forward", True))
    check_equal(result, run(method, model, tmp_path, **options), tolerance=1e-4)


@pytest.mark.parametrize("model_type", SPLITS)
def test_a_split_model_samples_like_generate(model_type, models):
    kind = AutoModelForSeq2SeqLM if model_type == "t5" else AutoModelForCausalLM
    with simulated_gpus():
        check_samples_like_generate(kind.from_pretrained(models[model_type], device_map=device_map(model_type)))


def test_a_split_policy_with_a_reward_model_on_its_backbone(models, tmp_path):
    run("Reward", models["llama"], reward_model := str(tmp_path / "reward"), max_steps=2)
    options = {"more_rewards": [reward_model], "max_steps": 2}
    with simulated_gpus():
        result = run("PPO", models["llama"], tmp_path, **split("llama", "PPO"), **options)
    check_equal(result, run("PPO", models["llama"], tmp_path, **options), tolerance=1e-3)


def test_a_model_on_one_gpu_shares_no_weight_that_lies_on_another(models):
    """A quantised reward model is loaded straight onto a GPU, and is not moved afterwards."""
    with simulated_gpus():
        owner = AutoModelForCausalLM.from_pretrained(models["llama"], device_map=device_map("llama"))
        model = AutoModelForCausalLM.from_pretrained(models["llama"]).to(FIRST_GPU)
        share_frozen_weights(model, owner.requires_grad_(False))
    assert {weight.device for weight in model.parameters()} == {FIRST_GPU}
    assert model.get_input_embeddings().weight.data_ptr() == owner.get_input_embeddings().weight.data_ptr()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("is_split", [False, True], ids=["one", "split"])
def test_bfloat16_with_flash_attention_follows_float32(method, is_split, models, tmp_path):
    model = models["llama" if is_split else "gpt_neo"]
    options = BFLOAT16_LORA | (split("llama", method, dtype="bfloat16") if is_split else {})
    with scripted_replies():
        with simulated_gpus(), devices_with_flash_attention() as devices:
            result = run_and_resume(method, model, tmp_path, **options)
        check_close(result, run(method, model, tmp_path))
    assert sorted(devices) == result["devices"] == ON_BOTH[: 1 + is_split]
    check_resumed(result)
