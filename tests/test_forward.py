import copy

import pytest
import torch
from peft import PromptTuningConfig, get_peft_model
from tiny import lora, relative_error, tiny_model
from transformers import AutoModelForCausalLM
from trl.trainer.utils import pad

from trl_cgao.forward import GradientProbe, Packing, Sampling, enable_packing, packing_obstacle, sample_replies
from trl_cgao.forward.head import score_tokens
from trl_cgao.forward.models import PACKED_MODEL_TYPES

GROUPS = [(0, 2, 3), (1,)]


def padded_batch(prompt=20, left=False):
    """Three sequences with one prompt and a fourth with another, and labels on their replies."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(1, 257, (4, prompt + 15), generator=generator)
    ids[[2, 3], :prompt] = ids[0, :prompt].clone()
    ids[3, : prompt + 3] = ids[2, : prompt + 3]
    column = torch.arange(ids.size(1))
    mask = column < prompt + torch.tensor([15, 4, 9, 12])[:, None]
    labels = ids.masked_fill(~mask | (column < prompt), -100)
    if left:
        return [torch.cat([torch.full((4, 3), fill), x], 1) for x, fill in ((ids, 0), (mask, False), (labels, -100))]
    return ids, mask, labels


def plain_log_probs(model, ids, mask, labels):
    logits = model(input_ids=ids, attention_mask=mask.long()).logits[:, :-1].float()
    return -torch.nn.functional.cross_entropy(logits.mT, labels[:, 1:], reduction="none")


def packed_log_probs(model, ids, mask, labels):
    return model(packing=Packing.from_padded(ids, mask, GROUPS), labels=labels).log_probs


def gradient(model, log_probs):
    model.zero_grad()
    (log_probs.sum(dim=1) @ torch.tensor([1.0, 2, -1, 0.5])).backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]).float()


def test_a_prompt_is_packed_once_and_padding_not_at_all():
    ids, mask, _ = padded_batch()
    packing = Packing.from_padded(ids, mask, GROUPS)
    assert packing.group_sizes == [20 + 15 + 9 + 12, 24]
    assert torch.equal(packing.tokens[packing.index][mask], ids[mask])


@pytest.mark.parametrize("model_type", sorted(PACKED_MODEL_TYPES))
@pytest.mark.parametrize("prompt", [20, 300])
def test_packing_is_exact(model_type, prompt):
    plain, packed, batch = tiny_model(model_type), tiny_model(model_type), padded_batch(prompt)
    assert packing_obstacle(packed) is None
    enable_packing(packed)
    expected, actual = plain_log_probs(plain, *batch), packed_log_probs(packed, *batch)
    assert relative_error(actual.detach(), expected.detach()) < 1e-5
    assert relative_error(gradient(packed, actual), gradient(plain, expected)) < 1e-4


@pytest.mark.parametrize(
    "name", ["EleutherAI/gpt-neo-125m", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
@pytest.mark.slow
def test_packing_is_exact_on_pretrained_models(name):
    try:
        model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    batch = padded_batch(250)
    with torch.no_grad():
        expected = plain_log_probs(model, *batch)
        assert packing_obstacle(model) is None
        enable_packing(model)
        assert relative_error(packed_log_probs(model, *batch).sum(1), expected.sum(1)) < 1e-4


@pytest.mark.parametrize("model_type", ["gpt_neo", "llama"])
def test_bfloat16_is_as_close_to_float32_as_the_plain_pass_is(model_type):
    exact, batch = tiny_model(model_type), padded_batch(300)
    plain, packed = copy.deepcopy(exact).bfloat16(), copy.deepcopy(exact).bfloat16()
    enable_packing(packed)
    expected = gradient(exact, plain_log_probs(exact, *batch))
    plain_error = relative_error(gradient(plain, plain_log_probs(plain, *batch)), expected)
    assert relative_error(gradient(packed, packed_log_probs(packed, *batch)), expected) < 1.5 * plain_error < 0.2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_long_replies_get_blocks_of_their_own(dtype):
    ids = torch.randint(1, 257, (4, 400), generator=torch.Generator().manual_seed(0))
    ids[[2, 3], :100] = ids[0, :100].clone()
    batch = ids, torch.ones_like(ids), ids.masked_fill(torch.arange(400) < 100, -100)
    assert Packing.from_padded(*batch[:2], GROUPS).blocks == [(100, None), (300, 0), (300, 0), (300, 0), (400, None)]
    plain, packed = tiny_model("gpt_neo"), tiny_model("gpt_neo").to(dtype)
    enable_packing(packed)
    expected, actual = (
        gradient(plain, plain_log_probs(plain, *batch)),
        gradient(packed, packed_log_probs(packed, *batch)),
    )
    assert relative_error(actual, expected) < (1e-4 if dtype == torch.float32 else 0.1)


@pytest.mark.parametrize("model_type", sorted(PACKED_MODEL_TYPES))
@pytest.mark.parametrize(
    "options",
    [
        {"top_k": 0},
        {"temperature": 0.7, "top_k": 90, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.3, "min_new_tokens": 3},
    ],
    ids=["plain", "filtered"],
)
def test_sampling_gives_the_replies_of_generate(model_type, options):
    """Past GPT-Neo's window, with groups of unequal size, and with replies that end at different steps."""
    model, ids = tiny_model(model_type), padded_batch(250)[0]
    prompts = [ids[row, :length].tolist() for row, length in [(0, 250), (1, 7), (0, 250), (1, 30), (0, 250), (1, 7)]]
    settings = {"max_new_tokens": 40, "eos_token_id": list(range(1, 9))} | options
    padded = pad([torch.tensor(prompt) for prompt in prompts], -1, "left")
    torch.manual_seed(0)
    inputs = torch.where(padded < 0, padded[:, -1:], padded)
    expected = model.generate(inputs, attention_mask=(padded >= 0).long(), do_sample=True, pad_token_id=0, **settings)
    enable_packing(model)
    torch.manual_seed(0)
    replies = sample_replies(model, prompts, Sampling(**settings))
    assert torch.equal(pad([torch.tensor(reply) for reply in replies]), expected[:, 250:])
    assert len(set(map(len, replies))) > 1


