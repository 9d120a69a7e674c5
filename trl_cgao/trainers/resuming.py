"""Going on from a checkpoint with all its weights, under this run's settings. A change that cannot apply is refused."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open
from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerState

from ..checkpoints import LAST_FILE
from ..checks import InputError
from ..forward.loading import check_none_missing, load_whole
from ..records import run_of
from .adapters import check_same_adapter
from .callbacks import NEW_MEASURE, is_out_of_patience
from .settings import BASE_WEIGHT, DECIDE_THE_METRICS, OPTIMIZER_OPTIONS, changed_settings

if TYPE_CHECKING:
    from .base import BaseTrainer


def check_changes(trainer: BaseTrainer, checkpoint: str) -> list[str]:
    """The names of the settings that differ from the checkpoint's. Refuses one whose change would have no effect."""
    check_same_adapter(trainer.model, checkpoint)
    changed = [*_changes_in_record(trainer, checkpoint), *changed_settings(trainer.all_settings(), checkpoint)]
    if any(name.startswith(BASE_WEIGHT) for name in changed):
        raise InputError(f"{checkpoint} was trained from another model than {trainer.model.config.name_or_path}.")
    # An optimizer that exists already has its own learning rate.
    unchangeable = [*OPTIMIZER_OPTIONS, *["learning_rate"] * (trainer.optimizer is not None)]
    if refused := [name for name in changed if name in unchangeable]:
        raise InputError(f"`{refused[0]}` cannot change on resuming, since the optimizer goes on as it was.")
    return list(dict.fromkeys(changed))


def check_steps_left(trainer: BaseTrainer, checkpoint: str) -> None:
    """Refuse to resume with changed settings if no step is left in which they could act."""
    changed = trainer.changed_settings
    args, state = trainer.args, TrainerState.load_from_json(Path(checkpoint, LAST_FILE))
    max_steps = trainer.set_initial_training_values(args, trainer.get_train_dataloader())[-1]
    has_other_length = max_steps != state.max_steps and not args.auto_find_batch_size
    if (changed or has_other_length) and _is_over(state, args, max_steps):
        raise InputError(
            f"{checkpoint} has taken {state.global_step} steps and this run has none left, so the change of "
            f"{', '.join(changed) or 'max_steps'} would have no effect. Raise `max_steps` or "
            "`num_train_epochs` to train further, or start afresh in another `output_dir`."
        )


def continue_state(state: TrainerState, args: Any, max_steps: int, changed: list[str]) -> bool:
    """Fit a checkpoint's `state` to this run. Returns whether any step is left."""
    # How often to log, evaluate and save would otherwise be the checkpoint's.
    state.compute_steps(args, max_steps)
    if _is_over(state, args, max_steps):
        return False
    if new_measure := [name for name in changed if name in DECIDE_THE_METRICS]:
        # The best checkpoint so far was the best by another measure.
        state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        state.log_history.append({"step": state.global_step, NEW_MEASURE: new_measure})
    return True


@contextmanager
def keeping_learning_rate(scheduler: Any, checkpoint: str, changed: list[str]) -> Iterator[None]:
    """Around the loading of a scheduler, which would go on at the checkpoint's learning rate instead of this run's."""
    scheduler = getattr(scheduler, "scheduler", scheduler)
    if not isinstance(scheduler, LambdaLR):
        if "learning_rate" in changed:
            raise InputError(f"With this kind of scheduler, `learning_rate` must stay as it was in {checkpoint}.")
        yield
        return
    rates = list(scheduler.base_lrs)
    yield
    scheduler.base_lrs, groups = rates, scheduler.optimizer.param_groups
    for group, rate, schedule in zip(groups, rates, scheduler.lr_lambdas, strict=True):
        group["initial_lr"], group["lr"] = rate, rate * schedule(scheduler.last_epoch)
    scheduler.load_state_dict(scheduler.state_dict() | {"_last_lr": [group["lr"] for group in groups]})


def load_renamed_weights(model: Any, checkpoint: str) -> None:
    """Some whole models, such as Pythia and Mixtral, are saved under names that only `from_pretrained` reads back."""
    files = Path(checkpoint).glob("model*.safetensors")
    saved_names = set().union(*(safe_open(file, "pt").keys() for file in files))
    if saved_names and not saved_names <= model.state_dict().keys():
        saved, missing = load_whole(checkpoint, type(model), dtype="float32")
        check_none_missing(checkpoint, type(model).__name__, missing)
        model.load_state_dict(saved.state_dict())


def _changes_in_record(trainer: BaseTrainer, checkpoint: str) -> list[str]:
    """Every release's checkpoints have a record, which shows the stakeholders' claims and the negotiation's options."""
    if not (trainer.stakeholders and (saved := run_of(checkpoint))):
        return []
    own = json.loads(json.dumps(trainer.record(), default=float))
    claims = [key for key in ("entitlements", "min_gains", "goals") if key in saved and saved[key] != own[key]]
    return claims + [
        name for name, value in saved.get("options", {}).items() if own["options"].get(name, value) != value
    ]


def _is_over(state: TrainerState, args: Any, max_steps: int) -> bool:
    control = state.stateful_callbacks.get("TrainerControl", {}).get("args", {})
    stopped_early = control.get("should_training_stop", False) and is_out_of_patience(args, state)
    return stopped_early or state.global_step >= max_steps
