"""The stand-ins for GPUs refuse, allow and count what CUDA does."""

import copy

import pytest
import torch
from second_device import FIRST_GPU, HOST, SECOND_GPU, Counts, simulated_gpus
from tiny import relative_error
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

MIXTURES = {
    "sum": lambda own, other: own + other,
    "in place": lambda own, other: own.add_(other),
    "join": lambda own, other: torch.cat([own, other]),
    "index": lambda own, other: other[own.long()],
    "assignment": lambda own, other: own.index_put_((own.long(),), other),
}
# For each, the kernels and the waits.
COSTS = {
    "arithmetic": (lambda x: (x + 1).sum(), Counts(2, 0)),
    "views": (lambda x: x[1:].view(-1, 1).T, Counts(0, 0)),
    "the host's own work": (lambda x: torch.ones(3).sum().item(), Counts(0, 0)),
    "item": (lambda x: x[0].item(), Counts(0, 1)),
    "tolist": (lambda x: x.tolist(), Counts(0, 1)),
    "to the host": (lambda x: x.cpu(), Counts(0, 1)),
    "from the host": (lambda x: torch.tensor([1], device=x.device), Counts(0, 1)),
    "between GPUs": (lambda x: x.to(SECOND_GPU), Counts(1, 0)),
    "mask": (lambda x: x[x > 0], Counts(2, 1)),
}


@pytest.mark.parametrize("device", [HOST, SECOND_GPU], ids=str)
@pytest.mark.parametrize("mix", MIXTURES.values(), ids=MIXTURES)
def test_mixed_devices_raise(mix, device):
    with simulated_gpus():
        own, other = torch.ones(3, device=FIRST_GPU), torch.ones(3, device=device)
        with pytest.raises(RuntimeError, match="same device"):
            mix(own, other)
        assert mix(own, other.to(FIRST_GPU)).device == FIRST_GPU


def test_numpy_and_the_hosts_generator_are_refused():
    with simulated_gpus():
        with pytest.raises(TypeError, match="numpy"):
            torch.ones(3, device=FIRST_GPU).numpy()
        with pytest.raises(RuntimeError, match="generator"):
            torch.rand(3, device=FIRST_GPU, generator=torch.Generator())


def test_the_hosts_scalars_and_indices_go_with_any_device():
    with simulated_gpus():
        result = copy.deepcopy(torch.arange(4, device=SECOND_GPU)[torch.tensor([3, 1])] * torch.tensor(2))
        assert (result.device, result.tolist()) == (SECOND_GPU, [6, 2])


def test_a_gradient_goes_back_to_the_device_of_its_weight():
    with simulated_gpus():
        weight = torch.tensor([1.0, 2.0], device=FIRST_GPU, requires_grad=True)
        weight.to(SECOND_GPU).square().cpu().sum().backward()
        assert weight.is_leaf and (weight.grad.device, weight.grad.tolist()) == (FIRST_GPU, [2.0, 4.0])


@pytest.mark.parametrize(("work", "cost"), COSTS.values(), ids=COSTS)
def test_kernels_and_waits_are_counted(work, cost):
    with simulated_gpus() as counts:
        numbers = torch.ones(3, device=FIRST_GPU)
        counts.kernels = 0
        work(numbers)
    assert counts == cost


def test_nothing_is_left_behind():
    before = dict(vars(torch.Tensor)), torch.tensor, torch.Generator
    with simulated_gpus():
        assert torch.ones(1, device=FIRST_GPU).device == FIRST_GPU
    assert (dict(vars(torch.Tensor)), torch.tensor, torch.Generator) == before
    assert torch.ones(1, device=FIRST_GPU).device == HOST


def test_flash_attention_is_causal_attention_in_one_kernel():
    """Two sequences of 6 tokens, with 4 query heads to 2 key heads."""
    torch.manual_seed(0)
    inputs = [torch.randn(12, heads, 8).half().requires_grad_() for heads in (4, 2, 2)]
    by_sequence = (states.float().unflatten(0, (2, 6)).transpose(1, 2) for states in inputs)
    expected = scaled_dot_product_attention(*by_sequence, is_causal=True, enable_gqa=True)
    with simulated_gpus() as counts:
        starts = torch.tensor([0, 6, 12], dtype=torch.int32, device=FIRST_GPU)
        on_gpu = [states.to(FIRST_GPU) for states in inputs]
        actual = varlen_attn(*on_gpu, starts, starts, 6, 6, window_size=(-1, 0), enable_gqa=True)
        assert counts.kernels == 1
        gradients = torch.autograd.grad(actual.square().sum(), inputs)
    for ours, theirs in zip(gradients, torch.autograd.grad(expected.square().sum(), inputs), strict=True):
        assert relative_error(ours.float(), theirs.float()) < 1e-2
