import json
import sys

import numpy as np
import pytest
from datasets import Dataset
from numpy.testing import assert_allclose
from tiny import tastes

from trl_cgao import CGAODPOTrainer
from trl_cgao.cli import main
from trl_cgao.evaluation.pareto import analyse, entitlements_to_try


def runs_with(entitlements, gains):
    return [
        {key: dict(zip("ab", row, strict=True)) for key, row in {"entitlements": w, "weights": w, "gains": u}.items()}
        for w, u in zip(entitlements, gains, strict=True)
    ]


def test_the_frontier_and_its_hypervolume():
    gains = [(3, 1), (2, 2), (1, 1), (-1, 5)]
    sweep = analyse(["a", "b"], runs_with(entitlements_to_try([1, 1], 4), gains))
    assert [run["on_frontier"] for run in sweep["runs"]] == [True, True, False, True]
    assert sweep["hypervolume"] == 3 * 1 + 2 * 1


def test_sensitivities_are_the_slopes_along_the_simplex():
    claims = entitlements_to_try([1, 2], 5)
    sensitivity = analyse(["a", "b"], runs_with(claims, claims * [4, 0] + 7))["sensitivity"]
    assert_allclose(sensitivity["gains"]["jacobian"], [[2, -2], [0, 0]], atol=1e-9)
    assert sensitivity["weights"]["norm"] == pytest.approx(1)


def test_more_points_only_add_new_ones_and_a_monitored_stakeholder_stays_so():
    points = entitlements_to_try([1, 0, 2, 1], 20)
    assert_allclose(points[:9], entitlements_to_try([1, 0, 2, 1], 9))
    assert_allclose(points[0], [0.25, 0, 0.5, 0.25])
    assert len(np.unique(points.round(6), axis=0)) == 20
    assert not points[:, 1].any()


@pytest.fixture
def command(tiny_neo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labelled = ({"preferences": {name: row["preferences"][name] for name in ("a", "dissenter")}} for row in tastes(300))
    rows = [
        row | labels | {"prompt": f"{i}:"} for i, (row, labels) in enumerate(zip(tastes(300), labelled, strict=True))
    ]
    Dataset.from_list(rows).to_json("pairs.jsonl")
    options = f"--model_name_or_path={tiny_neo} --data=pairs.jsonl --use_peft --lora_target_modules=all-linear"
    options += " --learning_rate=5e-3 --max_steps=12 --save_steps=4 --test_fraction=0.2 --bf16=false --points=3"
    return ["sweep", "dpo", *options.split()]


@pytest.mark.slow
def test_an_interrupted_sweep_resumes_to_the_same_frontier(command, tmp_path, monkeypatch, capsys):
    main([*command, "--output_dir=whole"])
    steps, training_step = [], CGAODPOTrainer.training_step

    def fail_once(trainer, *args):
        steps.append(trainer.state.global_step)
        if len(steps) == 12 + 6:
            raise KeyboardInterrupt
        return training_step(trainer, *args)

    monkeypatch.setattr(CGAODPOTrainer, "training_step", fail_once)
    with pytest.raises(SystemExit, match="130"):
        main([*command, "--output_dir=broken"])
    assert "Run the same command again to continue the sweep" in capsys.readouterr().err
    main([*command, "--output_dir=broken"])
    assert steps[18:] == [*range(4, 12), *range(12)]
    whole, broken = (json.loads((tmp_path / name / "cgao_sweep.json").read_text()) for name in ("whole", "broken"))
    assert [run["gains"] for run in broken["runs"]] == [pytest.approx(run["gains"], abs=1e-6) for run in whole["runs"]]
    equal, for_a, for_dissenter = (run["gains"]["a"] for run in whole["runs"])
    assert for_a > equal > for_dissenter
    assert "hypervolume" in (tmp_path / "whole" / "cgao_report.html").read_text()

    with pytest.raises(SystemExit):
        main([*command, "--output_dir=whole", "--beta=0.3"])
    assert "a sweep with other options" in capsys.readouterr().err


def test_a_missing_moocore_gives_the_install_command(command, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "moocore", None)
    with pytest.raises(SystemExit):
        main(command)
    assert 'pip install "trl_cgao[pareto]"' in capsys.readouterr().err
