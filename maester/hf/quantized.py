"""FP8 and MXFP4 files, read as the plain tensors that they stand for.

A quantized weight is a tensor of values and one of scales. Each scale multiplies a block of the
values, which may be a tile, a row, a run within a row, or all of them.
"""

import math
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maester.errors import UserError
from maester.files import read_json
from maester.hf.files import Stored, tensors_in, weight_files
from maester.parallel.shards import Part

PLAIN_TYPES = ("F64", "F32", "F16", "BF16")
_FP8_TYPES = ("F8_E4M3", "F8_E5M2")
_BYTE_TYPES = ("U8", "I8")
_POWER_TYPES = ("U8", "F8_E8M0")
"""A scale of these types is a power of two, stored as its exponent plus 127."""
_MX_BLOCK = 32
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SPELLINGS = (
    ("", "", "_scale_inv"),  # DeepSeek, Qwen and transformers
    ("", "", "_scale"),  # compressed-tensors, FBGEMM and ModelOpt
    (".weight", ".weight", ".scale"),  # DeepSeek-V4
    ("_packed", "", "_scale"),  # compressed-tensors' MXFP4
    ("_blocks", "", "_scales"),  # gpt-oss
)
"""Each has the endings of the values' name, of the plain tensor's, and of the scales'."""
_OF_ACTIVATIONS = ("activation_scale", "input_scale", "input_scale_ub", "output_scale")
_OF_THE_CACHE = re.compile(r"\.(self_attn|[qkv]_proj)\.[qkv]_scale$")
"""These two kinds of tensors say how inference rounds, and mean nothing to a plain model."""


