"""The layout does not change the run: every layout against one process."""

import re
from collections import Counter
from functools import partial
from itertools import cycle
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed._symmetric_memory as symmetric_memory

from maester.torch_compat import reset_compiler
from tests.support.compare import assert_all_close, assert_all_equal, relative_error
from tests.support.jobs import (
    column,
    first_step,
    first_step_on,
    layout,
    ranks_of,
    run_with_exact_muon,
    uneven_mask,
)
from tests.support.marks import slow
from tests.support.ranks import run_ranks
from tests.support.tiny import FAMILIES

LAYOUTS = {
    "shard2": layout(shard=2),
    "replicate2": layout(replicate=2),
    "tensor2": layout(tensor=2),
    "context2": layout(context=2),
    "replicate2-shard2": layout(replicate=2, shard=2),
    "shard2-tensor2": layout(shard=2, tensor=2),
    "context2-tensor2": layout(context=2, tensor=2),
    "replicate2-tensor2": layout(replicate=2, tensor=2),
    "context4": layout(context=4),
    "tensor4": layout(tensor=4),
    "shard2-context2-tensor2": layout(shard=2, context=2, tensor=2),
    "replicate2-shard2-context2": layout(replicate=2, shard=2, context=2),
    "replicate2-shard2-tensor2": layout(replicate=2, shard=2, tensor=2),
    "shard4-tensor2": layout(shard=4, tensor=2),
}
every_layout = pytest.mark.parametrize("name", LAYOUTS)


def taking_turns(*families, slow_ones=()):
    cases = [
        (slow if name in slow_ones else pytest.param)(name, family)
        for name, family in zip(LAYOUTS, cycle(families), strict=False)
    ]
    return pytest.mark.parametrize(("name", "family"), cases)


TRACED = {"compile": True, "compile_backend": "aot_eager"}
RECOMPUTING = {
    "none": {},
    "full": {"ac_mode": "full"},
    "every2": {"ac_mode": "selective", "selective_ac_option": 2},
    "op": {"ac_mode": "selective", "selective_ac_option": "op"},
}
_references = {}


def once(key, work):
    if key not in _references:
        _references[key] = work()
    return _references[key]


def rows_of_a_rank(name):
    degrees = LAYOUTS[name]
    return 8 // (degrees["data_parallel_replicate_degree"] * degrees["data_parallel_shard_degree"])


def _first_steps_on(world, configs, mask):
    steps = []
    for config in configs:
        reset_compiler()
        torch._dynamo.utils.counters.clear()
        steps.append(first_step_on(world, config, mask))
    return steps


def first_steps(configs, mask=None):
    """Runs them on one set of ranks, as starting those takes longer than a tiny step."""
    return run_ranks(ranks_of(configs[0]), _first_steps_on, configs, mask)[0]


def check(tiny, family, settings, masked=False, **shared):
    check_each(tiny, [(family, settings, shared)], masked)


def check_each(tiny, cases, masked=False):
    """A case's `settings` must change nothing, compared with the whole batch in one plain process.

    Both jobs have its `shared` settings.
    """
    mask = uneven_mask() if masked else None
    configs = [
        tiny(family, **{"train_batch_size": 2} | settings, **shared)
        for family, settings, shared in cases
    ]
    steps = first_steps(configs, mask)
    for (family, _, shared), config, found in zip(cases, configs, steps, strict=True):
        plain = tiny(family, train_batch_size=8, enable_cut_cross_entropy=False, **shared)
        expected = once((family, masked, str(shared)), partial(first_step, plain, mask))
        assert_same_step(found, expected, config)


def assert_same_step(found, expected, config):
    assert {kind: count > 0 for kind, count in found["compiled"].items()} == {
        "traced": config.compile,
        "inductor": config.compile and config.compile_backend == "inductor",
        "backward": config.enable_compiled_autograd,
    }
    assert_all_equal(found["weights"], expected["weights"])
    for name, samples in expected["samples"].items():
        np.testing.assert_array_equal(found["samples"][name], samples)
    assert_all_close(found["gradients"], expected["gradients"], 1e-4)
    assert found["loss"] == pytest.approx(expected["loss"], rel=1e-4)
    norm = torch.cat([each.flatten() for each in expected["gradients"].values()]).double().norm()
    assert found["norm"] == pytest.approx(norm.item(), rel=1e-4)


