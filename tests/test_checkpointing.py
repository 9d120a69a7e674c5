"""Activation checkpointing, in each of its forms, changes no result of the fast forward pass."""

from contextlib import nullcontext

import pytest
import torch
from scenarios import METHODS, REENTRANT, trainer_for
from test_forward import gradient, packed_log_probs, padded_batch, plain_log_probs
from tiny import relative_error, save_tiny_model, tiny_model, update_of
from torch.autograd.graph import saved_tensors_hooks
from trl.trainer.utils import disable_dropout_in_model

from trl_cgao.compat.trainer import CHECKPOINTING
from trl_cgao.forward import disable_attention_dropout, enable_packing
from trl_cgao.forward.models import PACKED_MODEL_TYPES


@pytest.mark.parametrize("model_type", sorted(PACKED_MODEL_TYPES))
@pytest.mark.parametrize("reentrant", [False, True], ids=["recorded", "reentrant"])
@pytest.mark.parametrize("offload", [False, True], ids=["kept", "offloaded"])
def test_checkpointed_gradients_are_those_of_the_plain_pass(model_type, reentrant, offload):
    plain, packed, batch = tiny_model(model_type), tiny_model(model_type).train(), padded_batch()
    disable_dropout_in_model(packed)
    disable_attention_dropout(packed)
    enable_packing(packed)
    getattr(packed, f"{CHECKPOINTING}_enable")({"use_reentrant": reentrant})
    # Offloading hands the backward pass a copy of each saved tensor.
    with saved_tensors_hooks(torch.clone, lambda copy: copy) if offload else nullcontext():
        log_probs = packed_log_probs(packed, *batch)
    assert relative_error(gradient(packed, log_probs), gradient(plain, plain_log_probs(plain, *batch))) < 1e-4


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("model_type", ["gpt2", "t5"])
def test_reentrant_checkpoints_change_no_update(method, model_type, tiny_t5, tmp_path):
    model = tiny_t5 if model_type == "t5" else save_tiny_model(tmp_path / "model", model_type)
    short = {"max_steps": 2, "save_strategy": "no"}
    expected = update_of(trainer_for(method, model, tmp_path, **short))
    trainer = trainer_for(method, model, tmp_path, **short, **REENTRANT)
    assert relative_error(update_of(trainer), expected) < 1e-4
    assert trainer.uses_fast_forward and getattr(trainer.model, f"is_{CHECKPOINTING}")