@dataclass(frozen=True, kw_only=True)
class Dequantized(Stored):
    """Stands for the plain tensor that quantized values and their scales make."""

    values: Stored
    scales: Stored
    block: tuple[int, ...]
    """A scale's block has this length in each dimension."""
    is_transposed: bool = False
    """If true, the plain tensor has the values' last two dimensions swapped."""

    @property
    def paths(self) -> set[Path]:
        return {self.values.path, self.scales.path}

    def read(self, part: Part = ()) -> Tensor:
        """Decodes only the blocks that the part touches, into float32."""
        part = (*part, *(slice(0, size) for size in self.shape[len(part) :]))
        if self.is_transposed:
            part = (*part[:-2], part[-1], part[-2])
        is_fp4 = self.values.dtype in _BYTE_TYPES
        values = _read_fp4(self.values, part) if is_fp4 else self.values.read(part).float()
        plain = values.mul_(self._scales_of(part))
        return plain.mT if self.is_transposed else plain

    def unchanged(self) -> Tensor:
        return self.read().bfloat16().contiguous()

    def _scales_of(self, part: Part) -> Tensor:
        """Returns the scale of each element in that part, in a shape that broadcasts to it."""
        blocks = tuple(
            slice(own.start // size, -(-own.stop // size))
            for own, size in zip(part, self.block, strict=True)
        )
        scales = self.scales.read(blocks[: len(self.scales.shape)])
        if self.scales.dtype in _POWER_TYPES:
            scales = torch.exp2(scales.view(torch.uint8).float() - 127)
        scales = scales.float().reshape([each.stop - each.start for each in blocks])
        for dim, (own, size) in enumerate(zip(part, self.block, strict=True)):
            if size > 1 and scales.size(dim) > 1:
                index = torch.arange(own.start, own.stop) // size - blocks[dim].start
                scales = scales.index_select(dim, index)
        return scales


def _read_fp4(stored: Stored, part: Part) -> Tensor:
    """Reads a part of E2M1 numbers, of which a byte has the first in its low half, as float32.

    A row's bytes may be stored in one dimension, or in two as (blocks, bytes of a block).
    """
    per_index = 2 * math.prod(stored.shape[len(part) :])
    first, stop = part[-1].start // per_index, -(-part[-1].stop // per_index)
    packed = stored.read((*part[:-1], slice(first, stop))).view(torch.uint8)
    magnitudes = torch.tensor(_FP4_MAGNITUDES)
    numbers = torch.cat([magnitudes, -magnitudes])
    pairs = torch.stack([numbers.repeat(16), numbers.repeat_interleave(16)], 1)
    values = F.embedding(packed.int(), pairs).flatten(len(part) - 1)
    return values[..., part[-1].start - first * per_index : part[-1].stop - first * per_index]


def quantization_of(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a config.json's `quantization_config`, and refuses one that cannot be undone here."""
    tables = config, config.get("text_config")
    found = (each.get("quantization_config") for each in tables if isinstance(each, dict))
    table = next(filter(None, found), {})
    if not isinstance(table, dict):
        raise UserError("its quantization_config is no table.")
    method, kind = table.get("quant_method"), table.get("format") or table.get("quant_algo")
    is_known = (
        method in ("fp8", "fbgemm_fp8", "mxfp8", "mxfp4")
        or (method == "modelopt" and kind == "FP8")
        or (method == "compressed-tensors" and kind in ("float-quantized", "mxfp4-pack-quantized"))
    )
    if table and not is_known:
        raise UserError(
            f"it is quantized as {kind or method!r}, and Maester dequantizes only FP8 and MXFP4. "
            "Use the unquantized weights."
        )
    if table.get("transform_config"):
        raise UserError(
            "its weights were rotated before they were quantized (transform_config). Use the "
            "unquantized weights."
        )
    return table


def plain_tensors(folder: Path) -> dict[str, Stored]:
    """Lists a Hugging Face folder's tensors, by the names that they have in an unquantized one."""
    stored = tensors_in(folder / name for name in weight_files(folder))
    tiles = _tiles_in(quantization_of(read_json(folder / "config.json")))
    plain: dict[str, Stored] = {}
    spent = set()
    for key, values in stored.items():
        if found := _dequantized(values, stored, tiles):
            plain[found.key] = found
            stem = found.key.removesuffix("weight") if ".weight" in found.key else f"{found.key}_"
            spent |= {found.scales.key, *(stem + ending for ending in _OF_ACTIVATIONS)}
        else:
            plain[key] = values
    if spent:
        spent |= set(filter(_OF_THE_CACHE.search, plain))
    return {key: each for key, each in plain.items() if key not in spent}


def _tiles_in(table: dict[str, Any]) -> list[Any]:
    """Lists the (rows, columns) of the tiles that a `quantization_config` names."""
    tiles = [table.get("weight_block_size", [128, 128])]
    with suppress(AttributeError, KeyError):
        groups = table["config_groups"].values()
        tiles = [group["weights"].get("block_structure") for group in groups]
    return [
        each
        for each in tiles
        if isinstance(each, list) and len(each) == 2 and all(type(n) is int and n > 0 for n in each)
    ]


def _dequantized(values: Stored, stored: dict[str, Stored], tiles: list[Any]) -> Dequantized | None:
    """Returns the plain form of a tensor, if it is quantized and `stored` has its scales."""
    is_fp4 = values.dtype in _BYTE_TYPES
    if not (is_fp4 or values.dtype in _FP8_TYPES) or len(values.shape) < 2:
        return None
    for own, of_plain, of_scales in _SPELLINGS:
        stem = values.key.removesuffix(own)
        scales = stored.get(stem + of_scales)
        if not (values.key.endswith(own) and scales):
            continue
        is_in_blocks = own == "_blocks"
        shape = values.shape
        if is_fp4:
            row = -2 if is_in_blocks else -1
            shape = (*shape[:row], 2 * math.prod(shape[row:]))
        block = _block_of(shape, scales.shape, tiles)
        is_mx = block is not None and block[-1] == _MX_BLOCK and scales.dtype in _POWER_TYPES
        if block is None or (is_fp4 and not is_mx):
            raise UserError(
                f"forced_load_path: {values.key} in {values.path} is neither FP8 nor MXFP4: it is "
                f"{values.dtype} of the shape {values.shape}, with {scales.dtype} scales of "
                f"{scales.shape}. Use the unquantized weights."
            )
        return Dequantized(
            values.path,
            stem + of_plain,
            (*shape[:-2], shape[-1], shape[-2]) if is_in_blocks else shape,
            "BF16",
            values=values,
            scales=scales,
            block=block,
            is_transposed=is_in_blocks,
        )
    return None


def _block_of(
    shape: tuple[int, ...], counts: tuple[int, ...], tiles: list[Any]
) -> tuple[int, ...] | None:
    """Returns the block that gives a tensor that many scales in its first dimensions, if any does.

    A tile that the config names may reach over the tensor's edge, as in DeepSeek's 576 rows.
    """
    counts = (*counts, *[1] * (len(shape) - len(counts)))
    if len(counts) != len(shape) or not all(counts):
        return None
    for tile in tiles:
        block = (*[1] * (len(shape) - 2), *tile)
        if counts == tuple(-(-size // each) for size, each in zip(shape, block, strict=True)):
            return block
    if any(size % count for size, count in zip(shape, counts, strict=True)):
        return None
    return tuple(size // count for size, count in zip(shape, counts, strict=True))
