from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import TemperatureLogitsWarper

from ...forward import is_seq2seq, reply_logits
from ..grpo.trainer import CGAOGRPOTrainer, Rows, replace_latest
from .config import CGAOPPOConfig
from .critic import CRITIC, add_critic, hide_critic_from_vllm
from .losses import clipped_value_losses, generalized_advantages, kl_penalties, token_rewards, whiten
from .sampler_kl import sampler_log_probs, sampler_steps

# Logits over the whole vocabulary are held for this many tokens at a time.
_TOKENS_WITH_LOGITS = 1024
_NO_LONGER_NEEDED = {
    "ref_model": "the reference is `model` as it is passed in",
    "value_model": "the critic is a head on the policy's own backbone",
}


class CGAOPPOTrainer(CGAOGRPOTrainer):
    """PPO for several stakeholders: each has its own critic, and the policy follows their weighted advantages.

    It takes the arguments of `CGAOGRPOTrainer`, whose clipped policy loss it uses.

    Args:
        reward_model: Another name for `reward_funcs`. Each head of a `CGAORewardTrainer` model becomes a stakeholder.
    """

    _config_class = CGAOPPOConfig
    _name = "PPO"
    _tag_names = ["trl", "ppo", "cgao"]
    _paper = {"title": "Proximal Policy Optimization Algorithms", "id": "1707.06347"}

    def __init__(
        self, model: Any, reward_funcs: Any = None, *args: Any, reward_model: Any = None, **kwargs: Any
    ) -> None:
        for name, reason in _NO_LONGER_NEEDED.items():
            if kwargs.pop(name, None) is not None:
                raise ValueError(f"Leave out `{name}`: {reason}.")
        if reward_model is not None and reward_funcs is not None:
            raise ValueError("Give either `reward_model` or `reward_funcs`, not both.")
        super().__init__(model, reward_funcs if reward_model is None else reward_model, *args, **kwargs)
        self.critic = add_critic(self.model, len(self.stakeholders))
        if self.use_vllm:
            hide_critic_from_vllm(self.vllm_generation)
        if self.optimizer is not None:
            raise ValueError("`optimizers` is not supported: an optimizer made earlier would not train the critic.")
        # TRL's methods return log-probs alone, so the values of their forward passes collect here.
        self._values: list[Tensor] | None = None

    def _forward(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        if self._values is None:
            return super()._forward(model, *args, **kwargs)
        output = super()._forward(partial(model, with_values=True), *args, **kwargs)
        self._values.append(output.state_values)
        return output

    def _take_values(self, length: int) -> Tensor:
        values, self._values = torch.cat(self._values or [])[:, -length:], None
        return values

    def _generate_and_score_completions(self, inputs: Rows) -> dict[str, Any]:
        self._values = []
        rollout = super()._generate_and_score_completions(inputs)
        if "tool_mask" in rollout:
            raise ValueError("PPO does not support an `env_mask`: the critic takes every token for an action.")
        mask = rollout["completion_mask"]
        if "old_per_token_logps" not in rollout:
            rollout["old_per_token_logps"] = self._log_probs(self.model, rollout)
        rollout["old_values"] = self._take_values(mask.size(1))
        kl = kl_penalties(*self._log_probs_as_sampled(rollout), self.args.kl_estimator)
        rollout.update(self._advantages(rollout, kl * mask))

        metrics = self._metrics[self._mode]
        metrics["objective/kl"].append(self.accelerator.gather((kl * mask).sum(dim=1)).mean().item())
        del metrics["frac_reward_zero_std"]
        by_reply = rollout["advantages"].sum(dim=1) / mask.sum(dim=1)
        replace_latest(self._logs["advantages"], self.accelerator.gather(by_reply).tolist())
        return rollout

    @torch.no_grad()
    def _log_probs_as_sampled(self, rollout: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        """(B, T) each token's log-probability under the policy's sampler, and under the reference's."""
        config, seq2seq = self._sampler_config(), is_seq2seq(self.model)
        prompts, in_prompt = rollout["prompt_ids"], rollout["prompt_mask"].bool()
        replies, in_reply = rollout["completion_ids"], rollout["completion_mask"].bool()
        steps = sampler_steps(self.model, config, 1 if seq2seq else prompts.size(1))
        # vLLM's `sampling_mask` has made the log-probabilities those of its sampler already.
        if "sampling_mask" in rollout or all(isinstance(step, TemperatureLogitsWarper) for step in steps):
            reference, context = self.as_reference()
            with context:
                return rollout["old_per_token_logps"], self._log_probs(reference, rollout)

        # What a repetition penalty counts: a decoder's start, or the prompt with its first token as its padding.
        if seq2seq:
            history = torch.full_like(prompts[:, :1], self.model.generation_config.decoder_start_token_id)
        else:
            history = prompts.where(in_prompt, prompts.gather(1, in_prompt.long().argmax(dim=1, keepdim=True)))
        sequences, parts = torch.cat([history, replies], dim=1), []
        for rows in torch.arange(len(replies)).split(max(1, _TOKENS_WITH_LOGITS // replies.size(1))):
            part = prompts[rows], in_prompt[rows], replies[rows], in_reply[rows]
            reference, context = self.as_reference()
            with self.accelerator.autocast():
                logits = reply_logits(self.model, *part, packs=self.packs)
                with context:
                    reference_logits = reply_logits(reference, *part, packs=self.packs)
            parts.append(sampler_log_probs(logits, reference_logits, sequences[rows], steps, config.temperature))
        own, of_reference = torch.cat(parts, dim=1).where(in_reply, 0)
        return own, of_reference

    @torch.no_grad()
    def _log_probs(self, model: Any, rollout: dict[str, Tensor]) -> Tensor:
        ids, mask = (torch.cat([rollout[f"prompt_{x}"], rollout[f"completion_{x}"]], dim=1) for x in ("ids", "mask"))
        size = self.args.per_device_train_batch_size if self.model.training else self.args.per_device_eval_batch_size
        return self._get_per_token_logps_and_entropies(
            model, ids, mask, rollout["completion_ids"].size(1), size, sampling_mask=rollout.get("sampling_mask")
        )[0]

    def _advantages(self, rollout: dict[str, Tensor], kl: Tensor) -> dict[str, Tensor]:
        args, mask, values = self.args, rollout["completion_mask"], rollout["old_values"]
        reference = self._references[self._mode]
        # Differences between prompts can be many times those within one, and would drown them until the critic knew.
        means, units = reference.means(self._prompt_keys), self._units
        gains = self._own_part((self._rewards - np.where(np.isnan(means), reference.centres, means)) / units)
        scores = torch.from_numpy(gains).to(values)
        last_tokens = rollout["completion_ids"].gather(1, mask.sum(dim=1, keepdim=True) - 1)
        ended = torch.isin(last_tokens, torch.tensor(self.eos_token_ids, device=mask.device))
        scores = scores - (args.missing_eos_penalty or 0) * ~ended

        scored, total = ~scores.isnan(), partial(self.accelerator.reduce, reduction="sum")
        rewards = token_rewards(scores.nan_to_num(), args.kl_coef * kl, mask)
        if args.whiten_rewards:
            rewards = whiten(rewards, mask[..., None] * scored[:, None], total, shift_mean=False)
        with torch.autocast(mask.device.type, enabled=False):
            own = generalized_advantages(rewards, values, mask, args.gamma, args.lam)
        # Those with an opinion on a reply share all the weight on it, so that its KL still counts once.
        weights = torch.from_numpy(self._weights).to(values) * scored
        weights = weights / weights.sum(dim=1, keepdim=True).clamp(min=1e-30)
        advantages = whiten((own * weights[:, None]).sum(dim=2), mask * weights.any(dim=1, keepdim=True), total)
        return {"advantages": advantages, "returns": own + values, "scored": scored}

    def _compute_loss(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        mask = inputs["completion_mask"]
        # TRL trims the padding off its own tensors only.
        inputs = inputs | {name: inputs[name][:, : mask.size(1)] for name in ("advantages", "returns", "old_values")}
        self._values = []
        policy_loss = super()._compute_loss(model, inputs)
        values = self._take_values(mask.size(1))
        losses = clipped_value_losses(values, inputs["old_values"], inputs["returns"], self.args.cliprange_value)
        # A monitored stakeholder's critic must not pull on the backbone.
        entitled = torch.tensor([s.is_trained_for for s in self.stakeholders], device=mask.device)
        summed = (losses * mask[..., None] * (inputs["scored"] & entitled)[:, None]).sum() / entitled.sum()

        # The same mean over the optimizer step's tokens as the policy loss.
        tokens = inputs["num_items_in_batch"] / self.accelerator.num_processes
        micro_batches = self.current_gradient_accumulation_steps if self.model.training else 1
        if self.model.training:
            tokens = tokens * micro_batches / self.args.steps_per_generation
        value_loss = summed / tokens
        for name, loss in {"loss/policy_avg": policy_loss, "loss/value_avg": value_loss}.items():
            self._metrics[self._mode][name].append(self.accelerator.gather(loss.detach()).mean().item() * micro_batches)
        return policy_loss + self.args.vf_coef * value_loss

    def _resumable_state(self) -> dict[str, np.ndarray]:
        critic = {f"{CRITIC}/{name}": value.float().cpu().numpy() for name, value in self.critic.state_dict().items()}
        return super()._resumable_state() | critic

    def _resume(self, state: dict[str, np.ndarray]) -> None:
        super()._resume(state)
        self.critic.load_state_dict({name: torch.tensor(state[f"{CRITIC}/{name}"]) for name in ("weight", "bias")})
