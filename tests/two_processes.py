"""One rank of the two-process test."""

import json
import sys
from pathlib import Path

from datasets import Dataset
from tiny import dpo_trainer, labelled_pairs, logged, update_of

model, folder = sys.argv[1:]
held_out = {"eval_dataset": Dataset.from_list(labelled_pairs(13, seed=1))}
options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
trainer = dpo_trainer(model, labelled_pairs(32), folder, trainer_options=held_out, **options)
result = {
    "processes": trainer.accelerator.num_processes,
    "update": update_of(trainer).tolist(),
    "weights": trainer.negotiator.outcome.weights.tolist(),
    "loss": logged(trainer, "loss"),
    "gain": trainer.evaluate()["eval_cgao/gain/b"],
}
Path(folder, f"rank{trainer.accelerator.process_index}.json").write_text(json.dumps(result))
trainer.end()
