import pytest
from tiny import relative_error
from two_processes import on_two_processes, run


@pytest.mark.parametrize("method", ["DPO", "Reward"])
def test_two_processes_equal_one(tiny_neo, tmp_path, method):
    _, expected = run(method, tiny_neo, tmp_path)
    for result in on_two_processes(method, tiny_neo, tmp_path):
        assert relative_error(result["update"], expected["update"]) < 1e-4
        for key in ("weights", "loss"):
            assert result[key] == pytest.approx(expected[key], abs=1e-4)
        # The rows that pad the last batch take part in the mean loss of rows with the same labels.
        exact = [key for key in expected["metrics"] if "/loss/" not in key]
        assert [result["metrics"][key] for key in exact] == pytest.approx(
            [expected["metrics"][key] for key in exact], abs=1e-4
        )


@pytest.mark.parametrize("method", ["GRPO", "PPO"])
def test_two_processes_agree_on_the_weights_and_the_model(tiny_neo, tmp_path, method):
    first, second = on_two_processes(method, tiny_neo, tmp_path)
    assert first == second
    assert first["weights"] != pytest.approx([0.5, 0.5], abs=0.01)
