"""What all our trainers share: their stakeholders, the fast forward pass, their checkpoints and their record."""

import copy
import json
import logging
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from peft.helpers import disable_input_dtype_casting
from safetensors import safe_open
from safetensors.numpy import save_file
from transformers import Trainer

from ..forward import enable_packing, packing_obstacle
from ..records import FORMAT_VERSION, RUN_FILE, check_version, write_record
from ..stakeholder import Stakeholder

logger = logging.getLogger(__name__)

STATE_FILE = "cgao_state.safetensors"


class StakeholderTrainer(Trainer):
    """A mixin that goes before one of TRL's trainers."""

    stakeholders: list[Stakeholder]
    _config_class: ClassVar[Any]
    # The optimizer's state for a head's rows is in the stakeholders' order.
    _has_heads: ClassVar[bool] = False

    @property
    def stakeholder_names(self) -> list[str]:
        return [stakeholder.name for stakeholder in self.stakeholders]

    @cached_property
    def dropped_rows(self) -> dict[str, dict[str, int]]:
        """For each source or split, the number of rows dropped for each reason."""
        return {}

    def record(self) -> dict[str, Any]:
        """The run so far, as it is saved beside the model."""
        return {
            "format_version": FORMAT_VERSION,
            "method": self._name,
            "model": self.model.config.name_or_path,
            "step": self.state.global_step,
            "entitlements": {stakeholder.name: float(stakeholder.entitlement) for stakeholder in self.stakeholders},
            "dropped_rows": self.dropped_rows,
            "history": self.state.log_history,
        }

    def save_record(self, output_dir: str | None = None) -> None:
        """Write `record()` as JSON. `save_model` does so too."""
        if self.args.should_save:
            write_record(self.record(), Path(output_dir or self.args.output_dir, RUN_FILE))

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        # Under autocast, PEFT would copy each adapter's input to float32 only to have it cast back.
        with disable_input_dtype_casting(self.model, active=self._packs and self.accelerator.native_amp):
            return super().training_step(*args, **kwargs)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        if eval_dataset is None or eval_dataset is self.eval_dataset or isinstance(eval_dataset, str):
            return super().get_eval_dataloader(eval_dataset)
        # With persistent workers, transformers would answer with its cached loader for another data set.
        return super(StakeholderTrainer, self._stand_in(quiet=False, _eval_dataloaders={})).get_eval_dataloader(
            eval_dataset
        )

    def _checked_config(self, args: Any, model: Any) -> Any:
        if args is None:
            return self._config_class(f"{getattr(model, 'name_or_path', model).split('/')[-1]}-{self._name}")
        if not isinstance(args, self._config_class):
            raise TypeError(f"`args` must be a `{self._config_class.__name__}`, got {type(args).__name__}.")
        if args.parallelism_config is not None and args.parallelism_config.non_data_parallel_size > 1:
            raise ValueError("Tensor, context and sequence parallelism are not supported: each rank needs whole rows.")
        return args

    def _set_up_model(self) -> None:
        """To be called after TRL's `__init__`, and so before accelerate wraps the model."""
        if self.model.config.is_encoder_decoder and self.model.can_generate():
            raise ValueError(f"The policy must be a decoder-only model, got {self.model.config.model_type!r}.")
        logger.info("The fast forward pass is %s.", "on" if self._packs else "off")

    @cached_property
    def _packs(self) -> bool:
        """Whether the fast forward pass is on. Lazy, since TRL can run the model before `__init__` returns."""
        if not self.args.fast_forward:
            return False
        models = (self.model, getattr(self, "ref_model", None))
        unwrapped = [self.accelerator.unwrap_model(model) for model in models if model is not None]
        if self.is_fsdp_enabled or self.is_deepspeed_enabled or self.args.torch_compile:
            obstacle = "the model is sharded or compiled"
        else:
            obstacle = next(filter(None, map(packing_obstacle, unwrapped)), "")
        if obstacle:
            logger.warning("Using TRL's plain forward pass, because %s.", obstacle)
            return False
        for model in unwrapped:
            enable_packing(model)
        return True

    def _stand_in(self, *, quiet: bool, **attributes: Any) -> Self:
        """A shallow copy with other `attributes`, on which to run one of TRL's methods. A quiet one logs nothing."""
        double = copy.copy(self)
        double.__dict__.update(attributes, **({"_metrics": defaultdict(lambda: defaultdict(list))} if quiet else {}))
        return double

    def _by_name(self, values: np.ndarray) -> dict[str, float]:
        return dict(zip(self.stakeholder_names, values.tolist(), strict=True))

    def _resumable_state(self) -> dict[str, np.ndarray]:
        """What a checkpoint needs beyond the model and the optimizer."""
        raise NotImplementedError

    def _resume(self, state: dict[str, np.ndarray], order: list[int]) -> None:
        """Continue from a `_resumable_state` in which stakeholder i had the index `order[i]`."""
        raise NotImplementedError

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        super()._save(output_dir, state_dict)
        self.save_record(output_dir)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            metadata = {"format_version": str(FORMAT_VERSION), "stakeholders": json.dumps(self.stakeholder_names)}
            state = {name: np.ascontiguousarray(value) for name, value in self._resumable_state().items()}
            save_file(state, Path(output_dir, STATE_FILE), metadata)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self._saved_state(resume_from_checkpoint)
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None:
            return
        if saved := self._saved_state(checkpoint):
            self._resume(*saved)
        else:
            logger.warning("%s has no %s, so the stakeholders' statistics start afresh.", checkpoint, STATE_FILE)

    def _saved_state(self, checkpoint: str) -> tuple[dict[str, np.ndarray], list[int]] | None:
        """The arguments for `_resume`. Refuses a checkpoint of another kind of run."""
        if not (file := Path(checkpoint, STATE_FILE)).exists():
            return None
        with safe_open(file, "numpy") as saved:
            version, names = int(saved.metadata()["format_version"]), json.loads(saved.metadata()["stakeholders"])
            state = saved.get_tensors()
        check_version(version, file)
        if set(names) != set(self.stakeholder_names) or (self._has_heads and names != self.stakeholder_names):
            raise ValueError(f"{checkpoint} was trained for {names}, not for {self.stakeholder_names}.")
        if state.keys() != self._resumable_state().keys():
            raise ValueError(f"{checkpoint} is not from a {self._name} run.")
        return state, [names.index(name) for name in self.stakeholder_names]
