"""Whole steps: against a loop of transformers and torch.optim, in float16, and without syncs."""

import shutil
from contextlib import closing
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from maester.checkpoint.state import read_state
from maester.data.text.stream import BatchStream
from maester.distributed.dims import ParallelDims
from maester.distributed.mesh import Mesh
from maester.job.folder import JobFolder
from maester.kernels import attention
from maester.parallel.gradients import gradient_norm
from maester.training import startup
from tests.support.compare import assert_all_close, assert_all_equal
from tests.support.jobs import (
    checkpoint_tensors,
    column,
    layout,
    loaded_trainer,
    ranks_of,
    run_job,
    spec_of,
    whole,
)
from tests.support.oracle import by_our_names, hf_model
from tests.support.ranks import run_ranks


@pytest.mark.parametrize("family", ["llama3", "gemma3"])
def test_a_sharded_job_is_the_textbook_loop(tiny, tmp_path, family):
    theirs, adamw = hf_model(family), {"lr": 1e-3, "weight_decay": 0.1, "eps": 1e-5}
    theirs.save_pretrained(tmp_path / "start")
    config = tiny(
        None,
        forced_load_path=tmp_path / "start",
        optimizer_groups=[{"opt_class": "torch.optim.AdamW", "opt_cfg": adamw | {"fused": True}}],
        scheduler="constant",
        max_grad_norm=0.5,
        **layout(shard=2),
    )
    spec = spec_of(config)
    start = {
        k: p.detach().clone() for k, p in by_our_names(theirs, spec.model.architecture).items()
    }
    metrics = run_job(config)

    optimizer = torch.optim.AdamW(theirs.parameters(), **adamw)
    stream = BatchStream(spec.data.corpus, spec.position, 8, document_masking=False)
    for line, batch in zip(metrics, stream, strict=False):
        logits = theirs(torch.from_numpy(batch["input_ids"])).logits
        loss = F.cross_entropy(logits.flatten(0, 1), torch.from_numpy(batch["labels"]).flatten())
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        assert norm > 0.5
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), 1e-4)
    saved = checkpoint_tensors(JobFolder.of(config).checkpoint(6))
    changes = {k: p - start[k] for k, p in by_our_names(theirs, spec.model.architecture).items()}
    assert_all_close({k: saved[f"model.{k}"] - start[k] for k in start}, changes, 1e-3)


@pytest.mark.parametrize("degrees", [{}, layout(shard=2, tensor=2)], ids=str)
def test_float16_follows_float32(tiny, degrees):
    exact = run_job(tiny(job_name="exact", train_batch_size=4))
    config = tiny(mixed_precision_param="fp16", train_batch_size=4, **degrees)
    narrow = run_job(config)
    assert column(narrow, "loss") == pytest.approx(column(exact, "loss"), rel=2e-3)
    assert column(narrow, "grad_norm") == pytest.approx(column(exact, "grad_norm"), rel=2e-2)
    assert column(narrow, "loss") != pytest.approx(column(exact, "loss"), rel=1e-6)
    scale = read_state(JobFolder.of(config).checkpoint(6)).loss_scale
    assert scale == {"value": 2**16, "good_steps": 6}


def _overflow_and_recover(world, config):
    trainer = loaded_trainer(world, config)

    def everything():
        states = trainer.optimizers.states()
        moments = {f"{name}.{k}": v for name in states for k, v in states[name].items()}
        return whole(world, trainer.parameters | moments)

    with closing(trainer.batches()) as batches:
        trainer.train_step(next(batches))
        before = everything()
        trainer.loss_scale.value.fill_(2.0**40)
        assert not trainer.train_step(next(batches)).grad_norm.isfinite()
        assert trainer.loss_scale.state() == {"value": 2**39, "good_steps": 0}
        assert_all_equal(everything(), before)

        trainer.loss_scale.value.fill_(1024)
        trainer.loss_scale.good_steps.fill_(1999)
        assert trainer.train_step(next(batches)).grad_norm.isfinite()
        assert trainer.loss_scale.state() == {"value": 2048, "good_steps": 0}
    return [name for name, value in everything().items() if torch.equal(value, before[name])]


@pytest.mark.parametrize(
    "groups", [None, [{"opt_class": "torch.optim.RMSprop"}]], ids=["default", "other"]
)
def test_a_float16_overflow_skips_the_step_and_halves_the_scale(tiny, groups):
    config = tiny(mixed_precision_param="float16", optimizer_groups=groups, **layout(shard=2))
    assert run_ranks(2, _overflow_and_recover, config) == [[], []]


def _host_reads(world, config):
    """The operators of a step that would make the host wait for a GPU."""
    reads = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            if tags & set(function.tags):
                reads.append(str(function))
            return function(*args, **kwargs or {})

    trainer = loaded_trainer(world, config)
    with closing(trainer.batches()) as batches, Watch():
        result = trainer.train_step(next(batches))
        positions = torch.zeros(2, 300, dtype=torch.long)
        attention.block_mask(positions, positions, 300)
        during = list(reads)
        result.loss.item()
    assert len(reads) == len(during) + 1
    return during


