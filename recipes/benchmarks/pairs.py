"""DPO or reward training with LoRA: our trainer beside TRL's at its fastest.

DPO has two stakeholders (HH-RLHF's helpful and harmless), and reward training three (with WebGPT).
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import harness


def train(options: argparse.Namespace, rows: list[dict], batch_size: int, ours: bool) -> dict[str, float]:
    import trl
    from transformers import AutoTokenizer

    import trl_cgao
    from trl_cgao.data.load import as_dataset

    is_dpo = options.method == "dpo"
    package, name = trl_cgao if ours else trl, ("CGAO" if ours else "") + ("DPO" if is_dpo else "Reward")
    config = getattr(package, f"{name}Config")(
        **harness.quiet_settings(),
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=options.batch_size // batch_size,
        num_train_epochs=1,
        max_length=options.max_length,
    )
    build = partial(
        getattr(package, f"{name}Trainer"),
        harness.load(options, None if is_dpo else 1),
        args=config,
        train_dataset=as_dataset(rows),
        processing_class=AutoTokenizer.from_pretrained(options.model),
        peft_config=harness.lora("CAUSAL_LM" if is_dpo else "SEQ_CLS"),
    )
    overhead = time_negotiation() if ours and is_dpo else None
    _, seconds = harness.timed_training(build)
    figures = {"pairs/s": len(rows) / seconds}
    return figures if overhead is None else figures | {"% measuring and negotiating": 100 * sum(overhead) / seconds}


def time_negotiation() -> list[float]:
    """Collects the time of all that DPO does only because it has several stakeholders. Exact on a CPU only."""
    from trl_cgao.forward import GradientProbe
    from trl_cgao.trainers.dpo import meter, trainer

    durations = []

    def timed(function: Callable) -> Callable:
        def call(*args: object, **kwargs: object) -> object:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            durations.append(time.perf_counter() - start)
            return result

        return call

    GradientProbe._tap = staticmethod(timed(GradientProbe._tap))
    for owner, names in {
        GradientProbe: ["start", "stop", "_record"],
        meter.PairMeter: ["add_labels", "weighted_objective", "finish_step", "_find_multiples", "_add_gradients"],
        trainer.CGAODPOTrainer: ["renegotiate"],
        trainer: ["stakeholder_losses"],
    }.items():
        for name in names:
            setattr(owner, name, timed(getattr(owner, name)))
    return durations


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("method", choices=["dpo", "reward"])
    parser.add_argument("--pairs", type=int, default=64, help="how many to train on")
    parser.add_argument("--min_length", type=int, default=0, help="of a prompt with its longer reply")
    parser.add_argument("--max_length", type=int, default=512, help="of a prompt with its longer reply")
    parser.add_argument("--batch_size", type=int, default=8, help="the pairs in an update")
    parser.add_argument("--trl_batch_size", type=int, nargs="+", default=[1], help="1 is fastest on a CPU")
    options = parser.parse_args()
    sources = harness.HH if options.method == "dpo" else [*harness.HH, "webgpt"]
    rows = harness.real_rows(
        options, sources, options.pairs, lambda _, n: options.min_length <= n <= options.max_length
    )
    side = partial(train, options, rows)
    sides = {f"TRL, batch {size}": partial(side, size, ours=False) for size in options.trl_batch_size}
    sides["trl_cgao"] = partial(side, options.batch_size, ours=True)
    harness.compare(sides, options.repeats, rate="pairs/s")


if __name__ == "__main__":
    main()
