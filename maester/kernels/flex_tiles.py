"""FlexAttention's tiles and warps, by card and head width.

torch's own choices overflow an L40S's shared memory at Gemma's width of 256, and spill kilobytes of
registers on other cards. These were chosen by compiling: large tiles that fit, and spill little.
`make test-cuda` holds them to that. They have not been timed.
"""

from typing import Any, NamedTuple

import torch

from maester.hardware.device import architecture_of


class Tiles(NamedTuple):
    held: int
    """A program keeps this many queries, or this many keys for the keys' and values' gradients."""
    streamed: int
    """It takes this many tokens of the other kind at a time."""
    stages: int
    warps: int


Table = dict[int, tuple[Tiles, Tiles]]
"""This has the tiles of forward and of backward in 16 bits, for heads up to each width."""

_A100: Table = {
    64: (Tiles(128, 64, 3, 8), Tiles(128, 32, 3, 8)),
    128: (Tiles(128, 64, 3, 8), Tiles(64, 32, 2, 4)),
    256: (Tiles(64, 32, 2, 4), Tiles(64, 32, 2, 8)),
}
_WITH_99_KIB: Table = {
    64: _A100[64],
    128: (Tiles(128, 64, 2, 8), Tiles(64, 32, 2, 4)),
    256: (Tiles(64, 32, 2, 4), Tiles(32, 32, 2, 8)),
}
_HOPPER: Table = {
    64: (Tiles(128, 128, 3, 8), Tiles(128, 64, 3, 8)),
    128: (Tiles(128, 64, 3, 8), Tiles(128, 64, 3, 8)),
    256: (Tiles(64, 32, 3, 4), Tiles(64, 32, 2, 8)),
}
_BLACKWELL: Table = {
    64: (Tiles(128, 64, 3, 8), Tiles(64, 32, 3, 4)),
    128: (Tiles(128, 128, 2, 8), Tiles(128, 64, 3, 8)),
    256: (Tiles(64, 32, 3, 4), Tiles(64, 64, 1, 8)),
}
_INSTINCT: Table = {
    64: (Tiles(128, 64, 1, 4), Tiles(64, 64, 1, 4)),
    128: (Tiles(128, 64, 1, 4), Tiles(64, 32, 1, 4)),
    256: (Tiles(64, 32, 1, 4), Tiles(64, 16, 1, 4)),
}
_SMALLEST = Tiles(16, 16, 1, 4), Tiles(16, 16, 1, 8)
# A key is the start of an architecture's name. The first that matches counts.
_TABLES: dict[str, Table] = {
    "sm_7": {},
    "sm_80": _A100,
    "sm_90": _HOPPER,
    "sm_10": _BLACKWELL,
    "sm_": _WITH_99_KIB,
    "gfx9": _INSTINCT,
}


def tiles_for(architecture: str, width: int, dtype: torch.dtype) -> tuple[Tiles, Tiles] | None:
    """Returns the tiles of forward and of backward, or None to leave the choice to torch."""
    table = next((x for start, x in _TABLES.items() if architecture.startswith(start)), None)
    if table is None:
        return None
    fitting = (tiles for widest, tiles in table.items() if width <= widest and dtype.itemsize == 2)
    return next(fitting, _SMALLEST)


@torch.compiler.assume_constant_result
def flex_options(device: torch.device, width: int, dtype: torch.dtype) -> tuple[Any, ...]:
    """Returns the items of `kernel_options`, as torch 2.13 cannot trace a constant dictionary."""
    # Fewer than 128 queries would go to the decoding kernel, which in torch 2.11 and 2.13 may find
    # no configuration.
    options: dict[str, Any] = {"BACKEND": "TRITON"}
    if found := tiles_for(architecture_of(device), width, dtype):
        forward, backward = found
        options |= {
            "fwd_BLOCK_M": forward.held,
            "fwd_BLOCK_N": forward.streamed,
            "fwd_num_stages": forward.stages,
            "fwd_num_warps": forward.warps,
            **dict.fromkeys(["bwd_BLOCK_N1", "bwd_BLOCK_M2"], backward.held),
            **dict.fromkeys(["bwd_BLOCK_M1", "bwd_BLOCK_N2"], backward.streamed),
            "bwd_num_stages": backward.stages,
            "bwd_num_warps": backward.warps,
        }
    return tuple(options.items())
