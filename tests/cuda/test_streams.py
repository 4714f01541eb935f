"""No stream uses memory that another stream or the host uses, without waiting for it."""

import contextlib
import io
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.cuda import _sanitizer

from tests.cuda import sanitizer
from tests.cuda.test_null_gpu import start
from tests.support.marks import slow
from tests.support.ranks import run_alone

# The sanitizer sees operators, and compiled kernels are none.
TINY = {"flavor": "debugmodel", "model.n_layers": 2, "compile": False, "seq_len": 256}
TINY |= {"train_batch_size": 1, "global_batch_size": 8, "ac_mode": "none"}
PIPELINE = {"pipeline_parallel_degree": 2, "model.n_layers": 4}


def on_another_stream(x, waits):
    other = torch.cuda.Stream()
    if waits:
        other.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(other):
        x.sum()


def after_a_collective(x, waits):
    work = dist.all_reduce(x, async_op=True)
    if waits:
        work.wait()
    x[1:].sum()


def after_a_functional_collective(x, waits):
    total = torch.ops._c10d_functional.all_reduce(x, "sum", dist.group.WORLD.group_name)
    if waits:
        torch.ops._c10d_functional.wait_tensor(total)
    total.sum()


def after_a_batched_send(x, waits):
    (work,) = dist.batch_isend_irecv([dist.P2POp(dist.isend, x, 1)])
    x.sum()  # Reading what is being sent is no race.
    if waits:
        work.wait()
    x.zero_()


def after_a_copy_to_the_host(x, waits):
    copy = x.to("cpu", non_blocking=True)
    if waits:
        torch.cuda.synchronize()
    copy.sum()


def _finds_a_race(enable, use, waits):
    enable()
    start(2)
    said = io.StringIO()
    with contextlib.redirect_stderr(said), contextlib.suppress(_sanitizer.CUDASanitizerErrors):
        use(torch.ones(8, device="cuda"), waits)
    return "race" in said.getvalue().lower()


@pytest.mark.parametrize(
    ("use", "is_seen_by_torch"),
    [
        (on_another_stream, True),
        (after_a_collective, False),
        (after_a_functional_collective, False),
        (after_a_batched_send, False),
        (after_a_copy_to_the_host, False),
    ],
)
def test_a_missing_wait_is_found_also_where_torchs_sanitizer_misses_it(use, is_seen_by_torch):
    finds = partial(run_alone, _finds_a_race)
    assert finds(_sanitizer.enable_cuda_sanitizer, use, False) == is_seen_by_torch
    assert finds(sanitizer.enable, use, False)
    assert not finds(sanitizer.enable, use, True)


def _sanitized(*skipped):
    """Enables the sanitizer, after making the named functions do nothing."""
    for name in skipped:
        mock.patch(name).start()
    sanitizer.enable()


def races(train, recipe, settings, ranks, *skipped, saves=False):
    outcome = train(
        recipe, TINY | settings, ranks, setup=partial(_sanitized, *skipped), saves=saves
    )
    assert outcome.status == 0 and "Traceback" not in outcome.output, outcome.output
    return outcome.output.split("Race on the ")[1:]


LAYOUTS = {
    "fsdp": ("llama3_8b", {"fsdp_reshard_after_forward": "always", "ac_mode": "full"}, 2),
    "replicas-and-tensor": (
        "llama3_8b",
        {"data_parallel_replicate_degree": 2, "tensor_parallel_degree": 2},
        8,
    ),
    "experts": (  # The sanitizer does not see Triton's kernels read what has arrived.
        "qwen3_30b_a3b",
        {"expert_parallel_degree": 2, "plain_kernels": ["expert_dispatch"]},
        4,
    ),
    "context": ("gemma3_1b", {"context_parallel_degree": 2, "model.sliding_window_pattern": 2}, 4),
    "pipeline": ("llama3_8b", PIPELINE, 4),
    "zero-bubble-pipeline": ("llama3_8b", PIPELINE | {"pipeline_schedule": "zbv"}, 4),
    "offload": ("llama3_8b", {"enable_cpu_offload": True}, 2),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_job_has_no_race(train, layout):
    found = races(train, *LAYOUTS[layout])
    assert not found, found[0]


SAVING = {"checkpoint_async": True, "checkpoint_interval": 1, "global_batch_size": 2}


def test_saving_in_the_background_has_no_race(train):
    found = races(train, "llama3_8b", SAVING, 2, saves=True)
    assert not found, found[0]


def test_a_save_that_does_not_wait_for_its_copies_is_caught(train):
    wait = "maester.checkpoint.tensors.wait_for_device"
    found = races(train, "llama3_8b", SAVING, 1, wait, saves=True)
    assert any(race.startswith("host") and "saver.py" in race for race in found)


@pytest.mark.parametrize(
    ("layout", "file"), [("experts", "/parallel/"), slow("pipeline", "links.py")]
)
def test_a_job_that_does_not_wait_for_nccl_is_caught(train, layout, file):
    found = races(train, *LAYOUTS[layout], "torch.distributed.Work.wait")
    assert any(race.startswith("card") and "c10d::" in race and file in race for race in found)
