"""How a job calls `torch.compile`."""

import functools
import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from maester import kernels
from maester.config.settings import ParallelSettings
from maester.models.layers.block import Function
from maester.torch_compat import allow_graphs, compiled_autograd


def compiled(function: Function, settings: ParallelSettings, **more: Any) -> Function:
    """Compiles the function if the job compiles. `more` goes to `torch.compile`."""
    if not settings.compile:
        return function
    return torch.compile(function, **compile_options(settings) | more)


def compile_options(settings: ParallelSettings) -> dict[str, Any]:
    """Prepares the compiler, and returns the arguments for `torch.compile`."""
    allow_graphs(64)  # Each kind of block needs one with gradients and one without.
    torch.compiler.config.cache_key_tag = _kernels_digest()
    return {"backend": settings.compile_backend, "dynamic": False, "fullgraph": True}


@functools.cache
def _kernels_digest() -> str:
    """Hashes the source of the custom operators, as a key for PyTorch's caches.

    Those know an operator only by its name, and would outlive a fix of its gradient.
    """
    folders = Path(kernels.__file__).parent, Path(__file__).parent
    sources = sorted(path for folder in folders for path in folder.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def backward(loss: Tensor, settings: ParallelSettings) -> None:
    """Runs the backward pass, under compiled autograd if the job asks for that."""
    if not (settings.compile and settings.enable_compiled_autograd):
        loss.backward()
        return
    compiler = torch.compile(backend=settings.compile_backend, dynamic=False)
    with compiled_autograd(compiler):
        loss.backward()


def block_options(settings: ParallelSettings) -> dict[str, Any] | None:
    """Returns Inductor's options for a block."""
    if settings.compile_backend != "inductor":
        return None
    # Inductor stores a value with several users if it takes over 30 operations or 4 reads. Those
    # around a block's norms and RoPE are cheaper to compute again than to write and read.
    options: dict[str, Any] = {"realize_opcount_threshold": 64, "realize_reads_threshold": 8}
    if settings.context_parallel_degree > 1:  # Its collectives start early, and are awaited late.
        options["reorder_for_compute_comm_overlap"] = True
        options["reorder_for_compute_comm_overlap_passes"] = ["sink_waits", "raise_comms"]
    return options
