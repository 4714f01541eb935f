"""Every pair of features trains, resumes and exports, or is refused before anything is written."""

import itertools
import shutil

import pytest
import torch
from pydantic import ValidationError

from maester.errors import UserError
from maester.job.folder import JobFolder
from maester.parallel import gradients
from tests.support.compare import assert_all_equal
from tests.support.jobs import (
    checkpoint_tensors,
    column,
    layout,
    metrics_of,
    ranks_of,
    repeatable,
    run_job,
    train_on,
)
from tests.support.oracle import hf_model, load_hf
from tests.support.ranks import run_ranks
from tests.support.speech import prepared_records, write_records

DENSE = ["llama3", "gemma3", "gemma4", "qwen2", "qwen3", "mistral", "olmo2", "olmo3"]
LEADING_DENSE_BLOCK = ["deepseek_v3", "glm4_moe"]
# The first choice of each is the plain one.
FEATURES = {
    "family": {x: {"model_name": x} for x in (*DENSE, "qwen3_moe", *LEADING_DENSE_BLOCK)},
    "layout": {"alone": {}}
    | {x: layout(**{x: 2}) for x in ("shard", "tensor", "context", "replicate", "pipeline")}
    | {"expert": layout(shard=2, expert=2)},
    "data": {"text": {}, "sft": {}, "speech": {}},
    "recomputing": {"": {}} | {mode: {"ac_mode": mode} for mode in ("full", "selective")},
    "compile": {"": {}, "compiled": {"compile": True, "compile_backend": "aot_eager"}},
    "precision": {x: {"mixed_precision_param": x} for x in ("fp32", "bf16", "fp16")},
    "float8": {"": {}, "float8": {"enable_float8": True}},
    "mup": {"": {}, "mup": {"enable_mup": True, "base_model_width": 32, "model_width": 64}},
    "lora": {"": {}, "lora": {"lora": {"r": 4}}, "qlora": {"lora": {"load_in_4bit": True}}},
    "offload": {"": {}, "offload": {"enable_cpu_offload": True}},
    "stages": {"": {}, "staged": {"stages": [{"from_step": 2, "global_batch_size": 4}]}},
    "evaluation": {"": {}, "evaluated": {"evaluation": {"prompts": ["a"], "max_new_tokens": 2}}},
    "distillation": {"": {}, "distilled": {}},
}
REFUSED = {
    ("fp16", "float8"): "bfloat16",
    ("float8", "qlora"): "NF4",
    ("tensor", "qlora"): "quantized blocks",
    ("speech", "distilled"): "distillation",
} | {(family, "expert"): "expert_parallel_degree" for family in DENSE}
if torch.__version__ < "2.13":
    REFUSED |= {
        (x, "qlora"): "needs torch 2.13" for x in ("shard", "context", "replicate", "expert")
    }
    REFUSED |= {("qlora", "offload"): "needs torch 2.13"}
SETTINGS = {name: each for choices in FEATURES.values() for name, each in choices.items()}


CHOICES = [[(feature, name) for name in names] for feature, names in FEATURES.items()]


def pairs_of(choices):
    return set(map(frozenset, itertools.combinations(choices, 2)))


def is_allowed(choices):
    return not any(set(pair) <= {name for _, name in choices} for pair in REFUSED)


def rows_with(pairs):
    """Few rows that have these pairs between them. Each grows from a missing pair, and takes the
    plain choice where no other adds a pair."""
    missing = dict.fromkeys(pairs)
    while missing:
        row = dict(next(iter(missing)))
        for choices in CHOICES:
            allowed = [x for x in choices if is_allowed([*row.items(), x])]
            best = max(allowed, key=lambda x: len(pairs_of([*row.items(), x]) & missing.keys()))
            row.setdefault(*best)
        yield row
        for pair in pairs_of(row.items()):
            missing.pop(pair, None)


def covering_rows():
    """Each feature slows the compiler, so the compiled rows have no more than their own pairs."""
    every = (x for two in itertools.combinations(CHOICES, 2) for x in itertools.product(*two))
    wanted = [*map(frozenset, filter(is_allowed, every))]
    rows = [*rows_with(pair for pair in wanted if ("compile", "compiled") in pair)]
    covered = set().union(*(pairs_of(row.items()) for row in rows))
    rows += rows_with(pair for pair in wanted if pair not in covered)
    return [tuple(row[feature] for feature in FEATURES) for row in rows]


def grouped(rows):
    """Puts together the plain rows of each layout, which differ only in their family.

    They can share their ranks, whose start takes longer than such a job.
    """
    plain = tuple(next(iter(choices)) for choices in FEATURES.values())
    groups = {}
    for row in rows:
        _, layout_name, *others = row
        groups.setdefault(layout_name if tuple(others) == plain[2:] else row, []).append(row)
    return list(groups.values())


