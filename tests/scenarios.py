"""The short life of a trainer that tests repeat on other devices and processes: train, evaluate, save and resume."""

import random
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from datasets import Dataset
from safetensors.torch import load_file
from tiny import build, labelled_pairs, logged, lora, online_trainer, random_pairs, relative_error, share_of
from transformers import AutoConfig, GenerationConfig

from trl_cgao.forward import Sampling, attention, enable_packing, generate_replies, sample_replies, sampling

ON_PAIRS, ONLINE = ["DPO", "Reward"], ["GRPO", "PPO"]
METHODS = ON_PAIRS + ONLINE
# As the commands load a model under LoRA: frozen weights in bfloat16, and the adapter in float32.
BFLOAT16_LORA = {"bf16": True, "model_init_kwargs": {"dtype": "bfloat16"}}
# Smaller steps than LoRA's, or rounding would grow from each to the next.
FULL_FINE_TUNING = {"peft": False, "learning_rate": 0.02}
REENTRANT = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": True}}


def uneven_pairs():
    """Most batches lack `c`, and a few rows are many times as long as the others."""
    rows = labelled_pairs(32)
    for i, (row, long) in enumerate(zip(rows, random_pairs(32, prompt_length=(200, 300)), strict=True)):
        row["preferences"]["c"] = 1.0 if i % 11 == 0 else None
        row["prompt"] = long["prompt"] if i % 7 == 0 else row["prompt"]
    return rows


def held_out_rows(method):
    rows = labelled_pairs(13, seed=1) if method in ON_PAIRS else [{"prompt": letter} for letter in "abcde"]
    return Dataset.from_list(rows)


def trainer_for(method, model, folder, more_rewards=(), **options):
    # An optimizer with a state to resume, whose update still shows the gradient's size.
    options = {"save_strategy": "steps", "save_steps": 2, "optim": "adamw_torch", "adam_epsilon": 1.0} | options
    if method != "Reward" and AutoConfig.from_pretrained(model).is_encoder_decoder:
        options.setdefault("peft", lora(task_type="SEQ_2_SEQ_LM"))
    if method in ON_PAIRS:
        return build(method, model, uneven_pairs(), folder, **options)
    rewards = [share_of("abcdefgh"), share_of("ijklmnop"), *more_rewards]
    # With larger steps, rounding would decide which tokens PPO clips.
    return online_trainer(method, model, folder, rewards, **{"max_steps": 6, "learning_rate": 0.01} | options)


def run(method, model, folder, resume=None, evaluate_first=False, **options):
    """What a run comes to, in plain numbers. `options` are those of `trainer_for`."""
    trainer = trainer_for(method, model, folder, **options)
    trainer.writes_report = False
    if evaluate_first:
        trainer.evaluate(held_out_rows(method))
    trainer.train(resume)
    metrics = trainer.evaluate(held_out_rows(method))
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    record = trainer.record()
    return {
        "processes": trainer.accelerator.num_processes,
        "strategy": trainer.accelerator.distributed_type.value,
        "precision": trainer.accelerator.mixed_precision,
        "devices": sorted({str(weight.device) for weight in trainer.model.parameters()}),
        "fast": trainer.uses_fast_forward,
        "update": _saved_update(model, folder).tolist(),
        "own_copy": [] if trainer.is_sharded else [weight.sum().item() for weight in trainer.model.parameters()],
        "loss": logged(trainer, "loss"),
        "weights": list(record.get("weights", {}).values()),
        "correction": record.get("correction", {}).get("outcome"),
        "agreement": record.get("agreement"),
        "metrics": {key: value for key, value in metrics.items() if "cgao/" in key},
    }


def run_and_resume(method, model, folder, **options):
    """`run`, with the `run` that goes on from one of its checkpoints under "resumed"."""
    result = run(method, model, f"{folder}/unbroken", **options)
    # One of PPO's rollouts lasts four steps.
    checkpoint = f"{folder}/unbroken/checkpoint-{4 if method == 'PPO' else 2}"
    return result | {"resumed": run(method, model, f"{folder}/resumed", checkpoint, **options)}


def _saved_update(model, folder):
    """How far the saved weights are from their start, without the half of an adapter that starts at random."""
    (file,) = Path(folder).glob("*model.safetensors")
    saved, start = load_file(file), load_file(Path(model, "model.safetensors"))
    if "lm_head.weight" not in start:
        # FSDP2 saves a tied output layer a second time.
        saved.pop("lm_head.weight", None)
    names = sorted(name for name in saved if "lora_A" not in name and "lora_embedding_B" not in name)
    return torch.cat([(saved[name].float() - start.get(_name_in_the_base(name), 0)).flatten() for name in names])


def _name_in_the_base(name):
    return name.removeprefix("base_model.model.").replace(".base_layer", "")


def check_equal(result, expected, tolerance):
    """Two results of `run` show the same training and the same evaluation."""
    assert relative_error(result["update"], expected["update"]) < tolerance
    for key in ("weights", "loss", "metrics"):
        assert result[key] == pytest.approx(expected[key], abs=tolerance)
    if expected["agreement"] is not None:
        assert relative_error(result["agreement"], expected["agreement"]) < 10 * tolerance


def check_close(result, expected, with_update=True):
    """A `run` in 16 bits follows one in float32. Accuracies and the like can jump, so they are left out."""
    assert not with_update or relative_error(result["update"], expected["update"]) < 0.15
    for key in ("weights", "loss"):
        assert result[key] == pytest.approx(expected[key], abs=0.05)


def check_resumed(result, tolerance=1e-5):
    assert relative_error(result["resumed"]["update"], result["update"]) < tolerance
    assert result["resumed"]["weights"] == pytest.approx(result["weights"], abs=tolerance)


@contextmanager
def scripted_replies():
    """Inside, our sampler runs, but its replies give way to ones that depend on no device's rounding or randomness."""
    sample = sampling._sample

    def scripted(model, prompts, options, generator):
        sample(model, prompts, options, generator)
        rng, longest = random.Random(repr((prompts, generator is None))), options.max_new_tokens
        # These are the lower-case letters, which the rewards count.
        tokens = [rng.choices(range(65, 91), k=longest) for _ in prompts]
        return torch.tensor(tokens), torch.tensor([rng.randint(2, longest) for _ in prompts])

    with patch.object(sampling, "_sample", scripted):
        yield


def check_samples_like_generate(model):
    """Our sampler gives the replies of transformers' `generate`, with replies that end at different steps."""
    prompts = [[5, 6, 7], [8, 9, 10], [5, 6, 7], [5, 6, 7]]
    settings = {"max_new_tokens": 20, "eos_token_id": list(range(2, 30)), "top_k": 0}
    torch.manual_seed(0)
    expected = generate_replies(model, prompts, GenerationConfig(do_sample=True, pad_token_id=0, **settings))
    enable_packing(model)
    torch.manual_seed(0)
    assert sample_replies(model, prompts, Sampling(**settings)) == expected
    assert len(set(map(len, expected))) > 1


@contextmanager
def devices_with_flash_attention():
    """Yields the names of the devices on which FlashAttention has run so far."""
    devices, varlen_attn = set(), attention.varlen_attn

    def noted(query, *args, **kwargs):
        devices.add(str(query.device))
        return varlen_attn(query, *args, **kwargs)

    with patch.object(attention, "varlen_attn", noted):
        yield devices
