"""Preflight's checks of the nodes. Its proof of the step has tests of its own."""

import contextlib
import errno
import io
import os
import time
from unittest import mock

import pytest
import torch.distributed as dist

from maester.cluster import preflight
from maester.cluster.preflight import nodes, rates
from tests.support.live import before_call
from tests.support.ranks import run_ranks


def _check_nodes(world, config):
    """Returns preflight's exit status and output, with each rank as a node of its own."""
    os.environ["SLURMD_NODENAME"] = f"node{world.rank}"
    mock.patch.object(preflight, "_prove_stages", return_value=[]).start()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return preflight.run_preflight(config, world), output.getvalue()


def _with_a_fault(world, config, fault):
    if world.rank == 2 and fault == "disk":
        mock.patch("os.fsync", side_effect=OSError(errno.EIO, "Input/output error")).start()
    elif world.rank == 2:
        target = {
            "matmul": "torch:Tensor.__matmul__",
            "link": "torch.distributed:batch_isend_irecv",
        }
        before_call(target[fault], 0, lambda: time.sleep(0.1))
    return _check_nodes(world, config)


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("disk", 1, "Error: node2 is broken at rank 2: its write failed"),
        ("matmul", 0, "Warning: node2 is slow at rank 2: its matmul"),
        ("link", 0, "Warning: node2 is slow at rank 2: its link"),
    ],
)
def test_the_slow_or_broken_node_is_named(tiny, tmp_path, fault, status, message):
    results = run_ranks(3, _with_a_fault, tiny(), fault)
    assert [each for each, _ in results] == [status] * 3
    assert message in results[0][1] and results[0][1].count("Error") == status
    assert not list(tmp_path.iterdir())


def _without_a_compiler(world, config):
    if world.rank == 1:
        os.environ["CXX"] = "no-such-compiler"
    return _check_nodes(world, config)


def test_a_node_without_a_compiler_is_named(tiny, on_the_cpu):
    config = tiny(compile=True, compile_backend="eager")
    status, output = run_ranks(2, _without_a_compiler, config)[0]
    assert status == 0 and output.count("cannot compile") == 1
    assert "Warning: node1 cannot compile kernels: there is no C++ compiler" in output


def _with_links_of(world, config, gigabytes):
    mock.patch.object(rates, "link_rate", return_value=gigabytes).start()
    mock.patch.object(rates, "matmul_rate", return_value=1).start()
    mock.patch.object(rates, "write_rate", return_value=1).start()
    mock.patch.object(nodes, "has_host_memory_only", return_value=False).start()
    return _check_nodes(world, config)


@pytest.mark.parametrize(
    ("settings", "gigabytes", "status", "message"),
    [
        ({"site": "lumi"}, 0.9, 1, "Error: a rank gets 7.2 Gbit/s between nodes, and network_gbit"),
        ({"site": "cuda"}, 0.9, 0, "Warning: a rank gets 7.2 Gbit/s between nodes"),
        ({"site": "lumi"}, 9, 0, "All ranks are sound"),
        ({"network_gbit": 10}, 0.9, 0, "All ranks are sound"),
    ],
)
def test_a_job_that_is_wholly_on_tcp_is_not_sound(tiny, settings, gigabytes, status, message):
    found, output = run_ranks(2, _with_links_of, tiny(**settings), gigabytes)[0]
    assert found == status and message in output
    assert ("TCP" in output) != ("All ranks are sound" in output)


def _with_a_wrong_subgroup(world, config):
    all_to_all = dist.all_to_all_single

    def with_a_flipped_element(received, *args, group, **options):
        all_to_all(received, *args, group=group, **options)
        received.view(-1)[-1] += world.rank == 3 and group.size() == 2

    mock.patch.object(dist, "all_to_all_single", with_a_flipped_element).start()
    return _check_nodes(world, config)


def test_a_wrong_all_to_all_in_a_subgroup_is_named(tiny):
    status, output = run_ranks(4, _with_a_wrong_subgroup, tiny())[0]
    assert status == 1 and output.count("Error") == 1
    assert "node3 is broken at rank 3: its all-to-all failed: its result is wrong" in output


def _without_the_network_plugin(world, config):
    error = dist.DistBackendError(
        "NCCL error in: a.cpp:9\nLast error:\nError: network OFI not found."
    )
    for name in ("all_reduce_rate", "all_to_all_rate", "link_rate"):
        mock.patch.object(rates, name, side_effect=error).start()
    return _check_nodes(world, config)


def test_an_error_that_all_nodes_have_gives_its_cause_and_blames_none(tiny):
    status, output = run_ranks(2, _without_the_network_plugin, tiny())[0]
    assert status == 1 and output.count("network OFI not found") == 1 and "broken" not in output
