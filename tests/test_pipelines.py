"""What scripts do around a trainer: callbacks, TensorBoard, streams, the best checkpoint, model cards and merging."""

from pathlib import Path

import numpy as np
import pytest
import torch
from datasets import Dataset
from huggingface_hub import ModelCard
from peft import get_peft_model_state_dict
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import (
    build,
    labelled_pairs,
    logged,
    lora,
    online_trainer,
    relative_error,
    save_tiny_model,
    share_of,
    update_of,
)
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, TrainerCallback

from trl_cgao import RewardModel, Stakeholder

METHODS = ["DPO", "Reward", "GRPO", "PPO"]
LIKES = {"a": "abcdefghijklmnopqrstuvwxyz", "b": "ABCDEFGHIJKLMNOPQRSTUVWXYZ", "c": "abcdefghijklm0123456789"}
KEEPING_THE_BEST = {
    "eval_strategy": "steps",
    "eval_steps": 1,
    "save_strategy": "steps",
    "save_steps": 1,
    "load_best_model_at_end": True,
}
BEST_STEP = 2


def rows_for(method, count, seed=0):
    rows = Dataset.from_list(labelled_pairs(count, seed))
    return rows if method in ("DPO", "Reward") else rows.select_columns("prompt")


def trainer_for(method, model, folder, rows=None, trainer_options=None, **options):
    """Three steps for three stakeholders."""
    rows = rows_for(method, 24) if rows is None else rows
    options = {"max_steps": 3, "learning_rate": 0.05, "trainer_options": trainer_options} | options
    if method in ("DPO", "Reward"):
        return build(method, model, rows, folder, stakeholders=list(LIKES), **options)
    stakeholders = [Stakeholder(name, reward=share_of(letters)) for name, letters in LIKES.items()]
    own = {"response_length": 4, "num_ppo_epochs": 1} if method == "PPO" else {"max_completion_length": 4}
    return build(method, model, rows, folder, stakeholders=stakeholders, num_generations=4, **own | options)


def cgao_part(metrics):
    return {key: value for key, value in metrics.items() if "cgao/" in key}


def kept_weights(model):
    """Those that `save_model` writes, which PPO's critic is not among."""
    return torch.cat([value.flatten() for value in get_peft_model_state_dict(model).values()])


class Watcher(TrainerCallback):
    """Keeps what it is shown, and adds a metric that peaks at `BEST_STEP`."""

    def __init__(self):
        self.logs, self.evaluations, self.weights, self.heads = [], [], {}, {}

    def on_log(self, args, state, control, logs, **kwargs):
        self.logs.append(dict(logs))

    def on_evaluate(self, args, state, control, metrics, **kwargs):
        self.evaluations.append(dict(metrics))
        metrics["eval_peak"] = -abs(state.global_step - BEST_STEP)

    def on_save(self, args, state, control, model, **kwargs):
        self.weights[state.global_step] = kept_weights(model)
        self.heads[state.global_step] = getattr(model.config, "cgao_heads", None)


@pytest.fixture(scope="module", params=METHODS)
def run(request, tiny_neo, tmp_path_factory):
    method, watcher = request.param, Watcher()
    arguments = {"eval_dataset": rows_for(method, 8, seed=1), "callbacks": [watcher]}
    options = KEEPING_THE_BEST | {"metric_for_best_model": "peak", "report_to": "tensorboard"}
    trainer = trainer_for(method, tiny_neo, tmp_path_factory.mktemp(method), None, arguments, **options)
    trainer.train()
    return method, trainer, watcher


def test_callbacks_see_the_metrics(run):
    method, trainer, watcher = run
    assert list(map(cgao_part, watcher.logs)) == list(map(cgao_part, trainer.state.log_history))
    own = "loss" if method == "Reward" else "gain"
    expected = {"eval_cgao/welfare", *(f"eval_cgao/{own}/{name}" for name in LIKES)}
    assert [expected <= metrics.keys() for metrics in watcher.evaluations] == [True] * 3
    if method != "Reward":
        weights = [[logs[f"cgao/weight/{name}"] for name in LIKES] for logs in watcher.logs if "loss" in logs]
        assert np.sum(weights, axis=1) == pytest.approx([1, 1, 1])


