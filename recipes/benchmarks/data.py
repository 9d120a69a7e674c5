"""From a file of HH-RLHF pairs to a DPO trainer that is ready to train: ours beside `datasets` and TRL.

The file repeats the test splits, with a number in each prompt so that no two are equal.
"""

import argparse
import json
import tempfile
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import harness


def write_pairs(options: argparse.Namespace, file: Path) -> None:
    from trl_cgao.data import read_preferences

    rows = [row for name in harness.HH for row in read_preferences(name, split="test", data_root=options.data_root)[0]]
    with file.open("w", encoding="utf-8") as stream:
        for number, row in enumerate(islice(cycle(rows), options.pairs)):
            prompt = row["prompt"].replace("Human:", f"Human: {number}.", 1)
            pair = {side: prompt + row[side] for side in ("chosen", "rejected")}
            print(json.dumps(pair | {"stakeholder": next(iter(row["preferences"]))}), file=stream)


def prepare(options: argparse.Namespace, file: Path, ours: bool) -> dict[str, float]:
    import datasets
    import trl

    from trl_cgao import CGAODPOConfig, CGAODPOTrainer, load_preferences, split_by_prompt

    model, settings = harness.load(options), harness.quiet_settings() | {"max_length": 512}
    start = time.perf_counter()
    if ours:
        rows = split_by_prompt(load_preferences(file), validation=0, test=0)["train"]
    else:
        rows = datasets.load_dataset("json", data_files=str(file), split="train", cache_dir="cache")
    loaded = time.perf_counter()
    trainer, config = (CGAODPOTrainer, CGAODPOConfig) if ours else (trl.DPOTrainer, trl.DPOConfig)
    trainer(model, args=config(**settings), train_dataset=rows, peft_config=harness.lora())
    end = time.perf_counter()
    return {"pairs/s": options.pairs / (end - start), "s loading": loaded - start, "s tokenising": end - loaded}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--pairs", type=int, default=160_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_pairs(options, file := Path(folder, "pairs.jsonl"))
        sides = {name: partial(prepare, options, file, name == "trl_cgao") for name in ("TRL", "trl_cgao")}
        harness.compare(sides, options.repeats, rate="pairs/s")


if __name__ == "__main__":
    main()
