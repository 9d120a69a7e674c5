"""Runs never mix, and records never lie."""

import json
import signal
import subprocess
import sys

import pytest
import torch
from datasets import Dataset
from safetensors.numpy import load_file
from tiny import (
    ADAM,
    any_trainer,
    build,
    labelled_pairs,
    logged,
    lora,
    online_trainer,
    save_tiny_model,
    share_of,
    trainable,
)
from transformers import TrainerCallback

from trl_cgao import evaluate
from trl_cgao.checkpoints import last_whole_checkpoint
from trl_cgao.cli import main
from trl_cgao.data.splits import prompt_lot

METHODS = ["DPO", "Reward", "GRPO", "PPO"]
SAVING = {"save_strategy": "steps", "save_steps": 1}
ROWS = [row | {"prompt": f"confidential {i}"} for i, row in enumerate(labelled_pairs(100))]


@pytest.fixture
def command(tiny_neo, tmp_path):
    Dataset.from_list(ROWS).to_json(tmp_path / "pairs.jsonl")
    (tmp_path / "rewards.py").write_text("def length(completions, **_):\n    return list(map(len, completions))\n")

    def line(name="dpo", **more):
        options = {"model_name_or_path": tiny_neo, "data": tmp_path / "pairs.jsonl", "output_dir": tmp_path / "out"}
        options |= {"use_peft": True, "bf16": False, "max_steps": 2, "save_steps": 1, "test_fraction": 0.2}
        if name == "grpo":
            rewards = {"long": {"function": f"{tmp_path / 'rewards.py'}:length"}}
            options |= {"stakeholders": json.dumps(rewards), "max_completion_length": 4}
        return [name, *(f"--{key}={value}" for key, value in (options | more).items())]

    return line


def record_in(folder):
    return json.loads((folder / "cgao_run.json").read_text())


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_a_readme_that_a_person_wrote_or_edited_is_left_alone(command, tmp_path, name):
    (tmp_path / "notes").mkdir()
    (notes := tmp_path / "notes/README.md").write_bytes(b"my notes \xff")
    main(command(name, output_dir=notes.parent))
    assert notes.read_bytes() == b"my notes \xff"

    main(command(name))
    card = tmp_path / "out/README.md"
    assert "library_name: peft" in card.read_text()
    card.write_text(edited := card.read_text().replace("Model Card", "Our model"))
    main(command(name, max_steps=3, resume_from_checkpoint=True))
    assert card.read_text() == edited


def test_a_command_does_not_write_over_a_users_config(command, tmp_path, capsys):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/config.json").write_text("{}")
    with pytest.raises(SystemExit):
        main(command(use_peft=False))
    assert "would write over" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"stakeholders": "{a: 5, b: 1, c: 1}"}, "entitlements"),
        ({"test_fraction": 0.5}, "train_dataset"),
        ({"learning_rate": 0.1}, "learning_rate"),
        ({"max_steps": 1}, "max_steps"),
        ({"max_steps": 4, "weight_decay": 0.1}, "`weight_decay` cannot change"),
        ({"max_steps": 4, "lora_alpha": 1}, "`lora_alpha` at 32, not 1"),
        ({"max_steps": 4, "use_peft": False}, "holds an adapter"),
    ],
    ids=str,
)
def test_a_change_that_resuming_would_ignore_is_refused(command, tmp_path, capsys, change, named):
    main(command())
    before = contents(tmp_path / "out")
    with pytest.raises(SystemExit, match="2"):
        main(command(resume_from_checkpoint=True, **change))
    assert named in capsys.readouterr().err
    assert contents(tmp_path / "out") == before


@pytest.mark.parametrize("method", METHODS)
def test_resuming_applies_a_new_learning_rate_and_saving_interval(tiny_neo, tmp_path, method):
    any_trainer(method, tiny_neo, tmp_path, **SAVING).train()
    assert any_trainer(method, tiny_neo, tmp_path, **SAVING).train(True).global_step == 2
    with pytest.raises(ValueError, match="change of learning_rate would have no effect"):
        any_trainer(method, tiny_neo, tmp_path, learning_rate=1e-5, **SAVING).train(True)
    options = SAVING | {"learning_rate": 1e-5, "max_steps": 4, "save_steps": 2, "lr_scheduler_type": "linear"}
    (resumed := any_trainer(method, tiny_neo, tmp_path, **options)).train(True)
    assert logged(resumed, "learning_rate") == pytest.approx([5e-3, 5e-3, 1e-5 / 2, 1e-5 / 4])
    assert not (tmp_path / "checkpoint-3").exists()


