"""Records the error that ends a rank, and whether its node may be the cause."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist

from maester.errors import NodeError, SharedError, UserError, first_line
from maester.hardware.limits import is_out_of_memory
from maester.job.evidence import Evidence, Kind, record
from maester.job.folder import JobFolder
from maester.launcher import Launch, node_name

_OF_A_DEVICE = re.compile(
    r"\b(CUDA|HIP) (error|failure|driver)|\bECC\b|NVLink|CU(BLAS|DNN)_STATUS|HSA_STATUS",
    re.IGNORECASE,
)
_OF_ANOTHER_RANK = re.compile(r"has ended, or cannot be reached|gloo|NCCL|by peer", re.IGNORECASE)
_MOST_CHARACTERS = 300


@contextmanager
def recording_crashes(job: JobFolder | None, launch: Launch) -> Iterator[None]:
    """Records an error that leaves the block as evidence in the job's folder, if there is one."""
    try:
        yield
    except Exception as error:
        if job and (launch.rank == 0 or not isinstance(error, SharedError)):
            name = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
            evidence = Evidence(
                kind=kind_of(error, launch.is_one_node),
                node=node_name(),
                rank=launch.rank,
                detail=f"{name}{first_line(error)}"[:_MOST_CHARACTERS].rstrip("."),
            )
            record(job, evidence, witness=launch.rank)
        raise


def kind_of(error: Exception, is_one_node: bool) -> Kind:
    """Tells an error that a broken node can cause from one of the program's, and from one that
    only follows from another rank's."""
    text = str(error)
    if isinstance(error, NodeError):
        return "crash"
    # A kernel asserts on its input, such as a token beyond the vocabulary.
    if isinstance(error, UserError) or is_out_of_memory(error) or "device-side assert" in text:
        return "program"
    if _OF_A_DEVICE.search(text):
        return "crash"
    if isinstance(error, dist.DistError) or _OF_ANOTHER_RANK.search(text):
        return "lost"
    # These say little by themselves. They count if other nodes can show that they do not have them.
    is_vague = isinstance(error, RuntimeError | OSError | ImportError)
    return "crash" if is_vague and not is_one_node else "program"
