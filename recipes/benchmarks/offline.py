"""A GPT-Neo with random weights and synthetic data, for benchmarks that must run without a network."""

import json
import random
from pathlib import Path

# Layers, hidden size, heads and vocabulary.
SIZES = {"1.3b": (24, 2048, 16, 50257), "125m": (12, 768, 12, 50257), "tiny": (2, 64, 4, 1000)}


def save_model(folder: Path, size: str, layers: int | None = None, tokenizer_name: str | None = None) -> str:
    """Without `tokenizer_name`, each word of `words` is a token."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, AutoTokenizer, GPTNeoConfig, PreTrainedTokenizerFast

    depth, width, heads, vocabulary = SIZES[size]
    depth, eos = layers or depth, vocabulary - 1
    shape = {"num_layers": depth, "hidden_size": width, "num_heads": heads, "vocab_size": vocabulary}
    config = GPTNeoConfig(
        **shape, attention_types=[[["global", "local"], depth // 2]], bos_token_id=eos, eos_token_id=eos
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    if tokenizer_name:
        AutoTokenizer.from_pretrained(tokenizer_name).save_pretrained(folder)
    else:
        tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(eos)} | {"<eos>": eos}, unk_token="w0"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>").save_pretrained(folder)
    return str(folder)


def words(rng: random.Random, count: float) -> str:
    return "".join(f" w{rng.randrange(1, 999)}" for _ in range(max(1, round(count))))


def save_data(root: Path, pairs: int) -> str:
    """A `data_root` whose lengths are spread like HH-RLHF's: about 130 tokens in a prompt, and 50 in a reply."""
    rng = random.Random(0)
    for file in ("hh-rlhf/helpful-base/test.jsonl", "hh-rlhf/harmless-base/test.jsonl", "webgpt/train.jsonl"):
        (root / file).parent.mkdir(parents=True)
        with (root / file).open("w") as stream:
            for _ in range(pairs):
                row = {"prompt": f"\n\nHuman:{words(rng, rng.lognormvariate(4.5, 0.9))}\n\nAssistant:"}
                row |= {side: words(rng, rng.lognormvariate(3.55, 0.85)) for side in ("chosen", "rejected")}
                print(json.dumps(row | {"stakeholder": Path(file).parent.name.partition("-")[0]}), file=stream)
    return str(root)
