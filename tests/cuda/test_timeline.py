"""The step-time model prices work by its formulas, and replays streams as a card would."""

import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest
from pytest import approx

from tests.cuda.timeline.__main__ import main
from tests.cuda.timeline.constants import WITHOUT_HOST, Constants
from tests.cuda.timeline.costs import cost_of
from tests.cuda.timeline.report import report
from tests.cuda.timeline.step import (
    Attention,
    Collective,
    Exchange,
    Matmul,
    MemoryTraffic,
    Operation,
    Step,
)

# With these a byte takes a second, and nothing else takes any time.
NO_LATENCY = dict.fromkeys(["kernel_floor", "latency", "nvlink_hop", "network_hop"], 0)
PLAIN = Constants(hbm=1, pcie=1, nvlink=1, network=1, beside_nccl=1, **NO_LATENCY, **WITHOUT_HOST)


def kernel(seconds, stream=0, **more):
    return Operation("kernel", stream, MemoryTraffic(seconds), **more)


def send(seconds, stream, communicator=1, link="nvlink"):
    return Operation("exchange", stream, Exchange(communicator, 2, {link: seconds}))


def wait(stream, for_stream):
    """Returns the operations by which one stream waits for all that another has been given."""
    return Operation("record", for_stream, event=7), Operation("stream_wait", stream, event=7)


def beside(sends, kernels):
    """Returns a step whose sends and kernels start together, and which ends when all have ended."""
    before = [each for x in sends for each in wait(x.stream, 0)]
    after = [each for x in sends for each in wait(0, x.stream)]
    return [*before, *sends, *kernels, *after]


def seconds_by_kind(operations, cpu_seconds=0, **changes):
    return report(Step(operations, cpu_seconds), replace(PLAIN, **changes))["seconds_by_kind"]


@pytest.mark.parametrize(
    ("operations", "kernels", "exposed"),
    [
        (beside([send(2, 1)], [kernel(3)]), 3, 0),
        (beside([send(5, 1)], [kernel(3)]), 3, 2),
        ([*beside([send(5, 1)], []), kernel(3)], 3, 5),
        (beside([send(2, 1), send(3, 2, communicator=2)], [kernel(1)]), 1, 4),
        (beside([send(2, 1), send(3, 2, communicator=2, link="network")], [kernel(1)]), 1, 2),
        (beside([send(2, 1), send(3, 2, link="network")], [kernel(1)]), 1, 4),
        ([*wait(1, 0), kernel(2, 1), kernel(3), *wait(0, 1)], 5, 0),
    ],
    ids=[
        "hidden",
        "longer than the kernel",
        "awaited at once",
        "sharing a link",
        "on two links",
        "taking turns in a communicator",
        "kernels share the card",
    ],
)
def test_only_communication_that_no_kernel_covers_is_exposed(operations, kernels, exposed):
    found = Counter(seconds_by_kind(operations))
    assert (found["memory_bound"], found["exposed_communication"]) == approx((kernels, exposed))
    assert found.total() == approx(kernels + exposed)


def test_a_collective_slows_the_kernel_beside_it():
    found = seconds_by_kind(beside([send(4, 1)], [kernel(6)]), beside_nccl=0.75)
    assert found == approx({"memory_bound": 6, "slowed_by_communication": 1})


@pytest.mark.parametrize(
    ("waits", "idle"),
    [
        ([], 0),
        ([Operation("sync_stream")], 1),
        ([Operation("sync_device", 5)], 1),
        ([Operation("record", event=7), Operation("sync_event", event=7)], 1),
        ([Operation("sync_stream", 5)], 0),
    ],
    ids=["no wait", "stream", "device", "event", "another stream"],
)
def test_the_card_idles_for_the_host_after_the_host_has_waited_for_it(waits, idle):
    operations = [kernel(3, operators_before=1), *waits, kernel(3, operators_before=1)]
    found = seconds_by_kind(operations, cpu_seconds=2, host=1)
    assert sum(found.values()) == approx(6 + idle) and found.get("idle_for_host", 0) == approx(idle)


