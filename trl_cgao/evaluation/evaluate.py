"""`evaluate`: measuring several models on the same held-out data, in the same way."""

import logging
import math
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import numpy as np
from accelerate import PartialState
from datasets import Dataset
from transformers import TrainerState

from ..checks import InputError, import_extra
from ..data.names import check_no_stray_name
from ..data.row_format import RowFormat
from ..data.seen_prompts import SeenPrompts, without_prompts
from ..forward import check_language_model, is_adapter
from ..names import clean_name
from ..records import FORMAT_VERSION, Record, digest, run_of
from ..rewards.sources import RewardSources, stakeholders_with_rewards
from ..stakeholder import Stakeholders, as_stakeholders
from ..trainers.pairs.labels import check_known, count_labels
from ..trainers.pairs.preparation import with_prompts
from .bootstrap import Estimate
from .options import EvaluationOptions
from .pairs import HeldOutPairs
from .policy import Policy, before_training, load_policy
from .replies import Replies, StakeholderRewards, choose_prompts

logger = logging.getLogger(__name__)

_DEFAULT_BETA = 0.1


def evaluate(
    models: str | os.PathLike | Sequence[str | os.PathLike],
    dataset: Dataset | None = None,
    stakeholders: Stakeholders | None = None,
    reward_model: Any = None,
    *,
    reference: str | None = None,
    beta: float | None = None,
    style: str | None = None,
    max_length: int = 1024,
    max_prompt_length: int | None = None,
    max_prompts: int = 200,
    num_generations: int = 4,
    max_new_tokens: int = 64,
    temperature: float = 1.0,
    benchmarks: Sequence[str] | None = None,
    seed: int = 0,
    dtype: str = "float32",
    trust_remote_code: bool = False,
) -> Record:
    """Measure on held-out data how much each stakeholder gains from each model, compared with its reference model.

    The result also says how fair those gains are, and what they cost in perplexity, KL divergence and speed. A figure
    comes with a 95% interval if it rests on at least 10 prompts.

    Args:
        models: One adapter or whole model, or a list of them, as folders or hub names.
        dataset: Preference pairs, or prompts. Prompts that one of the models is known to have seen in training are left
            out. If there is a column `group`, the parity gap between its values is measured. Without a data set, only
            `benchmarks` can be measured.
        stakeholders: `Stakeholder`s or names, or a mapping from names to entitlements. Those that have a `reward` score
            sampled replies. By default, the stakeholders are those in the data, with their entitlements from training.
        reward_model: A reward model or a reward function, or a list of them, to score sampled replies. Each head of a
            model from `CGAORewardTrainer` is a stakeholder.
        reference: The model to compare with. By default, it is the one that training started from. A whole model that
            was trained elsewhere needs this.
        beta: DPO's `beta`, which multiplies a pair's margin before it is turned into a gain between −1 and 1. Raising
            it moves each pair's gain towards those ends. By default, it is the value that the models were trained with
            if they agree, and else 0.1.
        style: How rows are written for the models: `plain`, `dialogue` or `chat`. By default, as in their training.
        max_length: The most tokens in a prompt and its reply together, up to the model's own limit. A longer row loses
            the start of its prompt. Raising it cuts fewer rows, and takes more time and memory.
        max_prompt_length: The most tokens in a prompt that replies are sampled for. Raising it cuts fewer prompts. By
            default, a prompt may have all the room that `max_new_tokens` leaves.
        max_prompts: The most prompts to sample replies for. Raising it narrows the intervals, and takes longer. With 0,
            no reply is sampled and only the pairs are measured.
        num_generations: How many replies a model and its reference each give to a prompt, at least 2. Raising it
            reduces the sampling noise, and takes longer.
        max_new_tokens: The most tokens in a sampled reply. Raising it lets more replies finish, and takes longer.
        temperature: The sampling temperature. Raising it gives more varied replies.
        benchmarks: Any of `truthfulqa` and `winogrande`, which are read from the hub, or `NAME=PATH` to read one from a
            file or folder. They need the extra `trl_cgao[benchmarks]`.
        seed: Seeds the choice of prompts, the sampling of replies and the bootstrap intervals.
        dtype: The type of the models' weights. `bfloat16` is faster, but its rounding can be larger than the gains.
        trust_remote_code: Whether to run code that comes with a model.

    Returns:
        What the command saves as `cgao_evaluation.json`: the `options`, and a list of `models`. Each model has its
        figures on `pairs` and on `replies` where those were measured, its `costs`, and its `reference_costs`. A figure
        is a mapping with a `value`, and with the `low` and `high` end of its interval if it has one.

    Example:

    ```python
    from trl_cgao import evaluate, load_preferences, split_by_prompt

    test = split_by_prompt(load_preferences("pairs.jsonl"), validation=0.1, test=0.1)["test"]
    (model,) = evaluate("runs/dpo", test, max_new_tokens=16)["models"]
    print(model["pairs"]["stakeholders"]["harmless"]["gain"]["value"])
    ```
    """
    arguments: dict[str, Any] = locals() | {"benchmarks": list(benchmarks or ())}
    options = EvaluationOptions(**{option.name: arguments[option.name] for option in fields(EvaluationOptions)})
    names = [models] if isinstance(models, str | os.PathLike) else models
    return Evaluation(list(map(str, names)), dataset, stakeholders, reward_model, options)()


