"""DPO with LoRA on HH-RLHF: `CGAODPOTrainer` with two stakeholders beside TRL's `DPOTrainer` at its fastest."""

import argparse
import tempfile
from functools import partial

import harness


def train(options: argparse.Namespace, pairs: list[dict[str, str]], batch_size: int, ours: bool, **settings) -> dict:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    from trl_cgao import CGAODPOConfig, CGAODPOTrainer

    config_class, trainer_class = (CGAODPOConfig, CGAODPOTrainer) if ours else (DPOConfig, DPOTrainer)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype="bfloat16")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    with tempfile.TemporaryDirectory() as output_dir:
        config = config_class(
            **harness.quiet_settings(output_dir),
            per_device_train_batch_size=batch_size,
            gradient_accumulation_steps=8 // batch_size,
            num_train_epochs=1,
            learning_rate=5e-5,
            max_length=options.max_length,
            **settings,
        )
        trainer, seconds = harness.timed_training(
            partial(
                trainer_class,
                model,
                args=config,
                train_dataset=Dataset.from_list(pairs),
                processing_class=tokenizer,
                peft_config=LoraConfig(r=16, lora_alpha=32, task_type="CAUSAL_LM"),
            )
        )
    return {"pairs/s": len(pairs) / seconds, "loss": trainer.state.log_history[-1]["train_loss"]}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--pairs", type=int, default=96)
    parser.add_argument("--min_length", type=int, default=0)
    parser.add_argument("--max_length", type=int, default=512)
    parser.add_argument("--trl_batch_size", type=int, default=1, choices=[1, 2, 4, 8], help="1 is fastest on a CPU")
    options = parser.parse_args()
    side = partial(train, options, harness.hh_pairs(options, options.pairs, options.min_length, options.max_length))
    sides = {"tuned TRL": partial(side, options.trl_batch_size, ours=False), "trl_cgao": partial(side, 8, ours=True)}
    harness.compare(sides, options.repeats, rate="pairs/s")


if __name__ == "__main__":
    main()
