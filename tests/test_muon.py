import numpy as np
import pytest
import torch
from tiny import dpo_trainer, labelled_pairs, lora, relative_error, trainable

MUON = {"use_muon": True, "learning_rate": 0.01}


def test_the_update_is_that_of_torchs_muon_given_by_hand(tiny_neo, tmp_path):
    ours = dpo_trainer(tiny_neo, labelled_pairs(32), tmp_path, **MUON)
    by_hand = dpo_trainer(tiny_neo, labelled_pairs(32), tmp_path)
    weights = [weight for weight in by_hand.model.parameters() if weight.requires_grad]
    by_hand.optimizer = torch.optim.Muon(weights, lr=0.01, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    start = trainable(ours.model)
    ours.train()
    by_hand.train()
    assert relative_error(trainable(ours.model) - start, trainable(by_hand.model) - start) < 1e-6


def test_resuming_is_exact_and_keeps_the_optimizer(tiny_neo, tmp_path):
    def trainer(folder, **options):
        options = MUON | {"save_strategy": "steps", "save_steps": 2} | options
        return dpo_trainer(tiny_neo, labelled_pairs(32), tmp_path / folder, **options)

    (unbroken := trainer("unbroken")).train()
    (resumed := trainer("resumed")).train(checkpoint := str(tmp_path / "unbroken/checkpoint-2"))
    np.testing.assert_array_equal(trainable(resumed.model), trainable(unbroken.model))
    with pytest.raises(ValueError, match="`use_muon` cannot change"):
        trainer("changed", use_muon=False).train(checkpoint)


@pytest.mark.parametrize("peft", [False, lora(use_dora=True)], ids=["full", "dora"])
def test_other_weights_than_loras_matrices_are_refused(tiny_neo, tmp_path, peft):
    with pytest.raises(ValueError, match="only LoRA's matrices"):
        dpo_trainer(tiny_neo, labelled_pairs(8), tmp_path, peft=peft, **MUON)