def test_tensorboard_gets_every_scalar(run):
    method, trainer, _ = run
    (file,) = Path(trainer.args.output_dir).rglob("events.out.tfevents.*")
    events = EventAccumulator(str(file)).Reload()
    keys = {key for entry in trainer.state.log_history for key in cgao_part(entry)}
    assert "eval_cgao/welfare" in keys
    assert ("cgao/weight/a" in keys) == (method != "Reward")
    for key in keys:
        scalars = events.Scalars(key.replace("eval_", "eval/") if key.startswith("eval_") else f"train/{key}")
        assert [scalar.step for scalar in scalars] == [1, 2, 3]
        assert [scalar.value for scalar in scalars] == pytest.approx(logged(trainer, key))


def test_the_best_checkpoint_is_restored(run):
    method, trainer, watcher = run
    assert trainer.record()["best_step"] == BEST_STEP
    assert torch.equal(kept_weights(trainer.model), watcher.weights[BEST_STEP])
    assert not torch.equal(watcher.weights[3], watcher.weights[BEST_STEP])
    if method == "Reward":
        assert trainer.model.config.cgao_heads == watcher.heads[BEST_STEP] != watcher.heads[3]


@pytest.mark.parametrize(("method", "metric"), [("DPO", "cgao/loss/a"), ("Reward", "cgao/calibration_error/a")])
def test_the_best_loss_or_error_is_the_lowest(tiny_neo, tmp_path, method, metric):
    held_out = {"eval_dataset": rows_for(method, 8, seed=1)}
    trainer = trainer_for(method, tiny_neo, tmp_path, None, held_out, metric_for_best_model=metric, **KEEPING_THE_BEST)
    trainer.train()
    values = logged(trainer, f"eval_{metric}")
    assert trainer.evaluate()[f"eval_{metric}"] == pytest.approx(min(values))
    assert min(values) != pytest.approx(max(values))


def test_the_model_card(run):
    method, trainer, _ = run
    trainer.create_model_card(model_name="shared-model", dataset_name="our-pairs", tags=["mine"])
    card = ModelCard.load(Path(trainer.args.output_dir, "README.md"))
    assert {"trl", "cgao", "mine", "reward-trainer" if method == "Reward" else method.lower()} <= set(card.data.tags)
    assert (card.data.model_name, card.data.datasets) == ("shared-model", "our-pairs")
    assert f"trained with {method}" in card.text


@pytest.mark.parametrize("method", ["Reward", "GRPO", "PPO"])
def test_a_stream_trains_like_rows_in_memory(tiny_neo, tmp_path, method):
    if method == "Reward":
        # A stream knows each stakeholder's part of the labels only so far, so here that part never changes.
        rows = rows_for(method, 24).map(lambda _, i: {"preferences": {"a": 1.0, "b": i % 2, "c": 0.8}}, True)
        in_order = {"train_sampling_strategy": "sequential"}
    else:
        rows, in_order = rows_for(method, 24), {"shuffle_dataset": False}
    expected = update_of(trainer_for(method, tiny_neo, tmp_path, rows, **in_order))
    streamed = update_of(trainer_for(method, tiny_neo, tmp_path, rows.to_iterable_dataset(), **in_order))
    assert relative_error(streamed, expected) < 1e-5


