"""Steps of the GPT-Neo-1.3B recipes at full size, and their peak memory, in bfloat16, 8 bits and 4 bits.

The model has random weights. PPO gets prompts that fill its limit, and replies that never end early. It needs the
reward model of the same precision, so `reward` comes before it.
"""

import argparse
import json
import os
import time
from functools import partial
from pathlib import Path

import harness
import offline

RECIPES = Path(__file__).resolve().parents[1]
PRECISIONS = {"bfloat16": [], "8bit": ["--load_in_8bit"], "4bit": ["--load_in_4bit"]}


def run(command: str, flags: list[str]) -> dict[str, float]:
    from trl_cgao.cli import main

    start = time.perf_counter()
    recipe = RECIPES / f"{command}_gpt_neo_1.3b.yaml"
    quiet = "--validation_fraction=0 --test_fraction=0 --eval_strategy=no --save_strategy=no --warmup_steps=0"
    main([command, f"--config={recipe}", *quiet.split(), *flags])
    return {"seconds": time.perf_counter() - start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda path: Path(path).resolve(), help="for the model and the finished runs")
    parser.add_argument("--data_root", type=os.path.abspath, help="a folder with hh-rlhf/ and webgpt/ in it")
    parser.add_argument("--commands", nargs="+", default=["reward", "dpo", "ppo"])
    parser.add_argument("--precisions", nargs="+", default=list(PRECISIONS), choices=PRECISIONS)
    parser.add_argument("--steps", type=int, default=2, help="of reward training and DPO. PPO takes one rollout")
    options, more_flags = parser.parse_known_args()
    model, prompts = options.folder / "model", options.folder / "prompts.jsonl"
    if not model.exists():
        offline.save_model(model, "1.3b", tokenizer_name="EleutherAI/gpt-neo-125m")
    prompts.write_text("".join(json.dumps({"prompt": " and so on" * 200 + f" {i}"}) + "\n" for i in range(16)))
    for precision in options.precisions:
        for command in options.commands:
            output = options.folder / f"{command}-{precision}"
            flags = [f"--model_name_or_path={model}", f"--output_dir={output}", *PRECISIONS[precision]]
            if command == "ppo":
                flags += [f"--data={prompts}", f"--reward_model={options.folder / f'reward-{precision}'}"]
                flags += ["--use_peft", "--lora_r=16", "--total_episodes=16"]
            else:
                flags += [f"--max_steps={options.steps}"] + [f"--data_root={options.data_root}"] * bool(
                    options.data_root
                )
            if not (figures := output / "figures.txt").exists():
                figures.write_text(
                    harness.describe(harness.in_fresh_process(partial(run, command, flags + more_flags)))
                )
            print(f"{command:<8}{precision:<10}{figures.read_text()}", flush=True)


if __name__ == "__main__":
    main()
