"""One run of `CGAOGRPOTrainer` or `CGAOPPOTrainer` on a pretrained model."""

import tempfile
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from peft import LoraConfig
from real_rewards import MODEL, SETTINGS
from store import Store
from transformers import AutoModelForCausalLM, AutoTokenizer, PrinterCallback, set_seed

import trl_cgao
from trl_cgao.hardware import has_accelerator
from trl_cgao.records import Record

# Replies are drawn from the most common tokens, which makes the output layer six times as cheap.
_REPLY_VOCABULARY = 8192
_SHARED = {
    "max_steps": 50,
    "learning_rate": 2e-3,
    "per_device_train_batch_size": 48,
    "per_device_eval_batch_size": 64,
    "num_generations_eval": 4,
    "temperature": 1.0,
    "disable_dropout": True,
    "bf16": False,
    "activation_checkpointing": False,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
}
_BY_METHOD = {
    "GRPO": {"num_generations": 6, "max_completion_length": 12, "beta": 0.15},
    "PPO": {"response_length": 12, "num_ppo_epochs": 1, "kl_coef": 0.05},
}


def run(name: str, method: str, seed: int, store: Store, split: str = "test", **options: Any) -> Record:
    """Train with these options, and give each stakeholder's gain and raw rewards on `split`."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = build_trainer(name, method, store, folder, seed=seed, **options)
        trainer.train()
        # The reference's replies to the held-out prompts are the same in every run.
        saved = store.patient.once(f"{name}/reference on {split}", _held_out_reference, name, store, split)
        columns = [own.name in trainer.stakeholder_names for own in SETTINGS[name].stakeholders]
        state = {key: np.array(own)[..., columns] for key, own in saved.items() if key != "keys"}
        trainer.held_out_reference.load_state_dict(state | {"keys": np.array(saved["keys"])})
        metrics = trainer.evaluate(_prompts(name, store, split), metric_key_prefix=split)
    names, logs = trainer.stakeholder_names, [entry for entry in trainer.state.log_history if "loss" in entry]
    kinds = ("gain", "gain_error", "reward", "reference_reward")
    figures = {kind: {own: metrics[f"{split}_cgao/{kind}/{own}"] for own in names} for kind in kinds}
    curves = {kind: [[entry[f"cgao/{kind}/{own}"] for own in names] for entry in logs] for kind in ("weight", "gain")}
    per_token = metrics.get(f"{split}_kl", 0) * metrics[f"{split}_completions/mean_length"]
    return figures | {"kl": metrics.get(f"{split}_objective/kl", per_token), "curves": curves}


def build_trainer(name: str, method: str, store: Store, folder: str, only: str | None = None, **options: Any) -> Any:
    """With `only`, it trains for that stakeholder alone."""
    stakeholders = [own for own in SETTINGS[name].stakeholders if only in (None, own.name)]
    config = getattr(trl_cgao, f"CGAO{method}Config")
    args = config(folder, use_cpu=not has_accelerator(), **_SHARED | _BY_METHOD[method] | options)
    set_seed(args.seed)
    trainer = getattr(trl_cgao, f"CGAO{method}Trainer")(
        _model_with_small_vocabulary(),
        args=args,
        train_dataset=_prompts(name, store, "train"),
        processing_class=AutoTokenizer.from_pretrained(MODEL),
        peft_config=LoraConfig(
            task_type="CAUSAL_LM",
            r=8,
            lora_alpha=16,
            target_modules=["attn.c_attn", "attn.c_proj"],
            fan_in_fan_out=True,
        ),
        stakeholders=stakeholders,
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def _prompts(name: str, store: Store, split: str) -> Dataset:
    return Dataset.from_list(SETTINGS[name].prompts(store.data_root)[split])


def _model_with_small_vocabulary() -> Any:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight[:_REPLY_VOCABULARY].detach().clone())
    model.lm_head.out_features = _REPLY_VOCABULARY
    return model


def _held_out_reference(name: str, store: Store, split: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        trainer = build_trainer(name, "GRPO", store, folder, num_generations_eval=8, beta=0)
        trainer.evaluate(_prompts(name, store, split))
    return trainer.held_out_reference.state_dict()
