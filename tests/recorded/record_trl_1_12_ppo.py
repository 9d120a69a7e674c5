"""Writes trl_1_12_ppo.json: what TRL 1.12's PPO, the last that TRL had, computes on one rollout of a tiny model.

pip install --no-deps --target /some/folder trl==1.12.0
PYTHONPATH=/some/folder:tests python tests/recorded/record_trl_1_12_ppo.py
"""

import inspect
import json
import tempfile
from pathlib import Path

from datasets import Dataset
from tiny import SETTINGS, tiny_model, tiny_tokenizer
from transformers import AutoModelForSequenceClassification
from trl.experimental.ppo import PPOConfig, PPOTrainer

OPTIONS = {"kl_coef": 0.3, "gamma": 0.9, "lam": 0.8, "cliprange": 0.05, "cliprange_value": 0.1, "whiten_rewards": True}
ROLLOUT = ["padding_mask", "padding_mask_p1", "scores", "logprobs", "ref_logprobs", "values", "returns", "advantages"]
UPDATE = ["micro_batch_inds", "new_logprobs", "vpred", "pg_loss", "vf_loss"]

tokenizer = tiny_tokenizer()
tokenizer.pad_token, tokenizer.padding_side = "!", "left"
# So few tokens that some replies end early.
policy, reference = tiny_model("gpt_neo", vocab_size=8), tiny_model("gpt_neo", vocab_size=8, initializer_range=0.15)
reward, value = (
    AutoModelForSequenceClassification.from_config(tiny_model("gpt_neo", vocab_size=8, num_labels=1).config)
    for _ in range(2)
)
dataset = Dataset.from_dict({"input_ids": [[2 + i % 6, 2 + i // 2] for i in range(8)]})
settings = SETTINGS | OPTIONS | {"learning_rate": 0.05, "response_length": 6, "num_ppo_epochs": 2, "stop_token": "eos"}
config = PPOConfig(tempfile.mkdtemp(), num_sample_generations=0, **settings)
trainer = PPOTrainer(config, tokenizer, policy, reference, reward, dataset, value, eval_dataset=dataset)
backward = trainer.accelerator.backward


def record_and_go_on(loss):
    seen = inspect.currentframe().f_back.f_locals
    recorded = {name: seen[name].tolist() for name in ROLLOUT + UPDATE} | {"options": OPTIONS}
    Path(__file__).with_name("trl_1_12_ppo.json").write_text(json.dumps(recorded) + "\n")
    backward(loss)


trainer.accelerator.backward = record_and_go_on
trainer.train()
