"""The cheap settings through the real trainers: a tiny random GPT-Neo, whose reply is one word."""

import tempfile
from typing import Any

import numpy as np
import torch
from bandit import Choices
from contest import own_gains
from datasets import Dataset
from methods import ABLATIONS, altered
from peft import LoraConfig
from tastes import FEATURES, Tastes
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import GPTNeoConfig, GPTNeoForCausalLM, PreTrainedTokenizerFast

from trl_cgao import CGAODPOConfig, CGAODPOTrainer, CGAOGRPOConfig, CGAOGRPOTrainer, Stakeholder
from trl_cgao.records import Record

_WORDS, _PROMPTS, _STEPS, _BATCH = 256, 8, 40, 64


class TinyTrainers(Choices):
    def __init__(self, setting: str, learner: str, seed: int) -> None:
        self._learner, self._seed, rng = learner, seed, np.random.default_rng([seed, 0])
        self.tastes, self._words = Tastes(setting, rng), rng.normal(size=(_WORDS, FEATURES))
        self.features = np.broadcast_to(self._words, (_PROMPTS, _WORDS, FEATURES))
        self.reference = _first_logits(self._model())

    def logits(self, parameters: np.ndarray) -> np.ndarray:
        return self.reference + parameters

    def ablate(self) -> dict[str, Any]:
        """The figures of CGAO, of uniform weights and of each ablation."""
        everyone, results = np.ones(self.tastes.n), {}
        for name, options in ({"cgao": {}, "uniform": {"weighting": "fixed"}} | ABLATIONS).items():
            with altered(name):
                results[name] = self.train(everyone, **options)
        alone = [self.train(claims, weighting="fixed") for claims in np.eye(self.tastes.n)]
        return results | {"alone": own_gains(alone), "sound": self.tastes.sound}

    def train(self, entitlements: np.ndarray, **options: Any) -> Record:
        rng = np.random.default_rng([self._seed, 1])
        options |= {"max_steps": _STEPS, "per_device_train_batch_size": _BATCH, "seed": self._seed, "bf16": False}
        options |= {"learning_rate": 2e-3, "activation_checkpointing": False}
        options |= {"output_dir": tempfile.gettempdir(), "save_strategy": "no", "disable_tqdm": True}
        if self._learner == "DPO":
            kind, config, rows = CGAODPOTrainer, CGAODPOConfig(**options, beta=0.25), self._pairs(rng)
        else:
            kind, config = CGAOGRPOTrainer, CGAOGRPOConfig(**options, max_completion_length=1)
            rows = [{"prompt": f"w{word}"} for word in range(1, 1 + _PROMPTS)]
        trainer = kind(
            self._model(),
            args=config,
            train_dataset=Dataset.from_list(rows),
            processing_class=_tokenizer(),
            peft_config=LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM", target_modules="all-linear"),
            stakeholders=[Stakeholder(str(i), claim, self._reward(i, rng)) for i, claim in enumerate(entitlements)],
        )
        trainer.writes_report = False
        trainer.train()
        return self.measure(_first_logits(trainer.model.eval()) - self.reference)

    def _model(self) -> GPTNeoForCausalLM:
        torch.manual_seed(self._seed)
        sizes = {"vocab_size": _WORDS, "hidden_size": 32, "num_layers": 1, "num_heads": 2, "max_position_embeddings": 8}
        config = GPTNeoConfig(**sizes, attention_types=[[["global"], 1]], tie_word_embeddings=False, eos_token_id=0)
        config.bos_token_id, config.initializer_range = None, 0.1
        model = GPTNeoForCausalLM(config)
        # So that the model can learn every taste equally well.
        model.lm_head.weight.data[:, :FEATURES] = 0.15 * torch.from_numpy(self._words)
        return model

    def _pairs(self, rng: np.random.Generator) -> list[dict]:
        prompts, first, second = (rng.integers(1, top, _STEPS * _BATCH) for top in (1 + _PROMPTS, _WORDS, _WORDS))
        labels = self.tastes.labels(self._words[first] - self._words[second], rng)
        return [
            {"prompt": f"w{prompt}", "chosen": f" w{a} ", "rejected": f" w{b} "}
            | {"preferences": {str(i): label for i, label in enumerate(own)}}
            for prompt, a, b, own in zip(prompts, first, second, labels, strict=True)
            if a != b
        ]

    def _reward(self, stakeholder: int, rng: np.random.Generator) -> Any:
        def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
            return self.tastes.rewards(self._words[[ids[0] for ids in completion_ids]], rng)[:, stakeholder].tolist()

        return reward


@torch.no_grad()
def _first_logits(model: Any) -> np.ndarray:
    return model(input_ids=torch.arange(1, 1 + _PROMPTS)[:, None]).logits[:, 0].double().numpy()


def _tokenizer() -> PreTrainedTokenizerFast:
    tokenizer = Tokenizer(models.WordLevel({f"w{word}": word for word in range(_WORDS)}, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="w0")
