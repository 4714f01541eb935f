"""The benchmarks import, and two cheap ones run. No test looks at a speed."""

import importlib
import pkgutil
import re
from dataclasses import replace

import pytest
from torch.profiler import ProfilerActivity, profile

import benchmarks
from benchmarks import tuning, window
from benchmarks.workloads import WORKLOADS
from maester.hardware.device import gpu_count
from maester.models.family import sizes


def test_every_benchmark_imports():
    """`spoken_data` and the modules in `benchmarks/trainers` need environments of their own."""
    names = {each.name for each in pkgutil.iter_modules(benchmarks.__path__)} - {"spoken_data"}
    assert "throughput" in names
    for name in sorted(names):
        importlib.import_module(f"benchmarks.{name}")


def test_packing_fills_its_sequences_and_nf4_has_its_size(monkeypatch, capsys):
    monkeypatch.setattr(tuning, "PACKED_CONVERSATIONS", 2000)
    monkeypatch.setattr("sys.argv", ["tuning", "--only=packing", "--only=memory"])
    tuning.main()
    packed, *weighed = capsys.readouterr().out.splitlines()
    tokens = tuning.lengths(2000, 350, 4096).sum()
    assert f"2,000 conversations of {tokens:,} tokens" in packed
    assert 99 < float(re.search(r"(\S+)% full", packed)[1]) <= 100
    # NF4 has 4 bits a weight, and 8 for the scale of each 64.
    shares = [re.findall(r"\d+B|[\d.]+%", line) for line in weighed]
    assert shares == [["8B", "25.8%", "35.5%"], ["70B", "25.8%", "28.0%"]]


@pytest.mark.skipif(gpu_count() > 0, reason="The profiler has no count for FlexAttention.")
def test_a_windowed_layers_flops_per_token_do_not_grow_with_the_length(monkeypatch, capsys):
    def teraflop_of(work):
        with profile(activities=[ProfilerActivity.CPU], with_flops=True) as trace:
            work()
        return sum(event.flops for event in trace.events()) / 1e12

    narrow = sizes(32, 1, 2, 1, 32) | {"head_dim": 16, "sliding_window": 64}
    monkeypatch.setitem(WORKLOADS, "B", replace(WORKLOADS["B"], model=narrow))
    monkeypatch.setattr(window, "LENGTHS", [1024, 2048])
    monkeypatch.setattr(window, "seconds_of", teraflop_of)
    monkeypatch.setattr("sys.argv", ["window", "--runs=1"])
    window.main()
    rows = re.findall(r"\| +([\d,]+) +\| +([\d,.]+) +\| +([\d.]+) +\|", capsys.readouterr().out)
    (short, megaflop, _), (long, _, growth) = rows
    assert (short, long) == ("1,024", "2,048")
    assert float(growth) == pytest.approx(1, abs=0.1)  # Without the window it nearly doubles.
    weights, scores = 32 * (32 + 16 + 16 + 32), 2 * 32 * 64
    assert 1e6 * float(megaflop) > 6 * (weights + scores)
