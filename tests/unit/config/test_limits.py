import os
import re

import pytest

from maester.cli import main
from maester.config import load_config
from maester.errors import UserError
from maester.job.folder import JobFolder
from tests.support.jobs import exported
from tests.support.live import LiveJob

NUMBERS = """seq_len train_batch_size global_batch_size gradient_accumulation_steps train_num_steps
num_epochs loss_chunk_tokens dataset.num_lanes init_timeout_seconds train_timeout_seconds
slow_timeout_seconds model_width model.dim model.n_layers model.n_heads model.n_kv_heads
model.head_dim model.ffn_dim model.vocab_size model.n_experts lora.r"""


@pytest.mark.parametrize("name", NUMBERS.split())
def test_a_number_that_would_overflow_is_refused_with_its_limit(name):
    with pytest.raises(UserError, match=rf"{name}: should be .*(at most|from 1 to) \d"):
        load_config(os.devnull, {name: 10**19})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"job_name": "x" * 300}, "job_name: has a name of 300 bytes"),
        ({"dump_dir": "x/" * 3000}, "dump_dir: is longer than the 4095 bytes"),
        ({"dataset.data_dirs": ["a", "b/" + "x" * 256]}, "dataset.data_dirs.1: has a name of 256"),
        ({"tokenizer_name": "a\0"}, "tokenizer_name: has a null character"),
        ({"train_timeout_seconds": 1e15}, "train_timeout_seconds: should be at most"),
        ({"global_batch_size": 1e9}, "global_batch_size: should be at most 16,777,216"),
        ({"global_batch_size": 4_000_000}, "it counts sequences, not tokens"),
        (
            {"train_batch_size": 10**4, "gradient_accumulation_steps": 10**5, "seq_len": 1},
            "train_batch_size x gradient_accumulation_steps is 1,000,000,000",
        ),
        ({"dataset.data_dirs": "a,b", "dataset.dataset_weights": "1e308,1e308"}, "Scale them"),
    ],
)
def test_refusals_name_the_setting_and_the_fix(settings, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config(os.devnull, settings)


def test_a_path_among_the_arguments_that_is_too_long(capsys):
    assert main(["report", "x" * 300]) == 2
    assert capsys.readouterr().err.startswith("Error: ")


def test_values_that_mean_no_limit_train_on_two_ranks(tiny):
    timeouts = {f"{kind}_timeout_seconds": 10**10 for kind in ("init", "train", "slow")}
    sizes = {"ram_limit_gb": 1e308, "dataset": {"max_record_mib": 1e308}}
    config = tiny(job_name="x" * 255, train_num_steps=1, **timeouts, **sizes)
    with LiveJob(config, count=2) as live:
        assert live.statuses() == [0, 0]
    assert exported(JobFolder.of(config))[0] == 1


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.toml", "x = " + "[" * 5000 + "]" * 5000, "nests more than 32"),
        ("a.toml", "x = " + "{a = " * 40 + "1" + "}" * 40, "nests more than 32"),
        ("a.toml", "a." * 20_000 + "a = 1", "nests more than 32"),
        ("a.toml", "[" + '"a" . ' * 20_000 + "a]", "nests more than 32"),
        ("a.toml", "x = {" + "a." * 20_000 + "a = 1}", "nests more than 32"),
        ("a.toml", "a" * 40_000 + " = 1", "a key of more than 1,024"),
        ("a.toml", "".join(f"key{n} = 1\n" for n in range(400_000)), "longer than 4 MiB"),
        ("a.toml", "".join(f"k{n}=1\n" for n in range(100_001)), "more than 100,000 values"),
        ("a.toml", "".join(f"key{n} = 1\n" for n in range(5000)), "4,980 more mistakes"),
        ("a.json", '{"a": ' * 5000 + "1" + "}" * 5000, "not valid JSON"),
        ("a.json", '{"a": ' * 50 + "1" + "}" * 50, "nests more than 32"),
    ],
    ids=lambda value: value[:12],
)
def test_a_config_beyond_the_limits_is_refused_by_name(tmp_path, name, text, message):
    (path := tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message) as refusal:
        load_config(path)
    assert name in str(refusal.value)


def test_the_limits_hold_for_the_command_line_and_for_a_chain_of_configs(tmp_path):
    for overrides in ({"model": "[" * 5000}, {"a." * 2000 + "a": "1"}):
        with pytest.raises(UserError, match=r"(?i)the command line"):
            load_config("demo", overrides)
    for number in range(40):
        (tmp_path / f"{number}.toml").write_text(f'load_config = "{number + 1}.toml"')
    with pytest.raises(UserError, match="extends more than 32 configs"):
        load_config(tmp_path / "0.toml")
