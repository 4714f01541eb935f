"""The path of a device without tuned kernels, on CPUs that are said to have none."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from maester.cli import main
from maester.errors import UserError
from maester.hardware.abilities import ABILITIES, Abilities
from maester.hardware.cards import card_named, peak_flops
from maester.hardware.device import device_type
from maester.kernels.attention import make_mask
from maester.kernels.grouped import grouped_matmul
from maester.resolve.run import resolve
from tests.support.commands import outcome
from tests.support.compare import assert_all_close, relative_error
from tests.support.jobs import (
    column,
    first_step,
    first_step_on,
    layout,
    metrics_of,
    ranks_of,
    run_job,
    train_on,
)
from tests.support.ranks import run_ranks


class _Operators(TorchDispatchMode):
    seen = frozenset()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen |= {str(operator)}
        return operator(*args, **kwargs or {})


def _as_unknown_device(world, work, config):
    ABILITIES["cpu"] = Abilities()
    return work(world, config)


def _watched_step(world, config):
    with _Operators() as operators:
        return first_step_on(world, config) | {"operators": operators.seen}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma3", layout(shard=2, context=2) | {"ac_mode": "full"}),
        ("qwen3_moe", layout(tensor=2) | {"compile": True, "compile_backend": "aot_eager"}),
    ],
    ids=["sharded", "compiled"],
)
def test_on_several_ranks_it_gives_the_tuned_kernels_gradients(tiny, family, settings):
    expected = first_step(tiny(family, document_masking=True, train_batch_size=8))
    config = tiny(family, document_masking=True, train_batch_size=4, **settings)
    found = run_ranks(ranks_of(config), _as_unknown_device, first_step_on, config)[0]
    assert_all_close(found["gradients"], expected["gradients"], 1e-4)


@pytest.mark.parametrize(
    ("family", "settings"), [("qwen3_moe", {}), ("llama3", {"qk_clip_threshold": 9})]
)
def test_it_takes_no_custom_or_fused_operator(tiny, family, settings):
    config = tiny(family, document_masking=True, train_batch_size=8, **settings)
    seen = run_ranks(1, _as_unknown_device, _watched_step, config)[0]["operators"]
    assert "aten.bmm.default" in seen
    assert not [x for x in seen if any(y in x for y in ("maester", "attention", "grouped"))]


def test_the_unfused_optimizers_make_the_same_updates(tiny):
    expected = column(run_job(tiny(job_name="tuned", train_batch_size=8)), "loss")
    run_ranks(1, _as_unknown_device, train_on, config := tiny(train_batch_size=8))
    assert column(metrics_of(config), "loss") == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("counts", [[0, 0, 0], [7, 0, 0], [0, 0, 7], [1, 4, 4], [3, 3, 3], [1]])
def test_the_plain_grouped_matmul_takes_any_counts(counts):
    x, stack = torch.randn(sum(counts), 5), torch.randn(len(counts), 5, 3, requires_grad=True)
    expected = torch.cat([a @ b for a, b in zip(x.split(counts), stack, strict=True)])
    found = grouped_matmul(x, stack, torch.tensor(counts), plain=True)
    torch.testing.assert_close(found, expected)
    ours, theirs = (torch.autograd.grad(y.square().sum(), stack)[0] for y in (found, expected))
    assert not ours.any() if not len(x) else relative_error(ours, theirs) < 1e-6


def test_an_unknown_device_never_takes_the_cpus_attention():
    positions = torch.arange(8, device="meta")[None]
    for window, documents in ((0, False), (3, False), (0, True)):
        assert make_mask(positions, window, torch.float32, documents).is_plain


@pytest.mark.parametrize(
    ("device", "settings", "message"),
    [
        ("mps", {"enable_cpu_offload": True}, "enable_cpu_offload does not work on mps"),
        ("xpu", {"enable_float8": True}, "enable_float8 does not work on xpu"),
        ("mps", layout(shard=2), "has one rank"),
        ("xla", {"ac_mode": "full"}, "ac_mode does not work on xla"),
        ("xla", {"mixed_precision_param": "fp16"}, '"float16" does not work on xla'),
        ("xpu", {"lora": {"load_in_4bit": True}}, "load_in_4bit does not work on xpu"),
    ],
)
def test_what_a_device_lacks_is_refused_by_name(tiny, device, settings, message):
    config = tiny(device=device, **settings)
    with pytest.raises(UserError, match=message):
        resolve(config, ranks_of(config), None)


def test_a_device_that_is_not_there_is_refused():
    with pytest.raises(UserError, match='device is "tpu"'):
        device_type("tpu")


def test_both_plug_ins_names_for_a_tpu_are_known_and_plans_know_its_limits():
    assert peak_flops("TPU v5 lite") == peak_flops("TPU v5e") == 197e12
    assert peak_flops("TPU v5") == peak_flops("TPU v5p") == 459e12
    assert main(["plan", "llama3_8b", "--gpu=TPU-v6e", "--mixed-precision-param=fp16"]) == 2
    assert card_named("tpu-v6e").teraflops == 918 and peak_flops("TPU v4 lite") is None


def test_a_plan_needs_no_plug_in_and_goes_by_the_device():
    plan = "plan", "gemma3_1b", "--gpu=TPU-v6e", "--gpus=4"
    status, output, _ = outcome(*plan)
    assert status == 0 and "4 x TPU-v6e" in output
    status, _, errors = outcome(*plan, "--device=xla")
    assert status == 2 and "A job on xla has one rank" in errors
    status, _, errors = outcome(*plan, "--compile-backend=tup")
    assert status == 2 and "'tup' is unknown" in errors