def test_a_new_run_in_python_does_not_mix_with_the_old_one_in_its_folder(tiny_neo, tmp_path):
    (old := any_trainer("DPO", tiny_neo, tmp_path, peft=lora(init_lora_weights="pissa"), max_steps=4, **SAVING)).train()
    old.save_model()
    weights = (tmp_path / "checkpoint-4/adapter_model.safetensors").read_bytes()
    (new := any_trainer("DPO", tiny_neo, tmp_path, **SAVING)).train()
    assert last_whole_checkpoint(tmp_path).endswith("checkpoint-2")
    assert [file.read_bytes() for file in tmp_path.glob("_superseded-*/checkpoint-4/adapter_model.*")] == [weights]
    # The old model is still there, and so is its own record.
    assert record_in(tmp_path)["step"] == 4
    new.save_model()
    assert record_in(tmp_path)["step"] == 2
    held_out = Dataset.from_list(ROWS[:4])
    assert evaluate(tmp_path, held_out, max_prompts=0)["models"][0]["reference"] == tiny_neo
    any_trainer("DPO", tiny_neo, tmp_path, peft=False).save_model()
    assert not (tmp_path / "adapter_config.json").exists()


@pytest.mark.parametrize("how", ["resumed", "as a later stage"])
def test_a_larger_test_split_holds_no_prompt_that_was_trained_on(command, tmp_path, how):
    main(command())
    later = (
        {"resume_from_checkpoint": True, "max_steps": 4}
        if how == "resumed"
        else {"model_name_or_path": tmp_path / "out", "output_dir": tmp_path / "later"}
    )
    main(command(test_fraction=0.6, **later))
    tested = record_in(later.get("output_dir", tmp_path / "out"))["history"][-1]
    assert tested["test_cgao/prompts/a"] == sum(prompt_lot(row, 0) < 0.2 for row in ROWS)


@pytest.mark.parametrize("method", ["DPO", "GRPO"])
@pytest.mark.parametrize("streamed", [False, True])
def test_evaluate_leaves_out_all_that_an_adapter_saw_in_python(tiny_neo, tmp_path, method, streamed):
    def train(rows, steps, resume=None):
        data = Dataset.from_list(rows)
        options = SAVING | {"max_steps": steps, "ignore_data_skip": True, "per_device_train_batch_size": 16}
        if method == "GRPO":
            options |= {
                "trainer_options": {"reward_funcs": share_of("a")},
                "num_generations": 2,
                "max_completion_length": 2,
                "per_device_train_batch_size": 32,
            }
        names = list("abc") if method == "DPO" else None
        trainer = build(
            method,
            tiny_neo,
            data.to_iterable_dataset() if streamed else data,
            tmp_path / "run",
            stakeholders=names,
            **options,
        )
        trainer.train(resume)
        return trainer

    train(ROWS[:16], 1)
    train(ROWS[16:32], 2, resume=True).save_model(tmp_path / "elsewhere")
    for folder, unseen in (("run/checkpoint-1", 24), ("run/checkpoint-2", 8), ("elsewhere", 8)):
        (result,) = evaluate(tmp_path / folder, Dataset.from_list(ROWS[:40]), max_prompts=0)["models"]
        assert result["pairs"]["prompts"] == unseen
    with pytest.raises(ValueError, match="no held-out prompt"):
        evaluate(tmp_path / "elsewhere", Dataset.from_list(ROWS[:32]))


@pytest.mark.parametrize("name", ["dpo", "grpo"])
@pytest.mark.parametrize("save_samples", [False, True])
def test_no_text_of_the_users_lies_beside_the_model_unless_asked_for(command, tmp_path, name, save_samples):
    main(command(name, **({"save_samples": True} if save_samples else {})))
    assert any(b"confidential" in data for data in contents(tmp_path / "out").values()) == save_samples


@pytest.mark.parametrize("method", ["DPO", "Reward"])
def test_an_attempt_that_ran_out_of_memory_leaves_no_trace(tiny_neo, tmp_path, method):
    options = {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 4}
    retried = any_trainer(method, tiny_neo, tmp_path, auto_find_batch_size=True, **options)
    calls, compute_loss = [], retried.compute_loss

    def runs_out_once(*args, **kwargs):
        calls.append(1)
        if len(calls) == 2:
            raise RuntimeError("CUDA out of memory.")
        return compute_loss(*args, **kwargs)

    retried.compute_loss = runs_out_once
    retried.train()
    smaller = options | {"per_device_train_batch_size": retried.state.train_batch_size}
    (direct := any_trainer(method, tiny_neo, tmp_path, **smaller)).train()
    assert retried.state.train_batch_size < 4
    torch.testing.assert_close(trainable(retried.model), trainable(direct.model))
    for name, value in direct.saved_state.arrays().items():
        assert name.startswith("known_pairs") or retried.saved_state.arrays()[name] == pytest.approx(value, abs=1e-5)
    assert retried.state.log_history[0] == pytest.approx(direct.state.log_history[0], abs=1e-5)


