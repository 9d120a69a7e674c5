"""Nothing is lost when a run is killed, fills its disk or goes wrong."""

import json
import multiprocessing
import random

import faults
import pytest
import torch
from datasets import Dataset
from filelock import FileLock
from released import METHODS
from tiny import ADAM, build, labelled_pairs, online_trainer, share_of, trainable

from trl_cgao import Stakeholder
from trl_cgao.checkpoints import is_whole, last_whole_checkpoint
from trl_cgao.cli import main, prepare
from trl_cgao.compat.trainer import CHECKPOINTING

pytestmark = pytest.mark.slow

COMMANDS = ["sft", "dpo", "reward", "grpo", "ppo"]
SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4} | ADAM


@pytest.fixture(scope="module")
def in_a_process():
    context = multiprocessing.get_context("forkserver")

    def run(function, *arguments):
        (process := context.Process(target=function, args=arguments)).start()
        process.join()
        return process.exitcode

    return run


@pytest.fixture
def command_line(tiny_neo, tmp_path):
    Dataset.from_list(labelled_pairs(96)).to_json(tmp_path / "pairs.jsonl")
    (tmp_path / "my rewards.py").write_text(
        "def count(letter):\n    return lambda completions, **_: [text.count(letter) for text in completions]\n"
        "a, b = count('a'), count('b')\n"
    )

    def line(command, folder, **more):
        options = {"model_name_or_path": tiny_neo, "data": tmp_path / "pairs.jsonl", "output_dir": tmp_path / folder}
        options |= {"use_peft": True, "lora_r": 2, "learning_rate": 5e-3, "bf16": False, "test_fraction": 0.1}
        options |= {
            "max_steps": 8,
            "lr_scheduler_type": "constant",
            "save_steps": 2,
            "save_total_limit": 1,
            CHECKPOINTING: False,
        }
        if command in ("grpo", "ppo"):
            rewards = {name: {"function": f"{tmp_path / 'my rewards.py'}:{name}"} for name in "ab"}
            options |= {"stakeholders": json.dumps(rewards), "num_generations": 4}
            options |= (
                {"response_length": 16, "num_ppo_epochs": 2} if command == "ppo" else {"max_completion_length": 16}
            )
        return [command, *(f"--{name}={value}" for name, value in (options | more).items())]

    return line


def outcome(folder):
    record = json.loads(file.read_text()) if (file := folder / "cgao_run.json").exists() else {"history": [{}]}
    tested = {key: value for key, value in record["history"][-1].items() if key.startswith("test_cgao")}
    return (folder / "adapter_model.safetensors").read_bytes(), tested, record.get("mean_weights")


@pytest.mark.parametrize("command", COMMANDS)
def test_the_same_command_finishes_a_broken_run_with_the_same_result(command, command_line, in_a_process, tmp_path):
    assert in_a_process(main, command_line(command, "unbroken")) == 0
    argv, folder, rng = command_line(command, "broken"), tmp_path / "broken", random.Random(command)
    assert in_a_process(faults.killed, argv, str(folder), rng.randint(1, 6), rng.uniform(0, 0.01)) == -9
    assert in_a_process(faults.out_of_space, argv, "checkpoint-6/trainer_state.json") == 1
    assert (folder / "checkpoint-6/trainer_state.json").stat().st_size == 100
    assert last_whole_checkpoint(folder).endswith("checkpoint-4")
    # The rest of the training is done, and the disk fills while the model is saved.
    assert in_a_process(faults.out_of_space, argv, "broken/adapter_config.json") == 1
    assert in_a_process(main, argv) == 0
    assert outcome(folder) == outcome(tmp_path / "unbroken")
    assert in_a_process(main, argv) == 2


def test_an_unfinished_run_is_not_continued_with_other_settings(command_line, in_a_process, tmp_path, capsys):
    in_a_process(faults.out_of_space, command_line("dpo", "out"), "checkpoint-4/trainer_state.json")
    with pytest.raises(SystemExit):
        main(command_line("dpo", "out", learning_rate=1))
    assert f"--resume_from_checkpoint {tmp_path / 'out/checkpoint-2'}" in capsys.readouterr().err
    with FileLock(tmp_path / "out/_cgao.lock"), pytest.raises(SystemExit, match="Another run is writing"):
        main(command_line("dpo", "out"))


def test_resuming_another_run_does_not_overwrite_a_finished_one(command_line, tmp_path, capsys):
    for folder in ("first", "second"):
        main(command_line("dpo", folder, max_steps=2))
    with pytest.raises(SystemExit):
        main(command_line("dpo", "second", resume_from_checkpoint=tmp_path / "first/checkpoint-2"))
    assert "already holds a trained model" in capsys.readouterr().err


def test_a_command_that_resumes_by_name_can_itself_be_repeated(command_line, in_a_process, tmp_path):
    main(command_line("dpo", "out", max_steps=4, save_total_limit=9))
    start, kept = tmp_path / "out/checkpoint-2", (tmp_path / "out/checkpoint-4/adapter_model.safetensors").read_bytes()
    # Rounding depends on the number of threads, so the runs that are compared all get a fresh process.
    assert in_a_process(main, command_line("dpo", "unbroken", resume_from_checkpoint=start)) == 0
    argv = command_line("dpo", "out", resume_from_checkpoint=start)
    assert in_a_process(faults.out_of_space, argv, "checkpoint-6/trainer_state.json") == 1
    assert not start.exists()
    assert in_a_process(main, argv) == 0
    assert outcome(tmp_path / "out") == outcome(tmp_path / "unbroken")
    assert [file.read_bytes() for file in tmp_path.glob("out/_superseded-*/checkpoint-4/adapter_model.*")] == [kept]


