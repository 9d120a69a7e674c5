"""Digests of the settings under which a checkpoint was trained, so that a resumed run knows what has changed."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from datasets import Dataset
from torch import nn

from ..data.rows import TRL_COLUMN_ENDINGS
from ..records import digest, read_record, write_record
from ..rewards.heads import is_in_head
from .adapters import splits_base_weights

if TYPE_CHECKING:
    from .base import BaseTrainer

Settings = dict[str, str]

_FILE = "_cgao_settings.json"
# Options that say where and how often results are kept, and not what is trained. Entitlements are compared apart.
_NO_BEARING_ON_TRAINING = re.compile(
    "output_dir|run_name|project|local_rank|disable_tqdm|resume_from|report_to|log|save_|hub_|push_to_hub|trackio|"
    "eval_|do_|per_device_eval|dataloader_(num|pin|pers|pref)|model_init_kwargs|reward_weights"
)
_NOT_PRETRAINED = re.compile(r"[._](default|ref)\b|pooler")
# Loading an optimizer's state brings these back as they were.
OPTIMIZER_OPTIONS = ("optim", "use_muon", "optim_args", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")
BASE_WEIGHT, REWARDS, REWARD_FILES = "base weight ", "the rewards", "the rewards' files"
# After a change in one of these, the reference's rewards are no longer what the policy's should be compared with.
DECIDE_THE_REWARDS = {
    *(REWARDS, REWARD_FILES, "style", "chat_template_kwargs", "max_prompt_length", "max_completion_length"),
    *("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "generation_kwargs"),
}
# After a change in one of these, earlier evaluations cannot be compared with later ones.
DECIDE_THE_METRICS = (
    *DECIDE_THE_REWARDS,
    *("entitlements", "beta", "loss_type", "max_length", "metric_for_best_model", "greater_is_better", "train_dataset"),
)
_SAMPLED_MATRICES, _SAMPLED_WEIGHTS = 8, 4096


def option_settings(args: Any) -> Settings:
    """Digests, since options can hold secrets."""
    return {name: digest(value) for name, value in args.to_dict().items() if not _NO_BEARING_ON_TRAINING.match(name)}


def data_settings(train_dataset: Any) -> Settings:
    if not isinstance(train_dataset, Dataset):
        return {}
    # Tokens follow from the texts, and the reference's log-probabilities are rounded by batch.
    columns = [name for name in train_dataset.column_names if not name.endswith(TRL_COLUMN_ENDINGS)]
    tables = train_dataset.select_columns(columns or train_dataset.column_names).with_format("arrow").iter(1000)
    return {"train_dataset": digest([digest(table.to_pydict()) for table in tables])}


def weight_settings(trainer: BaseTrainer) -> Settings:
    """Tells starting models apart by some of their weights, coarsely enough that precision makes no difference."""
    # It matters only where a checkpoint leaves weights out: an adapter's base, or the reference policy.
    if not (hasattr(trainer.model, "peft_config") or hasattr(trainer, "ref_model")):
        return {}
    model = getattr(trainer, "ref_model", None) or trainer.model
    # Each machine rounds in its own way what such an adapter leaves of the layers that it adapts.
    has_residuals = splits_base_weights(getattr(model, "peft_config", {}).get("default"))
    matrices = [
        (name, weight)
        for name, weight in model.named_parameters()
        if type(weight) is nn.Parameter and weight.dim() == 2 and not weight.is_meta
        if not (_NOT_PRETRAINED.search(name) or is_in_head(name) or (has_residuals and ".base_layer." in name))
    ]
    samples = {
        name: weight.detach().flatten()[:_SAMPLED_WEIGHTS].float() for name, weight in matrices[-_SAMPLED_MATRICES:]
    }
    return {
        BASE_WEIGHT + name: digest([own.signbit().tolist(), own.norm().log2().round().item()])
        for name, own in samples.items()
    }


def save_settings(settings: Settings, checkpoint: Path) -> None:
    write_record({"digests": settings}, checkpoint / _FILE)


def changed_settings(settings: Settings, checkpoint: str) -> list[str]:
    """The names of those that are known to differ from the checkpoint's."""
    saved = read_record(file)["digests"] if (file := Path(checkpoint, _FILE)).exists() else {}
    # A checkpoint that does not mention Muon holds another optimizer's state.
    saved.setdefault("use_muon", digest(False))
    return [name for name, own in settings.items() if saved.get(name, own) != own]
