"""Compiling a job's Triton kernels again, for cards that the null GPU does not play."""

import inspect
import re
import runpy
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from maester.kernels.flex_tiles import tiles_for
from maester.kernels.triton_kernels.tiles import loop_options

SHARED_BYTES = {
    "sm_80": 166_912,
    "sm_89": 101_376,
    "sm_90": 232_448,
    "sm_100": 232_448,
    "gfx90a": 65_536,
    "gfx942": 65_536,
}
AMD = ["gfx90a", "gfx942"]
MOST_SPILLED_BYTES = 256


class Usage(NamedTuple):
    shared_bytes: int
    spilled_bytes: int
    """Of registers, for each thread."""
    tensor_memory_columns: int
    """Of which sm_100 has 512."""


@dataclass(frozen=True)
class Kernel:
    name: str
    module: str
    """The source of the module that defines it."""
    arguments: tuple
    """`ASTSource`'s signature, constants and attributes."""
    warps: int
    stages: int

    @property
    def is_flex(self):
        return "SPARSE_Q_BLOCK_SIZE" in self.module

    @property
    def is_flas(self):
        return "from fla." in self.module

    def usage_on(self, card):
        kernel = self._with_tiles_of(card) if self.is_flex else self
        on_amd = card in AMD
        if "DEPTH" in self.arguments[0]:
            kernel = self._with_loop_of(on_amd)
        target = GPUTarget("hip", card, 64) if on_amd else GPUTarget("cuda", int(card[3:]), 32)
        # A program has at most 1,024 threads, and AMD's warps are twice as wide.
        options = {"num_warps": min(kernel.warps, 1024 // target.warp_size)}
        with tempfile.TemporaryDirectory() as folder:
            # Inductor's decorator would look for a device.
            source = re.sub(r"(?s)@triton_heuristics\.\w+\(.*?\n\)\n", "", kernel.module)
            (path := Path(folder, "kernel.py")).write_text(source)
            function = ASTSource(runpy.run_path(str(path))[kernel.name], *kernel.arguments)
            done = triton.compile(function, target, options | {"num_stages": kernel.stages})
            spilled = _spilled_on_amd(done) if on_amd else _spilled_on_nvidia(done, Path(folder))
        return Usage(done.metadata.shared, spilled, getattr(done.metadata, "tmem_size", 0) or 0)

    def _with_loop_of(self, on_amd):
        """Gives one of Maester's matmuls the depth and the stages that it takes on that vendor."""
        signature, constants, attributes = self.arguments
        place = (list(signature).index("DEPTH"),)
        itemsize = loop_options(1, on_amd=False)["DEPTH"] // constants[place]
        options = loop_options(itemsize, on_amd)
        arguments = signature, constants | {place: options["DEPTH"]}, attributes
        return replace(self, arguments=arguments, stages=options["num_stages"])

    def _with_tiles_of(self, card):
        width = int(re.search(r"QK_HEAD_DIM : tl.constexpr = (\d+)", self.module)[1])
        dtype = torch.float32 if self.arguments[0]["arg_Q"] == "*fp32" else torch.bfloat16
        tiles = tiles_for(card, width, dtype)["BLOCK_M1" in self.module]
        source = self.module
        for names, size in {"M|N1|M2": tiles.held, "N|M1|N2": tiles.streamed}.items():
            source = re.sub(rf"(\bBLOCK_({names}) : tl.constexpr = )\d+", rf"\g<1>{size}", source)
        return replace(self, module=source, warps=tiles.warps, stages=tiles.stages)


def assert_all_fit(kernels, cards):
    """fla-core's kernels are left out, as it chooses other tiles and precisions on each card."""
    assert kernels
    for kernel in (each for each in kernels if not each.is_flas):
        for card in cards:
            usage = kernel.usage_on(card)
            assert usage.shared_bytes <= SHARED_BYTES[card], (kernel.name, card, usage)
            assert usage.tensor_memory_columns <= 512, (kernel.name, card, usage)
            if kernel.is_flex or "DEPTH" in kernel.arguments[0]:
                assert usage.spilled_bytes <= MOST_SPILLED_BYTES, (kernel.name, card, usage)


@contextmanager
def recording_kernels():
    kernels = []

    def note(src, metadata, **_):
        module = Path(inspect.getsourcefile(src.fn.fn)).read_text()
        arguments = src.signature, src.constants, src.attrs
        launch = metadata["num_warps"], metadata["num_stages"]
        kernels.append(Kernel(src.fn.fn.__name__, module, arguments, *launch))

    with triton.knobs.compilation.scope():
        triton.knobs.compilation.listener = note
        yield kernels


def _spilled_on_amd(compiled):
    return 4 * int(re.search(r"vgpr_spill_count:\s+(\d+)", compiled.asm["amdgcn"])[1])


def _spilled_on_nvidia(compiled, folder):
    (binary := folder / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary]
    return int(re.search(r"STACK:(\d+)", subprocess.check_output(command, text=True))[1])
