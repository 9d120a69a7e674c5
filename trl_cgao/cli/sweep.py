"""`trl-cgao sweep` trains under several sets of entitlements, to trace the Pareto frontier."""

import gc
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from ..checkpoints import last_whole_checkpoint
from ..checks import check_choice, check_range, import_extra
from ..evaluation.pareto import analyse, entitlements_to_try
from ..records import REPORT_FILE, RUN_FILE, SWEEP_FILE, Record, read_record, run_of, write_record
from ..report import write_sweep_page
from ..report.history import held_out_logs
from . import SWEEP_METHODS, Job
from .display import print_table
from .options import parse_options
from .output_folder import locked
from .training import Training, option_classes

_HOW_TO_RESUME = "Run the same command again to continue the sweep."


@dataclass
class SweepOptions:
    """What a sweep adds to the options of its method. `help.toml` explains it."""

    points: int | None = None


def prepare(argv: list[str]) -> Job:
    check_choice("method", method := "".join(argv[:1]), SWEEP_METHODS)
    sweep, *options = parse_options(f"sweep {method}", argv[1:], SweepOptions, *option_classes(method))
    import_extra("moocore", "pareto")
    return _Sweep(method, Training(method, *options), sweep.points).run


class _Sweep:
    """Trains one run for each set of entitlements.

    Each run has a folder of its own, so the same command skips the finished runs and resumes the next.
    """

    def __init__(self, method: str, training: Training, points: int | None) -> None:
        self._training, self._folder = training, Path(training.args.output_dir)
        self._names = [stakeholder.name for stakeholder in training.stakeholders if stakeholder.entitlement]
        points = 2 * len(self._names) + 1 if points is None else points
        check_range("points", points, lowest=1)
        if "test" not in training.splits:
            raise ValueError("A sweep needs a test split. Raise `test_fraction`.")
        training.check_all_are_tested(self._names)
        settings = training.settings()
        if (file := self._folder / SWEEP_FILE).exists():
            earlier = read_record(file)
            if earlier["settings"] != settings:
                raise ValueError(f"{self._folder} holds a sweep with other options or data. Choose another folder.")
            points = max(points, len(earlier["runs"]))
        elif any(self._folder.glob("run-*")) or (self._folder / RUN_FILE).exists():
            raise ValueError(f"{self._folder} already holds other runs. Choose another `--output_dir`.")
        self._points = entitlements_to_try([stakeholder.entitlement for stakeholder in training.stakeholders], points)
        self._header = {"method": method, "points": points, "settings": settings}

    def run(self) -> None:
        args, file = self._training.args, self._folder / SWEEP_FILE
        state, runs = args.distributed_state, []
        with locked(self._folder, lambda: _HOW_TO_RESUME) if args.should_save else nullcontext():
            # The settings are saved first, so that a sweep that is interrupted in its first run is recognised.
            if state.is_main_process and not file.exists():
                write_record(self._header | {"runs": []}, file)
            for number, point in enumerate(self._points.tolist(), start=1):
                state.print(f"Run {number} of {len(self._points)}", flush=True)
                runs.append(self._result_of(self._folder / f"run-{number}", point))
                if state.is_main_process:
                    sweep = write_record(self._header | analyse(self._names, runs), file)
                    write_sweep_page(sweep, self._folder / REPORT_FILE)
        if state.is_main_process:
            self._print(sweep)
        state.destroy_process_group()

    def _result_of(self, folder: Path, entitlements: list[float]) -> Record:
        """Return the weights and test gains of the run in `folder`, after training it if it is not finished."""
        training = self._training
        if not ((run := run_of(folder)) and _test_metrics(run)):
            stakeholders = [replace(s, entitlement=w) for s, w in zip(training.stakeholders, entitlements, strict=True)]
            training.run(training.trainer(stakeholders, str(folder), last_whole_checkpoint(folder)))
            training.args.distributed_state.wait_for_everyone()
            # A trainer and its model refer to each other, so only the garbage collector frees them.
            gc.collect()
            run = read_record(folder / RUN_FILE)
        metrics = _test_metrics(run)
        return {
            "folder": folder.name,
            "entitlements": run["entitlements"],
            "weights": run["mean_weights"],
            "gains": {name: metrics[f"gain/{name}"] for name in self._names},
            "errors": {name: metrics.get(f"gain_error/{name}") for name in self._names},
        }

    def _print(self, sweep: Record) -> None:
        rows = [
            [
                run["folder"],
                " : ".join(f"{run['entitlements'][name]:.2f}" for name in self._names),
                " ".join(f"{run['gains'][name]:+.3f}" for name in self._names),
                "yes" * run["on_frontier"],
            ]
            for run in sweep["runs"]
        ]
        norms = "".join(f" Sensitivity of the {kind}: {own['norm']:.3g}." for kind, own in sweep["sensitivity"].items())
        caption = f"In the order {', '.join(self._names)}. Hypervolume: {sweep['hypervolume']:.3g}.{norms}"
        print_table(["run", "entitlements", "gains", "frontier"], rows, caption)
        print(f"The report is {self._folder / REPORT_FILE}.")


def _test_metrics(run: Record) -> dict[str, float]:
    """Return the test metrics of a run's last step. An unfinished run has none."""
    return held_out_logs(run, test=True).get(run["step"], {})
