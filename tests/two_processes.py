"""Runs the trainers on two real processes, under one of the accelerate recipes. As a script, it is one of them."""

import json
import os
import socket
import subprocess
import sys
import traceback
from pathlib import Path

import torch
from accelerate import DistributedType, PartialState
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.state import AcceleratorState
from accelerate.utils import prepare_deepspeed_cmd_env, prepare_multi_gpu_env
from datasets import Dataset
from safetensors.torch import load_file
from tiny import build, labelled_pairs, logged, online_trainer, random_pairs, share_of

RECIPES = Path(__file__).parents[1] / "recipes" / "accelerate"
ON_PAIRS, ONLINE = ["DPO", "Reward"], ["GRPO", "PPO"]
SETUPS = {
    "ddp": ["ddp.yaml"],
    "fsdp2": ["fsdp2.yaml"],
    "zero2": ["deepspeed.yaml"],
    "zero3": ["deepspeed.yaml", "--zero_stage=3"],
}


def on_two_processes(setup, model, folder):
    """For each rank, each method's `run`, or the error that it raised."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
    subprocess.run([sys.executable, *launch, __file__, setup, model, folder], check=True, timeout=400)
    return [json.loads(Path(folder, f"rank{rank}.json").read_text()) for rank in range(2)]


def uneven_pairs():
    """Most batches lack `c`, and a few rows are many times as long as the others."""
    rows = labelled_pairs(32)
    for i, (row, long) in enumerate(zip(rows, random_pairs(32, prompt_length=(200, 300)), strict=True)):
        row["preferences"]["c"] = 1.0 if i % 11 == 0 else None
        row["prompt"] = long["prompt"] if i % 7 == 0 else row["prompt"]
    return rows


def trainer_for(method, model, folder, **options):
    # An optimizer with a state to resume, whose update still shows the gradient's size.
    options |= {"save_strategy": "steps", "save_steps": 2, "optim": "adamw_torch", "adam_epsilon": 1.0}
    if method in ON_PAIRS:
        return build(method, model, uneven_pairs(), folder, **options)
    return online_trainer(method, model, folder, [share_of("abcdefgh"), share_of("ijklmnop")], max_steps=6, **options)


def run(method, model, folder, resume=None, **options):
    trainer = trainer_for(method, model, folder, **options)
    trainer.train(resume)
    held_out = labelled_pairs(13, seed=1) if method in ON_PAIRS else [{"prompt": letter} for letter in "abcde"]
    metrics = trainer.evaluate(Dataset.from_list(held_out))
    trainer.reports = False
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    record, saved = trainer.record(), load_file(Path(folder, "adapter_model.safetensors"))
    return {
        "processes": trainer.accelerator.num_processes,
        "strategy": trainer.accelerator.distributed_type.value,
        "fast": trainer.packs,
        "adapter": torch.cat([saved[name].flatten() for name in sorted(saved) if "lora_A" not in name]).tolist(),
        "own_copy": [] if trainer.is_sharded else [w.sum().item() for w in trainer.model.parameters()],
        "loss": logged(trainer, "loss"),
        "weights": list(record.get("weights", {}).values()),
        "agreement": record.get("agreement"),
        "metrics": {key: value for key, value in metrics.items() if "cgao/" in key},
    }


def enter(recipe, *flags):
    """The environment that `accelerate launch` would set. It shards only on accelerators, so it is told to here too."""
    arguments = [f"--config_file={RECIPES / recipe}", "--mixed_precision=no", *flags, "script.py"]
    args, defaults, _ = _validate_launch_command(launch_command_parser().parse_args(arguments))
    args.deepspeed_fields_from_accelerate_config = ",".join(defaults.deepspeed_config)
    environment = prepare_deepspeed_cmd_env(args)[1] if args.use_deepspeed else prepare_multi_gpu_env(args)
    os.environ.update({key: value for key, value in environment.items() if key.startswith(("ACCELERATE_", "FSDP_"))})
    os.environ["DS_ACCELERATOR"] = "cpu"
    PartialState(cpu=True)
    set_up = AcceleratorState.__init__

    def as_on_accelerators(self, *positional, **options):
        if "_mixed_precision" not in self._shared_state and options.get("_from_accelerator"):
            kind = DistributedType.MULTI_XPU if args.use_fsdp else DistributedType.MULTI_CPU
            PartialState._shared_state["distributed_type"] = kind
            options["cpu"] = not args.use_deepspeed
        set_up(self, *positional, **options | ({"cpu": False} if args.use_deepspeed else {}))

    if args.use_fsdp or args.use_deepspeed:
        AcceleratorState.__init__ = as_on_accelerators


def main(setup, model, folder):
    enter(*SETUPS[setup])
    results = {}
    for method in ON_PAIRS + ONLINE:
        # An odd batch, so that a group of replies straddles the processes.
        sizes = {"per_device_train_batch_size": 3 if method in ONLINE else 2, "gradient_accumulation_steps": 2}
        try:
            results[method] = run(method, model, f"{folder}/{method}", **sizes)
            checkpoint = f"{folder}/{method}/checkpoint-{4 if method == 'PPO' else 2}"
            results[method]["resumed"] = run(method, model, f"{folder}/{method}-resumed", checkpoint, **sizes)
        except ValueError:
            results[method] = traceback.format_exc()
    Path(folder, f"rank{os.environ['RANK']}.json").write_text(json.dumps(results))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
