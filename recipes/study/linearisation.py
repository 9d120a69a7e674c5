"""One pass of the real model over all pairs, which gives what every later DPO run on them can reuse."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset
from frozen_trunk import reuse_trunk
from real_data import FROZEN_LAYERS, MAX_LENGTH, MODEL, SOURCES, is_test, lora, rows_of, trainer_settings
from store import Store

from trl_cgao import CGAODPOConfig, CGAODPOTrainer
from trl_cgao.data.load import as_dataset
from trl_cgao.data.names import names_in
from trl_cgao.data.rows import ASSISTANT
from trl_cgao.data.splits import prompt_hashes
from trl_cgao.forward import GradientProbe
from trl_cgao.trainers.dpo.reference_cache import ReferenceCache
from trl_cgao.trainers.pairs.labels import LABELS

_MOST_ROWS = 1500


@dataclass(frozen=True)
class Pairs:
    """P pairs.

    Attributes:
        gradients: (P, width) a sketch of how the adapter moves each pair's log-ratio margin, before training.
        labels: (P, n) with NaN for no opinion.
        prompts: (P,) equal for equal prompts.
        trunk: What `reuse_trunk` keeps.
    """

    rows: Dataset
    names: list[str]
    gradients: np.ndarray
    labels: np.ndarray
    prompts: np.ndarray
    is_test: np.ndarray
    trunk: dict[str, torch.Tensor]
    reference: ReferenceCache


@cache
def pairs_of(corpus: str, store: Store) -> Pairs:
    """`corpus` is `assistant`, for HH-RLHF with WebGPT, or `helpsteer`."""
    file = store.folder / f"linearisation/{corpus}.pt"
    store.patient.once(f"linearisation/{corpus}", _linearise, corpus, store, file)
    saved, reference = torch.load(file, mmap=True), ReferenceCache(None)
    reference.restore(saved["reference"])
    rows = Dataset.from_list(saved["rows"])
    labels, tests = saved["labels"].numpy().copy(), np.array(list(map(is_test, rows)))
    # HH-RLHF holds some dialogues at several lengths, so a test pair can be part of a training prompt.
    openings = np.array([prompt.partition(ASSISTANT)[0] for prompt in rows["prompt"]], dtype=object)
    labels[tests & np.isin(openings, openings[~tests])] = np.nan
    arrays = saved["gradients"].numpy(), labels, np.array(prompt_hashes(rows)), tests
    return Pairs(rows, saved["names"], *arrays, saved["trunk"], reference)


def dpo_trainer(rows: Dataset, stakeholders: list[str], trunk: dict, **options: object) -> CGAODPOTrainer:
    config = CGAODPOConfig(**trainer_settings(max_length=MAX_LENGTH, **options))
    trainer = CGAODPOTrainer(
        MODEL, args=config, train_dataset=rows, stakeholders=stakeholders, peft_config=lora("CAUSAL_LM")
    )
    reuse_trunk(trainer.model, FROZEN_LAYERS, trunk)
    return trainer


def _linearise(corpus: str, store: Store, file: Path) -> None:
    sources = SOURCES if corpus == "assistant" else [corpus]
    rows = [row for name in sources for row in rows_of(name, store.data_root)[:_MOST_ROWS]]
    names, dataset, trunk = names_in(rows), as_dataset(rows), {}
    trainer = dpo_trainer(dataset, names, trunk)
    model, probe = trainer.model.eval(), GradientProbe(trainer.model)
    gradients, labels = [], []
    for batch in trainer.get_eval_dataloader(trainer.train_dataset):
        packing = trainer.pack(batch)
        probe.start(packing.by_group)
        with trainer.accelerator.autocast():
            scores = model(packing=packing, labels=batch["input_ids"].masked_fill(batch["completion_mask"] == 0, -100))
        sides = scores.log_probs.sum(dim=1).chunk(2)
        torch.sub(*sides).sum().backward()
        gradients.append(probe.stop())
        labels.append(batch[LABELS])
        trainer.reference_cache.log_probs(batch, lambda sides=sides: sides)
    kept = trainer.train_dataset.select_columns(dataset.column_names).to_list()
    reference = {name: torch.from_numpy(value) for name, value in trainer.reference_cache.state().items()}
    tensors = {"gradients": torch.cat(gradients), "labels": torch.cat(labels), "trunk": trunk, "reference": reference}
    torch.save(tensors | {"rows": kept, "names": names}, file)
