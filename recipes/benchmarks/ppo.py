"""PPO with LoRA: our trainer with three stakeholders beside TRL 1.12's, the last to have PPO, with one reward model.

Each rollout has one reply to each of 16 real prompts, and gives 4 updates. Our reference rollouts are counted.
Install the peer first: pip install --no-deps --target /some/folder trl==1.12.0
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import harness

ROLLOUT = 16


def train_ours(options: argparse.Namespace, prompts: list[str]) -> dict[str, float]:
    from datasets import Dataset

    from trl_cgao import CGAOPPOConfig, CGAOPPOTrainer

    config = CGAOPPOConfig(
        **harness.quiet_settings(),
        per_device_train_batch_size=options.batch_size,
        gradient_accumulation_steps=ROLLOUT // options.batch_size,
        total_episodes=len(prompts),
        response_length=options.reply_length,
        generation_kwargs={"min_new_tokens": options.reply_length},
    )
    build = partial(
        CGAOPPOTrainer,
        harness.load(options),
        args=config,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        stakeholders=harness.three_headed_stakeholders(options),
        peft_config=harness.lora(),
    )
    return {"episodes/s": len(prompts) / harness.timed_training(build)[1]}


def train_peer(options: argparse.Namespace, prompts: list[str]) -> dict[str, float]:
    sys.path.insert(0, str(options.trl_1_12))
    from datasets import Dataset
    from peft import get_peft_model
    from transformers import AutoTokenizer
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    config = PPOConfig(
        **harness.quiet_settings(),
        per_device_train_batch_size=options.trl_batch_size,
        gradient_accumulation_steps=ROLLOUT // options.trl_batch_size,
        local_rollout_forward_batch_size=options.trl_forward_batch_size,
        total_episodes=len(prompts),
        response_length=options.reply_length,
        num_sample_generations=0,
    )
    dataset = Dataset.from_dict({"input_ids": tokenizer(prompts).input_ids})
    build = partial(
        PPOTrainer,
        config,
        tokenizer,
        harness.load(options),
        ref_model=None,
        reward_model=harness.load(options, 1),
        # With LoRA on the critic too, it trains no more weights than ours.
        value_model=get_peft_model(harness.load(options, 1), harness.lora("SEQ_CLS")).get_base_model(),
        train_dataset=dataset,
        eval_dataset=dataset,
        peft_config=harness.lora(),
    )
    return {"episodes/s": len(prompts) / harness.timed_training(build)[1]}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--trl_1_12", type=lambda path: Path(path).resolve(), help="the peer's folder")
    parser.add_argument("--rollouts", type=int, default=2, help="how many to time")
    parser.add_argument("--max_prompt_length", type=int, default=256, help="longer prompts are left out")
    parser.add_argument("--reply_length", type=int, default=48, help="every reply has this many tokens")
    parser.add_argument("--batch_size", type=int, default=8, help="our replies in each backward pass")
    parser.add_argument("--trl_batch_size", type=int, default=2, help="the peer's replies in each backward pass")
    parser.add_argument("--trl_forward_batch_size", type=int, default=8, help="the peer's replies in each generation")
    options = parser.parse_args()
    count = ROLLOUT * options.rollouts
    rows = harness.real_rows(options, [*harness.HH, "webgpt"], count, lambda n, _: n <= options.max_prompt_length)
    prompts = [row["prompt"] for row in rows]
    sides = {"TRL 1.12": partial(train_peer, options, prompts)} if options.trl_1_12 else {}
    sides["trl_cgao"] = partial(train_ours, options, prompts)
    harness.compare(sides, options.repeats, rate="episodes/s")


if __name__ == "__main__":
    main()
