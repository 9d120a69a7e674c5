"""GRPO with LoRA and three rewards: our trainer with one three-headed model beside TRL's with three models.

Each update has 8 replies to each of `--prompts_per_update` real prompts. Our reference rollouts are counted.
"""

import argparse
from functools import partial

import harness

GROUP = 8


def train(options: argparse.Namespace, prompts: list[str], ours: bool) -> dict[str, float]:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    from trl_cgao import CGAOGRPOConfig, CGAOGRPOTrainer

    replies = GROUP * options.prompts_per_update
    if ours:
        classes, rewards = (
            (CGAOGRPOConfig, CGAOGRPOTrainer),
            {"stakeholders": harness.three_headed_stakeholders(options)},
        )
        batches = {"per_device_train_batch_size": options.batch_size}
    else:
        classes, rewards = (GRPOConfig, GRPOTrainer), {"reward_funcs": [harness.load(options, 1) for _ in range(3)]}
        batches = {
            "per_device_train_batch_size": options.trl_batch_size,
            "generation_batch_size": GROUP * options.trl_prompts_per_generation,
        }
    config = classes[0](
        **harness.quiet_settings(),
        **batches,
        gradient_accumulation_steps=replies // batches["per_device_train_batch_size"],
        num_generations=GROUP,
        num_train_epochs=1,
        max_completion_length=options.reply_length,
        generation_kwargs={"min_new_tokens": options.reply_length},
    )
    dataset = Dataset.from_dict({"prompt": prompts})
    build = partial(
        classes[1], harness.load(options), args=config, train_dataset=dataset, peft_config=harness.lora(), **rewards
    )
    trainer, seconds = harness.timed_training(build)
    return {"replies/s": GROUP * len(prompts) / seconds, "updates": trainer.state.global_step}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--updates", type=int, default=2, help="how many to time")
    parser.add_argument("--prompts_per_update", type=int, default=4, help="each gets 8 replies")
    parser.add_argument("--max_prompt_length", type=int, default=256, help="longer prompts are left out")
    parser.add_argument("--reply_length", type=int, default=48, help="every reply has this many tokens")
    parser.add_argument("--batch_size", type=int, default=GROUP, help="our replies in each backward pass")
    parser.add_argument("--trl_batch_size", type=int, default=2, help="TRL's replies in each backward pass")
    parser.add_argument("--trl_prompts_per_generation", type=int, default=1, help="1 spares TRL all padding")
    options = parser.parse_args()
    count = options.updates * options.prompts_per_update
    rows = harness.real_rows(options, [*harness.HH, "webgpt"], count, lambda n, _: n <= options.max_prompt_length)
    side = partial(train, options, [row["prompt"] for row in rows])
    harness.compare({"tuned TRL": partial(side, False), "trl_cgao": partial(side, True)}, options.repeats, "replies/s")


if __name__ == "__main__":
    main()
