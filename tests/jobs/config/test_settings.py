"""The effects of settings that are no other test's subject."""

import gc
import json
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F

from maester.data.formats import tables
from maester.data.text.scan import scan_source
from maester.data.text.slices import SliceReader
from maester.job.folder import JobFolder
from maester.monitor import profiling
from tests.support.compare import relative_error
from tests.support.corpora import rules_of
from tests.support.jobs import first_step, layout, loaded_trainer, run_job, train_on
from tests.support.live import before_call
from tests.support.oracle import load_hf
from tests.support.ranks import run_ranks

IDS = torch.randint(300, (1, 40), generator=torch.Generator().manual_seed(0))


def _logits(world, *configs):
    inputs = IDS.to(world.device), torch.arange(40, device=world.device)[None], F.linear
    return [loaded_trainer(world, each).model(*inputs).detach().cpu() for each in configs]


@pytest.mark.parametrize(
    ("family", "model"),
    [
        ("llama3", {"norm_eps": 0.01}),
        ("gemma3", {"sliding_window_pattern": 1}),
        ("gemma3", {"rope_local_theta": 3}),
        ("gemma3", {"query_pre_attn_scalar": 1}),
        ("qwen3_moe", {"n_active_experts": 1}),
        ("qwen3_moe", {"norm_topk_prob": False}),
    ],
    ids=str,
)
def test_a_size_changes_the_logits_as_it_does_in_transformers(tiny, family, model):
    aligned = {"ffn_dim": 56}  # For transformers' experts.
    config = tiny(family, model=aligned | model, train_num_steps=0, export_dtype="fp32")
    changed, plain = run_ranks(1, _logits, config, tiny(family, model=aligned))[0]
    run_job(config)
    assert relative_error(changed, plain) > 1e-3
    assert relative_error(load_hf(JobFolder.of(config).export)(IDS).logits, changed) < 1e-5


def _train_with_snapshots(world, config):
    stand_ins = {"record_allocations": lambda _: True, "dump_allocations": lambda x: x.touch()}
    with mock.patch.multiple(profiling, **stand_ins):
        train_on(world, config)


def test_each_output_goes_to_the_folder_that_is_named(tiny):
    config = tiny(
        model={"max_position_embeddings": 777},
        train_num_steps=2,
        checkpoint_folder="a",
        enable_tensorboard=True,
        save_tb_folder="b",
        enable_profiling=True,
        profile_freq=2,
        traces_folder="c",
        enable_memory_snapshot=True,
        memory_snapshot_folder="d",
    )
    run_ranks(1, _train_with_snapshots, config)
    root = JobFolder.of(config).root
    for pattern in ("a/step-2/state.json", "b/events.*", "c/step-2/*.json", "d/step-2/*.pickle"):
        assert len(list(root.glob(pattern))) == 1, pattern
    assert not {"checkpoints", "tb", "traces", "snapshots"} & {x.name for x in root.iterdir()}
    assert json.loads((root / "export/config.json").read_text())["max_position_embeddings"] == 777


def _steps_with_a_collection(world, config):
    automatic, steps = [], []
    before_call(
        "maester.training.trainer:unscale_and_clip", 0, lambda: automatic.append(gc.isenabled())
    )
    with mock.patch("maester.training.loop.gc.collect", lambda: steps.append(len(automatic))):
        train_on(world, config)
    return steps, any(automatic)


def test_garbage_is_collected_every_gc_freq_steps_and_never_between(tiny):
    config = tiny(gc_freq=3, train_num_steps=7)
    assert run_ranks(1, _steps_with_a_collection, config) == [([1, 3, 6], False)]


def test_reducing_in_bfloat16_rounds_the_gradients(tiny, on_the_cpu):
    def rounded(precision):
        settings = {"mixed_precision_param": "bf16", "mixed_precision_reduce": precision}
        found = first_step(tiny(global_batch_size=2, **settings, **layout(shard=2)))["gradients"]
        return [torch.equal(each, each.bfloat16().float()) for each in found.values()]

    assert all(rounded("bf16"))
    assert not any(rounded("fp32"))


@pytest.mark.parametrize("cache", [True, False])
def test_a_cached_row_group_is_decoded_once(tmp_path, cache):
    texts = [f"{number:09} " * 2000 for number in range(1000)]  # Too many to be read whole.
    pq.write_table(pa.table({"text": texts}), tmp_path / "all.parquet", compression="none")
    source = scan_source(str(tmp_path), rules := rules_of(cache_row_groups=cache), 64)
    reader = SliceReader(rules)
    with mock.patch.object(tables, "_RowGroup", wraps=tables._RowGroup) as decoding:
        assert all(reader.read(source, index, 0).documents for index in (2, 1, 0))
    assert decoding.call_count == (1 if cache else 3)