def test_a_slow_host_sets_the_pace_unless_it_is_left_out():
    operations = [kernel(1, operators_before=1), kernel(1, operators_before=3, in_optimizer=True)]
    work = {"memory_bound": 1, "optimizer": 1}
    assert seconds_by_kind(operations, 8, host=1, launch=0.5) == approx(work | {"idle_for_host": 7})
    assert seconds_by_kind(operations, 8) == approx(work)


def test_a_full_queue_keeps_the_host_from_running_ahead():
    operations = [kernel(10), kernel(1), kernel(1), kernel(1, operators_before=1)]
    assert "idle_for_host" not in seconds_by_kind(operations, 5, host=1)
    assert seconds_by_kind(operations, 5, host=1, queue=2)["idle_for_host"] == approx(4)


def seconds(work, call="kernel", **changes):
    return cost_of(Operation(call, work=work), Constants(**changes)).seconds


def test_a_matmul_costs_its_arithmetic_or_its_bytes_whichever_is_more():
    square = Matmul(2 * 8192**3, 8192, 6 * 8192**2)
    arithmetic = 2 * 8192**2 * (8192 + 100)
    assert seconds(square) == approx(3e-6 + arithmetic / 720e12)
    assert seconds(replace(square, rate="float8"), clock=0.5) == approx(3e-6 + arithmetic / 600e12)
    assert seconds(Matmul(2 * 8192**2, 8192, 2 * 8192**2)) == approx(3e-6 + 2 * 8192**2 / 2.68e12)


@pytest.mark.parametrize(
    ("work", "changes", "reach", "rate"),
    [
        (Attention("sdpa", 4096, 128, 4096), {"document": 64}, 4096, 560e12),
        (Attention("sdpa", 4096, 64, 4096), {"sdpa": "flash3"}, 4096, 0.8 * 640e12),
        (Attention("varlen", 4096, 128, 4096, window=1024), {}, 1024, 355e12),
        (Attention("flex", 4096, 256, 4096, True), {"flex_window": 512}, 512, 330e12 / 2.5),
    ],
)
def test_attention_costs_the_pairs_that_its_mask_lets_through(work, changes, reach, rate):
    pairs = sum(min(query + 1, reach) for query in range(4096))
    found = seconds(work, attention_ramp=0, kernel_floor=0, **changes)
    assert found == approx(4 * pairs * work.head_dim / rate, rel=1e-3)


def test_packed_documents_cost_as_much_as_short_sequences():
    packed = Attention("varlen", 4096, 128, 4096)
    assert seconds(packed, document=512) == seconds(replace(packed, length=512)) < seconds(packed)


@pytest.mark.parametrize(
    ("call", "ranks", "in_node", "expected"),
    [
        ("all_gather", 8, 8, 7 * 3.4e-6 + 7 / 8 * 1e9 / 340e9),
        ("all_reduce", 8, 8, 2 * (7 * 3.4e-6 + 7 / 8 * 1e9 / 340e9)),
        ("reduce_scatter", 8, 1, 7 * 14e-6 + 7 / 8 * 1e9 / 45e9),
        ("all_gather", 16, 4, 12 * 3.4e-6 + 3 * 14e-6 + 15 / 16 * 1e9 / 180e9),
    ],
)
def test_a_ring_runs_at_the_speed_of_its_slowest_link(call, ranks, in_node, expected):
    assert seconds(Collective(1, ranks, in_node, 1e9), call) == approx(10e-6 + expected)


def test_an_all_to_all_takes_as_long_as_its_busiest_link():
    work = Exchange(1, 16, {"nvlink": 7e8, "network": 8e8}, {"nvlink": 7e8, "network": 9e8})
    assert seconds(work, "exchange") == approx(10e-6 + 14e-6 + 9e8 / 45e9)