@dataclass
class _Measured:
    """The measurements of one policy. Those of a reference are reused for all models that have that reference."""

    costs: dict[str, Estimate] = field(default_factory=dict)
    pair_log_probs: Any = None  # (pairs, 2)
    replies: Any = None  # `Replies`
    rewards: Any = None  # (prompts, replies, stakeholders)


class Evaluation:
    """One evaluation. Creating it checks the arguments before any model is loaded, and calling it does the work.

    The arguments are those of `evaluate`, with its keyword arguments gathered in `options`. `default_format` says how
    to write rows for a model that `trl_cgao` did not train.
    """

    def __init__(
        self,
        models: list[str],
        dataset: Dataset | None,
        stakeholders: Stakeholders | None,
        reward_model: Any,
        options: EvaluationOptions,
        default_format: Callable[[str], RowFormat] = lambda _: RowFormat(),
    ) -> None:
        if not models or len(set(models)) < len(models):
            raise ValueError(f"Name at least one model, and each once, got {models}.")
        if dataset is None and (stakeholders is not None or reward_model is not None or not options.benchmarks):
            raise ValueError("There is no held-out data (`--data`). Without any, only `benchmarks` can be measured.")
        for name in [*models, *filter(None, [options.reference])]:
            check_language_model(name, trust_remote_code=options.trust_remote_code)
        runs = list(filter(None, map(run_of, models)))
        self._beta = options.beta or _agreed_value(runs, "beta") or _DEFAULT_BETA
        self._models, self._options = models, replace(options, beta=self._beta)
        self._loading: dict[str, Any] = {"dtype": options.dtype, "trust_remote_code": options.trust_remote_code}
        self._references = {name: self._separate_reference(name, dataset is not None) for name in models}
        self._formats = {name: RowFormat.of(name) or default_format(name) for name in models}
        if options.style:
            self._formats = {name: replace(own, style=options.style) for name, own in self._formats.items()}
        # A reward function may depend on the training step. All models get the state at the end of the first run.
        self._trainer_state = _final_state(runs[0]) if runs else TrainerState(epoch=1, global_step=1, max_steps=1)
        if dataset is not None:
            dataset = _held_out(dataset, [*models, *filter(None, self._references.values())])

        listed = [] if stakeholders is None else as_stakeholders(stakeholders)
        has_rewards = reward_model is not None or any(stakeholder.reward is not None for stakeholder in listed)
        self._rewarded = stakeholders_with_rewards(listed or None, reward_model, None, None) if has_rewards else []
        if stakeholders is None:
            known = {clean_name(name): value for name, value in (_agreed_value(runs, "entitlements") or {}).items()}
            self._rewarded = [replace(s, entitlement=known.get(s.name, 1.0)) for s in self._rewarded]
        else:
            known = {stakeholder.name: stakeholder.entitlement for stakeholder in listed}
        self._pairs = with_prompts(dataset) if dataset and "chosen" in dataset.column_names else None
        self._entitlements = self._entitlements_on_pairs(known, bool(listed)) if self._pairs else {}
        self._prompts = [] if dataset is None else choose_prompts(self._pairs or dataset, options)
        if not self._prompts and (has_rewards or (dataset is not None and not self._pairs)):
            raise ValueError("Rewards and prompts need sampled replies, but there is no prompt or `max_prompts` is 0.")
        self._basis = _basis_of(self._options, dataset, [reward_model, *(s.reward for s in listed)])
        if options.benchmarks:
            import_extra("lm_eval", "benchmarks")
            from . import benchmarks

            self._run_tasks, self._tasks = benchmarks.run_tasks, benchmarks.load_tasks(options.benchmarks)

    def __call__(self) -> Record:
        sources = RewardSources(PartialState().device, self._loading)
        self._rewards = StakeholderRewards(self._rewarded, sources, self._trainer_state) if self._rewarded else None
        self._baselines: dict[tuple, _Measured] = {}
        models = list(map(self._evaluate_model, self._models))
        return {"format_version": FORMAT_VERSION, "options": asdict(self._options), "models": models}

    def _separate_reference(self, name: str, needs_one: bool) -> str | None:
        """The name of the model to load as the reference of `name`, or None if switching its adapter off gives it."""
        if is_adapter(name) or self._options.reference:
            return self._options.reference
        if (reference := (run_of(name) or {}).get("model")) is None and needs_one:
            raise ValueError(f"{name} is a whole model. Name the one that it was trained from as `reference`.")
        return reference or name

    def _entitlements_on_pairs(self, known: dict[str, float], are_listed: bool) -> dict[str, float]:
        """The entitlement of each stakeholder on the pairs. The `known` ones were listed, or come from the runs."""
        labelled = count_labels(self._pairs, "dataset", list(known))
        # Stakeholders with rewards need not be the ones who labelled the pairs.
        if are_listed and not self._rewarded:
            check_known(labelled, list(known), "the data")
        # A name that the runs were trained for is no typo, however few rows it has here.
        if not are_listed and not labelled.keys() <= known.keys():
            most = max(labelled.values())
            check_no_stray_name(Counter({n: most if n in known else k for n, k in labelled.items()}), "the data")
        entitlements = dict.fromkeys(sorted(labelled), 1.0) | {
            name: float(value) for name, value in known.items() if name in labelled or not self._rewarded
        }
        if not any(entitlements[name] for name in labelled):
            raise ValueError(f"Only {sorted(labelled)} have labels in the data, and none of them has an entitlement.")
        return entitlements

    def _evaluate_model(self, name: str) -> Record:
        options, run = self._options, run_of(name)
        policy = load_policy(name, self._formats[name], next(iter(self._prompts), None), **self._loading)
        if (other := self._references[name]) is None:
            reference = before_training(policy, **self._loading)
        elif other == name:
            reference = policy
        else:
            revision = None if options.reference else (run or {}).get("model_revision")
            reference = load_policy(other, revision=revision, **self._loading)
        if reference.tokenizer.get_vocab() != policy.tokenizer.get_vocab():
            raise InputError(f"{name} and its reference {reference.name} have different vocabularies.")
        reference = replace(reference, rows=policy.rows, eos_token_ids=policy.eos_token_ids)
        max_length = policy.length_within(options.max_length)
        pairs = HeldOutPairs.of(self._pairs, list(self._entitlements), policy, max_length) if self._pairs else None

        input_format = policy.tokenizer.chat_template, self._formats[name], policy.eos_token_ids
        key = reference.name, len(policy.tokenizer), str(input_format)
        if key not in self._baselines:
            self._baselines[key] = self._measure(reference, reference, pairs)
        baseline = self._baselines[key]
        own = baseline if reference.name == name else self._measure(policy, reference, pairs)
        result = {"name": name, "reference": reference.name, "costs": own.costs, "reference_costs": baseline.costs}
        if pairs:
            log_ratios: np.ndarray = own.pair_log_probs - baseline.pair_log_probs
            result["pairs"] = pairs.fairness(log_ratios, self._beta, self._entitlements, options.seed)
        if self._rewards:
            result["replies"] = self._rewards.fairness(own.rewards, baseline.rewards, own.replies, options.seed)
        result["basis"] = digest([reference.name, self._basis, asdict(self._formats[name])])
        return result | {"samples": own.replies.samples(baseline.replies) if own.replies else [], "run": run}

    def _measure(self, policy: Policy, reference: Policy, pairs: HeldOutPairs | None) -> _Measured:
        options, measured = self._options, _Measured()
        if pairs:
            measured.pair_log_probs = pairs.log_probs(policy)
            measured.costs["perplexity"] = pairs.perplexity(measured.pair_log_probs, options.seed)
        if self._prompts:
            measured.replies = replies = Replies.sampled(policy, self._prompts, options, options.num_generations)
            measured.costs |= replies.costs(policy, reference, options)
            measured.costs |= {} if pairs else replies.prompt_perplexity(policy, options.seed)
            measured.rewards = self._rewards.score(replies, policy) if self._rewards else None
        if options.benchmarks:
            measured.costs |= self._run_tasks(policy, self._tasks, options.seed)
        return measured


