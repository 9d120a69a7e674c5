"""The reward models of the PPO study: two to train against, and a judge that shares no prompt with them."""

from frozen_trunk import reuse_trunk
from real_data import FROZEN_LAYERS, MAX_LENGTH, MODEL, SOURCES, is_test, lora, rows_of, trainer_settings
from store import Store

from trl_cgao import CGAORewardConfig, CGAORewardTrainer
from trl_cgao.data.load import as_dataset
from trl_cgao.data.splits import prompt_lot

_MOST_ROWS = 1700


def train_reward_models(store: Store) -> dict[str, dict[str, float]]:
    """Saves `heads`, `pooled` and `judge`, and gives each one's accuracies on the half that it did not train on."""
    by_source = ([row for row in rows_of(name, store.data_root) if not is_test(row)] for name in SOURCES)
    rows = [row for own in by_source for row in own[:_MOST_ROWS]]
    first, second = ([row for row in rows if (prompt_lot(row, "judge") < 0.5) == half] for half in (True, False))
    trunk, accuracies = {}, {}
    for name, halves in {"heads": (first, second), "pooled": (first, second), "judge": (second, first)}.items():
        train, held_out = (as_dataset(list(map(_pooled, half)) if name == "pooled" else half) for half in halves)
        settings = trainer_settings(output_dir=str(store.folder / "ppo" / name), learning_rate=5e-4)
        config = CGAORewardConfig(**settings, max_length=MAX_LENGTH)
        trainer = CGAORewardTrainer(MODEL, config, train_dataset=train, peft_config=lora("SEQ_CLS"))
        reuse_trunk(trainer.model, FROZEN_LAYERS, trunk)
        trainer.train()
        trainer.save_model()
        metrics = trainer.evaluate(held_out)
        accuracies[name] = {own: metrics[f"eval_cgao/accuracy/{own}"] for own in trainer.stakeholder_names}
    return accuracies


def _pooled(row: dict) -> dict:
    return row | {"preferences": {"pooled": next(iter(row["preferences"].values()))}}