SCRIPT = """
import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention

dist.init_process_group("nccl")
weight = torch.ones(512, 1024, device="cuda", dtype=torch.bfloat16, requires_grad=True)
x, optimizer = weight.new_ones(256, 512), torch.optim.SGD([weight], foreach=False)
scaled = torch.compile(lambda x: 2 * x.sin())
for _ in range(5):
    heads = (scaled(x) @ weight).view(1, 256, 8, 128).transpose(1, 2)
    scaled_dot_product_attention(heads, heads, heads, is_causal=True).sum().backward()
    dist.all_to_all_single(torch.empty_like(x), x)
    dist.all_reduce(weight.grad, async_op=True).wait()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_a_recording_has_a_scripts_work_and_replays_to_the_same_figures(tmp_path, capsys):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    saved = tmp_path / "step.json"
    command = [sys.executable, "-m", "tests.cuda.timeline", "--save", saved, "16", script]
    first = json.loads(subprocess.check_output(command))
    operations = Step.load(saved).operations

    def work(kind):
        return [each.work for each in operations if isinstance(each.work, kind)]

    flops, size = 2 * 256 * 512 * 1024, 2 * (256 * 512 + 512 * 1024 + 256 * 1024)
    assert work(Matmul) == [Matmul(flops, 512, size), Matmul(flops, 256, size)]
    shares = Counter()
    for each in (x for x in operations if isinstance(x.work, Attention)):
        assert each.work == Attention("sdpa", 8 * 256, 128, 256, each.work.is_backward)
        shares[each.work.is_backward] += each.share
    assert shares == approx({False: 1, True: 1})
    (compiled,) = (each.work for each in operations if each.label.startswith("triton_"))
    assert compiled == MemoryTraffic(2 * 2 * 256 * 512)
    # The update reads the weight and its gradient, and writes the weight.
    (update,) = (each.work for each in operations if each.in_optimizer)
    assert update == MemoryTraffic(3 * 2 * 512 * 1024)

    (exchange,), (reduction,), to_each = work(Exchange), work(Collective), 2 * 256 * 512 / 16
    assert exchange.sent == exchange.received == {"nvlink": 7 * to_each, "network": 8 * to_each}
    assert reduction == Collective(exchange.communicator, 16, 8, 2 * 512 * 1024)
    # The update waits for the all-reduce, which therefore has no kernel beside it.
    main(["--load", str(saved), "--set", json.dumps(WITHOUT_HOST)])
    exposed = json.loads(capsys.readouterr().out)["dearest"]
    assert exposed["exposed_communication: all_reduce of 16 ranks"] == approx(
        seconds(reduction, "all_reduce")
    )

    main(["--load", str(saved)])
    assert json.loads(capsys.readouterr().out) == first


def test_an_unknown_constant_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["--load", "step.json", "--set", '{"hmb": 1}'])
    assert "no constants named ['hmb']" in capsys.readouterr().err


OWN_KERNELS = """
import torch
import torch.distributed as dist

from maester.kernels.gate import gated_linear
from maester.kernels.grouped import grouped_matmul
from maester.kernels.rows import sum_of_rows

dist.init_process_group("nccl")
stack = torch.ones(4, 128, 64, device="cuda", dtype=torch.float16, requires_grad=True)
x, down = stack.new_ones(256, 64), stack.new_ones(32, 64)
counts, optimizer = torch.full((4,), 64, device="cuda"), torch.optim.SGD([stack])
for _ in range(5):
    gated_linear(grouped_matmul(x, stack.mT, counts), down, "silu").square().sum().backward()
    sum_of_rows(x, counts.new_zeros(100, 2))
    optimizer.step()
"""


def test_maesters_own_kernels_cost_their_flops_and_their_bytes(tmp_path):
    (script := tmp_path / "script.py").write_text(OWN_KERNELS)
    saved = tmp_path / "step.json"
    subprocess.check_output(
        [sys.executable, "-m", "tests.cuda.timeline", "--save", saved, "1", script]
    )
    # The forward pass comes first, and so wins over the backward pass's use of the same kernel.
    work = {each.label.split()[0]: each.work for each in Step.load(saved).operations[::-1]}
    grouped = Matmul(
        2 * 256 * 64 * 128,
        64,
        approx(2 * (256 * 64 + 4 * 128 * 64 + 256 * 128), abs=16),
        "triton_matmul",
    )
    assert (
        work["maester::triton_grouped_matmul"]
        == work["maester::triton_grouped_gradient"]
        == grouped
    )
    moved = 2 * (256 * 32 + 32 * 64 + 2 * 256 * 128)
    assert work["maester::triton_gate_gradient"] == Matmul(
        2 * 256 * 32 * 64, 32, moved, "triton_matmul"
    )
    assert work["maester::sum_of_rows"] == MemoryTraffic(2 * 64 * (256 + 100) + 8 * 200)
