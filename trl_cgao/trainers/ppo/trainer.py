"""PPO for several stakeholders. To follow one rollout, read `make_rollout` and `compute_loss`, with `losses.py`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from peft import PeftConfig
from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel, TrainerCallback

from ...compat.grpo import Batch, Rows
from ...stakeholder import Stakeholders
from ..distributed import own_part
from ..grpo.advantages import Rollout
from ..grpo.trainer import CGAOGRPOTrainer, Prompts
from .config import CGAOPPOConfig
from .critic import CRITIC, ActorCritic, Critic
from .losses import advantages_and_returns, clipped_value_losses, kl_penalties
from .sampler_kl import log_probs_as_sampled


class CGAOPPOTrainer(CGAOGRPOTrainer):
    """PPO for several stakeholders: each has its own critic, and the policy follows their weighted advantages.

    Rollouts and the clipped policy loss are those of `CGAOGRPOTrainer`.

    Args:
        model: A model, a PEFT model, or the folder or hub name of a model or of an adapter to train further.
        reward_funcs: Reward functions, classifiers or their names. Each becomes a stakeholder, and so does each head
            of a `CGAORewardTrainer` model. The config's `reward_weights` are their entitlements.
        args: The configuration.
        train_dataset: Rows with a `prompt`, as text or messages. Reward functions get the other columns.
        eval_dataset: Held-out rows of the same kind, or a mapping from names to such data sets.
        processing_class: The tokenizer. By default the model's.
        reward_processing_classes: A tokenizer or None for each of `reward_funcs`. By default each classifier's own.
        callbacks: More `TrainerCallback`s.
        optimizers: Only `(None, scheduler)` is accepted, since an optimizer made earlier would not train the critic.
        quantization_config: Quantises a model that is given by name.
        peft_config: A new adapter to train. Without one, the whole model or its own adapter is trained.
        tools: Functions that the model may call while it replies, as in TRL.
        rollout_func: Samples the policy's replies in place of the trainer, as in TRL's `GRPOTrainer`.
        environment_factory: Makes environments, as in TRL. A class with `get_reward` is a stakeholder of its name.
        stakeholders: `Stakeholder`s. One without a `reward` stands for the reward of its name in `reward_funcs`.
        reward_model: TRL 1.12's name for `reward_funcs`.
        ref_model: Must be None. The reference is `model` as it is passed in.
        value_model: Must be None. The critic is a head on the policy's own backbone.

    Example:
        ```python
        from datasets import Dataset
        from peft import LoraConfig
        from trl_cgao import CGAOPPOConfig, CGAOPPOTrainer

        trainer = CGAOPPOTrainer(
            "EleutherAI/gpt-neo-125m",
            args=CGAOPPOConfig("runs/ppo", learning_rate=3e-4, total_episodes=16),
            reward_model="runs/reward",
            train_dataset=Dataset.from_dict({"prompt": [f"Tip {i}:" for i in range(16)]}),
            peft_config=LoraConfig(task_type="CAUSAL_LM"),
        )
        trainer.train()
        trainer.save_model()
        ```
    """

    method, tags, config_class = "PPO", ["trl", "ppo", "cgao"], CGAOPPOConfig
    paper = {"title": "Proximal Policy Optimization Algorithms", "id": "1707.06347"}

    def __init__(
        self,
        model: str | PreTrainedModel,
        reward_funcs: Any = None,
        args: CGAOPPOConfig | None = None,
        train_dataset: Prompts | None = None,
        eval_dataset: Prompts | dict[str, Prompts] | None = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple = (None, None),
        quantization_config: BitsAndBytesConfig | None = None,
        peft_config: PeftConfig | None = None,
        tools: list[Callable] | None = None,
        rollout_func: Callable | None = None,
        environment_factory: Any = None,
        *,
        stakeholders: Stakeholders | None = None,
        reward_model: Any = None,
        ref_model: None = None,
        value_model: None = None,
    ) -> None:
        if ref_model is not None:
            raise ValueError("Leave out `ref_model`: the reference is `model` as it is passed in.")
        if value_model is not None:
            raise ValueError("Leave out `value_model`: the critic is a head on the policy's own backbone.")
        if reward_model is not None and reward_funcs is not None:
            raise ValueError("Give either `reward_model` or `reward_funcs`, not both.")
        if optimizers[0] is not None:
            raise ValueError("`optimizers` is not supported: an optimizer made earlier would not train the critic.")
        super().__init__(
            model,
            reward_funcs if reward_model is None else reward_model,
            args,
            train_dataset,
            eval_dataset,
            processing_class,
            reward_processing_classes,
            callbacks,
            optimizers,
            quantization_config,
            peft_config,
            tools,
            rollout_func,
            environment_factory,
            stakeholders=stakeholders,
        )
        if self.is_sharded:
            raise ValueError("PPO's critic needs whole weights in each process. Use DDP, or DeepSpeed up to stage 2.")
        self.critic = Critic(self.model, 1 if self.args.is_pooled else len(self.stakeholders))
        self.saved_state.parts[f"{CRITIC}/"] = self.critic
        if self.use_vllm:
            self.hide_from_vllm(CRITIC)

    def make_rollout(self, rows: Rows) -> Batch:
        """From this process's rows, one for each reply, to the batch that `compute_loss` trains on."""
        actor_critic = ActorCritic(self.model)
        rollout = self.collect_rollout(rows, actor_critic)
        batch, mask = rollout.batch, rollout.batch["completion_mask"]
        actions = _actions(batch)
        # TRL skips this pass if the rollout is used for a single optimizer step.
        if "old_per_token_logps" not in batch:
            batch["old_per_token_logps"] = self.completion_log_probs(actor_critic, batch)
        values = actor_critic.values(mask.size(1))
        kl = kl_penalties(*log_probs_as_sampled(self, batch), self.args.kl_estimator).where(actions > 0, 0)

        scores, weights = (torch.from_numpy(array).to(values) for array in self._scores_and_weights(rollout))
        last_tokens = batch["completion_ids"].gather(1, mask.sum(dim=1, keepdim=True) - 1)
        has_ended = torch.isin(last_tokens, torch.tensor(self.eos_token_ids, device=mask.device))
        scores = own_part(scores, self.accelerator) - (self.args.missing_eos_penalty or 0) * ~has_ended
        total = partial(self.accelerator.reduce, reduction="sum")
        advantages, returns = advantages_and_returns(scores, kl, values, actions, weights, self.args, total)

        self.add_metric("objective/kl", self.accelerator.gather(kl.sum(dim=1)).mean().item())
        self.log_advantages(
            self.accelerator.gather(advantages.sum(dim=1) / actions.sum(dim=1)).tolist(), from_groups=False
        )
        return batch | {"advantages": advantages, "returns": returns, "old_values": values, "scored": ~scores.isnan()}

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        """TRL's clipped policy loss on one micro-batch, plus the critics' clipped value loss."""
        mask, actor_critic = _actions(inputs), ActorCritic(model)
        # TRL trims the padding off its own tensors only.
        inputs = inputs | {name: inputs[name][:, : mask.size(1)] for name in ("advantages", "returns", "old_values")}
        policy_loss = super().compute_loss(actor_critic, inputs, return_outputs, num_items_in_batch)

        values = actor_critic.values(mask.size(1))
        losses = clipped_value_losses(values, inputs["old_values"], inputs["returns"], self.args.cliprange_value)
        # The critic of a stakeholder who is only monitored must not change the backbone.
        is_trained = mask.new_tensor([1] if self.args.is_pooled else [s.is_trained_for for s in self.stakeholders])
        summed = (losses * mask[..., None] * (inputs["scored"] * is_trained)[:, None]).sum() / is_trained.sum()
        # Like the policy loss, it is a mean over the optimizer step's tokens.
        micro_batches = self.current_gradient_accumulation_steps if self.model.training else 1
        part_of_rollout = micro_batches / self.args.steps_per_generation if self.model.training else 1
        value_loss = summed / (inputs["num_items_in_batch"] / self.accelerator.num_processes * part_of_rollout)

        for name, loss in {"loss/policy_avg": policy_loss, "loss/value_avg": value_loss}.items():
            self.add_metric(name, self.accelerator.gather(loss.detach()).mean().item() * micro_batches)
        return policy_loss + self.args.vf_coef * value_loss

    def _scores_and_weights(self, rollout: Rollout) -> tuple[np.ndarray, np.ndarray]:
        """For each critic, the reward on each reply's last token (replies, critics), and its weight (critics,)."""
        if self.args.is_pooled:
            # As in TRL, a missing reward counts as 0.
            return np.nan_to_num(rollout.rewards) @ self.negotiator.entitlements[:, None], np.ones(1)
        centred = rollout.rewards - rollout.baselines
        if rollout.group_size > 1:
            # Differences between prompts can be many times those within one, and the critic is slow to learn them.
            grouped = np.ma.masked_invalid(centred).reshape(-1, rollout.group_size, centred.shape[1])
            centred = (grouped - grouped.mean(axis=1, keepdims=True)).filled(np.nan).reshape(centred.shape)
        return centred / rollout.units, rollout.weights


def _actions(batch: Batch) -> Tensor:
    """(B, T) marks the tokens that the policy chose: not padding, nor what a tool or an environment answered."""
    return batch["completion_mask"] * batch.get("tool_mask", 1)
