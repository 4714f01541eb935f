"""A corpus and configs so small that a step takes milliseconds."""

import random

import pyarrow as pa
import pyarrow.parquet as pq

from maester.config import Config
from maester.data.toy import train_tokenizer

# No size but the heads' is even enough to hide a mistake with short or empty shards.
SIZES = {"dim": 40, "n_layers": 2, "n_heads": 4, "head_dim": 8, "ffn_dim": 54, "vocab_size": 305}
FAMILIES = {
    "llama3": {"model_name": "llama3", "model": SIZES | {"n_kv_heads": 2}},
    "gemma3": {"model_name": "gemma3", "model": SIZES | {"n_kv_heads": 1, "sliding_window": 11}},
}


def write_toy(folder):
    """Write the sources `animals` and `numbers`, and a `tokenizer` of 300 tokens."""
    chance = random.Random(0)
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


def tiny_config(toy, dump_dir, family="llama3", dataset=None, model=None, **settings):
    """A setting of None is left unset, and so is the model without a `family`."""
    data = {"data_dirs": [toy / "animals", toy / "numbers"], "num_data_workers": 0}
    defaults = {
        "dump_dir": dump_dir,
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