@pytest.mark.parametrize("peft", [True, False])
def test_the_best_model_comes_back_with_its_critic(tiny_neo, tmp_path, peft):
    options = SAVING | ADAM | {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    # The fewest tokens have been seen at the first evaluation.
    options |= {"metric_for_best_model": "num_tokens", "greater_is_better": False, "num_ppo_epochs": 1, "peft": peft}
    held_out = {"eval_dataset": Dataset.from_dict({"prompt": ["x", "y"]})}
    trainer = online_trainer("PPO", tiny_neo, tmp_path, [share_of("abcdefgh")], trainer_options=held_out, **options)
    trainer.train()
    best, last = (
        load_file(tmp_path / f"checkpoint-{step}/cgao_state.safetensors")["value_heads/weight"] for step in (1, 2)
    )
    assert (best != last).any()
    assert (trainer.critic.heads.weight.detach().numpy() == best).all()


@pytest.mark.slow
def test_ctrl_c_says_how_to_resume(command, tmp_path):
    argv = command(max_steps=300, logging_steps=1)
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    # A test run in the background hands on an ignored SIGINT.
    options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen([sys.executable, "-u", "-m", "trl_cgao", *argv], **options) as process:
        next(line for line in process.stdout if "step 3: loss" in line)
        process.send_signal(signal.SIGINT)
        printed = process.stdout.read()
    assert process.returncode == 130
    assert f"Run the same command again to continue from {last_whole_checkpoint(tmp_path / 'out')}." in printed
    assert "Traceback" not in printed


def test_control_characters_in_a_record_do_not_reach_the_terminal(command, tmp_path, capsys):
    main(command())
    file = tmp_path / "out/cgao_run.json"
    file.write_text(json.dumps(record_in(file.parent) | {"null_players": ["a\x1b[2J\x9b\r"]}))
    capsys.readouterr()
    main(["report", str(file.parent)])
    assert "of a\\x1b[2J\\x9b\\r, which may be random" in capsys.readouterr().out


@pytest.mark.parametrize("peft", [True, False])
def test_resuming_refuses_another_base_model_but_not_a_moved_one(tiny_neo, tmp_path, peft):
    any_trainer("DPO", tiny_neo, tmp_path / "run", peft=peft, **SAVING).train()
    moved = save_tiny_model(tmp_path / "moved", "gpt_neo")
    options = SAVING | {"peft": peft, "max_steps": 3}
    other = save_tiny_model(tmp_path / "other", "gpt_neo", initializer_range=0.02)
    with pytest.raises(ValueError, match="trained from another model"):
        any_trainer("DPO", other, tmp_path / "run", **options).train(True)
    resumed = any_trainer("DPO", moved, tmp_path / "run", model_init_kwargs={"dtype": "bfloat16"}, **options)
    assert resumed.train(True).global_step == 3


@pytest.mark.parametrize("change", [{"offset": 1000}, {"length": 64}], ids=str)
@pytest.mark.slow
def test_a_resumed_run_compares_with_the_reference_under_its_own_reward_and_sampling(tiny_neo, tmp_path, change):
    def train(steps, offset=0, length=8):
        def size(completion_ids, **_):
            return [offset + sum(ids) / 1000 for ids in completion_ids]

        options = SAVING | {"learning_rate": 0.0, "max_steps": steps, "length": length, "save_steps": 8}
        trainer = online_trainer("GRPO", tiny_neo, tmp_path, [size], ["a", "b"], **options)
        trainer.train(steps > 8)
        return logged(trainer, "cgao/gain/size")[-1]

    train(8)
    assert abs(train(16, **change)) < 1


def test_the_best_checkpoint_under_other_entitlements_is_forgotten(tiny_neo, tmp_path):
    def train(steps, claims):
        options = SAVING | {"eval_strategy": "steps", "eval_steps": 1, "early_stopping_patience": 2, "max_steps": steps}
        # By this measure the earliest evaluation that counts is the best.
        options |= {"metric_for_best_model": "epoch", "greater_is_better": False}
        options |= {"trainer_options": {"eval_dataset": Dataset.from_list(ROWS[:4])}, "stakeholders": claims}
        trainer = any_trainer("DPO", tiny_neo, tmp_path, **options)
        trainer.add_callback(EpochAsMetric)
        trainer.train(steps > 2)
        return trainer.state.best_global_step, trainer.state.global_step

    class EpochAsMetric(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            state.log_history[-1]["eval_epoch"] = logs["eval_epoch"] = state.epoch

    assert train(2, {"a": 9, "b": 1, "c": 1}) == (1, 2)
    # It resumes from the only checkpoint, that of step 1.
    assert train(9, {"a": 1, "b": 9, "c": 1}) == (2, 4)


def test_a_model_that_goes_straight_on_to_another_trainer_keeps_its_history(tiny_neo, tmp_path):
    (first := build("DPO", tiny_neo, ROWS[:8], tmp_path)).train()
    (second := build("DPO", first.model, ROWS[8:16], tmp_path, peft=False)).train()
    second.save_model()
    assert evaluate(tmp_path, Dataset.from_list(ROWS[:20]), max_prompts=0)["models"][0]["pairs"]["prompts"] == 4
