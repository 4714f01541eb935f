import re
from pathlib import Path

import pytest
from pydantic import ValidationError

from maester.cli.arguments import Parser
from maester.config import Config, load_config
from maester.config.loading import recipes, save_config
from maester.config.unused import unused_settings
from maester.errors import UserError
from maester.models.registry import resolve_architecture
from maester.parallel.layouts import check_layout, resolve_dims
from maester.resolve.model import model_spec_of
from tests.support.jobs import spec_of


@pytest.fixture
def toml(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text="", name="job.toml"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return name

    return write


def from_words(*words):
    parser = Parser("test", "")
    parser.add_argument("config")
    arguments, overrides = parser.parse_with_overrides(words)
    return load_config(arguments.config, overrides)


def test_command_line_beats_toml_beats_environment_beats_dotenv(toml, monkeypatch):
    names = ["seed", "seq_len", "log_freq", "gc_freq"]
    toml("OTHER=1\n" + "".join(f"MAESTER_{name.upper()}=1\n" for name in names), ".env")
    for name in names[1:]:
        monkeypatch.setenv(f"MAESTER_{name.upper()}", "2")
    monkeypatch.setenv("MAESTER_DATASET__TEXT_COLUMN", "body")
    config = from_words(
        toml("log_freq = 3\ngc_freq = 3\n[dataset]\nnum_lanes = 5"), "--gc-freq", "4"
    )
    assert [getattr(config, name) for name in names] == [1, 2, 3, 4]
    assert (config.dataset.text_column, config.dataset.num_lanes) == ("body", 5)


def test_a_table_and_its_entries_combine_in_either_order(toml):
    table, entry = ("--lora", '{"alpha": 3, "r": 9}'), ("--lora.r", "4")
    for words in (table + entry, entry + table):
        lora = from_words(toml(), *words).lora
        assert (lora.alpha, lora.r) == (3, 4)


def test_a_table_on_the_command_line_merges_with_the_file_s(toml):
    path = toml("[lora]\nalpha = 3\nr = 9")
    lora = from_words(path, "--lora", '{"r": 4}').lora
    assert (lora.alpha, lora.r) == (3, 4)
    assert from_words(path, "--lora", "none").lora is None
    with pytest.raises(UserError, match="r=3', which is not a table"):
        from_words(path, "--lora", "{r=3", "--lora.r", "4")


def test_rope_scaling_is_merged_unless_it_names_its_kind(toml):
    path = toml('model.rope_scaling = { rope_type = "yarn", factor = 4, beta_fast = 9 }')
    more = from_words(path, "--model.rope-scaling.factor", "16").model.rope_scaling
    assert (more.rope_type, more.factor, more.beta_fast) == ("yarn", 16, 9)
    other = from_words(path, "--model.rope-scaling.rope-type", "default").model.rope_scaling
    assert (other.rope_type, other.factor) == ("default", 1)


def test_spellings_on_the_command_line(toml):
    config = from_words(
        "--enable-wandb",
        toml('[dataset]\ntext_column = "body"'),
        *("--compile", "false", "--train_num_steps", "20", "--dataset.num-data-workers=2"),
        *("--dataset.data-dirs", "a,b", "--dataset.dataset-weights", "0.7,0.3"),
        *("--dataset.bos-token", "-1", "--mixed-precision-param", "FP16", "--job-name", "007"),
        *("--optimizer-groups.1.opt-cfg.lr", "1e-3", "--model.tie-embeddings"),
    )
    assert (config.enable_wandb, config.compile, config.model.tie_embeddings) == (True, False, True)
    assert (config.train_num_steps, config.mixed_precision_param, config.job_name) == (
        20,
        "float16",
        "007",
    )
    data = config.dataset
    assert (data.data_dirs, data.dataset_weights) == (["a", "b"], [0.7, 0.3])
    assert (data.text_column, data.num_data_workers, data.bos_token) == ("body", 2, -1)
    assert config.optimizer_groups[1].opt_cfg == Config().optimizer_groups[1].opt_cfg | {"lr": 1e-3}


def test_a_config_extends_another_relative_to_itself(toml, monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch")
    toml('seed = 1\nwarmup_ratio = 0.1\n[dataset]\ndata_dirs = ["${SCRATCH}/a"]', "in/base.toml")
    config = load_config(
        toml('load_config = "base.toml"\nwarmup_steps = 7\ndataset.num_lanes = 3', "in/job.toml")
    )
    assert (config.seed, config.warmup_steps, config.warmup_ratio) == (1, 7, None)
    assert (config.dataset.data_dirs, config.dataset.num_lanes) == (["/scratch/a"], 3)


def test_files_saved_on_windows(toml):
    text = 'seed = 1\r\njob_name = "å"\r\n'
    assert load_config(toml(text.encode("utf-8-sig"))).job_name == "å"
    with pytest.raises(UserError, match="Save it as UTF-8"):
        load_config(toml(text.encode("utf-16")))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "train_num_step = 1",
            "job.toml: unknown setting 'train_num_step'. Did you mean 'train_num_steps'?",
        ),
        ("[dataset]\ndata_dir = 1", "Did you mean 'dataset.data_dirs'?"),
        ("[dataset]\nseq_len = 1", "Put 'seq_len' above the first [table]"),
        ("n_layers = 1", "Did you mean 'model.n_layers'?"),
        ("seed = 1\nseq_len = = 2", "line 2"),
        ("seed = 1\nflavor = [", "line 2"),
        (b"seed = 1\n# \xe5", "line 2"),
        ("seq_len = 0", "seq_len: should be greater than 0"),
        ("seq_len = true", "not true or false"),
        ('ac_mode = "some"', "'full', 'selective' or 'auto'"),
        ('dump_dir = "${NOT_SET_ANYWHERE}/x"', "${NOT_SET_ANYWHERE}, which is not set"),
        ('job_name = "../x"', "without '..'"),
        ('load_config = "job.toml"', "extends itself"),
        ('load_config = "other.toml"', "other.toml is not a config file"),
        ("dataset.dataset_weights = [1, 2]", "one weight for each source"),
        ("_env_file = 1", "unknown setting"),
    ],
)
def test_mistakes_are_named(toml, text, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config(toml(text))


def test_a_missing_value(toml):
    with pytest.raises(UserError, match="--seq-len needs a value"):
        from_words(toml(), "--seq-len", "--compile")


def test_frozen():
    with pytest.raises(ValidationError, match="frozen"):
        Config().seed = 1


def test_a_setting_without_effect_is_pointed_out():
    assert unused_settings(Config()) == []
    assert unused_settings(Config(wandb_project="x")) == [
        "wandb_project has no effect without enable_wandb = true."
    ]


def test_the_resolved_config_describes_the_same_job(tiny):
    spec = spec_of(tiny("gemma3", warmup_ratio=0.5))
    folder = Path(spec.config.dump_dir, spec.config.job_name)
    folder.mkdir(parents=True)
    save_config(spec.config, folder)
    assert spec_of(load_config(folder)).config.model_dump() == spec.config.model_dump()


@pytest.mark.parametrize("name", [name for name in recipes() if "ladder" not in name])
def test_recipes_are_consistent(name):
    config = load_config(name)
    ranks = {"demo": 2, "smollm2_135m_sft": 2, "llama3_8b_qlora": 8, "llama3_405b": 1024}
    ranks |= {"speech_small": 1, "smollm2_135m_dpo": 1}
    degrees = resolve_dims(config, ranks.get(name, 32))
    check_layout(
        degrees, model_spec_of(resolve_architecture(config, 2048), config).build(), config.seq_len
    )
    assert config.global_batch_size % (config.microbatch_size * degrees.dp) == 0
    assert unused_settings(config) == []
