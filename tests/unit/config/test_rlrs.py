"""Job configs as rlrs/maester saves them: every setting, and no format version."""

import json

import pytest

from maester.cli import main
from maester.config import load_config
from maester.errors import UserError
from maester.models.registry import resolve_architecture
from tests.support.jobs import contents, spec_of

SAVED = {
    "dump_dir": "jobs/",
    "job_name": "old",
    "account": "",
    "load_config": "configs/gone.toml",
    "data_parallel_shard_degree": 8,
    "dataset": {"data_logical_shards": 8192, "dataset_weights": "1.0", "drop_tokens": ""},
    "sft": None,
    "forced_load_path": None,
    "model_name": "llama3",
    "flavor": "1B",
    "opt_class": "torch.optim.adamw.AdamW",
    "opt_cfg": {"lr": 1e-5, "betas": [0.9, 0.95], "fused": True},
    "scheduler": "linear_warmup_constant_sqrt_decay",
    "selective_ac_option": 2,
}


@pytest.fixture
def saved(tmp_path, monkeypatch):
    def write(**changes):
        (folder := tmp_path / "jobs/old").mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(SAVED | changes))
        return folder

    monkeypatch.chdir(tmp_path)
    return write


def test_its_names_keep_the_meanings_that_they_have_there(saved, toy):
    data = {"tokenizer_name": toy / "tokenizer", "dataset.data_dirs": [toy / "animals"]}
    config = load_config(saved(), data | {"job_name": "new"})
    model = resolve_architecture(config, 0)
    assert (model.tie_embeddings, model.rope_scaling.rope_type) == (False, "default")
    assert (model.ffn_dim, config.min_lr_ratio) == (7168, 0)
    (group,) = spec_of(config, 8).optimizers.optimizer_groups
    assert group.opt_cfg == SAVED["opt_cfg"]


def test_each_setting_that_cannot_carry_over_is_named(saved):
    folder = saved(flavor="Munin-4B", enable_mup=True, sft={"packed_path": "a.parquet"})
    with pytest.raises(UserError, match=r"(?s)rlrs.*\nflavor: .*\nenable_mup: .*\nsft.packed_path"):
        load_config(folder)


def test_its_job_folder_is_left_alone(saved, capsys):
    (saved() / "checkpoints/step-5").mkdir(parents=True)
    before = contents(folder := saved())
    for words in (["submit", "--dry-run"], ["train"]):
        assert main([*words, str(folder)]) == 2
        assert "is a job of rlrs/maester. Give another job_name" in capsys.readouterr().err
    assert contents(folder) == before


def test_its_older_names_in_a_toml_file_lead_to_the_page(tmp_path):
    (path := tmp_path / "job.toml").write_text("opt_cfg = { lr = 1 }")
    with pytest.raises(UserError, match=r"from-rlrs-maester\.md"):
        load_config(path)