def _held_out(dataset: Dataset, models: list[str]) -> Dataset:
    if not {"prompt", "chosen"} & set(dataset.column_names):
        raise ValueError(f"The data must have a column `prompt`, got {dataset.column_names}.")
    unseen = without_prompts(dataset, SeenPrompts.of(models).all)
    if not len(unseen):
        raise ValueError("The data has no held-out prompt: it is empty, or training has seen each one.")
    if len(unseen) < len(dataset):
        logger.warning(
            "Using %d of %d rows. The others have prompts that training has seen.", len(unseen), len(dataset)
        )
    return unseen


def _final_state(run: Record) -> TrainerState:
    epoch = max((entry.get("epoch") or 0 for entry in run["history"]), default=0)
    steps = {"global_step": run["step"], "max_steps": max(1, run.get("max_steps") or run["step"])}
    return TrainerState(epoch=epoch, num_train_epochs=math.ceil(epoch), log_history=run["history"], **steps)


def _basis_of(options: EvaluationOptions, dataset: Dataset | None, rewards: list[Any]) -> str:
    """A hash of the options, the data and the rewards. A report ranks models only if theirs are equal."""
    named = [getattr(reward, "__name__", str(reward)) for reward in rewards]
    return digest([asdict(replace(options, benchmarks=[])), named, dataset and dataset.to_dict()])


def _agreed_value(runs: list[Record], key: str) -> Any:
    """The value that all runs have under `key`, or None if they differ, since all models must be measured alike."""
    values = [run[key] for run in runs if key in run]
    if any(value != values[0] for value in values):
        logger.warning("The runs differ in `%s`, so they are all measured under the default.", key)
        return None
    return next(iter(values), None)
