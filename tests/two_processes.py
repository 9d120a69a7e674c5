"""Runs the trainers on two real processes, under one of the accelerate recipes. As a script, it is one of them."""

import json
import os
import socket
import subprocess
import sys
import traceback
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import torch
from accelerate import DistributedType, PartialState
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.state import AcceleratorState
from accelerate.utils import prepare_deepspeed_cmd_env, prepare_multi_gpu_env
from datasets import Dataset
from scenarios import BFLOAT16_LORA, FULL_FINE_TUNING, METHODS, ONLINE, REENTRANT, held_out_rows, run, run_and_resume
from tiny import lora, random_pairs, save_tiny_model

RECIPES = Path(__file__).parents[1] / "recipes" / "accelerate"
SETUPS = {
    "ddp": ["ddp.yaml"],
    "fsdp2": ["fsdp2.yaml"],
    "zero2": ["deepspeed.yaml"],
    "zero3": ["deepspeed.yaml", "--zero_stage=3"],
}
# FSDP2 keeps these weights apart from those of the blocks, and leaves them gathered after a forward pass.
_OUTSIDE_THE_BLOCKS = lora(target_modules=["embed_tokens", "q_proj"], modules_to_save=["model.norm"])
# Validation pairs on which `a` has changed its mind, so that the final correction must act. Their number is odd.
_AGAINST_TRAINING = [row | {"preferences": {"a": 0.0}} for row in random_pairs(41, seed=2)]
TUNINGS = {
    "lora": {},
    "full": FULL_FINE_TUNING,
    "reentrant": REENTRANT,
    "corrected": {
        "trainer_options": {"eval_dataset": Dataset.from_list(_AGAINST_TRAINING)},
    },
    "full_with_kl": FULL_FINE_TUNING | {"beta": 0.1},
    "lora_with_kl": {"beta": 0.1},
    "plain": {"fast_forward": False},
    "outside_the_blocks": {"peft": _OUTSIDE_THE_BLOCKS, "learning_rate": 0.02},
    # With this start, the reference is a second adapter.
    "pissa": {"peft": lora(init_lora_weights="pissa"), "learning_rate": 0.05},
}


class Case(NamedTuple):
    """A run under one of the `SETUPS`. In "bf16" its recipe is as shipped, and in "float32" mixed precision is off."""

    setup: str
    method: str
    precision: str
    model: str = "tied"
    tuning: str = "lora"

    def __str__(self):
        return "-".join(self)

    @property
    def resumes(self):
        """Resuming doubles a case's time, so it is tried only on each kind of checkpoint."""
        return (self.model, self.tuning) in [("tied", "lora"), ("untied", "full")]

    @property
    def options(self):
        in_bfloat16 = {"bf16": True} if self.tuning == "full" else BFLOAT16_LORA
        # Under DeepSpeed, transformers can evaluate before training only from within `train`.
        # Under this name, the rows do not steer the run.
        on_start = {"eval_on_start": True, "trainer_options": {"eval_dataset": {"test": held_out_rows(self.method)}}}
        evaluation = on_start if self.setup.startswith("zero") else {"evaluate_first": True}
        # An odd batch, so that a group of replies straddles the processes.
        sizes = {"per_device_train_batch_size": 3 if self.method in ONLINE else 2, "gradient_accumulation_steps": 2}
        return TUNINGS[self.tuning] | (in_bfloat16 if self.precision == "bf16" else {}) | evaluation | sizes


