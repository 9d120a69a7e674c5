"""Saving without mixing two runs, leaking a token, or writing over a person's README."""

import copy
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accelerate.utils import is_peft_model

from ..checkpoints import LAST_FILE, other_checkpoints, set_aside
from ..checks import InputError
from ..negotiation.options import NegotiationOptions
from ..records import digest, write_whole
from ..rewards.heads import HEADS_FILE
from ..temporary import temporarily

if TYPE_CHECKING:
    from .base import BaseTrainer

_STAMP = re.compile(r"\n<!-- trl_cgao rewrites this file only while it is unedited: (\w+) -->\n?")


def set_aside_other_runs(trainer: BaseTrainer, resumed_from: str | None) -> None:
    """Move away the checkpoints in `output_dir` that do not lead to the run that is starting."""
    folder, base = trainer.args.output_dir, trainer.model.config.name_or_path
    others = other_checkpoints(folder, resumed_from)
    if Path(base).resolve() in map(Path.resolve, others):
        raise InputError(f"The model {base} is a checkpoint that this run would replace. Use another `output_dir`.")
    trainer.accelerator.wait_for_everyone()
    if trainer.args.should_save:
        set_aside(others, folder)


def set_aside_other_models(folder: Path, model: Any, tokenizer: Any) -> None:
    """Move away the files that saving `model` does not write over, and that would be loaded as a part of it."""
    adapter = ["adapter_config.json", "adapter_model.safetensors"]
    will_be_saved = {
        **dict.fromkeys(adapter, is_peft_model(model)),
        **dict.fromkeys([f"ref/{name}" for name in adapter], "ref" in getattr(model, "peft_config", {})),
        HEADS_FILE: hasattr(model.config, "cgao_heads"),
        "chat_template.jinja": tokenizer.chat_template is not None,
    }
    set_aside(filter(Path.exists, (folder / name for name, saved in will_be_saved.items() if not saved)), folder)


def pickled_without_secrets(args: Any) -> AbstractContextManager:
    """transformers pickles the config beside the model, and uploads it. Inside, that leaves out the tokens.

    `args` itself keeps them, since the upload needs one. A user's weighting, which may not be picklable, is named.
    """
    saved = copy.copy(args)
    saved.hub_token = None
    if args.model_init_kwargs:
        saved.model_init_kwargs = {key: value for key, value in args.model_init_kwargs.items() if key != "token"}
    if isinstance(args, NegotiationOptions):
        saved.weighting = args.weighting_name
    return temporarily(args, __reduce_ex__=saved.__reduce_ex__)


def begin_checkpoint(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # A checkpoint that is being written over would otherwise look whole all along.
    (folder / LAST_FILE).unlink(missing_ok=True)


@contextmanager
def explaining_failure(checkpoint: Path) -> Iterator[None]:
    """For a full disk, torch reports only an "unexpected pos"."""
    try:
        yield
    except Exception as error:
        free = shutil.disk_usage(checkpoint.parent).free
        error.add_note(f"{checkpoint} was not saved. Its disk has {free:,} bytes free.")
        raise


@contextmanager
def protecting_model_card(folder: Path, model: Any) -> Iterator[bool]:
    """TRL and PEFT write a model card to README.md. One that a person wrote or edited must be left as it is.

    Gives whether the card may be written, keeps PEFT from it if not, and stamps what was written as the trainer's.
    """
    file = folder / "README.md"
    may_write = not file.exists() or _stamped(text := file.read_text(encoding="utf-8", errors="replace")) == text
    with nullcontext() if may_write else temporarily(model, create_or_update_model_card=lambda _: None):
        yield may_write
    if may_write and file.exists():
        write_whole(_stamped(file.read_text(encoding="utf-8")), file)


def _stamped(card: str) -> str:
    card = _STAMP.sub("", card)
    return f"{card}\n<!-- trl_cgao rewrites this file only while it is unedited: {digest(card)[:16]} -->\n"