def test_sampling_on_its_own_generator_follows_the_model_and_leaves_the_global_one_alone():
    enable_packing(model := tiny_model("gpt_neo"))
    state = torch.get_rng_state()
    replies = sample_replies(model, [[5, 6]] * 20000, Sampling(1, [0]), torch.Generator().manual_seed(0))
    assert torch.equal(torch.get_rng_state(), state)
    frequencies = torch.bincount(torch.tensor(replies)[:, 0], minlength=257) / 20000
    assert relative_error(frequencies, model(torch.tensor([[5, 6]])).logits[0, -1].softmax(0).detach()) < 0.1


def test_left_padding_changes_nothing():
    enable_packing(model := tiny_model("gpt_neo"))
    assert torch.equal(
        packed_log_probs(model, *padded_batch(left=True))[:, 3:], packed_log_probs(model, *padded_batch())
    )


@pytest.mark.parametrize("model_type", ["gpt_neo", "llama"])
def test_generation_saving_and_other_models_are_unchanged(model_type, tmp_path):
    model, other, prompt = tiny_model(model_type), tiny_model(model_type), padded_batch()[0]
    layout = [type(module) for module in other.modules()]
    enable_packing(model)
    assert torch.equal(model.generate(prompt, max_new_tokens=8), other.generate(prompt, max_new_tokens=8))
    assert [type(module) for module in tiny_model(model_type).modules()] == layout
    for name, saved in {"ours": model, "other": other}.items():
        saved.save_pretrained(tmp_path / name)
    for file in ("config.json", "model.safetensors"):
        assert (tmp_path / "ours" / file).read_bytes() == (tmp_path / "other" / file).read_bytes()


def test_what_is_not_proven_exact_is_not_packed():
    assert "tested architectures" in packing_obstacle(tiny_model("opt"))
    assert "'eager'" in packing_obstacle(tiny_model("llama", attn_implementation="eager"))
    assert "rotary" in packing_obstacle(tiny_model("llama", rope_scaling={"rope_type": "dynamic", "factor": 2.0}))
    prompt_tuning = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    assert "adapter" in packing_obstacle(get_peft_model(tiny_model("llama"), prompt_tuning))


def test_the_tiled_head_equals_a_full_softmax():
    torch.manual_seed(0)
    head, hidden = torch.nn.Linear(8, 5000, bias=False), (9 * torch.randn(600, 8)).requires_grad_()
    logits = head(hidden)
    targets = torch.where(torch.arange(600) < 100, logits.argmax(1), torch.randint(5000, (600,)))
    log_p = logits.log_softmax(1)
    chosen = log_p.gather(1, targets[:, None])[:, 0]
    expected = (
        chosen,
        -(log_p.exp() * log_p).sum(1),
        (2 * log_p).logsumexp(1),
        logits.mean(1),
        logits.argmax(1) == targets,
    )
    scores = score_tokens(hidden, head, targets, statistics=True)
    torch.testing.assert_close(tuple(scores), expected, atol=1e-4, rtol=1e-4)
    pull = torch.randn(600)
    ours, theirs = (torch.autograd.grad(x @ pull, [hidden, head.weight]) for x in (scores.log_probs, chosen))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("full", "tolerance"), [(False, 0.03), (True, 0.2)])
def test_sketches_keep_the_inner_products_of_each_examples_gradient(full, tolerance):
    model = tiny_model("llama", hidden_size=96, tie_word_embeddings=False)
    model.model.embed_tokens.requires_grad_(False)
    if not full:
        model = get_peft_model(model, lora(r=16, init_lora_weights=False))
    probe, (ids, mask, labels) = GradientProbe(model), padded_batch()
    exact = []
    for row in range(4):
        log_prob = plain_log_probs(model, ids, mask, labels)[row].sum()
        exact.append(torch.cat([g.flatten() for g in torch.autograd.grad(log_prob, [x.weight for x in probe.layers])]))
    exact = torch.stack(exact)
    probe.start(torch.unbind)
    plain_log_probs(model, ids, mask, labels).sum().backward()
    sketches = probe.stop()
    assert relative_error(sketches @ sketches.T, exact @ exact.T) < tolerance
    assert not any(module._forward_hooks for module in model.modules())
