"""A pipeline does not change the run: each schedule against one process."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch

from maester.parallel.pipeline.links import Links
from tests.support.compare import assert_all_close, assert_all_equal, relative_error
from tests.support.jobs import first_step, first_step_on, layout, nonzero, ranks_of, uneven_mask
from tests.support.marks import slow
from tests.support.ranks import run_ranks

SCHEDULES = ("gpipe", "1f1b", "interleaved_1f1b", "zbv")
TRACED = {"compile": True, "compile_backend": "aot_eager"}
SYNCING = {"gradient_accumulation_sync_each_step": True}
_references = {}


def _first_steps(world, configs, mask, adjust):
    """Each transfer blocks, so that an order that would hang NCCL hangs gloo too."""
    start = Links._start
    Links._start = lambda *args: start(*args).wait() and SimpleNamespace(wait=lambda: None)
    return [first_step_on(world, each, mask, adjust) for each in configs]


def check(make, family, settings, schedules=SCHEDULES, mask=None, adjust=None, **shared):
    key = make.func, family, mask is None, adjust, str(shared)
    if key not in _references:
        _references[key] = first_step(make(family, train_batch_size=8, **shared), mask, adjust)
    expected = _references[key]
    configs = [make(family, pipeline_schedule=x, **settings | shared) for x in schedules]
    for found in run_ranks(ranks_of(configs[0]), _first_steps, configs, mask, adjust)[0]:
        assert_all_equal(found["weights"], expected["weights"])
        assert_all_close(found["gradients"], expected["gradients"], 1e-4)
        assert found["loss"] == pytest.approx(expected["loss"], rel=1e-5)
        norm = torch.cat([x.flatten() for x in expected["gradients"].values()]).double().norm()
        assert found["norm"] == pytest.approx(norm.item(), rel=1e-4)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(("ranks", "blocks"), [(2, 5), (4, 7)])
def test_each_schedule(tiny, ranks, blocks, is_tied):
    model = {"n_layers": blocks, "tie_embeddings": is_tied}
    check(tiny, "llama3", layout(pipeline=ranks), mask=uneven_mask(), model=model)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma3", layout(pipeline=2, shard=2)),
        ("llama3", layout(pipeline=4, shard=2) | {"fsdp_reshard_after_forward": "never"}),
        ("gemma3", layout(pipeline=2, replicate=2, shard=2) | SYNCING),
        ("gemma3", layout(pipeline=2, tensor=2) | {"ac_mode": "full"}),
        ("gemma3", layout(pipeline=2, context=2) | {"ac_mode": "selective"}),
        slow("llama3", layout(pipeline=2, shard=2, tensor=2) | {"enable_loss_parallel": False}),
        ("gemma3", layout(pipeline=2, replicate=2) | SYNCING | {"enable_cpu_offload": True}),
        ("qwen3_moe", layout(pipeline=2, shard=2, expert=2)),
        slow("gemma3", layout(pipeline=4, tensor=2)),
        slow("gemma3", layout(pipeline=4, context=2)),
        slow("qwen3_moe", layout(pipeline=4, shard=2, expert=2)),
    ],
    ids=["fsdp", "kept", "hsdp", "tensor", "context", "3d", "offload", "expert"]
    + [f"{kind}-4-stages" for kind in ("tensor", "context", "expert")],
)
def test_with_the_other_kinds_of_parallelism(tiny, family, settings):
    shared = {"model": {"n_layers": 7}, "document_masking": True}
    check(tiny, family, settings, mask=uneven_mask(), **shared)


@pytest.mark.parametrize(
    "settings",
    [layout(pipeline=2, shard=2), layout(pipeline=2, tensor=2) | {"ac_mode": "selective"}],
    ids=["fsdp", "tensor"],
)
def test_compiled(tiny, settings):
    check(tiny, "llama3", settings | TRACED, ["zbv"], model={"n_layers": 3})


@pytest.mark.parametrize("settings", [{}, SYNCING], ids=["accumulating", "syncing"])
def test_in_bfloat16_it_gives_what_the_same_shards_give_without_one(tiny, settings):
    make = partial(tiny, "gemma3", mixed_precision_param="bfloat16", **settings)
    # As zbv does, selective checkpointing keeps apart matmuls that round otherwise when joined.
    plain = [make(ac_mode=x, **layout(shard=2)) for x in ("none", "selective")]
    configs = [make(pipeline_schedule=x, **layout(pipeline=2, shard=2)) for x in ("1f1b", "zbv")]
    for found, config in zip(
        run_ranks(4, _first_steps, configs, None, None)[0], plain, strict=True
    ):
        expected = first_step(config)["gradients"]
        # Without a pipeline, a tied table's two gradients are added before they are widened.
        table = "tok_embeddings.weight"
        assert relative_error(found["gradients"][table], expected[table]) < 2**-8
        assert_all_close(found["gradients"] | {table: expected[table]}, expected, 1e-4)


def test_adapters_with_dropout_on_packed_conversations(chatty):
    """Checkpointed blocks must find the dropout of their own microbatch again."""
    shared = {"lora": {"dropout": 0.3, "first_new_token": 300}, "model": {"n_layers": 3}}
    settings = layout(pipeline=2, shard=2) | {"ac_mode": "full"}
    check(chatty, "gemma3", settings, ["1f1b", "zbv"], adjust=nonzero, **shared)


@pytest.mark.parametrize("trained", ["layers.2.", "tok_embeddings"])
def test_a_rank_may_have_nothing_to_train(tiny, trained):
    groups = [
        {"opt_class": "torch.optim.AdamW", "include_names": [trained]},
        {"opt_class": "frozen"},
    ]
    shared = {"optimizer_groups": groups, "model": {"n_layers": 3}}
    check(tiny, "llama3", layout(pipeline=2, shard=2), ["1f1b", "zbv"], **shared)
