"""Our update beside stock TRL's, on the device at hand."""

import random
import warnings

import harness
import offline

_ONLINE = {"GRPO": {"max_completion_length": 16}, "PPO": {"response_length": 16}}


def _trainer(method: str, model: str, ours: bool, dtype: str, batch_size: int = 8) -> object:
    import torch
    import trl
    from datasets import Dataset

    import trl_cgao

    # TRL has no PPO, so there our plain pass stands in.
    is_stock = not ours and method != "PPO"
    rng, package, name = random.Random(0), trl if is_stock else trl_cgao, ("" if is_stock else "CGAO") + method
    # Prompts pass the 256-token window. Online ones have one length, since padding changes TRL's results.
    lengths = [270 if method in _ONLINE else rng.randint(5, 400) for _ in range(3 * batch_size)]
    rows = [{"prompt": offline.words(rng, length)} for length in lengths]
    settings = harness.quiet_settings() | {"optim": "sgd", "learning_rate": 1e-2, "max_grad_norm": 0, "max_steps": 1}
    settings |= {
        "bf16": dtype == "bfloat16",
        "model_init_kwargs": {"dtype": dtype},
        "per_device_train_batch_size": batch_size,
    }
    more = {"peft_config": harness.lora()}
    if method in _ONLINE:
        settings |= {"num_generations": 4, **_ONLINE[method]}
        settings |= {} if is_stock else {"weighting": "fixed", "fast_forward": ours}
        # By place, not by text: the two passes draw different replies for the reference.
        more["reward_funcs"] = lambda completions, **_: [float(row**2 % 7) for row in range(len(completions))]
    else:
        rows = [row | {side: offline.words(rng, rng.randint(3, 60)) for side in ("chosen", "rejected")} for row in rows]
    if method == "Reward":
        from transformers import AutoModelForSequenceClassification, set_seed

        # One random head for both sides, and a pad token under which both read the EOS.
        set_seed(0)
        del settings["model_init_kwargs"]
        more = {"peft_config": harness.lora("SEQ_CLS"), "processing_class": _padding_with_w0(model)}
        model = AutoModelForSequenceClassification.from_pretrained(model, num_labels=1, dtype="bfloat16").to(
            getattr(torch, dtype)
        )
    config = getattr(package, f"{name}Config")(**settings)
    return getattr(package, f"{name}Trainer")(model, args=config, train_dataset=Dataset.from_list(rows), **more)


def _padding_with_w0(model: str) -> object:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model, pad_token="w0")


def _update(*arguments: object) -> object:
    import torch

    trainer = harness.timed_training(lambda: _trainer(*arguments))[0]
    return torch.cat([w.detach().flatten().float() for name, w in trainer.model.named_parameters() if "lora_B" in name])


def errors(model: str) -> dict[str, float]:
    """Relative errors against TRL's update in float32. Raises if one is beyond rounding."""
    figures = {}
    for method in ("DPO", "Reward", *_ONLINE):
        exact = _update(method, model, False, "float32")
        # In bfloat16, rounding would change the sampled replies.
        sides = [(True, "float32")] + [(False, "bfloat16"), (True, "bfloat16")] * (method not in _ONLINE)
        found = [float((_update(method, model, *side) - exact).norm() / exact.norm()) for side in sides]
        figures |= zip([f"{method} float32", f"{method} TRL's bfloat16", f"{method} bfloat16"], found, strict=False)
        if not found[0] < 0.01 or (found[1:] and not found[2] < 2 * found[1] + 0.02):
            raise AssertionError(f"{method} differs from TRL's: {harness.describe(figures)}")
    return figures


def kernel_errors(_: str) -> dict[str, float]:
    """FlashAttention beside plain attention in float32, forward and backward. A narrow window shows an error of one."""
    import torch

    from trl_cgao.forward import Packing
    from trl_cgao.forward.attention import PackedAttention

    torch.manual_seed(0)
    ids = torch.randint(1000, (6, 200), device="cuda")
    ids[:4, :150] = ids[0, :150].clone()
    keep = torch.arange(200, device="cuda") < torch.tensor([[151], [200], [170], [160], [1], [90]], device="cuda")
    packing, figures = Packing.from_padded(ids, keep, [[0, 1, 2, 3], [4], [5]]), {}
    states = torch.randn(3, 1, 4, len(packing.tokens), 128, device="cuda").bfloat16().float().requires_grad_()
    for window in (None, 3):
        results = []
        for dtype in (torch.float32, torch.bfloat16):
            output = PackedAttention(packing)(*states.to(dtype), window, scale=0.1, dropout_p=0.0).float()
            results.append((output, *torch.autograd.grad(output.square().sum(), states)))
        for name, exact, found in zip(("output", "gradient"), *results, strict=True):
            figures[f"{name}, window {window}"] = float((found - exact).norm() / exact.norm())
    if not max(figures.values()) < 0.02:
        raise AssertionError(f"The attention kernel is wrong: {harness.describe(figures)}")
    return figures


def host_waits(model: str) -> dict[str, float]:
    """How often one DPO step makes the host wait for a CUDA device. It must not grow with the pairs."""
    import torch

    figures = {}
    # The first run also pays for what is done once.
    for size in (4, 4, 16):
        trainer = _trainer("DPO", model, True, "bfloat16", size)
        torch.cuda.set_sync_debug_mode("warn")
        with warnings.catch_warnings(record=True, action="always") as caught:
            trainer.train()
        torch.cuda.set_sync_debug_mode("default")
        figures[f"waits with {size} pairs"] = sum("synchroniz" in str(warning.message) for warning in caught)
    if figures["waits with 16 pairs"] > figures["waits with 4 pairs"] + 4:
        raise AssertionError(f"The host waits for each pair: {harness.describe(figures)}")
    return figures
