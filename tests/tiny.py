"""Tiny random models, a byte tokenizer and synthetic rows."""

import random

import numpy as np
import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, TrainerCallback

import trl_cgao
from trl_cgao.compat.trainer import CHECKPOINTING

_WINDOWED = {"sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"], "use_sliding_window": True}
_SPECIAL = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 256},
    "mistral": {"sliding_window": 8},
    "starcoder2": {"sliding_window": 8},
    "qwen2": _WINDOWED,
    "qwen3": _WINDOWED,
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32},
    "mixtral": {"num_local_experts": 2, "router_aux_loss_coef": 0.1},
}


def tiny_tokenizer():
    vocabulary = {token: i for i, token in enumerate(["<eos>", *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}<eos>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>", chat_template=template)


def tiny_model(model_type, **overrides):
    sizes = {"vocab_size": 257, "hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 512}
    # Weights large enough that attention is far from uniform, or a wrong mask would not show.
    rest = {"initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    settings = sizes | heads | rest | _SPECIAL.get(model_type, {}) | overrides
    if model_type == "gpt_neo":
        settings["num_layers"] = settings.pop("num_hidden_layers")
    if model_type in ("gpt2", "gpt_neo", "gpt_neox", "opt"):
        del settings["num_key_value_heads"], settings["head_dim"]
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings)).eval()


def save_tiny_model(folder, model_type, **overrides):
    tiny_model(model_type, **overrides).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def random_pairs(count, seed=0, prompt_length=(3, 20), reply_length=(2, 12)):
    rng = random.Random(seed)

    def text(lengths):
        return "".join(rng.choices("abcdefgh ", k=rng.randint(*lengths)))

    return [
        {"prompt": text(prompt_length), "chosen": text(reply_length) + "x", "rejected": text(reply_length) + "y"}
        for _ in range(count)
    ]


def labelled_pairs(count, seed=0):
    """Rows on which three stakeholders agree, disagree, tie, hedge and abstain."""
    rng = random.Random(seed)
    return [
        row
        | {
            "preferences": {
                "a": rng.choice([1.0, 1.0, 0.0]),
                **{k: rng.choice([1.0, 0.0, 0.5, 0.8, None]) for k in "bc"},
            }
        }
        for row in random_pairs(count, seed)
    ]


def tastes(count, seed=0):
    """Three allies like `x` and a dissenter dislikes it. Each side also likes a letter that the other ignores."""
    rng, rows = random.Random(seed), []
    likes = {"a": (3, 1, 0), "b": (3, 1, 0), "c": (3, 1, 0), "dissenter": (-3, 0, 2)}
    for row in random_pairs(count, seed, prompt_length=(2, 4)):
        first, second = (np.array([kind >> bit & 1 for bit in range(3)]) for kind in rng.sample(range(8), 2))
        chosen, rejected = (
            "".join(pair[has] for pair, has in zip(["ox", "py", "qz"], kind, strict=True)) for kind in (first, second)
        )
        labels = {name: float(np.sign((first - second) @ taste) + 1) / 2 for name, taste in likes.items()}
        rows.append(row | {"chosen": chosen, "rejected": rejected, "preferences": labels})
    return rows


def lora(**options):
    return LoraConfig(**{"r": 4, "lora_alpha": 8, "task_type": "CAUSAL_LM", "target_modules": "all-linear"} | options)


# Float32 and plain SGD, so that updates show the gradients.
SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "activation_checkpointing": False,
    "optim": "sgd",
    "learning_rate": 0.5,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
    "num_train_epochs": 1,
    "save_strategy": "no",
    "logging_steps": 1,
    "disable_tqdm": True,
    "dataloader_pin_memory": False,
}
ADAM = {"optim": "adamw_torch", "learning_rate": 5e-3, "max_grad_norm": 1.0}


def in_installed_words(options):
    """Older versions of transformers say `gradient_checkpointing` for `activation_checkpointing`."""
    return {name.replace("activation_checkpointing", CHECKPOINTING): value for name, value in options.items()}


def build(method, model, rows, folder, *, stock=False, peft=True, trainer_options=None, stakeholders=None, **options):
    """Our trainer for `method`, or TRL's. `options` go to the config."""
    package, prefix = (trl, method) if stock else (trl_cgao, f"CGAO{method}")
    arguments = {
        "args": getattr(package, f"{prefix}Config")(str(folder), **in_installed_words(SETTINGS | options)),
        "train_dataset": Dataset.from_list(rows) if isinstance(rows, list) else rows,
        "peft_config": lora(task_type="SEQ_CLS" if method == "Reward" else "CAUSAL_LM")
        if peft is True
        else peft or None,
    }
    ours = {} if stock else {"stakeholders": stakeholders}
    return getattr(package, f"{prefix}Trainer")(model, **arguments, **ours, **trainer_options or {})


def dpo_trainer(*args, **options):
    return build("DPO", *args, **{"max_length": 512} | options)


def share_of(letters):
    """A reward function: the part of a reply's tokens that are one of `letters`."""
    tokens = set(tiny_tokenizer().convert_tokens_to_ids(list(letters)))

    def share(completion_ids, **_):
        return [sum(token in tokens for token in ids) / len(ids) for ids in completion_ids]

    return share


def online_trainer(method, model, folder, rewards=None, prompts=None, trainer_options=None, **options):
    length = {"response_length" if method == "PPO" else "max_completion_length": options.pop("length", 8)}
    rows = [{"prompt": prompt} for prompt in prompts or [row["prompt"] for row in random_pairs(16)]]
    arguments = {"reward_funcs": rewards} | (trainer_options or {})
    defaults = {"max_steps": 2, "num_generations": 4, "learning_rate": 0.05} | length
    return build(method, model, rows, folder, trainer_options=arguments, **defaults | options)


def any_trainer(method, model, folder, **options):
    """Two steps with Adam, for two or three stakeholders."""
    options = ADAM | {"max_steps": 2} | ({"num_ppo_epochs": 1} if method == "PPO" else {}) | options
    if method in ("DPO", "Reward"):
        return build(method, model, labelled_pairs(32), folder, **options)
    return online_trainer(method, model, folder, [share_of("abcdefgh"), share_of("ijklmnop")], **options)


class StopAt(TrainerCallback):
    """Ends a run early, without changing what depends on its planned length."""

    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == self.step


def trainable(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters() if parameter.requires_grad])


def update_of(trainer, **options):
    before = trainable(trainer.model)
    trainer.train(**options)
    return trainable(trainer.model) - before


def last_rollout(trainer):
    """The batch that PPO or GRPO last trained on. It is the whole rollout, unless that took several micro-batches."""
    return trainer._buffered_inputs[-1]


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def relative_error(actual, expected):
    actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
    return float((actual - expected).norm() / expected.norm())
