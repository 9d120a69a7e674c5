"""Using the package from Python leaves the host program's process as it was."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import ctypes, sys, torch
from datasets import Dataset
from tiny import any_trainer, labelled_pairs
from trl_cgao import evaluate
from trl_cgao.hardware import tune_cpu

def resident_megabytes():
    return int(open("/proc/self/statm").read().split()[1]) * 4096 / 1e6

def megabytes_kept_after_freeing():
    before, libc = resident_megabytes(), ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    libc.free(ctypes.c_void_p(ctypes.memset(libc.malloc(200_000_000), 1, 200_000_000)))
    return resident_megabytes() - before

torch.set_num_threads(1)
trainer = any_trainer("DPO", sys.argv[1], sys.argv[2], max_steps=1)
trainer.train()
evaluate(sys.argv[1], Dataset.from_list(labelled_pairs(4)), reference=sys.argv[1], max_prompts=0)
print("untouched", torch.get_num_threads(), megabytes_kept_after_freeing())
tune_cpu()
print("tuned", megabytes_kept_after_freeing())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, and needs glibc's malloc")
@pytest.mark.slow
def test_training_and_evaluating_change_neither_malloc_nor_threads(tiny_neo, tmp_path):
    # As `accelerate launch` starts a lone process.
    environment = os.environ | {"ACCELERATE_DYNAMO_BACKEND": "NO", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", SCRIPT, tiny_neo, tmp_path]
    output = subprocess.check_output(command, cwd=Path(__file__).parent, env=environment, text=True)
    (_, threads, kept), (_, kept_when_tuned) = map(str.split, output.splitlines()[-2:])
    assert threads == "1"
    assert float(kept) < 20
    assert float(kept_when_tuned) > 100