@pytest.mark.parametrize("peft", [True, False], ids=["lora", "full"])
def test_precomputing_the_reference_changes_nothing(tiny_neo, tmp_path, peft):
    options = {"trainer_options": {"eval_dataset": rows_for("DPO", 8, seed=1)}, "peft": peft, "learning_rate": 0.01}
    plain = trainer_for("DPO", tiny_neo, tmp_path, **options)
    expected = update_of(plain)
    ahead = trainer_for("DPO", tiny_neo, tmp_path, precompute_ref_log_probs=True, **options)
    assert "ref_chosen_logps" in ahead.train_dataset.column_names
    assert relative_error(update_of(ahead), expected) < 1e-4
    assert ahead.negotiator.weights == pytest.approx(plain.negotiator.weights, abs=1e-4)
    assert cgao_part(ahead.evaluate()) == pytest.approx(cgao_part(plain.evaluate()), abs=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_a_merged_model_saves_and_reloads(tiny_neo, tmp_path, method):
    trainer = trainer_for(method, tiny_neo, tmp_path, learning_rate=0.5)
    trainer.train()
    tokenizer, folder = trainer.processing_class, tmp_path / "merged"
    tokens = tokenizer(["abc def", "hgf edc"], return_tensors="pt")
    expected = trainer.model.eval()(**tokens).logits
    with trainer.model.disable_adapter():
        assert relative_error(trainer.model(**tokens).logits.detach(), expected.detach()) > 1e-3
    greedy = {"max_new_tokens": 6, "do_sample": False}
    if method == "Reward":
        scores = RewardModel(trainer.model, tokenizer).score(["abc"], [" def"])
    else:
        replies = trainer.model.generate(**tokens, **greedy)

    merged = trainer.model.merge_and_unload()
    merged.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    kind = AutoModelForSequenceClassification if method == "Reward" else AutoModelForCausalLM
    reloaded, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    for model in (merged, reloaded):
        torch.testing.assert_close(model(**tokens).logits, expected, atol=1e-4, rtol=1e-4)
        if method != "Reward":
            assert torch.equal(model.generate(**tokens, **greedy), replies)
    if method == "Reward":
        assert (scorer := RewardModel(folder)).labels == list(LIKES)
        torch.testing.assert_close(scorer.score(["abc"], [" def"]), scores, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("method", ["GRPO", "PPO"])
def test_a_merged_policy_trains_another_round(tiny_neo, tmp_path, method):
    model, rewards = tiny_neo, [share_of(letters) for letters in LIKES.values()]
    for folder in (tmp_path / "first", tmp_path / "second"):
        trainer = online_trainer(method, model, folder, rewards, max_steps=1, length=4)
        assert update_of(trainer).any()
        trainer.save_model()
        assert (folder / "adapter_model.safetensors").exists()
        model = trainer.model.merge_and_unload()


@pytest.mark.parametrize("method", METHODS)
def test_dropping_the_last_batch_leaves_evaluation_whole(tiny_neo, tmp_path, method):
    trainer = trainer_for(method, tiny_neo, tmp_path, dataloader_drop_last=True, per_device_eval_batch_size=32)
    metrics = trainer.evaluate(rows_for(method, 3, seed=1))
    assert metrics.get("eval_cgao/pairs/a", metrics.get("eval_cgao/prompts/a")) == 3


def test_neftune_is_as_strong_as_in_trl_and_ppo_refuses_it(tiny_neo, tmp_path):
    assert not trainer_for("DPO", tiny_neo, tmp_path, neftune_noise_alpha=5).uses_fast_forward
    with pytest.raises(ValueError, match="neftune_noise_alpha"):
        trainer_for("PPO", tiny_neo, tmp_path, neftune_noise_alpha=5)


def test_a_reward_adapter_without_a_task_saves_its_heads(tiny_neo, tmp_path):
    trainer = trainer_for("Reward", tiny_neo, tmp_path, peft=lora(task_type=None, target_modules=["q_proj"]))
    trainer.train()
    trainer.save_model()
    saved, live = RewardModel(tmp_path), RewardModel(trainer.model, trainer.processing_class)
    assert relative_error(saved.score(["ab"], ["cd"]), live.score(["ab"], ["cd"])) < 1e-4


def test_a_checkpoint_of_the_model_alone_knows_its_heads(tiny_neo, tmp_path):
    trainer_for("Reward", tiny_neo, tmp_path, save_strategy="steps", save_steps=3, save_only_model=True).train()
    resumed = build("Reward", tiny_neo, rows_for("Reward", 24), tmp_path, stakeholders=list("cba"), max_steps=4)
    resumed.train(True)
    assert RewardModel(resumed.model, resumed.processing_class).labels == list("abc")


def test_lora_on_routed_experts_alone_is_refused(tmp_path):
    model = save_tiny_model(tmp_path / "model", "mixtral")
    with pytest.raises(ValueError, match="measures gradients in trainable linear layers"):
        trainer_for("DPO", model, tmp_path, peft=lora(target_modules=[], target_parameters=["experts.down_proj"]))


def test_a_batch_whose_replies_are_all_masked_changes_nothing(tiny_neo, tmp_path):
    options = {"mask_truncated_completions": True, "generation_kwargs": {"min_new_tokens": 8}, "max_steps": 1}
    assert not update_of(online_trainer("GRPO", tiny_neo, tmp_path, [share_of("abc")], list("abcd"), **options)).any()
