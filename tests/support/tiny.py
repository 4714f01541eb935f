"""A corpus and configs so small that a step takes milliseconds."""

import json
import random
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer

from maester.config import Config
from maester.data.toy import train_tokenizer

# No size but the heads' is even enough to hide a mistake with short or empty shards.
SIZES = {"dim": 40, "n_layers": 2, "n_heads": 4, "head_dim": 8, "ffn_dim": 54, "vocab_size": 305}
FAMILIES = {
    "llama3": {"model_name": "llama3", "model": SIZES | {"n_kv_heads": 2}},
    "gemma3": {"model_name": "gemma3", "model": SIZES | {"n_kv_heads": 1, "sliding_window": 11}},
}
MOE = {"model_name": "qwen3_moe", "model": SIZES | {"n_kv_heads": 2, "n_experts": 4}}


def write_toy(folder):
    """Writes the sources `animals` and `numbers`, a `tokenizer` of 300 tokens, `chats.jsonl`,
    and a `chat-tokenizer` with turn tokens. `held-out` and `held-out-chats.jsonl` have some of the
    same again, in files that validation accepts."""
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
    shutil.copytree(folder / "tokenizer", folder / "chat-tokenizer")
    chat = Tokenizer.from_file(str(folder / "tokenizer/tokenizer.json"))
    chat.add_special_tokens(["<start_of_turn>", "<end_of_turn>"])
    chat.save(str(folder / "chat-tokenizer/tokenizer.json"))

    def turn(role, name):
        return {
            "role": role,
            "content": " ".join(chance.choices(words[name], k=chance.randint(1, 6))),
        }

    chats = [
        [
            x
            for _ in range(chance.randint(1, 2))
            for x in (turn("user", "numbers"), turn("assistant", "animals"))
        ]
        for _ in range(40)
    ]
    write_chats(folder / "chats.jsonl", chats)
    write_chats(folder / "held-out-chats.jsonl", chats[::-1])
    (folder / "held-out").mkdir()
    pq.write_table(pa.table({"text": everything[::2]}), folder / "held-out" / "0.parquet")
    return folder


def write_chats(path, chats):
    path.write_text("".join(json.dumps({"conversations": each}) + "\n" for each in chats))
    return path


def tiny_sft(toy, dump_dir, family="llama3", dataset=None, **settings):
    data = {"data_dirs": [toy / "chats.jsonl"], "num_data_workers": None} | (dataset or {})
    defaults = {"sft": {}, "tokenizer_name": toy / "chat-tokenizer", "seq_len": 160}
    return tiny_config(toy, dump_dir, family, data, **defaults | settings)


def tiny_config(toy, dump_dir, family="llama3", dataset=None, model=None, **settings):
    """Returns a tiny job's config. A setting of None is left unset, as is a model of no
    `family`."""
    data = {"data_dirs": [toy / "animals", toy / "numbers"], "num_data_workers": 0}
    defaults = {
        "dump_dir": dump_dir,
        "tokenizer_name": toy / "tokenizer",
        "dataset": {k: v for k, v in (data | (dataset or {})).items() if v is not None},
        "seq_len": 48,
        "train_batch_size": 1,
        "global_batch_size": 8,
        "train_num_steps": 6,
        "warmup_steps": 2,
        "log_freq": 1,
        "mixed_precision_param": "float32",
        "compile": False,
        "ac_mode": "none",
        "fsdp_reshard_after_forward": "default",
    }
    if family:
        sizes = (FAMILIES | {"qwen3_moe": MOE})[family]["model"] | (model or {})
        defaults |= {"model_name": family, "flavor": "debugmodel", "model": sizes}
    elif model:
        defaults["model"] = model
    return Config(**{k: v for k, v in (defaults | settings).items() if v is not None})
