import pytest

from tests.support.oracle import hf_model
from tests.support.pairs import write_pairs


@pytest.fixture
def preferring(chatty, tmp_path):
    """Makes the config of a DPO job that starts from a tiny model of that family."""

    def config(family="llama3", dataset=None, **settings):
        if not (base := tmp_path / family).exists():
            hf_model(family).save_pretrained(base)
        data = {"data_dirs": [write_pairs(tmp_path / "pairs.jsonl", 40)]} | (dataset or {})
        defaults = {"objective": "dpo", "forced_load_path": base, "global_batch_size": 4}
        return chatty(None, data, **defaults | {"seq_len": 256} | settings)

    return config