@every_layout
def test_gradients(tiny, name):
    settings = LAYOUTS[name] | {"train_batch_size": rows_of_a_rank(name)}
    check_each(tiny, [(family, settings, {}) for family in FAMILIES])


@taking_turns("gemma3", "llama3")
def test_uneven_labels_documents_and_loss_terms(tiny, family, name):
    terms = {"document_masking": True, "label_smoothing": 0.1, "z_loss_weight": 0.01}
    split = {"train_batch_size": rows_of_a_rank(name) // 2, "loss_chunk_tokens": 20}
    check(tiny, family, LAYOUTS[name] | split, masked=True, **terms)


@taking_turns("llama3", "gemma3", slow_ones=[*LAYOUTS][5:-1])
def test_twenty_steps(tiny, family, name):
    def losses(job_name, **settings):
        config = tiny(family, job_name=job_name, train_num_steps=20, max_grad_norm=0.5, **settings)
        return column(run_with_exact_muon(config), "loss")

    expected = once((family, "losses"), lambda: losses("one", train_batch_size=8))
    assert expected[-1] < expected[0] - 0.3
    found = losses("many", train_batch_size=rows_of_a_rank(name), **LAYOUTS[name])
    assert found == pytest.approx(expected, rel=0.002)


@pytest.mark.parametrize(
    ("family", "name", "modes"),
    [("llama3", "shard2", list(RECOMPUTING)), slow("gemma3", "context2-tensor2", ["every2"])],
)
def test_compiled_under_each_checkpointing_mode(tiny, family, name, modes):
    shared = {"document_masking": True}
    check_each(
        tiny, [(family, LAYOUTS[name] | TRACED | RECOMPUTING[mode], shared) for mode in modes]
    )


@pytest.mark.parametrize("name", ["tensor2", "shard2-context2-tensor2"])
def test_eager_under_each_checkpointing_mode(tiny, name):
    modes = ["full", "every2", "op"]
    check_each(tiny, [("llama3", LAYOUTS[name] | RECOMPUTING[mode], {}) for mode in modes])


@pytest.mark.parametrize(
    ("family", "name", "mode"),
    [slow("llama3", "shard2", "full"), ("gemma3", "context2-tensor2", "op")],
)
def test_inductor(tiny, family, name, mode):
    settings = LAYOUTS[name] | RECOMPUTING[mode] | {"compile": True}
    check(tiny, family, settings, masked=True, document_masking=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"train_batch_size": 1, "loss_chunk_tokens": 7},
        {"enable_cpu_offload": True},
        {"fsdp_reshard_after_forward": "always"},
        layout(shard=2) | {"fsdp_reshard_after_forward": "never"},
        layout(shard=2) | {"fsdp_reshard_after_forward": "always"},
        layout(replicate=2, shard=2)
        | {"gradient_accumulation_sync_each_step": True, "train_batch_size": 1}
        | {"fsdp_reshard_after_forward": "never"},
        layout(shard=2, tensor=2)
        | {"enable_cpu_offload": True, "gradient_accumulation_sync_each_step": True},
        layout(shard=2, context=2, tensor=2) | {"enable_cpu_offload": True, "ac_mode": "full"},
        layout(shard=2, tensor=2) | {"enable_loss_parallel": False},
        layout(tensor=2) | {"enable_cut_cross_entropy": False},
        layout(tensor=2) | {"enable_cut_cross_entropy": False, "enable_loss_parallel": False},
    ],
    ids=lambda settings: ",".join(f"{k}={v}" for k, v in settings.items() if v != 1 or v is True),
)
def test_options(tiny, settings):
    check_each(tiny, [(family, settings, {}) for family in FAMILIES], masked=True)


