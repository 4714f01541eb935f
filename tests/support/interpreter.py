"""Running Maester's own Triton kernels on a CPU, in Triton's interpreter."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest

from maester.hardware.device import gpu_count

_ASKING = (
    *(f"kernels.{name}" for name in ("grouped", "grouped_float8", "loss", "nf4", "rows")),
    "models.transforms.kernels",
)


def skip_without_triton():
    # An earlier one's interpreter fails on loops whose bounds are tensors.
    pytest.importorskip("triton", None if gpu_count() else "3.7")


@contextmanager
def own_triton_kernels():
    """Makes the code take those kernels wherever it can, and yields the names of those launched."""
    from triton.runtime.jit import KernelInterface

    names, launcher = set(), KernelInterface.__getitem__

    def noting(kernel, grid):
        names.add(kernel.fn.__name__)
        return launcher(kernel, grid)

    with ExitStack() as patches:
        for module in _ASKING:
            patches.enter_context(mock.patch(f"maester.{module}.has_triton", lambda device: True))
        patches.enter_context(mock.patch("maester.kernels.grouped._has_kernel", lambda *_: False))
        patches.enter_context(mock.patch.object(KernelInterface, "__getitem__", noting))
        yield names
