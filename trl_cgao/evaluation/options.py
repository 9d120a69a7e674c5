"""The options of `evaluate`, with the help that the command shows for each."""

from dataclasses import dataclass, field

from ..checks import check_range, option
from ..data.styles import check_style_option


@dataclass
class EvaluationOptions:
    """How models are measured."""

    reference: str | None = option(
        None, "The model to compare with. By default, the one that an adapter's training started from."
    )
    beta: float | None = option(
        None, "DPO's `beta`. Raising it moves gains on pairs towards ±1. By default, the one used in training, or 0.1."
    )
    style: str | None = option(
        None, "How rows are written for the models: `plain`, `dialogue` or `chat`. By default, as in their training."
    )
    max_length: int = option(
        1024, "The most tokens in a prompt and its reply together. Raising it cuts fewer rows, and is slower."
    )
    max_prompt_length: int | None = option(
        None, "The most tokens in a prompt that replies are sampled for. Raising it cuts fewer prompts, and is slower."
    )
    max_prompts: int = option(
        200, "The most prompts to sample replies for, or 0 for none. Raising it narrows the intervals, and is slower."
    )
    num_generations: int = option(
        4, "How many replies each model gives to each prompt. Raising it reduces sampling noise, and is slower."
    )
    max_new_tokens: int = option(
        64, "The most tokens in a sampled reply. Raising it lets more replies finish, and is slower."
    )
    temperature: float = option(1.0, "The sampling temperature. Raising it gives more varied replies.")
    benchmarks: list[str] = field(
        default_factory=list,
        metadata={"help": "`truthfulqa` and `winogrande`: from the hub, or as `NAME=PATH` from a file or folder."},
    )
    seed: int = option(0, "Seeds the choice of prompts, the replies and the bootstrap.")
    dtype: str = option(
        "float32",
        "The type of the weights. bfloat16 is faster, but its rounding can swamp some models' gains.",
        choices=["bfloat16", "float16", "float32"],
    )
    trust_remote_code: bool = option(False, "Run code that comes with a model.")

    def __post_init__(self) -> None:
        check_style_option(self.style)
        for name in ("beta", "temperature", "max_prompt_length"):
            if (value := getattr(self, name)) is not None:
                check_range(name, value, above=True)
        lowest = {"max_length": 2, "max_prompts": 0, "num_generations": 2, "max_new_tokens": 1, "seed": 0}
        for name, limit in lowest.items():
            check_range(name, getattr(self, name), lowest=limit)