@pytest.mark.parametrize("settings", [{}, layout(tensor=2)], ids=["alone", "tensor2"])
def test_compiled_autograd(tiny, settings):
    sizes = {"n_layers": 1} if settings else {}  # Each block of a split model takes long to trace.
    check(tiny, "gemma3", settings | TRACED | {"enable_compiled_autograd": True}, model=sizes)


def _first_step_with_overlap(world, config):
    """torch has the two fused operators only for GPUs. Here its reference forms stand in."""
    library, calls = torch.library.Library("symm_mem", "IMPL"), Counter()
    for name in ("fused_all_gather_matmul", "fused_matmul_reduce_scatter"):

        def counted(*args, name=name, **kwargs):
            calls[name] += 1
            return getattr(symmetric_memory, f"_{name}_fallback")(*args, **kwargs)

        library.impl(name, counted, "CPU")
    with (
        symmetric_memory._test_mode(),
        torch._inductor.config.patch(fx_graph_cache=False),
        mock.patch("torch.distributed.is_nccl_available", return_value=True),
        mock.patch("maester.resolve.speed_settings.is_nvidia_gpu", return_value=True),
    ):
        gradients = first_step_on(world, config)["gradients"]
    if torch.__version__ < "2.15":  # Outside the test mode, their Inductor asks for this.
        assert symmetric_memory._group_name_to_store
    return gradients, calls


def test_async_tensor_parallelism_fuses_all_eight_collectives_of_a_block(tiny, on_the_cpu):
    # One sequence, as torch gathers that by another way than several.
    shared = {"model": {"n_layers": 1}, "global_batch_size": 1}
    config = tiny(**shared, **layout(tensor=2), compile=True, enable_async_tensor_parallel=True)
    gradients, calls = run_ranks(2, _first_step_with_overlap, config)[0]
    assert calls == {"fused_all_gather_matmul": 4, "fused_matmul_reduce_scatter": 4}
    assert_all_close(gradients, first_step(tiny(**shared))["gradients"], 1e-4)


def test_context_ranks_fetch_enough_keys_for_any_window(tiny):
    windows = [1, 2, 7, 13, 30, 47]
    configs = [
        tiny(
            "gemma3",
            model={"sliding_window": window},
            document_masking=window in (7, 30),
            train_batch_size=8,
        )
        for window in windows
    ]
    split = first_steps([config.changed(**layout(context=4)) for config in configs])
    for window, found, alone in zip(windows, split, first_steps(configs), strict=True):
        expected = alone["gradients"]
        if window == 1:  # A token sees only itself, so its query and key count for nothing.
            expected = {k: v for k, v in expected.items() if not re.search(r"\.[qk]_", k)}
        assert_all_close({name: found["gradients"][name] for name in expected}, expected, 1e-4)


def test_norm_types(tiny):
    kinds = ["rmsnorm", "layernorm", "np_layernorm"]
    check_each(tiny, [("gemma3", layout(shard=2, tensor=2), {"norm_type": each}) for each in kinds])


@pytest.mark.parametrize("name", ["shard2", "tensor2", "shard2-context2-tensor2"])
def test_bfloat16_rounds_about_as_much_as_in_one_process(tiny, name):
    def gradients(**settings):
        configs = [tiny(family, train_batch_size=4, **settings) for family in FAMILIES]
        steps = zip(FAMILIES, first_steps(configs), strict=True)
        return {(family, k): x for family, step in steps for k, x in step["gradients"].items()}

    exact = once("float32", gradients)
    alone = once("bfloat16", partial(gradients, mixed_precision_param="bfloat16"))
    # A sum over ranks rounds once more than the same sum inside a product.
    for key, found in gradients(mixed_precision_param="bfloat16", **LAYOUTS[name]).items():
        rounding = relative_error(alone[key], exact[key])
        assert 1e-4 < rounding < 0.05
        assert relative_error(found, exact[key]) < 2 * rounding, key
