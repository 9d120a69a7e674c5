"""What we rely on in TRL and transformers beyond their public interfaces, and what happens when that changes."""

import ast
import dataclasses
import re
from pathlib import Path
from pkgutil import resolve_name

import pyarrow.parquet as pq
import pytest
import torch
import transformers
import trl
from tiny import StopAt, any_trainer, last_rollout, logged, online_trainer, save_tiny_model, share_of

import trl_cgao
from trl_cgao import CGAODPOConfig, CGAOGRPOConfig
from trl_cgao.compat.contracts import CONTRACTS, broken_contracts
from trl_cgao.compat.models import find_file

PACKAGE = Path(trl_cgao.__file__).parent
NAMES = [(owner, name) for owner, names in CONTRACTS["names"].items() for name in names]
SAVING = {"save_strategy": "steps", "save_steps": 1}
# For each private name, a test that fails if the name no longer does what we rely on.
BEHAVIOUR = {
    "_batch_environments": "agents::test_environments_give_trls_update_and_their_rewards_are_stakeholders",
    "_env_tools": "agents::test_environments_give_trls_update_and_their_rewards_are_stakeholders",
    "_last_loaded_step": "baselines::test_vllm_gets_the_starting_weights_for_the_reference_and_then_the_policys",
    "_init_training_state": "faults::test_a_run_that_stopped_early_stays_stopped",
    "_issue_warnings_after_load": "contracts::test_weights_that_were_saved_under_other_names_are_not_called_missing",
    "_load_best_model": "runs::test_the_best_model_comes_back_with_its_critic",
    "_load_optimizer_and_scheduler": "runs::test_resuming_applies_a_new_learning_rate_and_saving_interval",
    "_load_rng_state": "contracts::test_a_finished_run_resumes_with_its_random_state",
    "_prepare_input": "two_processes::test_deepspeed_rounds_no_label_and_no_reference",
    "_save": "faults::test_no_token_reaches_a_file_of_ours_and_none_is_a_pickle",
    "_save_checkpoint": "dpo_trainer::test_a_resumed_run_equals_an_unbroken_one",
    "_save_rng_state": "contracts::test_a_checkpoint_is_marked_whole_after_every_process_has_written",
    "_set_signature_columns_if_needed": "dpo_parity::test_the_update_is_the_weighted_sum_of_each_stakeholders_own",
    "_signature_columns": "dpo_parity::test_the_update_is_the_weighted_sum_of_each_stakeholders_own",
    "_compute_loss": "extending::test_an_override_that_would_never_run_is_refused",
    "_metrics": "dpo_parity::test_trls_metrics_are_logged_with_the_same_values",
    "_name": "pipelines::test_the_model_card",
    "_paper": "pipelines::test_the_model_card",
    "_tag_names": "pipelines::test_the_model_card",
    "_prepare_dataset": "dpo_trainer::test_truncation_cuts_the_oldest_prompt_first_and_counts_dropped_rows",
    "_buffered_inputs": "online::test_grpo_with_one_fixed_reward_gives_trls_update",
    "_prepare_inputs": "online::test_grpo_with_one_fixed_reward_gives_trls_update",
    "_get_train_sampler": "online::test_resuming_is_exact_and_checkpoints_wait_for_the_end_of_a_rollout",
    "_step": "online::test_resuming_is_exact_and_checkpoints_wait_for_the_end_of_a_rollout",
    "_calculate_rewards": "pooled::test_grpo_makes_trls_update_and_logs",
    "_generate_and_score_completions": "online::test_grpo_applies_the_weights_and_rewards_that_it_logs",
    "_generate_single_turn": "t5::test_online_training_learns",
    "_get_per_token_logps_and_entropies": "online::test_log_probs_do_not_depend_on_padding",
    "_tokenize_prompts": "online::test_an_overlong_prompt_loses_its_start",
    "_log_completion_extra": "contracts::test_the_logs_are_of_the_policys_replies",
    "_log_metric": "contracts::test_the_logs_are_of_the_policys_replies",
    "_logs": "contracts::test_the_logs_are_of_the_policys_replies",
    "_pending_extra_logs": "contracts::test_the_logs_are_of_the_policys_replies",
    "_pending_metrics": "contracts::test_the_logs_are_of_the_policys_replies",
    "_iter_named_params": "ppo::test_vllm_gets_the_policys_weights_without_the_critics",
    "_get_logits_processor": "numbers::test_ppos_kl_is_that_between_the_two_samplers",
    "_prepare_generation_config": "numbers::test_ppos_kl_is_that_between_the_two_samplers",
    "_prepare_special_tokens": "numbers::test_ppos_kl_is_that_between_the_two_samplers",
    "_attn_implementation": "forward::test_what_is_not_proven_exact_is_not_packed",
    "_skip_keys_device_placement": "devices::test_a_model_split_over_two_gpus_gives_the_results_of_the_cpu",
    "_attn": "forward::test_packing_is_exact",
    "_original_forward": "copies::test_copies_of_a_trainers_models_have_their_own_weights",
    "_is_accelerate_prepared": "two_processes::test_two_processes_equal_one",
    "_raise_exceptions_for_missing_entries": "contracts::test_a_file_that_a_model_lacks_is_none",
}
# Private names of other libraries, and of named tuples.
OF_OTHERS = {"_asdict", "_fields", "_replace", "_actions", "_cells", "_fingerprint", "_softmax_backward_data"}


