import os

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TQDM_DISABLE="1", TOKENIZERS_PARALLELISM="false")

from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """Tiny models run faster without a thread pool."""
    import torch

    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def tiny_neo(tmp_path_factory):
    from tiny import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("gpt_neo"), "gpt_neo")


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("TRL_CGAO_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("no copy of the public data sets: set TRL_CGAO_DATA")
    return folder
