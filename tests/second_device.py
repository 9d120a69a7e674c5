"""Stand-ins for two GPUs, which raise where CUDA would because devices are mixed, and count what costs time there.

`cpu:1` and `cpu:2` are legal devices, on which torch never allocates. Here a tensor gets such a device as a label on
ordinary memory. torch's own code then moves tensors and their gradients as it does between GPUs, and the CPU does the
arithmetic, so float32 results equal those of a plain run.

    with simulated_gpus() as counts:
        trainer = CGAODPOTrainer(...)  # With `use_cpu=True`. It trains on `FIRST_GPU`.
        trainer.train()
    print(counts.kernels, counts.waits)

They cannot show NCCL, streams, bitsandbytes, CUDA's autocast rules, or code that asks for `device.type`. Their tensors
are of no use outside the `with` block, which leaves nothing else behind.
"""

import os
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, wraps
from unittest.mock import patch

import torch
import torch.utils._device
from accelerate.state import AcceleratorState
from flash_attention import flash_attention_on
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import TrainingArguments

HOST, FIRST_GPU, SECOND_GPU = torch.device("cpu"), torch.device("cpu", 1), torch.device("cpu", 2)
GPUS = (FIRST_GPU, SECOND_GPU)

aten = torch.ops.aten
_COPIES = {aten.copy_, aten._to_copy}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
# These give a Python value, or a tensor whose shape depends on the data.
_READ_BY_THE_HOST = {
    aten._local_scalar_dense,
    aten._unique2,
    aten.bincount,
    aten.equal,
    aten.masked_select,
    aten.nonzero,
    aten.unique_consecutive,
    aten.unique_dim,
}


@dataclass
class Counts:
    """
    Attributes:
        kernels: Operations that a GPU ran. Each counts once, though CUDA launches several kernels for some.
        waits: Times that the host stood still until a GPU had caught up, to read from it or to copy to it.
    """

    kernels: int = 0
    waits: int = 0


@contextmanager
def simulated_gpus():
    """Inside, `GPUS` are devices, and trainers choose the first. Yields the `Counts`, which grow as code runs."""
    rules = _CudaRules()
    # transformers would load weights in other threads, where the rules do not hold.
    environment = {"ACCELERATE_TORCH_DEVICE": str(FIRST_GPU), "HF_DEACTIVATE_ASYNC_LOAD": "1"}
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, environment))
        stack.enter_context(patch.object(TrainingArguments, "device", property(_device_of_training)))
        stack.callback(AcceleratorState._reset_state, reset_partial_state=True)
        for owner, name, replacement in _beyond_the_dispatcher(rules):
            stack.enter_context(patch.object(owner, name, replacement))
        stack.enter_context(flash_attention_on(GPUS))
        stack.enter_context(rules)
        yield rules.counts


def _device_of_training(args):
    _ = args._setup_devices  # This sets up accelerate.
    return FIRST_GPU