@pytest.fixture
def newer_releases(monkeypatch):
    """The installed releases count as newer than those tested."""
    if not hasattr(transformers.Trainer, "loss_is_scaled_for_ga"):
        pytest.skip("this transformers is too old to pass for a new one")
    monkeypatch.setitem(CONTRACTS, "newest_tested", dict.fromkeys(CONTRACTS["newest_tested"], "1.0"))


@pytest.mark.parametrize("owner", CONTRACTS["names"])
def test_the_installed_releases_keep_every_contract(owner):
    is_old = owner == "transformers.Trainer" and not hasattr(transformers.Trainer, "loss_is_scaled_for_ga")
    assert list(broken_contracts(owner, thorough=not is_old)) == []


@pytest.mark.parametrize(("owner", "name"), [(o, n) for o, n in NAMES if callable(getattr(resolve_name(o), n, None))])
def test_a_method_with_other_parameters_is_noticed(monkeypatch, owner, name):
    monkeypatch.setattr(resolve_name(owner), name, lambda self, something_else: None)
    assert name in broken_contracts(owner, thorough=False)


def test_a_newer_release_that_keeps_the_contracts_trains(tiny_neo, tmp_path, newer_releases):
    assert any_trainer("GRPO", tiny_neo, tmp_path).train().global_step == 2


@pytest.mark.parametrize(
    ("owner", "method", "broken"),
    [
        (trl.GRPOTrainer, "_generate", "_generate_single_turn|_tokenize_prompts|_generate"),
        (trl.GRPOTrainer, "_compute_loss", "_compute_loss"),
        (transformers.Trainer, "training_step", "training_step"),
    ],
)
def test_a_newer_release_that_goes_around_our_overrides_is_refused(
    tmp_path, monkeypatch, newer_releases, owner, method, broken
):
    monkeypatch.setattr(owner, method, lambda self, *args, **kwargs: self.a_new_helper(*args, **kwargs))
    with pytest.raises(ValueError, match=rf'\.({broken}) has changed\. .*pip install "trl=='):
        CGAOGRPOConfig(tmp_path)
    if owner is trl.GRPOTrainer:
        assert CGAODPOConfig(tmp_path).weighting == "cgao"


def test_a_library_may_wrap_the_methods_of_a_tested_release(tiny_neo, tmp_path, monkeypatch):
    def wrapped(method):
        return lambda self, *args, **kwargs: method(self, *args, **kwargs)

    for owner, name in [
        (transformers.Trainer, "save_model"),
        (transformers.Trainer, "_save"),
        (trl.GRPOTrainer, "_generate"),
    ]:
        monkeypatch.setattr(owner, name, wrapped(getattr(owner, name)))
    assert any_trainer("GRPO", tiny_neo, tmp_path).train().global_step == 2


@pytest.mark.parametrize("config", CONTRACTS["options"])
def test_we_know_all_of_trls_options(config):
    names = [
        {entry.name for entry in dataclasses.fields(kind)}
        for kind in (getattr(trl, config), transformers.TrainingArguments)
    ]
    assert names[0] - names[1] <= set(CONTRACTS["options"][config])


def test_an_option_that_we_do_not_know_is_refused_only_if_it_is_set(tiny_neo, tmp_path, monkeypatch):
    # TRL fills in the second itself.
    known = set(CONTRACTS["options"]["GRPOConfig"]) - {"delta", "steps_per_generation"}
    monkeypatch.setitem(CONTRACTS["options"], "GRPOConfig", known)
    assert any_trainer("GRPO", tiny_neo, tmp_path).train().global_step == 2
    with pytest.raises(ValueError, match="its option `delta` is new"):
        CGAOGRPOConfig(tmp_path, delta=2.0)


def test_a_rollout_with_a_new_entry_is_not_trained_on(tiny_neo, tmp_path, monkeypatch):
    generate = trl.GRPOTrainer._generate_and_score_completions
    trainer = any_trainer("GRPO", tiny_neo, tmp_path)
    monkeypatch.setattr(
        trl.GRPOTrainer, "_generate_and_score_completions", lambda *args: generate(*args) | {"token_advantages": None}
    )
    with pytest.raises(ValueError, match="new entry `token_advantages`"):
        trainer.train()
    assert trainer.state.global_step == 0


