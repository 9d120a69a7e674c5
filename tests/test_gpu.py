"""The scenarios of test_devices.py on a real GPU, and those that need one. As a script, it is FSDP2's one process.

CUDA_VISIBLE_DEVICES=0 pytest -n0 tests/test_gpu.py
"""

import inspect
import json
import os
import sys
from functools import cache, partialmethod
from pathlib import Path

import pytest
import torch
from scenarios import (
    BFLOAT16_LORA,
    FULL_FINE_TUNING,
    METHODS,
    REENTRANT,
    check_close,
    check_equal,
    check_resumed,
    check_samples_like_generate,
    devices_with_flash_attention,
    run,
    run_and_resume,
    scripted_replies,
)
from tiny import save_tiny_model, tiny_tokenizer
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    BitsAndBytesConfig,
)
from two_processes import launch, launch_environment

from trl_cgao.forward import attention
from trl_cgao.hardware import has_varlen_kernel

pytestmark = pytest.mark.skipif(torch.cuda.device_count() != 1, reason="needs exactly one visible CUDA device")

GPU, ON_GPU = "cuda:0", {"use_cpu": False}
# The options on the CPU, and then those of precision.
UNDER_FSDP2 = {
    "DPO-lora": ({}, BFLOAT16_LORA),
    "DPO-full": (FULL_FINE_TUNING, {"bf16": True}),
    "Reward-lora": ({}, BFLOAT16_LORA),
}


def allow_torch_2_11():
    """GPU images lag behind the torch that we require. Its `varlen_attn` lacks only a switch that allows GQA."""
    if "enable_gqa" not in inspect.signature(varlen_attn := attention.varlen_attn).parameters:
        attention.varlen_attn = lambda *args, enable_gqa, **kwargs: varlen_attn(*args, **kwargs)


@pytest.fixture(scope="module")
def model_for(tiny_neo, tiny_t5, tmp_path_factory):
    """A method's model. A classifier is saved with its head, which each device would draw differently."""
    allow_torch_2_11()
    folders = {"gpt_neo": tiny_neo, "t5": tiny_t5}

    @cache
    def language_model(name):
        if name in folders:
            return folders[name]
        folder = save_tiny_model(tmp_path_factory.mktemp(name), name.removesuffix("_4bit"))
        return round_to_4_bits(folder) if name.endswith("_4bit") else folder

    @cache
    def classifier(name):
        torch.manual_seed(0)
        model = AutoModelForSequenceClassification.from_pretrained(language_model(name), num_labels=1)
        # As the trainer starts a new head.
        for weight in (model.classification_head.out_proj if name == "t5" else model.score).parameters():
            torch.nn.init.zeros_(weight)
        model.save_pretrained(folder := tmp_path_factory.mktemp(name))
        tiny_tokenizer().save_pretrained(folder)
        return str(folder)

    return lambda method, name: classifier(name) if method == "Reward" else language_model(name)


def round_to_4_bits(folder):
    """Loading the model in 4 bits then loses nothing more, so a run in float32 shows what QLoRA should give."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    model = AutoModelForCausalLM.from_pretrained(folder)
    for layer in model.base_model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = dequantize_4bit(*quantize_4bit(layer.weight.data.to(GPU), quant_type="nf4")).cpu()
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def cached_cpu_run(tmp_path_factory):
    return cache(lambda method, model: run(method, model, tmp_path_factory.mktemp("cpu")))


@pytest.fixture
def on_the_cpu(cached_cpu_run):
    """A `run` in float32. A GPU has other random numbers, so in a test that asks for this, all replies are scripted."""
    with scripted_replies():
        yield cached_cpu_run


@pytest.mark.parametrize("name", ["gpt_neo", "llama", "t5"])
def test_it_samples_like_generate(name, model_for):
    kind = AutoModelForSeq2SeqLM if name == "t5" else AutoModelForCausalLM
    check_samples_like_generate(kind.from_pretrained(model_for("GRPO", name)).to(GPU))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", ["gpt_neo", "t5"])
def test_float32_gives_the_results_of_the_cpu(method, name, model_for, on_the_cpu, tmp_path):
    result = run_and_resume(method, model := model_for(method, name), tmp_path, **ON_GPU)
    assert (result["devices"], result["fast"]) == ([GPU], True)
    check_equal(result, on_the_cpu(method, model), tolerance=1e-3)
    # A GPU adds up gradients in no fixed order.
    check_resumed(result, tolerance=1e-3)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("name", "options"), [("gpt_neo", {}), ("llama", REENTRANT)], ids=["gpt_neo", "llama"])
def test_bfloat16_with_flash_attention_follows_float32(method, name, options, model_for, on_the_cpu, tmp_path):
    with devices_with_flash_attention() as devices:
        result = run_and_resume(method, model := model_for(method, name), tmp_path, **ON_GPU | BFLOAT16_LORA | options)
    assert devices == ({GPU} if has_varlen_kernel(torch.device(GPU)) else set())
    check_close(result, on_the_cpu(method, model))
    check_resumed(result, tolerance=0.05)


@pytest.mark.parametrize("method", METHODS)
def test_float16_follows_float32(method, model_for, on_the_cpu, tmp_path, monkeypatch):
    # From its usual start, the loss scaler would skip the first of these few steps.
    monkeypatch.setattr(torch.amp.GradScaler, "__init__", partialmethod(torch.amp.GradScaler.__init__, init_scale=64.0))
    in_float16 = {"fp16": True, "model_init_kwargs": {"dtype": "float16"}}
    result = run(method, model := model_for(method, "llama"), tmp_path, **ON_GPU, **in_float16)
    assert (result["precision"], result["fast"]) == ("fp16", True)
    check_close(result, on_the_cpu(method, model))


@pytest.mark.parametrize("method", METHODS)
def test_qlora_follows_float32(method, model_for, on_the_cpu, tmp_path):
    pytest.importorskip("bitsandbytes")
    in_4_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="bfloat16")
    options = ON_GPU | BFLOAT16_LORA | {"trainer_options": {"quantization_config": in_4_bits}}
    result = run(method, model := model_for(method, "llama_4bit"), tmp_path, **options)
    assert (result["devices"], result["fast"]) == ([GPU], True)
    check_close(result, on_the_cpu(method, model))


def test_fsdp2_as_shipped_follows_float32(model_for, tmp_path):
    models = {method: model_for(method, "llama") for method in ("DPO", "Reward")}
    launch(1, __file__, json.dumps(models), tmp_path)
    for name, (options, _) in UNDER_FSDP2.items():
        method, result = name.split("-")[0], json.loads((tmp_path / f"{name}.json").read_text())
        assert (result["strategy"], result["precision"], result["fast"]) == ("FSDP", "bf16", True)
        check_close(result, run(method, models[method], tmp_path / "cpu" / name, **options))
        check_resumed(result, tolerance=0.05)


def run_under_fsdp2(models, folder):
    os.environ.update(launch_environment("fsdp2.yaml", "--num_processes=1"))
    allow_torch_2_11()
    for name, (options, precision) in UNDER_FSDP2.items():
        method = name.split("-")[0]
        result = run_and_resume(method, models[method], f"{folder}/{name}", **ON_GPU, **options, **precision)
        Path(folder, f"{name}.json").write_text(json.dumps(result))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    run_under_fsdp2(json.loads(sys.argv[1]), sys.argv[2])