def test_a_run_that_stopped_early_stays_stopped(command_line, in_a_process, tmp_path):
    options = {"eval_strategy": "steps", "eval_steps": 1, "early_stopping_patience": 1, "early_stopping_threshold": 1e9}
    options |= {"metric_for_best_model": "num_tokens", "save_total_limit": 9}
    in_a_process(faults.out_of_space, argv := command_line("dpo", "out", **options), "out/adapter_config.json")
    main(argv)
    assert json.loads((tmp_path / "out/cgao_run.json").read_text())["step"] == 2


def test_a_run_that_finished_while_another_was_starting_is_kept(command_line):
    late = prepare("dpo", command_line("dpo", "out", max_steps=1)[1:])
    main(command_line("dpo", "out", max_steps=2))
    with pytest.raises(SystemExit, match="Another run wrote"):
        late()


def test_a_changed_reward_file_makes_another_command(command_line, in_a_process, tmp_path, capsys):
    in_a_process(faults.out_of_space, argv := command_line("grpo", "out"), "checkpoint-4/trainer_state.json")
    (tmp_path / "my rewards.py").write_text((tmp_path / "my rewards.py").read_text().replace("'b'", "'c'"))
    with pytest.raises(SystemExit):
        main(argv)
    assert "would not repeat exactly" in capsys.readouterr().err


def trainer_for(method, model, folder, names="abc", **options):
    claims = [Stakeholder(name, {"a": 1, "b": 2, "c": 3}.get(name, 1)) for name in names]
    if method in ("DPO", "Reward"):
        return build(method, model, labelled_pairs(32), folder, stakeholders=claims, **SAVING | options)
    letters = {"a": "abcdefgh", "b": "ijklmnop"}
    rewarded = [
        Stakeholder(s.name, s.entitlement, share_of(letters.get(s.name, "qrstuvw")), cost=s.name == "b") for s in claims
    ]
    epochs = {"num_ppo_epochs": 2} if method == "PPO" else {}
    return online_trainer(method, model, folder, stakeholders=rewarded, **SAVING | epochs | options)


@pytest.mark.parametrize("method", METHODS)
def test_the_same_stakeholders_resume_in_any_order_and_others_are_refused(tiny_neo, tmp_path, method):
    (unbroken := trainer_for(method, tiny_neo, tmp_path)).train()
    (tmp_path / "checkpoint-4/trainer_state.json").write_text('{"global_st')
    (resumed := trainer_for(method, tiny_neo, tmp_path, "cab")).train(True)
    assert torch.equal(trainable(resumed.model), trainable(unbroken.model))
    assert resumed.model.config.id2label == unbroken.model.config.id2label
    assert resumed.record()["entitlements"] == unbroken.record()["entitlements"]
    if method in ("GRPO", "PPO"):
        with pytest.raises(ValueError, match=r"for \['a', 'b', 'c'\], not for \['a', 'b', 'd'\]"):
            trainer_for(method, tiny_neo, tmp_path, "abd").train(True)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("spoilt", ["loss", "gradient"])
def test_what_is_not_finite_stops_the_run_and_leaves_the_last_good_checkpoint(tiny_neo, tmp_path, method, spoilt):
    trainer = trainer_for(method, tiny_neo, tmp_path, save_total_limit=1)
    compute_loss, weight = trainer.compute_loss, next(p for p in trainer.model.parameters() if p.requires_grad)

    def spoil(value):
        return value * torch.nan if trainer.state.global_step == 3 else value

    if spoilt == "loss":
        trainer.compute_loss = lambda *args, **kwargs: spoil(compute_loss(*args, **kwargs))
    else:
        weight.register_hook(spoil)
    with pytest.raises(FloatingPointError, match=f"The {spoilt} is not finite after step 3"):
        trainer.train()
    assert is_whole(tmp_path / "checkpoint-2")


@pytest.mark.parametrize("method", ["GRPO", "PPO"])
def test_a_reward_that_raises_stops_the_run_with_its_own_error(tiny_neo, tmp_path, method):
    def flaky(completions, trainer_state, **_):
        if trainer_state.global_step >= 2:
            raise ConnectionError("the judge is down")
        return list(map(len, completions))

    options = SAVING | ({"num_ppo_epochs": 2} if method == "PPO" else {})
    with pytest.raises(ConnectionError, match="the judge is down"):
        online_trainer(method, tiny_neo, tmp_path, [flaky], **options).train()
    assert last_whole_checkpoint(tmp_path).endswith("checkpoint-2")


def test_no_token_reaches_a_file_of_ours_and_none_is_a_pickle(command_line, tmp_path):
    secrets = {"hub_token": "hf_secret1", "model_init_kwargs": json.dumps({"token": "hf_secret2"})}
    main(command_line("ppo", "out", max_steps=2, **secrets))
    files = [file for file in (tmp_path / "out").rglob("*") if file.is_file()]
    assert {file.suffix for file in files if "cgao" in file.name} <= {".json", ".safetensors", ".html", ".lock"}
    assert [file.name for file in files if b"hf_secret" in file.read_bytes()] == []


@pytest.mark.parametrize("role", ["model_name_or_path", "reward_model"])
def test_code_that_comes_with_a_model_does_not_run(command_line, tmp_path, role, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda _: "y")
    (model := tmp_path / "model").mkdir()
    classes = {f"Auto{kind}": "own.Own" for kind in ("Config", "ModelForCausalLM", "ModelForSequenceClassification")}
    (model / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(SystemExit):
        main(command_line("grpo", "out", **{role: model}, **({"stakeholders": "[model]"} if "reward" in role else {})))
    assert not (tmp_path / "ran").exists()
