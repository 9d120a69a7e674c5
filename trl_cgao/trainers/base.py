"""What all our trainers share: their stakeholders, their set-up and the fast forward pass."""

import copy
import logging
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cached_property
from pathlib import PurePath
from typing import Any, ClassVar, Self

import numpy as np
from accelerate.utils import is_peft_model
from peft.helpers import disable_input_dtype_casting

from ..data.tokens import log_unfit
from ..forward import disable_attention_dropout, enable_packing, is_seq2seq, keep_4bit_layout, packing_obstacle
from ..forward.placement import answer_on
from ..negotiation import nash_welfare
from .adapters import check_adapter_runs
from .callbacks import EarlyStopping, GradientNoise, ProximalStep, is_out_of_patience
from .distributed import DistributedTrainer
from .recording import RecordingTrainer
from .resuming import ResumingTrainer

logger = logging.getLogger(__name__)


class StakeholderTrainer(RecordingTrainer, ResumingTrainer, DistributedTrainer):
    """A mixin that goes before one of TRL's trainers."""

    _config_class: ClassVar[Any]
    _until_step_ends: ExitStack | None = None

    @property
    def stakeholder_names(self) -> list[str]:
        return [stakeholder.name for stakeholder in self.stakeholders]

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as self._until_step_ends:
            self._until_step_ends.callback(setattr, self, "_until_step_ends", None)
            return super().training_step(*args, **kwargs)

    def compute_loss_context_manager(self) -> Any:
        # Under autocast, PEFT would copy each adapter's input to float32 only to have it cast back. A rollout comes
        # before this, and may run without autocast. The backward pass comes after, and may repeat the forward pass.
        if self._until_step_ends is not None and self.packs and self.accelerator.native_amp:
            self._until_step_ends.enter_context(disable_input_dtype_casting(self.model))
        return super().compute_loss_context_manager()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        # With persistent workers, transformers would answer with its cached loader for another data set.
        is_own = eval_dataset is None or eval_dataset is self.eval_dataset or isinstance(eval_dataset, str)
        loaders = self.__dict__.setdefault("_eval_dataloaders", {}) if is_own else {}
        double = self._stand_in(quiet=False, args=copy.copy(self.args), _eval_dataloaders=loaders)
        # Held-out figures rest on every row, whatever training does with its last batch.
        double.args.dataloader_drop_last = False
        return super(StakeholderTrainer, double).get_eval_dataloader(eval_dataset)

    def _checked_config(self, args: Any, model: Any) -> Any:
        if args is None:
            return self._config_class(f"{PurePath(getattr(model, 'name_or_path', model)).name}-{self._name}")
        if not isinstance(args, self._config_class):
            raise TypeError(f"`args` must be a `{self._config_class.__name__}`, got {type(args).__name__}.")
        if args.parallelism_config is not None and args.parallelism_config.non_data_parallel_size > 1:
            raise ValueError("Tensor, context and sequence parallelism are not supported: each rank needs whole rows.")
        return args

    def _finish_set_up(self) -> None:
        """To be called after TRL's `__init__`, and so before accelerate wraps the model."""
        if self.precision == "coarse":
            self.record_extras["coarse_rounding"] = True
        for model in filter(None, (self.model, getattr(self, "ref_model", None))):
            if self.args.disable_dropout:
                disable_attention_dropout(model)
        # A sharded model cannot run yet.
        if is_peft_model(self.model) and not self.packs and not self.is_sharded:
            with self.accelerator.autocast():
                check_adapter_runs(self.model)
        logger.info("The fast forward pass is %s.", "on" if self.packs else "off")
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

    def _is_over(self, state: Any, max_steps: int) -> bool:
        control = state.stateful_callbacks.get("TrainerControl", {}).get("args", {})
        stopped_early = control.get("should_training_stop") and is_out_of_patience(self.args, state)
        return bool(stopped_early) or super()._is_over(state, max_steps)

    def _note_unfit_rows(self, dataset_name: str, dropped: Mapping[str, int], cut: int) -> None:
        """Each evaluation may find the same ones again, which is not worth another warning."""
        if (dropped, cut) != (self.dropped_rows.get(dataset_name, {}), self.cut_rows.get(dataset_name, 0)):
            log_unfit(dataset_name, dropped, cut)
        self.dropped_rows.update({dataset_name: dict(dropped)} if dropped else {})
        self.cut_rows.update({dataset_name: cut} if cut else {})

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
    def packs(self) -> bool:
        """Whether the fast forward pass is on. Lazy, since TRL can run the model before `__init__` returns."""
        _ = self.precision
        models = (self.model, getattr(self, "ref_model", None))
        unwrapped = [self.accelerator.unwrap_model(model) for model in models if model is not None]
        for model in unwrapped:
            keep_4bit_layout(model)
            answer_on(model, self.accelerator.device)
        if not (self.args.fast_forward or is_seq2seq(self.model)):
            return False
        if self.args.torch_compile or (self.is_sharded and (is_seq2seq(self.model) or not self.accelerator.is_fsdp2)):
            obstacle = "the model is sharded or compiled"
        elif self.args.neftune_noise_alpha:
            obstacle = "NEFTune scales its noise by the length of a padded row"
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
        return {f"noise/{name}": value for name, value in self._gradient_noise.sums.items()}

    def _resume(self, state: dict[str, np.ndarray]) -> None:
        self._gradient_noise.sums = {name: state[f"noise/{name}"] for name in self._gradient_noise.sums}