def private_names(file):
    """Those that a file reads or passes without defining them, and those that it defines or sets."""
    used, defined = set(), set()
    for node in ast.walk(ast.parse(file.read_text())):
        match node:
            case ast.Attribute(attr=name, ctx=ast.Load()) | ast.keyword(arg=name) | ast.alias(name=name):
                used.add(name)
            case ast.Attribute(attr=name) | ast.FunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
                defined.add(name)
    return ({name for name in names if re.match("_[a-z]", name or "")} for names in (used, defined))


def test_only_compat_touches_private_names_of_trl_and_transformers():
    trainers = (trl.DPOTrainer, trl.GRPOTrainer, trl.RewardTrainer, trl.SFTTrainer)
    theirs = {name for trainer in trainers for name in dir(trainer)} | {name for _, name in NAMES}
    files = {file: tuple(private_names(file)) for file in set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("compat/*.py"))}
    ours = set().union(*(defined for _, defined in files.values()))
    for file, (used, defined) in files.items():
        assert not used - ours - OF_OTHERS, file
        assert not ("trainers" in file.parts and (used | defined) & theirs), file


def test_every_private_name_in_compat_has_a_contract():
    ours = {"_rows", "_policy", "_names_in", "_linear_in_float32", "_skip_shuffles", "_with_prompts"}
    names = {name for file in PACKAGE.glob("compat/*.py") for part in private_names(file) for name in part}
    assert names - ours <= BEHAVIOUR.keys()
    # The last is an argument of a function, without which that fails loudly.
    assert BEHAVIOUR.keys() == {name for _, name in NAMES} | {"_raise_exceptions_for_missing_entries"}
    for file, test in (place.split("::") for place in BEHAVIOUR.values()):
        assert f"def {test}(" in Path(__file__).with_name(f"test_{file}.py").read_text()


def test_a_file_that_a_model_lacks_is_none(tiny_neo):
    assert find_file(tiny_neo, "no such file") is None
    assert find_file(tiny_neo, "config.json") == str(Path(tiny_neo, "config.json"))


def test_weights_that_were_saved_under_other_names_are_not_called_missing(tmp_path, monkeypatch):
    model, options = save_tiny_model(tmp_path / "model", "gpt_neox"), SAVING | {"peft": False}
    any_trainer("DPO", model, tmp_path, **options).train()
    warnings = []
    monkeypatch.setattr(transformers.trainer.logger, "warning", warnings.append)
    any_trainer("DPO", model, tmp_path, **options).train(str(tmp_path / "checkpoint-1"))
    assert not [text for text in warnings if "keys in the checkpoint" in text]


def test_a_finished_run_resumes_with_its_random_state(tiny_neo, tmp_path):
    any_trainer("GRPO", tiny_neo, tmp_path, **SAVING).train()
    expected = torch.get_rng_state()
    assert any_trainer("GRPO", tiny_neo, tmp_path, **SAVING).train(True).global_step == 2
    assert torch.equal(torch.get_rng_state(), expected)


def test_a_checkpoint_is_marked_whole_after_every_process_has_written(tiny_neo, tmp_path):
    trainer, files_at_barriers = any_trainer("DPO", tiny_neo, tmp_path, **SAVING, max_steps=1), []
    trainer.accelerator.wait_for_everyone = lambda: files_at_barriers.append({f.name for f in tmp_path.glob("*-1/*")})
    trainer.train()
    (files, *_) = [files for files in files_at_barriers if "rng_state.pth" in files]
    assert "trainer_state.json" not in files


@pytest.mark.parametrize("method", ["GRPO", "PPO"])
def test_the_logs_are_of_the_policys_replies(tiny_neo, tmp_path, method):
    """Those of the reference, which are scored second, must not show. The advantages are those that are trained on."""
    calls = []

    def noted(completion_ids, log_metric, log_extra, **_):
        calls.append([float(sum(ids) % 50) for ids in completion_ids])
        log_metric("call", len(calls))
        log_extra("scores", calls[-1])
        return calls[-1]

    trainer = online_trainer(method, tiny_neo, tmp_path, [noted, share_of("abc")], max_steps=40, log_completions=True)
    trainer.add_callback(StopAt(1))
    trainer.train()
    table = pq.read_table(tmp_path / "completions/completions_00001.parquet").to_pydict()
    assert (logged(trainer, "call"), table["scores"], table["noted"]) == ([1], calls[0], calls[0])
    assert len(calls) > 1
    advantages, mask = (last_rollout(trainer)[name] for name in ("advantages", "completion_mask"))
    by_reply = advantages if method == "GRPO" else advantages.sum(dim=1) / mask.sum(dim=1)
    assert table["advantage"] == pytest.approx(by_reply.tolist(), abs=1e-6)
    assert bool(logged(trainer, "frac_reward_zero_std")) == (method == "GRPO")
