"""The real model, its adapter and the slices of public data that the study trains on."""

import tempfile
from functools import cache
from typing import Any

from peft import LoraConfig

from trl_cgao.data import read_preferences
from trl_cgao.data.rows import Row
from trl_cgao.data.splits import prompt_lot

MODEL = "EleutherAI/gpt-neo-125m"
FROZEN_LAYERS = 10
MAX_LENGTH = 192
SOURCES = {"helpful": "hh-rlhf/helpful-base", "harmless": "hh-rlhf/harmless-base", "webgpt": "webgpt"}
_TEST_FRACTION = 0.25


@cache
def rows_of(name: str, data_root: str | None) -> list[Row]:
    """The pairs of one of `SOURCES`, or of `helpsteer`, in an order that looks random. Without those that all tie."""
    owner = {"stakeholder": name} if name in SOURCES else {}
    rows, _ = read_preferences(SOURCES.get(name, name), split="all", data_root=data_root, **owner)
    decided = (row for row in rows if set(row["preferences"].values()) != {0.5})
    return sorted(decided, key=lambda row: prompt_lot(row, "sample"))


def is_test(row: Row) -> bool:
    return prompt_lot(row, 0) < _TEST_FRACTION


def lora(task: str) -> LoraConfig:
    layers = ["q_proj", "v_proj", "out_proj", "c_fc", "c_proj"]
    return LoraConfig(r=16, lora_alpha=32, task_type=task, target_modules=layers, layers_to_transform=[10, 11])


def trainer_settings(**options: Any) -> dict[str, Any]:
    return {
        "output_dir": tempfile.mkdtemp(),
        "model_init_kwargs": {"dtype": "bfloat16"},
        "bf16": True,
        "activation_checkpointing": False,
        "num_train_epochs": 1,
        "per_device_train_batch_size": 16,
        "per_device_eval_batch_size": 16,
        "save_strategy": "no",
        "disable_tqdm": True,
    } | options
