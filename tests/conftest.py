import os

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TQDM_DISABLE="1", TOKENIZERS_PARALLELISM="false")
# Tiny models run faster without a thread pool. Child processes inherit this.
os.environ["OMP_NUM_THREADS"] = "1"

import gc
import multiprocessing
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
# Data loaders and the tests of faults share one fork server. Otherwise each child would import everything.
multiprocessing.set_forkserver_preload(
    ["trl_cgao.cli.sft", "trl_cgao.trainers.reward.trainer", "trl_cgao.trainers.ppo.trainer"]
)


@pytest.fixture(scope="module", autouse=True)
def quick_garbage_collection():
    """Each `train()` collects garbage. Going through all the libraries' objects takes longer than a tiny run."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_failed_report(caplog):
    """Training only logs a report that fails, so as not to lose the model."""
    yield
    assert not [record.exc_info for record in caplog.get_records("call") if "report failed" in record.message]


@pytest.fixture(scope="session")
def tiny_neo(tmp_path_factory):
    from tiny import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("gpt_neo"), "gpt_neo")


@pytest.fixture(scope="session")
def tiny_t5(tmp_path_factory):
    from tiny import tiny_tokenizer
    from transformers import T5Config, T5ForConditionalGeneration, set_seed

    sizes = {"vocab_size": 257, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = T5Config(**sizes, eos_token_id=0, pad_token_id=1, decoder_start_token_id=1)
    set_seed(0)
    T5ForConditionalGeneration(config).save_pretrained(folder := tmp_path_factory.mktemp("t5"))
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("TRL_CGAO_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("no copy of the public data sets: set TRL_CGAO_DATA")
    return folder
