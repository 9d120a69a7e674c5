"""What all our trainers share: their stakeholders, the fast forward pass, their checkpoints, record and report."""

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

from ..forward import disable_attention_dropout, enable_packing, is_seq2seq, keep_4bit_layout, packing_obstacle
from ..negotiation import nash_welfare
from ..records import FORMAT_VERSION, REPORT_FILE, RUN_FILE, check_version, write_record
from ..report import Result, findings, write_page
from ..stakeholder import Stakeholder
from .callbacks import EarlyStopping, GradientNoise, ProximalStep

logger = logging.getLogger(__name__)

STATE_FILE = "cgao_state.safetensors"
STATE_VERSION = 2
# A version 1 state lacks these sums, which then start from 0.
_SINCE_VERSION_2 = ("samples", "clues", "debts", "recent_gains", "recent_counts", "tastes", "noise", "known_pairs")


class StakeholderTrainer(Trainer):
    """A mixin that goes before one of TRL's trainers.

    Attributes:
        reports: Whether the report is written with the record, and its alarms are logged when training ends.
    """

    reports = True
    stakeholders: list[Stakeholder]
    _config_class: ClassVar[Any]
    # The optimizer's state for a head's rows is in the stakeholders' order.
    _has_heads: ClassVar[bool] = False
    _pushed = False

    @property
    def stakeholder_names(self) -> list[str]:
        return [stakeholder.name for stakeholder in self.stakeholders]

    @cached_property
    def dropped_rows(self) -> dict[str, dict[str, int]]:
        """For each source or split, the number of rows dropped for each reason."""
        return {}

    @cached_property
    def record_extras(self) -> dict[str, Any]:
        """More for the record, such as `samples` of replies."""
        return {}

    def record(self) -> dict[str, Any]:
        """The run so far, as it is saved beside the model."""
        return {
            "format_version": FORMAT_VERSION,
            "method": self._name,
            "model": self.model.config.name_or_path,
            "step": self.state.global_step,
            "max_steps": self.state.max_steps,
            "best_step": self.state.best_global_step if self.args.load_best_model_at_end else None,
            "entitlements": {stakeholder.name: float(stakeholder.entitlement) for stakeholder in self.stakeholders},
            "dropped_rows": self.dropped_rows,
            # DeepSpeed shows its gradients to no callback.
            **({} if self.is_deepspeed_enabled else {"gradient_noise": self._gradient_noise.noise_to_signal}),
            **self.record_extras,
            # Samples hold prompts from the user's data, which must not follow the model to the hub.
            **({"samples": []} if self.args.push_to_hub or self._pushed else {}),
            "history": self.state.log_history,
        }

    def save_record(self, output_dir: str | None = None, *, report: bool = True) -> None:
        """Write `record()` as JSON, and the report. `save_model` does so too, and the end of training."""
        if not self.args.should_save:
            return
        folder = Path(output_dir or self.args.output_dir)
        record = write_record(self.record(), folder / RUN_FILE)
        if report and self.reports:
            write_page([Result(folder.resolve().name, record)], folder / REPORT_FILE)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        output = super().train(*args, **kwargs)
        try:
            self._report_on_training()
        except Exception:
            # The caller has yet to save the model.
            logger.exception("Training is done, but its report failed.")
        return output

    def _report_on_training(self) -> None:
        if self.args.save_strategy != "no":
            self.save_record()
        if self.is_world_process_zero() and self.reports:
            for finding in findings(Result("", self.record())):
                if finding.is_alarming:
                    logger.warning("%s %s", finding.text, finding.remedy)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        self._pushed = True
        self.save_record()
        return super().push_to_hub(*args, **kwargs)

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

    def _finish_set_up(self) -> None:
        """To be called after TRL's `__init__`, and so before accelerate wraps the model."""
        for model in filter(None, (self.model, getattr(self, "ref_model", None))):
            if self.args.disable_dropout:
                disable_attention_dropout(model)
        adapters = getattr(self.model, "peft_config", {}).values()
        if is_seq2seq(self.model) and any(adapter.task_type == "CAUSAL_LM" for adapter in adapters):
            raise ValueError("An adapter for an encoder-decoder model needs `task_type='SEQ_2_SEQ_LM'`.")
        logger.info("The fast forward pass is %s.", "on" if self._packs else "off")
        self._gradient_noise = GradientNoise(self._batch_is_fresh)
        self.add_callback(self._gradient_noise)
        if self.args.l1_penalty or self.args.l2_penalty:
            if self.is_deepspeed_enabled:
                raise ValueError("DeepSpeed would undo `l1_penalty` and `l2_penalty` from its own copy of the weights.")
            self.add_callback(ProximalStep(self.model))
        if self.args.early_stopping_patience is not None:
            if isinstance(self.eval_dataset, dict) and self.args.metric_for_best_model == "cgao/welfare":
                example = f"{next(iter(self.eval_dataset))}_cgao/welfare"
                raise ValueError(f"With several evaluation sets, choose a `metric_for_best_model` such as {example!r}.")
            self.add_callback(EarlyStopping(self._may_stop_early))

    def _batch_is_fresh(self) -> bool:
        return True

    def _may_stop_early(self) -> bool:
        return True

    def _held_out_summary(self, results: dict[str, dict[str, float]], prefix: str) -> dict[str, float]:
        """What an evaluation logs, from the metrics of each stakeholder who had an opinion."""
        metrics = {f"{metric}/{name}": value for name, own in results.items() for metric, value in own.items()}
        if entitled := [s for s in self.stakeholders if s.entitlement and s.name in results]:
            benefits = np.array([self._benefit(s.name, results[s.name]) for s in entitled])
            metrics["welfare"] = nash_welfare(benefits, np.array([s.entitlement for s in entitled]))
            if gains := [results[s.name]["gain"] for s in entitled if "gain" in results[s.name]]:
                metrics["worst_gain"] = min(gains)
        return {f"{prefix}_cgao/{name}": value for name, value in metrics.items()}

    def _benefit(self, name: str, metrics: dict[str, float]) -> float:
        """What a stakeholder's held-out `metrics` put into the welfare."""
        raise NotImplementedError

    @property
    def is_sharded(self) -> bool:
        """Whether each process holds only a part of the weights."""
        return self.is_fsdp_enabled or (
            self.is_deepspeed_enabled and self.accelerator.state.deepspeed_plugin.zero_stage == 3
        )

    @cached_property
    def _packs(self) -> bool:
        """Whether the fast forward pass is on. Lazy, since TRL can run the model before `__init__` returns."""
        models = (self.model, getattr(self, "ref_model", None))
        unwrapped = [self.accelerator.unwrap_model(model) for model in models if model is not None]
        for model in unwrapped:
            keep_4bit_layout(model)
        if not (self.args.fast_forward or is_seq2seq(self.model)):
            return False
        if self.args.torch_compile or (self.is_sharded and (is_seq2seq(self.model) or not self.accelerator.is_fsdp2)):
            obstacle = "the model is sharded or compiled"
        else:
            obstacle = next(filter(None, map(packing_obstacle, unwrapped)), "")
        if obstacle and is_seq2seq(self.model):
            raise ValueError(f"This encoder-decoder model cannot be trained, because {obstacle}.")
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
        return {f"noise/{name}": value for name, value in self._gradient_noise.sums.items()}

    def _resume(self, state: dict[str, np.ndarray], order: list[int]) -> None:
        """Continue from a `_resumable_state` in which stakeholder i had the index `order[i]`."""
        self._gradient_noise.sums = {name: state[f"noise/{name}"] for name in self._gradient_noise.sums}

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        super()._save(output_dir, state_dict)
        self.save_record(output_dir, report=not self.is_in_train)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            metadata = {"format_version": str(STATE_VERSION), "stakeholders": json.dumps(self.stakeholder_names)}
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
        check_version(version, STATE_VERSION, file)
        if set(names) != set(self.stakeholder_names) or (self._has_heads and names != self.stakeholder_names):
            raise ValueError(f"{checkpoint} was trained for {names}, not for {self.stakeholder_names}.")
        own = self._resumable_state()
        if version == 1:
            state |= {name: np.zeros_like(own[name]) for name in own if name.partition("/")[0] in _SINCE_VERSION_2}
        if state.keys() != own.keys():
            raise ValueError(f"{checkpoint} is not from a {self._name} run with these rewards.")
        return state, [names.index(name) for name in self.stakeholder_names]
