"""Runs a trainer on two real processes. As a script, it is one of them."""

import json
import socket
import subprocess
import sys
from pathlib import Path

from datasets import Dataset
from tiny import build, labelled_pairs, logged, online_trainer, share_of, update_of


def on_two_processes(method, model, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={port}"]
    subprocess.run([sys.executable, *launch, __file__, method, model, folder], check=True, timeout=300)
    return [json.loads(Path(folder, f"rank{rank}.json").read_text()) for rank in range(2)]


def run(method, model, folder, **options):
    if method in ("DPO", "Reward"):
        held_out = labelled_pairs(13, seed=1)
        trainer = build(method, model, labelled_pairs(32), folder, **options)
    else:
        held_out = [{"prompt": letter} for letter in "abcde"]
        trainer = online_trainer(
            method, model, folder, [share_of("abcdefgh"), share_of("ijklmnop")], max_steps=6, **options
        )
    result = {"update": update_of(trainer).tolist(), "loss": logged(trainer, "loss")}
    metrics = trainer.evaluate(Dataset.from_list(held_out))
    result |= {"weights": list(trainer.record().get("weights", {}).values())}
    return trainer, result | {"metrics": {key: value for key, value in metrics.items() if "cgao/" in key}}


if __name__ == "__main__":
    # An odd batch, so that a group of replies straddles the processes.
    online = sys.argv[1] in ("GRPO", "PPO")
    trainer, result = run(*sys.argv[1:], per_device_train_batch_size=3 if online else 2, gradient_accumulation_steps=2)
    assert trainer.accelerator.num_processes == 2
    Path(sys.argv[3], f"rank{trainer.accelerator.process_index}.json").write_text(json.dumps(result))
    trainer.end()
