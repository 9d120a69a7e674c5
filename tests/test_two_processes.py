import math
from functools import cache
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from accelerate.state import AcceleratorState
from scenarios import ONLINE, check_close, check_equal, check_resumed, run, trainer_for
from two_processes import CASES, TUNINGS, on_two_processes, save_models

pytestmark = pytest.mark.slow

STRATEGIES = {"ddp": "MULTI_CPU", "fsdp2": "FSDP", "zero2": "DEEPSPEED", "zero3": "DEEPSPEED"}


def refusal_of(case):
    if case.method == "PPO" and case.setup in ("fsdp2", "zero3"):
        return "PPO's critic needs whole weights"
    return "Use stage 2 or FSDP2" if (case.setup, case.method) == ("zero3", "Reward") else None


def for_cases(is_wanted):
    return pytest.mark.parametrize("case", [case for case in CASES if is_wanted(case)], ids=str)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return save_models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def results_of(models, tmp_path_factory):
    return cache(lambda setup: on_two_processes(setup, models, tmp_path_factory.mktemp(setup)))


@pytest.fixture
def ranks(case, results_of):
    if case.setup.startswith("zero") and not find_spec("deepspeed"):
        pytest.skip("needs deepspeed")
    return [results[str(case)] for results in results_of(case.setup)]


@pytest.fixture(scope="module")
def in_one_process(models, tmp_path_factory):
    """In float32, with the batch of both processes."""

    @cache
    def result(method, model, tuning):
        return run(method, str(models / model), tmp_path_factory.mktemp("one"), **TUNINGS[tuning])

    return lambda case: result(case.method, case.model, case.tuning)


def check_agree_and_resume(case, first, second):
    assert isinstance(first, dict), first
    assert (first["processes"], first["strategy"]) == (2, STRATEGIES[case.setup])
    assert first["precision"] == ("no" if case.precision == "float32" else "bf16")
    assert first["fast"] == (case.setup != "zero3" and case.tuning != "plain")
    assert first == second
    assert case.tuning != "corrected" or first["correction"] == "moved"
    if case.resumes:
        check_resumed(first)


@for_cases(lambda case: case.method not in ONLINE and not refusal_of(case))
def test_two_processes_equal_one(case, ranks, in_one_process):
    check_agree_and_resume(case, *ranks)
    result, expected = ranks[0], in_one_process(case)
    if case.precision == "float32":
        check_equal(result, expected, tolerance=1e-4)
    else:
        # DeepSpeed saves its weights in 16 bits, whose rounding hides a small change to large ones.
        check_close(result, expected, with_update=not (case.setup.startswith("zero") and case.tuning == "full"))
    # The policy and its reference round alike.
    assert result["loss"][0] == pytest.approx(math.log(2), abs=1e-5)


@for_cases(lambda case: case.method in ONLINE and not refusal_of(case))
def test_the_processes_of_an_online_trainer_agree(case, ranks):
    check_agree_and_resume(case, *ranks)
    assert ranks[0]["weights"] != pytest.approx([0.5, 0.5], abs=1e-5)


@for_cases(lambda case: case.method == "GRPO" and case.setup != "ddp" and case.precision == "float32")
def test_grpo_with_sharded_weights_equals_ddp(case, ranks, results_of):
    check_equal(ranks[0], results_of("ddp")[0][str(case._replace(setup="ddp"))], tolerance=1e-3)


@for_cases(refusal_of)
def test_sharded_weights_are_refused_where_they_cannot_work(case, ranks):
    assert all(refusal_of(case) in error for error in ranks)


def test_deepspeed_rounds_no_label_and_no_reference(tiny_neo, tmp_path, monkeypatch):
    trainer = trainer_for("DPO", tiny_neo, tmp_path, precompute_ref_log_probs=True)
    batch = next(iter(trainer.get_train_dataloader())) | {"margin": torch.tensor([0.3])}
    in_bfloat16 = SimpleNamespace(hf_ds_config=SimpleNamespace(dtype=lambda: torch.bfloat16))
    monkeypatch.setattr(trainer, "is_deepspeed_enabled", True)
    monkeypatch.setattr(AcceleratorState, "deepspeed_plugin", in_bfloat16)
    torch.testing.assert_close(trainer._prepare_inputs(batch), batch, rtol=0, atol=0, equal_nan=True)
