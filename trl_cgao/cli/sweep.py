"""`trl-cgao sweep`"""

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


@dataclass
class SweepOptions:
    """`help.toml` explains each option."""

    points: int | None = None


def prepare(argv: list[str]) -> Job:
    check_choice("method", method := "".join(argv[:1]), SWEEP_METHODS)
    sweep, *options = parse_options(f"sweep {method}", argv[1:], SweepOptions, *option_classes(method))
    import_extra("moocore", "pareto")
    training = Training(method, *options)
    entitled = sum(stakeholder.entitlement > 0 for stakeholder in training.stakeholders)
    points = 2 * entitled + 1 if sweep.points is None else sweep.points
    check_range("points", points, lowest=1)
    return _Sweep(method, training, points)


class _Sweep:
    """Each point trains in a folder of its own, so the same command skips the finished ones and resumes the next."""

    def __init__(self, method: str, training: Training, points: int) -> None:
        self._training, self._folder = training, Path(training.args.output_dir)
        earlier = read_record(file) if (file := self._folder / SWEEP_FILE).exists() else None
        points = max(points, len(earlier["runs"])) if earlier else points
        self._points = entitlements_to_try([stakeholder.entitlement for stakeholder in training.stakeholders], points)
        self._names = [stakeholder.name for stakeholder in training.stakeholders if stakeholder.entitlement]
        if "test" not in training.splits:
            raise ValueError("A sweep needs a test split. Raise `test_fraction`.")
        training.check_all_are_tested(self._names)
        self._header = {"method": method, "points": points, "settings": training.settings()}
        if earlier:
            if earlier["settings"] != self._header["settings"]:
                raise ValueError(f"{self._folder} holds a sweep with other options or data. Choose another folder.")
        elif any(self._folder.glob("run-*")) or (self._folder / RUN_FILE).exists():
            raise ValueError(f"{self._folder} already holds other runs. Choose another `--output_dir`.")

    def __call__(self) -> None:
        with locked(self._folder) if self._training.args.should_save else nullcontext():
            try:
                self._run_all()
            except KeyboardInterrupt as interrupt:
                interrupt.add_note("Run the same command again to continue the sweep.")
                raise

    def _run_all(self) -> None:
        state, file = self._training.args.distributed_state, self._folder / SWEEP_FILE
        if state.is_main_process and not file.exists():
            write_record(self._header | {"runs": []}, file)
        runs = []
        for number, point in enumerate(self._points.tolist(), start=1):
            state.print(f"Run {number} of {len(self._points)}", flush=True)
            runs.append(self._run(self._folder / f"run-{number}", point))
            if state.is_main_process:
                sweep = write_record(self._header | analyse(self._names, runs), file)
                write_sweep_page(sweep, self._folder / REPORT_FILE)
        if state.is_main_process:
            self._print(sweep)
        state.destroy_process_group()

    def _run(self, folder: Path, entitlements: list[float]) -> Record:
        training = self._training
        if not _test_metrics(folder):
            stakeholders = [replace(s, entitlement=w) for s, w in zip(training.stakeholders, entitlements, strict=True)]
            training.run(training.trainer(stakeholders, str(folder), last_whole_checkpoint(folder)))
            training.args.distributed_state.wait_for_everyone()
            # A trainer and its model refer to each other.
            gc.collect()
        run, metrics = read_record(folder / RUN_FILE), _test_metrics(folder)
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


def _test_metrics(folder: Path) -> dict[str, float]:
    """Empty until the run in `folder` is finished."""
    run = run_of(folder)
    return held_out_logs(run, test=True).get(run["step"], {}) if run else {}
