"""Each trainer with short and long prompts and with 2, 8 and 100 stakeholders, on synthetic text.

A step has 8 pairs or replies, and replies have 32 tokens. The first step is not timed.
"""

import argparse
import random
import time
from functools import partial

import harness
import offline

STEPS = 3


def train(options: argparse.Namespace, method: str, prompt_words: int, n: int) -> dict[str, float]:
    from datasets import Dataset
    from transformers import TrainerCallback

    import trl_cgao
    from trl_cgao.trainers.base import BaseTrainer

    rng, starts, negotiating = random.Random(options.seed), [], []
    # With GPT-Neo's tokenizer, a synthetic word is about two tokens.
    rows = [{"prompt": offline.words(rng, prompt_words)} for _ in range(8 * STEPS)]
    settings, more = harness.quiet_settings() | {"max_steps": STEPS}, {}
    if method in ("DPO", "Reward"):
        for row in rows:
            row |= {side: offline.words(rng, 16) for side in ("chosen", "rejected")}
            row["preferences"] = {f"s{i}": float(rng.random() < 0.8) for i in range(n)}
    else:
        settings |= {"generation_kwargs": {"min_new_tokens": 32}}
        settings |= {"response_length": 32, "num_ppo_epochs": 1} if method == "PPO" else {"max_completion_length": 32}
        more["reward_funcs"] = [partial(_share_of_low_tokens, rng.randint(200, 5000)) for _ in range(n)]

    class Clock(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            starts.append(time.perf_counter())

    def renegotiate(*args: object, untimed: object = BaseTrainer.renegotiate, **kwargs: object) -> None:
        start = time.perf_counter()
        untimed(*args, **kwargs)
        negotiating.append(time.perf_counter() - start)

    BaseTrainer.renegotiate = renegotiate
    build = partial(
        getattr(trl_cgao, f"CGAO{method}Trainer"),
        harness.load(options, 1 if method == "Reward" else None),
        args=getattr(trl_cgao, f"CGAO{method}Config")(**settings),
        train_dataset=Dataset.from_list(rows),
        peft_config=harness.lora("SEQ_CLS" if method == "Reward" else "CAUSAL_LM"),
        callbacks=[Clock],
        **more,
    )
    harness.timed_training(build)
    seconds = starts[-1] - starts[0]
    return {"s a step": seconds / (STEPS - 1), "% negotiating": 100 * sum(negotiating[1:]) / seconds}


def _share_of_low_tokens(limit: int, completion_ids: list[list[int]], **_: object) -> list[float]:
    return [sum(token < limit for token in ids) / len(ids) for ids in completion_ids]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--methods", nargs="+", default=["DPO", "Reward", "GRPO", "PPO"])
    options = parser.parse_args()
    for method in options.methods:
        for words, n in [(24, 2), (24, 8), (24, 100), (240, 2)]:
            figures = harness.in_fresh_process(partial(train, options, method, words, n))
            print(f"{method:<8}{words:>4} words {n:>4} stakeholders  {harness.describe(figures)}", flush=True)


if __name__ == "__main__":
    main()
