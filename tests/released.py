"""Small runs whose checkpoints every later version must resume. As a script, it records those of this version."""

import sys
import tempfile
import zipfile
from pathlib import Path

from tiny import ADAM, build, labelled_pairs, lora, online_trainer, save_tiny_model, share_of

METHODS = ["DPO", "Reward", "GRPO", "PPO"]
_NEEDED = ("cgao_*.json", "*.safetensors", "adapter_config.json", "trainer_state.json", "*.pt", "*.pth")


def trainer_for(method, model, folder, **more):
    task = "SEQ_CLS" if method == "Reward" else "CAUSAL_LM"
    options = ADAM | {"peft": lora(r=1, target_modules=["v_proj"], task_type=task), "max_steps": 8}
    options |= {"save_strategy": "steps", "save_steps": 4} | more
    if method in ("DPO", "Reward"):
        return build(method, model, labelled_pairs(64), folder, **options)
    return online_trainer(method, model, folder, [share_of("abcdefgh"), share_of("ijklmnop")], **options)


def record(archive):
    with tempfile.TemporaryDirectory() as scratch, zipfile.ZipFile(archive, "w", zipfile.ZIP_LZMA) as saved:
        model = save_tiny_model(Path(scratch, "model"), "gpt_neo")
        for method in METHODS:
            trainer_for(method, model, Path(scratch, method)).train()
            for file in (file for name in _NEEDED for file in Path(scratch, method, "checkpoint-4").glob(name)):
                saved.write(file, f"{method}/{file.name}")


if __name__ == "__main__":
    record(sys.argv[1])
