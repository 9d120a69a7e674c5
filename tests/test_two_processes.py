from importlib.util import find_spec

import pytest
from tiny import relative_error
from two_processes import ON_PAIRS, ONLINE, SETUPS, on_two_processes, run

STRATEGIES = {"ddp": "MULTI_CPU", "fsdp2": "FSDP", "zero2": "DEEPSPEED", "zero3": "DEEPSPEED"}


@pytest.fixture(scope="module", params=SETUPS)
def ranks(request, tiny_neo, tmp_path_factory):
    if request.param.startswith("zero") and not find_spec("deepspeed"):
        pytest.skip("needs deepspeed")
    return request.param, on_two_processes(request.param, tiny_neo, tmp_path_factory.mktemp("ranks"))


def check_agree_and_resume(setup, first, second):
    assert isinstance(first, dict), first
    assert (first["processes"], first["strategy"]) == (2, STRATEGIES[setup])
    assert first == second
    assert relative_error(first["resumed"]["adapter"], first["adapter"]) < 1e-5
    assert first["resumed"]["weights"] == pytest.approx(first["weights"], abs=1e-5)


@pytest.mark.parametrize("method", ON_PAIRS)
def test_two_processes_equal_one(ranks, tiny_neo, tmp_path, method):
    (setup, (first, second)), expected = ranks, run(method, tiny_neo, tmp_path)
    if (setup, method) == ("zero3", "Reward"):
        assert "Use stage 2 or FSDP2" in first[method]
        return
    check_agree_and_resume(setup, result := first[method], second[method])
    assert relative_error(result["adapter"], expected["adapter"]) < 1e-4
    for key in ("weights", "loss"):
        assert result[key] == pytest.approx(expected[key], abs=1e-4)
    if method == "DPO":
        assert relative_error(result["agreement"], expected["agreement"]) < 1e-3
    # The rows that pad the last batch take part in the mean loss of rows with the same labels.
    exact = [key for key in expected["metrics"] if "/loss/" not in key]
    assert [result["metrics"][key] for key in exact] == pytest.approx(
        [expected["metrics"][key] for key in exact], abs=1e-4
    )


@pytest.mark.parametrize("method", ONLINE)
def test_online_trainers_agree_or_refuse_sharded_weights(ranks, method):
    setup, (first, second) = ranks
    if setup in ("fsdp2", "zero3"):
        assert "PPO and GRPO need whole weights" in first[method]
    else:
        check_agree_and_resume(setup, first[method], second[method])
        assert first[method]["weights"] != pytest.approx([0.5, 0.5], abs=0.01)
