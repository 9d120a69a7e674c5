"""Everything to check on a GPU, without a network: parity with stock TRL, then the speed of all four trainers.

It uses a GPT-Neo with random weights and synthetic text. The targets are 2.5x on DPO and 2x on the others.
PPO's peer is optional: pip install --no-deps --target /some/folder trl==1.12.0
"""

import argparse
import os
import subprocess
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path

import harness
import offline
import parity

# For each benchmark: what both sides do, and TRL's batches, which on a GPU are best when large.
_JOBS = {
    "pairs.py dpo": "--pairs 256 --batch_size 16 --trl_batch_size 4 8 16",
    "pairs.py reward": "--pairs 256 --batch_size 16 --trl_batch_size 4 8 16",
    "grpo.py": "--updates 4 --prompts_per_update 8 --batch_size 32 --trl_batch_size 8 --trl_prompts_per_generation 8",
    "ppo.py": "--rollouts 4 --batch_size 16 --trl_batch_size 8 --trl_forward_batch_size 16",
}
_SHORT = {
    "pairs.py": "--pairs 16 --trl_batch_size 4",
    "grpo.py": "--updates 1 --reply_length 4",
    "ppo.py": "--rollouts 1",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=offline.SIZES, default="1.3b", help="`tiny` only tries the script out")
    parser.add_argument("--trl_1_12", type=os.path.abspath, help="the folder of PPO's peer")
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    import torch

    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "No GPU", f"with torch {torch.__version__}")
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        shallow = offline.save_model(Path(scratch, "shallow"), options.size, layers=2)
        for check in [parity.errors, *[parity.kernel_errors, parity.host_waits] * torch.cuda.is_available()]:
            # One failure must not hide the other figures.
            try:
                print(harness.describe(harness.in_fresh_process(partial(check, shallow))), flush=True)
            except Exception:
                traceback.print_exc()
                failed = True
        model, data = offline.save_model(Path(scratch, "model"), options.size), offline.save_data(Path(scratch), 600)
        for job, flags in _JOBS.items():
            script, *arguments = f"{job} {flags} {_SHORT[job.split()[0]] * (options.size == 'tiny')}".split()
            arguments += [f"--model={model}", f"--data_root={data}"]
            arguments += [f"--trl_1_12={options.trl_1_12}"] if script == "ppo.py" and options.trl_1_12 else []
            print(job, flush=True)
            failed |= subprocess.run([sys.executable, Path(__file__).with_name(script), *arguments]).returncode != 0
    sys.exit(failed)


if __name__ == "__main__":
    main()