def _train_each_twice(world, configs):
    return [_train_twice(world, config) for config in configs]


def _train_twice(world, config):
    """Whole, and then from step 1 again. The second finds the first one's compiled graphs."""
    gradients._FIRST_SCALE = 256.0  # From its usual start, fp16 would skip the only two steps.

    def go_back():
        job = JobFolder.of(config)
        found = metrics_of(config), checkpoint_tensors(job.checkpoint(2))
        for folder in (job.checkpoint(2), job.export):
            shutil.rmtree(folder)
        return found

    assert train_on(world, config) == 0
    first = world.from_rank0(go_back)
    assert train_on(world, config) == 0
    return first


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    hf_model("llama3").save_pretrained(folder := tmp_path_factory.mktemp("teacher"))
    return folder


@pytest.fixture
def combined(tiny, chatty, spoken, toy, teacher, tmp_path):
    def make(names):
        settings = {"model_name": "llama3", "flavor": "debugmodel", "seq_len": 160}
        settings |= {"job_name": named(names)}
        settings |= {"train_num_steps": 2, "checkpoint_interval": 1, "global_batch_size": 2}
        settings |= {key: value for name in names for key, value in SETTINGS[name].items()}
        sizes = {"n_layers": 1 + (settings["model_name"] in LEADING_DENSE_BLOCK)}
        sizes |= {"dim": 64, "ffn_dim": 64}
        if "lora" in settings and settings["model_name"] in LEADING_DENSE_BLOCK:
            sizes["router_bias_rate"] = 0
        if "deepseek_v3" in names:
            sizes["options"] = {"qk_rope_head_dim": 16}  # For float8.
        if {"gemma4", "pipeline"} <= {*names}:
            sizes["options"] = {"hidden_size_per_layer_input": 0}
        kind, held_out = tiny, toy / "held-out"
        if "sft" in names:
            kind, held_out = chatty, toy / "held-out-chats.jsonl"
        if "speech" in names:
            kind, held_out = spoken, tmp_path / "held.parquet"
            write_records(held_out, prepared_records(2, 1))
        else:
            sizes["vocab_size"] = 305
        if "evaluated" in names:
            settings["dataset"] = {"eval_dirs": [held_out]}
        if "distilled" in names:
            settings["distillation"] = {"teacher": teacher}
        return kind(None, model=sizes, **settings)

    return make


def named(names):
    return "-".join(filter(None, names))


def group_name(rows):
    return named(rows[0]) if len(rows) == 1 else named(("families", *rows[0][1:]))


@pytest.mark.parametrize("rows", grouped(covering_rows()), ids=group_name)
def test_it_trains_resumes_and_exports(combined, rows):
    configs = [combined(row) for row in rows]
    first_runs = run_ranks(ranks_of(configs[0]), _train_each_twice, configs)[0]
    for row, config, (unbroken, expected) in zip(rows, configs, first_runs, strict=True):
        check_job(row, config, unbroken, expected)


def check_job(row, config, unbroken, expected):
    """Compares the resumed job with the metrics and last tensors of its first, unbroken run."""
    job = JobFolder.of(config)
    assert column(unbroken, "skipped_steps") == [0, 0]
    assert "stays off" not in job.log(0).read_text()
    assert any(".lora_" in name for name in expected) == bool({"lora", "qlora"} & {*row})
    assert any(each.dtype == torch.uint8 for each in expected.values()) == ("qlora" in row)
    assert any(name.startswith("eval/") for name in unbroken[-1]) == ("evaluated" in row)
    assert ("loss/audio" in unbroken[-1]) == ("speech" in row)
    assert (unbroken[1]["tokens"] == 3 * unbroken[0]["tokens"]) == ("staged" in row)
    first = checkpoint_tensors(job.checkpoint(1))
    assert any(not torch.equal(first[x], expected[x]) for x in first if x.startswith("model."))

    assert repeatable(resumed := metrics_of(config)) == repeatable(unbroken)
    assert resumed[0] == unbroken[0]  # With its timings, so it has not started over.
    assert_all_equal(checkpoint_tensors(job.checkpoint(2)), expected)
    assert load_hf(job.export)(torch.arange(9)[None]).logits.isfinite().all()


@pytest.mark.parametrize("pair", REFUSED, ids=named)
def test_it_is_refused_up_front(combined, pair, tmp_path):
    is_bad_config = pair == ("speech", "distilled")
    names = ("qwen3_moe", *pair) if pair == ("expert", "qlora") else pair
    with pytest.raises(ValidationError if is_bad_config else UserError, match=REFUSED[pair]):
        run_job(combined(names))
    assert not (tmp_path / "jobs").exists()
