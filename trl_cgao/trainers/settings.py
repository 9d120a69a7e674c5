"""Digests of the settings under which a checkpoint was trained, so that a resumed run knows what has changed."""

import re
from pathlib import Path
from typing import Any

from datasets import Dataset

from ..records import digest, read_record, write_record

Settings = dict[str, str]

_FILE = "_cgao_settings.json"
# Options that say where and how often results are kept, and not what is trained. Entitlements are compared apart.
_NO_BEARING_ON_TRAINING = re.compile(
    "output_dir|run_name|project|local_rank|disable_tqdm|resume_from|report_to|log|save_|hub_|push_to_hub|trackio|"
    "eval_|do_|per_device_eval|dataloader_(num|pin|pers|pref)|model_init_kwargs|reward_weights"
)
# Loading an optimizer's state brings these back as they were.
OPTIMIZER_OPTIONS = ("optim", "optim_args", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")


def settings_of(args: Any, train_dataset: Any) -> Settings:
    """Digests, since options can hold secrets."""
    options = {name: value for name, value in args.to_dict().items() if not _NO_BEARING_ON_TRAINING.match(name)}
    if isinstance(train_dataset, Dataset):
        # Tokens follow from the texts, and the reference's log-probabilities are rounded by batch.
        columns = [name for name in train_dataset.column_names if not name.endswith(("_ids", "_logps"))]
        tables = train_dataset.select_columns(columns or train_dataset.column_names).with_format("arrow").iter(1000)
        options["train_dataset"] = [digest(table.to_pydict()) for table in tables]
    return {name: digest(value)[:16] for name, value in options.items()}


def save_settings(settings: Settings, checkpoint: Path) -> None:
    write_record({"digests": settings}, checkpoint / _FILE)


def changed_settings(settings: Settings, checkpoint: str) -> list[str]:
    """The names of those that are known to differ from the checkpoint's."""
    saved = read_record(file)["digests"] if (file := Path(checkpoint, _FILE)).exists() else {}
    return [name for name, own in settings.items() if saved.get(name, own) != own]
