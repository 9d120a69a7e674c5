"""One run of `CGAODPOTrainer` on real preferences."""

import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from frozen_trunk import reuse_trunk
from peft import LoraConfig
from real_data import SETTINGS, Setting, Splits
from store import Store
from transformers import PrinterCallback

from trl_cgao import CGAODPOConfig, CGAODPOTrainer
from trl_cgao.data.load import as_dataset
from trl_cgao.hardware import has_accelerator, has_fast_bfloat16
from trl_cgao.records import Record


def run(name: str, seed: int, store: Store, split: str = "test", **options: Any) -> Record:
    """Train with the setting's options and these, and give each stakeholder's gain on `split`, with its error."""
    setting = SETTINGS[name]
    splits = setting.splits(store.data_root, seed)
    with tempfile.TemporaryDirectory() as folder:
        trainer = build_trainer(setting, splits, folder, seed=seed, **options)
        if not has_accelerator():
            _reuse_earlier_work(trainer, name, store)
        trainer.train()
        metrics = trainer.evaluate(as_dataset(splits[split]), metric_key_prefix=split)
    record, names = trainer.record(), trainer.stakeholder_names
    figures = {kind: {own: metrics[f"{split}_cgao/{kind}/{own}"] for own in names} for kind in ("gain", "gain_error")}
    return figures | {key: record.get(key) for key in ("mean_weights", "validation", "correction")}


def build_trainer(setting: Setting, splits: Splits, folder: str, **options: Any) -> CGAODPOTrainer:
    model, in_bfloat16 = setting.model, has_fast_bfloat16(use_cpu=not has_accelerator())
    shared = {
        "model_init_kwargs": {"dtype": "bfloat16" if in_bfloat16 else "float32"},
        "bf16": in_bfloat16,
        "activation_checkpointing": False,
        "num_train_epochs": 1,
        "per_device_train_batch_size": 16,
        "per_device_eval_batch_size": 64,
        "use_muon": True,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    lora = {"r": 16, "lora_alpha": 32, "target_modules": list(model.adapted), "layers_to_transform": list(model.layers)}
    trainer = CGAODPOTrainer(
        model.name,
        args=CGAODPOConfig(folder, **shared | setting.options | options),
        train_dataset=as_dataset(splits["train"]),
        eval_dataset=as_dataset(splits["validation"]),
        peft_config=LoraConfig(task_type="CAUSAL_LM", **lora),
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def _reuse_earlier_work(trainer: CGAODPOTrainer, name: str, store: Store) -> None:
    """On a CPU, most of a run would go on the reference and on the frozen layers, which are the same in every run."""
    file = store.folder / name / "frozen.pt"
    store.patient.once(f"{name}/frozen", _compute_frozen_parts, name, store, file)
    trunk, reference = _frozen_parts(file)
    reuse_trunk(trainer.model, SETTINGS[name].model.layers.start, trunk)
    trainer.reference_cache.load_state_dict({key: own.numpy() for key, own in reference.items()})


def _compute_frozen_parts(name: str, store: Store, file: Path) -> None:
    setting, trunk = SETTINGS[name], {}
    splits = setting.splits(store.data_root, 0)
    rows = [row for own in splits.values() for row in own]
    with tempfile.TemporaryDirectory() as folder:
        trainer = build_trainer(setting, splits | {"train": rows}, folder)
    reuse_trunk(trainer.model, setting.model.layers.start, trunk)
    for batch in trainer.get_eval_dataloader(trainer.train_dataset):
        trainer.reference_cache.log_probs(batch, lambda own=batch: trainer.compute_ref_log_probs(trainer.model, own))
    torch.save((trunk, {key: torch.from_numpy(own) for key, own in trainer.reference_cache.state_dict().items()}), file)


@cache
def _frozen_parts(file: Path) -> tuple[dict, dict]:
    return torch.load(file, mmap=True)