@pytest.mark.parametrize(
    "settings",
    [{}, layout(shard=2, context=2, tensor=2) | {"mixed_precision_param": "float16"}],
    ids=["alone", "everything"],
)
def test_a_step_reads_no_value_on_the_host(tiny, settings):
    config = tiny("gemma3", document_masking=True, train_batch_size=2, **settings)
    assert run_ranks(ranks_of(config), _host_reads, config)[0] == []


def _graphs(world, config):
    trainer = loaded_trainer(world, config)
    with closing(trainer.batches()) as batches:
        for _ in range(3):
            trainer.train_step(next(batches))
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(
    "settings",
    [
        {"ac_mode": "selective"},
        layout(shard=2, tensor=2) | {"ac_mode": "selective", "selective_ac_option": 2},
    ],
    ids=["alone", "split"],
)
def test_all_blocks_and_steps_share_one_graph(tiny, settings):
    compiling = {"compile": True, "compile_backend": "eager", "document_masking": True}
    config = tiny("gemma3", model={"n_layers": 10}, train_batch_size=4, **compiling, **settings)
    assert run_ranks(ranks_of(config), _graphs, config)[0] == 3  # Block, last norm and loss.


def _products(world, config):
    count = 0

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            nonlocal count
            count += function is torch.ops.aten.mm.default
            return function(*args, **kwargs or {})

    trainer = loaded_trainer(world, config)
    with closing(trainer.batches()) as batches, Count():
        trainer.accumulate_gradients(next(batches))
    return count


def test_each_checkpointing_mode_repeats_what_it_should(tiny):
    def products(**settings):
        return run_ranks(1, _products, tiny("gemma3", train_batch_size=8, **settings))[0]

    plain = products()
    assert products(ac_mode="full") - plain == 2 * 7
    assert products(ac_mode="selective", selective_ac_option=2) - plain == 7
    assert products(ac_mode="selective") - plain == 2 * 3
    forced = {"per_op_sac_force_recompute_mm_shapes_by_fqns": ["up_proj"]}  # And so gate_proj.
    assert products(ac_mode="selective", **forced) - plain == 2 * 4


def _norm_of_a_large_gradient(world):
    parameter = torch.empty(20_000, 1000)
    parameter.grad = torch.randn(parameter.shape)
    mesh = Mesh.build(ParallelDims(), world.device)
    return gradient_norm([parameter], mesh).item(), parameter.grad.double().norm().item()


def test_the_norm_of_a_large_gradient_is_accurate():
    found, exact = run_ranks(1, _norm_of_a_large_gradient)[0]
    assert found == pytest.approx(exact, rel=1e-6)


def _gathers_and_masks(world, config):
    gathers = []

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            gathers.append("allgather" in str(function))
            return function(*args, **kwargs or {})

    trainer = loaded_trainer(world, config)
    trainer.model.make_mask = mock.Mock(wraps=trainer.model.make_mask)
    with closing(trainer.batches()) as batches, Count():
        for _ in range(2):
            trainer.train_step(next(batches))
    return sum(gathers) / 2, trainer.model.make_mask.call_count


def _for_each(world, function, configs):
    return [function(world, config) for config in configs]


def test_microbatches_repeat_only_the_gathers_and_masks_that_they_must(tiny):
    never = {"fsdp_reshard_after_forward": "never"}
    eager = {"gradient_accumulation_sync_each_step": True, "document_masking": True}
    # There are 4 microbatches, and the units are the embedding, two blocks, last norm and lm_head.
    cases = [
        (never, (5, 1)),
        ({}, (3 + 4 * 3, 1)),
        (eager | never, (5, 2 * 4)),
        (eager, (4 * (3 + 3), 2 * 4)),
    ]
    configs = [tiny(**layout(shard=2), **settings) for settings, _ in cases]
    found = run_ranks(2, _for_each, _gathers_and_masks, configs)[0]
    assert found == [counts for _, counts in cases]


def _compile_and_stop(world, config):
    """How many graphs inductor had to compile."""
    with mock.patch("maester.training.guards.stopping.StopRequests.pending", side_effect=[0, 15]):
        startup.run_job(config, world)
    return torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"]


def test_a_restart_on_a_node_with_an_empty_cache_compiles_no_graph(tiny, tmp_path, monkeypatch):
    config = tiny(compile=True, model={"n_layers": 1}, train_num_steps=3, model_weights_only=False)
    folder, cache = JobFolder.of(config).compiled, tmp_path / "inductor"
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache))

    def start():
        for name in ("fxgraph", "aotautograd"):  # A CPU's built kernels are not carried along.
            shutil.rmtree(cache / name, ignore_errors=True)
        return run_ranks(1, _compile_and_stop, config)[0]

    assert start() > 0
    assert start() == 0
    (kept,) = folder.iterdir()
    kept.write_bytes(kept.read_bytes()[:1000])
    assert run_job(config)[-1]["step"] == 3
    assert not folder.exists()
