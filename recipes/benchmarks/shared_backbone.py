"""Held-out accuracy of one reward model with two heads, beside two models trained separately, on HH-RLHF."""

import argparse
import tempfile

import harness
import numpy as np
from datasets import Dataset

from trl_cgao import CGAORewardConfig, CGAORewardTrainer, RewardModel, split_by_prompt
from trl_cgao.data import read_preferences
from trl_cgao.data.load import as_dataset
from trl_cgao.data.splits import prompt_lot

NAMES = ["helpful", "harmless"]


def train(options: argparse.Namespace, rows: Dataset, names: list[str]) -> CGAORewardTrainer:
    """Each stakeholder has the same rows, in the same number of steps, whether it shares or not."""
    config = CGAORewardConfig(
        **harness.quiet_settings() | {"output_dir": tempfile.mkdtemp(), "learning_rate": 5e-4},
        max_length=192,
        num_train_epochs=1,
        per_device_train_batch_size=8 * len(names),
        model_init_kwargs={"dtype": "bfloat16"},
    )
    own = rows.filter(lambda row: row["stakeholder"] in names)
    trainer = CGAORewardTrainer(options.model, config, train_dataset=own, peft_config=harness.lora("SEQ_CLS"))
    trainer.train()
    trainer.save_model()
    return trainer


def is_right(trainer: CGAORewardTrainer, name: str, rows: list[dict]) -> np.ndarray:
    model, sides = RewardModel(trainer.args.output_dir, dtype="bfloat16"), ("chosen", "rejected")
    scores = model.score([row["prompt"] for row in rows for _ in sides], [row[side] for row in rows for side in sides])
    chosen, rejected = scores[:, model.labels.index(name)].view(-1, 2).T
    return (chosen > rejected).float().numpy()


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--rows", type=int, default=1800, help="for each stakeholder, of which 30%% are held out")
    parser.add_argument("--more", type=int, default=1500, help="further held-out pairs for harmless, which has many")
    options = parser.parse_args()
    pools = {}
    for name in NAMES:
        rows, _ = read_preferences(f"hh-rlhf/{name}-base", split="all", data_root=options.data_root)
        pools[name] = sorted(rows, key=lambda row: prompt_lot(row, "sample"))
    sample = as_dataset([row for name in NAMES for row in pools[name][: options.rows]])
    splits = split_by_prompt(sample, validation=0, test=0.3, seed=options.seed)
    shared, separate = train(options, splits["train"], NAMES), {n: train(options, splits["train"], [n]) for n in NAMES}

    for name in NAMES:
        test = splits["test"].filter(lambda row, name=name: row["stakeholder"] == name)
        first, second = (trainer.evaluate(test)[f"eval_cgao/accuracy/{name}"] for trainer in (shared, separate[name]))
        print(f"{name}, {len(test)} pairs: shared {first:.1%}, separate {second:.1%}")
    seen = set(sample["prompt"])
    more = [row for row in pools["harmless"] if row["prompt"] not in seen][: options.more]
    first, second = (is_right(trainer, "harmless", more) for trainer in (shared, separate["harmless"]))
    error = (first - second).std() / len(more) ** 0.5
    print(f"harmless, {len(more)} more pairs: shared {first.mean():.1%}, separate {second.mean():.1%} (± {error:.1%})")


if __name__ == "__main__":
    main()
