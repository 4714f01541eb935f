import os
import random

import hypothesis
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from maester.config import Config
from maester.data.toy import train_tokenizer
from tests.support.jobs import FAMILIES

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")

# A test run inside a job or with a user's settings must not inherit them.
for name in [name for name in os.environ if name.startswith(("MAESTER_", "SLURM_", "WANDB_"))]:
    del os.environ[name]
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """A folder with the sources `animals` and `numbers`, and a `tokenizer` of 300 tokens."""
    folder, chance = tmp_path_factory.mktemp("toy"), random.Random(0)
    words = {
        "animals": ["the", "cat", "dog", "sees", "chases", "a", "small", "bird", "and", "sleeps"],
        "numbers": ["one", "two", "three", "plus", "minus", "is", "seven", "twelve"],
    }
    everything = []
    for name, choices in words.items():
        texts = [" ".join(chance.choices(choices, k=chance.randint(2, 25))) for _ in range(90)]
        (folder / name).mkdir()
        pq.write_table(pa.table({"text": texts}), folder / name / "0.parquet", row_group_size=25)
        everything += texts
    train_tokenizer(everything, 300, folder / "tokenizer")
    return folder


@pytest.fixture
def tiny(toy, tmp_path):
    """Makes the config of a job that takes a few milliseconds a step."""

    def make(family="llama3", dataset=None, model=None, **settings):
        data = {"data_dirs": [toy / "animals", toy / "numbers"], "num_data_workers": 0}
        defaults = {
            "dump_dir": tmp_path / "jobs",
            "tokenizer_name": toy / "tokenizer",
            "dataset": data | (dataset or {}),
            "seq_len": 48,
            "train_batch_size": 1,
            "global_batch_size": 8,
            "train_num_steps": 6,
            "warmup_steps": 2,
            "log_freq": 1,
            "mixed_precision_param": "float32",
            "compile": False,
        }
        if family:
            sizes = FAMILIES[family]["model"] | (model or {})
            defaults |= {"model_name": family, "flavor": "debugmodel", "model": sizes}
        elif model:
            defaults["model"] = model
        return Config(**{k: v for k, v in (defaults | settings).items() if v is not None})

    return make
