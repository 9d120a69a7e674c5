"""Sampling replies to held-out prompts, and scoring them with the stakeholders' rewards."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from datasets import Dataset

from ..checks import InputError
from ..data.load import describe_counts
from ..data.rows import Row, Text
from ..data.splits import prompt_lot
from ..data.tokens import RowTokenizer, Tokens, count_unfit, log_unfit
from ..forward import is_seq2seq
from ..records import SAMPLES, Record, sample_of
from ..rewards.calling import call_rewards, check_finite, reward_arguments
from ..rewards.conditions import apply_conditions
from ..rewards.reference import ReferenceRewards
from ..rewards.sources import RewardSources
from ..stakeholder import Stakeholder
from .bootstrap import Estimate, perplexity, ratio_estimate
from .fairness import Outcomes, shapley_weights, summarise
from .options import EvaluationOptions
from .policy import Policy, TokenLists


@dataclass(frozen=True)
class Replies:
    """k replies to each of P prompts. All lists have P·k entries, those of one prompt together."""

    rows: list[Row]
    prompt_ids: TokenLists
    ids: TokenLists
    texts: list[Text]
    k: int

    @classmethod
    def sampled(cls, policy: Policy, rows: list[Row], options: EvaluationOptions, k: int) -> Replies:
        room = policy.length_within(options.max_length) - options.max_new_tokens
        if room < 1:
            raise InputError(f"Replies of {options.max_new_tokens} tokens leave no room for a prompt.")
        encoded = policy.rows.encode_rows(rows, (), min(room, options.max_prompt_length or room))
        usable = [(row, own.prompt) for row, own in zip(rows, encoded, strict=True) if isinstance(own, Tokens)]
        dropped, cut = count_unfit(encoded)
        if not usable:
            raise InputError(f"No prompt is usable: dropped {describe_counts(dropped)}.")
        log_unfit("held-out", dropped, cut)
        fitting = [one for one in usable for _ in range(k)]
        rows, prompts = [row for row, _ in fitting], [ids for _, ids in fitting]
        ids = policy.sample(prompts, options.max_new_tokens, options.temperature, options.seed)
        texts = [policy.rows.decode_reply(row["prompt"], *own) for row, *own in zip(rows, prompts, ids, strict=True)]
        return cls(rows, prompts, ids, texts, k)

    def by_prompt(self, values: Any) -> np.ndarray:
        return np.reshape(values, (-1, self.k)).sum(axis=1)

    def costs(self, policy: Policy, reference: Policy, options: EvaluationOptions) -> dict[str, Estimate]:
        """Perplexity, KL divergence, length and latency. These replies must have been sampled from `policy`."""
        seed, lengths = options.seed, self.by_prompt([len(reply) for reply in self.ids])
        expected = self.by_prompt(reference.log_probs(self.prompt_ids, self.ids, options.temperature))
        costs = {"reply_perplexity": perplexity(expected, lengths, seed)}
        if policy is not reference:
            own = self.by_prompt(policy.log_probs(self.prompt_ids, self.ids, options.temperature))
            costs["kl"] = ratio_estimate((own - expected) / self.k, None, seed)
        median_prompt = sorted(self.prompt_ids, key=len)[len(self.prompt_ids) // 2]
        latency = {"value": policy.latency_ms(median_prompt)}
        return costs | {"reply_length": ratio_estimate(lengths / self.k, None, seed), "latency_ms": latency}

    def prompt_perplexity(self, policy: Policy, seed: int) -> dict[str, Estimate]:
        """For data without replies, the prompts are the only held-out text."""
        if not (prompts := [ids for ids in self.prompt_ids[:: self.k] if len(ids) > 1]):
            return {}
        log_probs = policy.log_probs([ids[:1] for ids in prompts], [ids[1:] for ids in prompts])
        return {"perplexity": perplexity(log_probs, np.array([len(ids) - 1 for ids in prompts]), seed)}

    def samples(self, reference: Replies) -> list[Record]:
        return [
            sample_of(self.rows[row]["prompt"], self.texts[row], reference.texts[row])
            for row in range(0, len(self.rows), self.k)[:SAMPLES]
        ]


class StakeholderRewards:
    """Scores replies with the reward of each stakeholder."""

    def __init__(self, stakeholders: Sequence[Stakeholder], sources: RewardSources, trainer_state: Any) -> None:
        self._sources, self._trainer_state = sources, trainer_state
        self._functions = {stakeholder.name: sources.function_for(stakeholder) for stakeholder in stakeholders}
        sources.place_models()
        self._entitlements = {stakeholder.name: float(stakeholder.entitlement) for stakeholder in stakeholders}
        self._stakeholders = stakeholders
        self._signs = np.array([-1 if stakeholder.cost else 1 for stakeholder in stakeholders])

    def score(self, replies: Replies, policy: Policy) -> np.ndarray:
        """Rewards of shape (prompts, replies, stakeholders). Costs are negated, and NaN means no opinion."""
        self._sources.eos_token_ids = policy.eos_token_ids
        self._sources.template_options = dict(policy.rows.template_options)
        arguments = reward_arguments(replies.rows, replies.texts, replies.ids, self._trainer_state)
        rewards = call_rewards(list(self._functions), list(self._functions.values()), arguments)
        check_finite(rewards, list(self._functions))
        return (self._signs * apply_conditions(rewards, self._stakeholders)).reshape(-1, replies.k, len(self._signs))

    def fairness(self, rewards: np.ndarray, baseline: np.ndarray, replies: Replies, seed: int) -> Record:
        groups = [row.get("group") for row in replies.rows[:: replies.k]]
        return reward_fairness(rewards, baseline, self._entitlements, groups, seed, self._signs)


def reward_fairness(
    rewards: np.ndarray,
    baseline: np.ndarray,
    entitlements: dict[str, float],
    groups: list,
    seed: int,
    signs: np.ndarray | int = 1,
) -> Record:
    """Summarise the stakeholders' gains on sampled replies.

    The policy's `rewards` and the reference's `baseline` both have the shape (prompts, replies, stakeholders).
    Costs are negated in them, and have −1 in `signs`.
    """
    prompts, k, n = rewards.shape
    keys, reference = np.repeat(np.arange(prompts), k).tolist(), ReferenceRewards(n)
    reference.add(keys, baseline.reshape(-1, n))
    reference.find_missing_scales(keys, rewards.reshape(-1, n))
    own, theirs = np.ma.masked_invalid(rewards), np.ma.masked_invalid(baseline)
    gains = ((own.mean(axis=1) - theirs.mean(axis=1)) / reference.units(keys, rewards.reshape(-1, n))).filled(np.nan)
    if silent := [name for name, column in zip(entitlements, gains.T, strict=True) if np.isnan(column).all()]:
        raise InputError(f"The reward of {silent[0]!r} scored no prompt for both the model and its reference.")
    # The i-th replies of the two models come from the same noise, so the win rate compares only the other pairings.
    wins = ((np.sign(own[:, :, None] - theirs[:, None]) + 1) / 2)[:, ~np.eye(k, dtype=bool)].mean(axis=1).filled(np.nan)

    entitled = np.array(list(entitlements.values())) > 0
    # Swapping every other reply between the two models cancels a real change, and leaves the noise.
    noise_only = ((own - theirs) * (-1) ** np.arange(k)[:, None]).sum(axis=1).filled(np.nan)
    conflicts = {
        "conflict_rate": _conflicts(gains[:, entitled]),
        "chance_conflict_rate": _conflicts(noise_only[:, entitled]),
    }
    spreads = theirs.std(axis=(0, 1)).filled(0)
    units = np.where(spreads > 1e-12 * np.abs(reference.centres), spreads, reference.scales)
    variance, reference_variance = (
        ((part - reference.centres) / units)[..., entitled].var(axis=2).mean(axis=1).filled(0) for part in (own, theirs)
    )

    def between_stakeholders(counts: np.ndarray) -> dict[str, float]:
        ratio = counts @ variance / (counts @ reference_variance) if counts @ reference_variance > 1e-12 else np.nan
        rates = {name: counts @ found / prompts for name, found in conflicts.items()}
        return {"consensus_ratio": 1 - ratio} | rates if entitled.sum() > 1 else {}

    # Agreement is measured on the reference's replies, so that the Shapley shares do not depend on the policy.
    advantages = ((theirs - theirs.mean(axis=1, keepdims=True)) / reference.scales).filled(0).reshape(-1, n)
    weights = shapley_weights(advantages.T @ advantages, entitlements)
    raw = {
        name: signs * part.mean(axis=1).filled(np.nan) for name, part in [("reference_reward", theirs), ("reward", own)]
    }
    outcomes = Outcomes({"gain": gains, **raw, "satisfaction": wins}, np.arange(prompts), groups)
    return summarise(outcomes, entitlements, weights, seed, between_stakeholders)


def _conflicts(gains: np.ndarray) -> np.ndarray:
    return np.logical_and((gains > 0).any(axis=1), (gains < 0).any(axis=1))


def sample_beside_reference(trainer: Any, held_out: Dataset) -> list[Record]:
    """A few replies of a DPO trainer's model and of its reference, for its report."""
    if trainer.is_sharded:
        return []
    options = EvaluationOptions(max_prompts=SAMPLES, max_new_tokens=48, temperature=0.7)
    rows, (reference, context) = choose_prompts(held_out, options), trainer.as_reference()
    tokenizer = RowTokenizer(trainer.processing_class, trainer.args.style, is_seq2seq=is_seq2seq(trainer.model))
    policy = Policy(
        "", trainer.model.eval(), tokenizer, tokenizer.stop_tokens(trainer.model, rows[0]), trainer.uses_fast_forward
    )
    with trainer.accelerator.autocast():
        own = Replies.sampled(policy, rows, options, k=1)
        with context:
            earlier = Replies.sampled(replace(policy, model=reference), rows, options, k=1)
    return own.samples(earlier)


def choose_prompts(dataset: Dataset, options: EvaluationOptions) -> list[Row]:
    """Pick up to `max_prompts` distinct prompts, whatever the order of the rows, and return the first row of each."""
    by_lot = {prompt_lot(row, f"evaluation {options.seed}"): row for row in reversed(list(dataset))}
    return [by_lot[lot] for lot in sorted(by_lot)[: options.max_prompts]]