class _CudaRules(TorchDispatchMode):
    """Checks and counts each operation, runs it on the host, and labels its results with their device."""

    def __init__(self):
        super().__init__()
        self.counts, self.generator_devices = Counts(), {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is aten.set_.source_Storage_storage_offset:
            # `deepcopy` clones a storage on the host.
            return op(args[0], _storage_on(args[0].device, args[1]), *args[2:])
        if op.is_view or torch.Tag.inplace_view in op.tags or op.overloadpacket in (aten._unsafe_view, aten.set_):
            return op(*args, **kwargs)

        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        device = kwargs.get("device") or _common_device(op, args, inputs)
        if (generator := kwargs.get("generator")) and self.generator_devices.get(generator._cdata, HOST) != device:
            raise RuntimeError(f"Expected a generator on {device} for {op}.")
        if device not in GPUS and not any(tensor.device in GPUS for tensor in inputs):
            return op(*args, **kwargs)
        self._count(op, args, device)
        return _run_on_the_host(op, args, kwargs, device)

    def _count(self, op, args, device):
        kind = op.overloadpacket
        if kind in _COPIES and HOST in (device, args[kind is aten.copy_].device):
            self.counts.waits += 1
        elif device in GPUS and kind not in _ALLOCATIONS:
            self.counts.kernels += kind is not aten._local_scalar_dense
            self.counts.waits += kind in _READ_BY_THE_HOST or (kind in _INDEXING and _indexing_waits(*args))


def _common_device(op, args, inputs):
    """Where `op` runs. The host's scalars and indices go with any device, and only a copy may span two."""
    if op.overloadpacket in _COPIES:
        return args[0].device
    if op.overloadpacket in _INDEXING:
        indices = [index for index in args[1] if index is not None and index.device != HOST]
        devices = {args[0].device} | _devices_of([*indices, *args[2:3]])
    else:
        devices = _devices_of(inputs)
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {sorted(map(str, devices))}.")
    return devices.pop() if devices else HOST


def _devices_of(tensors):
    return {tensor.device for tensor in tensors if tensor.dim() or tensor.device != HOST}


def _indexing_waits(tensor, indices, value=None, *_):
    """The host's indices are copied, and a mask is turned into indices unless it only fills in one number."""
    indices = [index for index in indices if index is not None]
    fills = value is not None and value.numel() == 1 and len(indices) == 1
    return any(index.device == HOST or (index.dtype == torch.bool and not fills) for index in indices)


def _run_on_the_host(op, args, kwargs, device):
    originals = {}

    def to_host(tensor):
        twin = _tensor_on(HOST, tensor) if tensor.device in GPUS else tensor
        originals[id(twin)] = tensor
        return twin

    def to_device(result):
        if (original := originals.get(id(result))) is None:
            return _tensor_on(device, result) if device in GPUS else result
        # It was written in place, and as an `out` perhaps resized.
        return original if original.shape == result.shape else original.set_(_tensor_on(original.device, result))

    args, kwargs = tree_map_only(Tensor, to_host, (args, kwargs))
    if kwargs.get("device") in GPUS:
        kwargs["device"] = HOST
    return tree_map_only(Tensor, to_device, op(*args, **kwargs))


def _tensor_on(device, tensor):
    """A tensor on `device` with the memory of `tensor`."""
    storage = _storage_on(device, tensor.untyped_storage())
    empty = aten.alias.default(_empty_on(device, tensor.dtype))
    return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _storage_on(device, storage):
    memory = getattr(storage, "host_memory", storage)
    if device not in GPUS:
        return memory
    labelled = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), device, memory.nbytes())
    # It does not own the memory, so this keeps that alive.
    labelled.host_memory = memory
    return labelled


@cache
def _empty_on(device, dtype):
    """Only a wrapper subclass may name any device. A view of one, taken behind its back, is a plain tensor there."""

    class Wrapper(Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    with torch._C._DisableTorchDispatch(), torch.inference_mode(False):
        return aten.alias.default(Tensor._make_wrapper_subclass(Wrapper, (0,), dtype=dtype, device=device))


def _beyond_the_dispatcher(rules):
    """(owner, name, replacement) for the parts of torch that a dispatch mode does not see."""
    # `with torch.device(...)` remembers the functions that it finds at its first use, which must be the originals.
    torch.utils._device._device_constructors()
    tolist, numpy = Tensor.tolist, Tensor.numpy

    def counted_tolist(tensor):
        return tolist(tensor.cpu())

    def checked_numpy(tensor, *, force=False):
        if tensor.device in GPUS and not force:
            raise TypeError(f"Can't convert a tensor on {tensor.device} to numpy. Use Tensor.cpu() first.")
        return numpy(tensor.cpu(), force=force)

    def moving(constructor):
        @wraps(constructor)
        def construct(*args, device=None, **kwargs):
            if device is None or torch.device(device) not in GPUS:
                return constructor(*args, device=device, **kwargs)
            requires_grad = kwargs.pop("requires_grad", False)
            moved = constructor(*args, **kwargs).to(device)
            return moved.requires_grad_() if requires_grad else moved

        return construct

    class Generator(torch.Generator):
        def __init__(self, device=HOST):
            rules.generator_devices[self._cdata] = torch.device(device)
            # Kept alive, or a later generator could get its address.
            generators.append(self)

    generators = []
    return [
        (Tensor, "is_cpu", property(lambda tensor: tensor.device == HOST)),
        (Tensor, "tolist", counted_tolist),
        (Tensor, "numpy", checked_numpy),
        (Tensor, "new_tensor", lambda like, data, **options: torch.tensor(data, **_options_of(like) | options)),
        (torch, "tensor", moving(torch.tensor)),
        (torch, "as_tensor", moving(torch.as_tensor)),
        (torch, "Generator", Generator),
    ]


def _options_of(tensor):
    return {"dtype": tensor.dtype, "device": tensor.device}