PRECISIONS = ["float32", "bf16"]
_OTHER_LAYOUTS = [("untied", "lora"), ("untied", "full"), ("tied", "full")]
CASES = [
    *(Case(setup, method, precision) for setup in SETUPS for method in METHODS for precision in PRECISIONS),
    *(Case(setup, "DPO", "bf16", "untied", "full") for setup in ("ddp", "zero2", "zero3")),
    Case("ddp", "DPO", "float32", "tied", "corrected"),
    *(Case(setup, "GRPO", "float32", "untied", "full_with_kl") for setup in ("ddp", "fsdp2", "zero3")),
    *(Case(setup, "GRPO", "float32", "untied", "lora_with_kl") for setup in ("ddp", "fsdp2")),
    *(Case("fsdp2", "DPO", precision, *layout) for precision in PRECISIONS for layout in _OTHER_LAYOUTS),
    *(Case("fsdp2", "Reward", "bf16", *layout) for layout in _OTHER_LAYOUTS),
    Case("fsdp2", "Reward", "float32", "untied", "full"),
    Case("fsdp2", "DPO", "bf16", "tied", "plain"),
    Case("fsdp2", "DPO", "bf16", "untied", "reentrant"),
    Case("fsdp2", "DPO", "float32", "untied", "outside_the_blocks"),
    Case("fsdp2", "DPO", "float32", "untied", "pissa"),
]


def save_models(folder):
    """The models of the `CASES`, whose output layer is the embedding or a layer of its own."""
    save_tiny_model(folder / "tied", "gpt_neo")
    save_tiny_model(folder / "untied", "llama", tie_word_embeddings=False)
    return folder


def on_two_processes(setup, models, folder):
    """For each rank, the result of each of the setup's `CASES` by its name, or the error that it raised."""
    launch(2, __file__, setup, models, folder)
    return [json.loads(Path(folder, f"rank{rank}.json").read_text()) for rank in range(2)]


def launch(processes, script, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = [f"--nproc_per_node={processes}", "--master_addr=127.0.0.1", f"--master_port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, script, *arguments]
    subprocess.run(command, check=True, timeout=600)


def launch_environment(recipe, *flags):
    """The variables by which `accelerate launch` passes a recipe on."""
    arguments = [f"--config_file={RECIPES / recipe}", *flags, "script.py"]
    args, defaults, _ = _validate_launch_command(launch_command_parser().parse_args(arguments))
    args.deepspeed_fields_from_accelerate_config = ",".join(defaults.deepspeed_config)
    environment = prepare_deepspeed_cmd_env(args)[1] if args.use_deepspeed else prepare_multi_gpu_env(args)
    return {key: value for key, value in environment.items() if key.startswith(("ACCELERATE_", "FSDP_"))}


def shard_on_the_cpu(with_deepspeed):
    """accelerate shards only on accelerators, so it is told that these processes have them."""
    set_up = AcceleratorState.__init__

    def as_on_accelerators(self, *positional, **options):
        if "_mixed_precision" not in self._shared_state and options.get("_from_accelerator"):
            kind = DistributedType.MULTI_CPU if with_deepspeed else DistributedType.MULTI_XPU
            PartialState._shared_state["distributed_type"] = kind
            options["cpu"] = not with_deepspeed
        set_up(self, *positional, **options | ({"cpu": False} if with_deepspeed else {}))

    AcceleratorState.__init__ = as_on_accelerators
    if with_deepspeed:
        # On a CPU it would first compile a faster all-reduce, which takes longer than the runs.
        import_module("deepspeed.comm.torch").build_shm_op = lambda: None


def main(setup, models, folder):
    os.environ.update(launch_environment(*SETUPS[setup]), DS_ACCELERATOR="cpu")
    PartialState(cpu=True)
    if setup != "ddp":
        shard_on_the_cpu(with_deepspeed=setup.startswith("zero"))
    results = {}
    for case in (case for case in CASES if case.setup == setup):
        flags = ["--mixed_precision=no"] if case.precision == "float32" else []
        os.environ.update(launch_environment(*SETUPS[setup], *flags))
        life = run_and_resume if case.resumes else run
        try:
            results[str(case)] = life(case.method, f"{models}/{case.model}", f"{folder}/{case}", **case.options)
        except Exception:
            results[str(case)] = traceback.format_exc()
    Path(folder, f"rank{os.environ['RANK']}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
