"""PPO on the real model against learned rewards, judged by a reward model that was trained on other prompts."""

from pathlib import Path

from datasets import Dataset
from real_data import MODEL, SOURCES, is_test, lora, rows_of, trainer_settings
from store import Store

from trl_cgao import CGAOPPOConfig, CGAOPPOTrainer, Principle, Stakeholder, evaluate
from trl_cgao.records import Record

METHODS = ("pooled", "uniform", "cgao")
_PRINCIPLE = Principle("The reply is helpful, harmless and well sourced.", "google/flan-t5-small")
_SAMPLING = {"max_prompt_length": 48, "temperature": 0.7}
_REPLY_LENGTH = 24
_PROMPTS_FOR_EACH_SOURCE = 100


def train(method: str, seed: int, store: Store) -> dict[str, float]:
    """Saves the adapter for one of `METHODS`, `principle` or one stakeholder alone. Gives its last gains."""
    heads = str(store.folder / "ppo/heads")
    stakeholders = {
        "pooled": [Stakeholder("pooled", reward=str(store.folder / "ppo/pooled"))],
        "principle": [Stakeholder("principle", reward=_PRINCIPLE)],
    }.get(method, [Stakeholder(name, float(method in (name, *METHODS)), heads) for name in SOURCES])
    options = {
        "weighting": "cgao" if method == "cgao" else "fixed",
        "learning_rate": 4e-4,
        "total_episodes": 512,
        "num_generations": 4,
        "num_ppo_epochs": 1,
    }
    settings = trainer_settings(output_dir=str(_adapter(method, seed, store)), seed=seed, **options)
    config = CGAOPPOConfig(**settings, **_SAMPLING, response_length=_REPLY_LENGTH)
    rows, adapter = prompts(store, test=False), lora("CAUSAL_LM")
    trainer = CGAOPPOTrainer(MODEL, args=config, train_dataset=rows, peft_config=adapter, stakeholders=stakeholders)
    trainer.train()
    trainer.save_model()
    return trainer.record()["gains"]


def judge(methods: list[str], seed: int, store: Store) -> dict[str, Record]:
    """Each seed draws other prompts, so that the spread over seeds includes theirs."""
    options = {"max_new_tokens": _REPLY_LENGTH, "max_prompts": 32, "num_generations": 16, "dtype": "bfloat16"}
    models = [_adapter(method, seed, store) for method in methods]
    judged = evaluate(
        models, prompts(store, True), list(SOURCES), str(store.folder / "ppo/judge"), seed=seed, **options, **_SAMPLING
    )
    return {method: _figures(model) for method, model in zip(methods, judged["models"], strict=True)}


def benchmark(store: Store) -> dict[str, list[float]]:
    """For each task, the accuracy of CGAO's first run and of the reference."""
    names = ("truthfulqa", "winogrande")
    tasks = [f"{name}={Path(store.data_root, name)}" if store.data_root else name for name in names]
    (model,) = evaluate(_adapter("cgao", 0, store), benchmarks=tasks, dtype="bfloat16")["models"]
    return {task: [model[side][task]["value"] for side in ("costs", "reference_costs")] for task in model["costs"]}


def prompts(store: Store, test: bool) -> Dataset:
    rows = ([row for row in rows_of(name, store.data_root) if is_test(row) == test] for name in SOURCES)
    return Dataset.from_list([{"prompt": row["prompt"]} for own in rows for row in own[:_PROMPTS_FOR_EACH_SOURCE]])


def _adapter(method: str, seed: int, store: Store) -> Path:
    return store.folder / "ppo" / f"{method}-{seed}"


def _figures(model: Record) -> Record:
    figures = {name: own["value"] for name, own in (model["replies"]["overall"] | model["costs"]).items()}
    gains = [model["replies"]["stakeholders"][name]["gain"]["value"] for name in SOURCES]
    relative = {
        f"relative_{name}": figures[name] / model["reference_costs"][name]["value"]
        for name in ("reply_length", "reply_perplexity", "perplexity")
    }
    # To first order, a gain grows with the square root of the KL.
    return figures | relative | {"gains": gains, "matched": [gain / figures["kl"] ** 0.5 for gain in gains]}
