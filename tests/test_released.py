import json
import zipfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from released import METHODS, trainer_for
from safetensors.numpy import load_file
from transformers import TrainerCallback

from trl_cgao import write_report
from trl_cgao.rewards.heads import Heads

RENAMED = {"clues": "signal_statistics", "debts": "min_gain_debts", "tastes": "meter/preference_directions"}
RENAMED |= {"shortfall_integrals": "min_gain_debts"}


@pytest.mark.parametrize(
    "archive", sorted(Path(__file__).parent.glob("recorded/checkpoints_*.zip")), ids=lambda p: p.stem
)
@pytest.mark.parametrize("method", METHODS)
def test_released_checkpoints_resume_whole_and_their_records_are_read(tiny_neo, tmp_path, archive, method):
    zipfile.ZipFile(archive).extractall(tmp_path)
    checkpoint, trainer, restored = tmp_path / method, trainer_for(method, tiny_neo, tmp_path / "out"), {}

    class LookAtTheStart(TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            restored.update({name: value.copy() for name, value in trainer.saved_state.arrays().items()})

    trainer.add_callback(LookAtTheStart)
    assert trainer.train(str(checkpoint)).global_step == 8
    for name, value in load_file(checkpoint / "cgao_state.safetensors").items():
        np.testing.assert_array_equal(restored[name if "format_4" in archive.name else RENAMED.get(name, name)], value)
    (result,) = write_report([checkpoint], tmp_path / "report.html")
    assert result.run == json.loads((checkpoint / "cgao_run.json").read_text())
    if method == "Reward":
        saved = json.loads((checkpoint / "cgao_reward.json").read_text())
        assert asdict(Heads.load(str(checkpoint))) | {"format_version": 1} == {"style": None} | saved


def test_a_released_checkpoint_is_not_resumed_with_muon(tiny_neo, tmp_path):
    zipfile.ZipFile(Path(__file__).parent / "recorded/checkpoints_0.3.0.zip").extractall(tmp_path)
    trainer = trainer_for("DPO", tiny_neo, tmp_path / "out", use_muon=True)
    with pytest.raises(ValueError, match="`use_muon` cannot change"):
        trainer.train(str(tmp_path / "DPO"))
