"""Derives an operator's work from the shapes that torch's profiler has recorded for it."""

import math
import re
from collections import Counter
from functools import cache
from pathlib import Path

import torch

from tests.cuda.timeline.step import Attention, Matmul, MemoryTraffic

_MATMUL = re.compile(
    r"aten::(addmm|_addmm_activation|baddbmm|b?mm|_scaled_mm|(_scaled)?_grouped_mm)(_v2|_)?$"
)
_ATTENTION = re.compile(r"aten::_(flash|efficient)_attention_(forward|backward)")
_GATHERS = re.compile(r"::(index_select|index|gather|take|embedding)$")
_SCATTERS = re.compile(r"(index_put|index_add|index_copy|scatter).*_$")
_OVERWRITES = re.compile(r"(copy|fill|zero|normal|uniform)_$")
# A reduction's row that is longer than this is taken not to stay in the cache between two loops.
_LONGEST_CACHED_ROW = 2**15


def work_of(event, allocated_bytes, triton_file):
    """Returns the work of a profiled operator, which allocated that many bytes for its results."""
    name, inputs = event.name, event.extra_fields.inputs
    if name.startswith("triton_tem_") and "flex_attention" in name:
        return _flex_attention(_tensors(inputs))
    if triton_file:
        return _triton_traffic(inputs, triton_file)
    if _MATMUL.match(name):
        return _matmul(event, _bytes(inputs) + allocated_bytes)
    if name.startswith("maester::triton_"):
        return _triton_matmul(name, _tensors(inputs), _bytes(inputs) + allocated_bytes)
    if name.startswith("maester::fla_delta_rule"):
        return _delta_rule(name.removeprefix("maester::fla_"), _tensors(inputs))
    if _ATTENTION.match(name):
        return _fused_attention(event)
    return _eager_traffic(name, inputs, allocated_bytes)


def label_of(event):
    """Returns the operator's name, with the shapes of its first two tensors."""
    shapes = (str(each.sizes) for each in _tensors(event.extra_fields.inputs)[:2])
    return " ".join([event.name, *shapes])


def _tensors(value):
    if isinstance(value, list):
        return [tensor for each in value for tensor in _tensors(each)]
    return [value] if hasattr(value, "sizes") and value.device.type == "cuda" else []


def _bytes(value):
    """Returns the size of the tensors on the card. A broadcast dimension is read only once."""
    total = 0
    for tensor in _tensors(value):
        sizes = (size for size, stride in zip(tensor.sizes, tensor.strides, strict=False) if stride)
        total += tensor.dtype.itemsize * math.prod(sizes)
    return total


def _matmul(event, moved_bytes):
    tensors, is_grouped = _tensors(event.extra_fields.inputs), "grouped" in event.name
    left, right = tensors[1:3] if "add" in event.name else tensors[:2]
    if left.dtype == torch.float32:
        rate = "tf32" if event.extra_fields.allow_tf32_cublas else "float32"
    elif left.dtype.itemsize == 1:
        rate = "float8"
    else:
        rate = "grouped" if is_grouped else "bfloat16"
    inner = left.sizes[-1]
    if is_grouped and len(left.sizes) == len(right.sizes) == 2:
        inner /= tensors[-1].sizes[0]  # The groups' offsets then split the inner dimension.
    return Matmul(2 * math.prod(left.sizes) * right.sizes[-1], inner, moved_bytes, rate)


def _triton_matmul(name, tensors, moved_bytes):
    """Maester's own matmuls take their two factors first. In float8 they count as in 16 bits."""
    left, right = tensors[:2]
    inner = left.sizes[-1]
    if name.endswith("grouped_gradient"):  # It sums over each group's rows.
        inner = left.sizes[0] / tensors[2].sizes[0]
    rate = "float32" if left.dtype == torch.float32 else "triton_matmul"
    return Matmul(2 * math.prod(left.sizes) * right.sizes[-1], inner, moved_bytes, rate)


def _delta_rule(rate, tensors):
    """Counts three products with the state for each token and head, and twice that in backward."""
    _, keys, values = tensors[:3]
    flops = (12 if "backward" in rate else 6) * math.prod(values.sizes) * keys.sizes[-1]
    # The rate already has the cost of short sums, so a long one leaves `matmul_ramp` no effect.
    return Matmul(flops, math.prod(values.sizes), _bytes(tensors), rate)


def _fused_attention(event):
    """The query is (batch, tokens, heads, width), or (tokens, heads, width) if it is packed."""
    overloads = getattr(torch.ops.aten, event.name.removeprefix("aten::"))
    schema = getattr(overloads, event.overload_name or "default")._schema
    names = (each.name for each in schema.arguments)
    given = dict(zip(names, event.extra_fields.inputs, strict=False))
    *rows, head_dim = given["query"].sizes
    is_packed, left = len(rows) == 2, given.get("window_size_left")
    return Attention(
        api="varlen" if is_packed else "sdpa",
        queries=math.prod(rows),
        head_dim=head_dim,
        length=given["max_k"] if is_packed else given["key"].sizes[1],
        is_backward="backward" in event.name,
        is_causal=bool(given.get("is_causal", given.get("custom_mask_type"))),
        window=left + 1 if left and left > 0 else None,
    )


def _flex_attention(tensors):
    """Inductor passes its buffers in any shape, but the fourth is (batch, heads, tokens).

    The sixth is the output's gradient in the backward pass, and the mask's in the forward pass,
    whose last is the output.
    """
    rows, is_backward = tensors[3].sizes, tensors[5].dtype == tensors[0].dtype
    output, queries = tensors[5 if is_backward else -1], math.prod(rows)
    return Attention("flex", queries, math.prod(output.sizes) // queries, rows[-1], is_backward)


def _eager_traffic(name, inputs, written):
    read = _bytes(inputs)
    if _GATHERS.search(name) and written:  # It reads only the rows that it returns.
        read = sum(min(_bytes(each), written) for each in _tensors(inputs))
    elif _SCATTERS.search(name):  # It touches only the rows that it is given.
        read = (3 if "add" in name else 2) * _bytes(inputs[1:])
    elif name.endswith("_") and not _OVERWRITES.search(name):
        # It writes its first argument back. Adam does so with its two moments too.
        written += (3 if "adam" in name else 1) * _bytes(inputs[0])
    return MemoryTraffic(read + written)


@cache
def _triton_source(file):
    """Returns a kernel's parameters, and its code cut at each loop over a reduction."""
    found = re.search(r"@triton\.jit\ndef triton_\w*\((.*?)\):(.*)", Path(file).read_text(), re.S)
    return re.findall(r"(?:^|, )(\w+)", found[1]), found[2].split("for r0_offset")


def _triton_traffic(inputs, file):
    """Counts the loads and stores of a kernel of Inductor's, which may touch a part of a tensor."""
    names, loops = _triton_source(file)
    given = dict(zip(names, inputs, strict=False))
    extents = [value for name, value in given.items() if name.endswith("numel")]
    elements, total = math.prod(extents) if extents else math.inf, 0
    for code in loops if given.get("r0_numel", 0) > _LONGEST_CACHED_ROW else ["".join(loops)]:
        accesses = Counter(re.findall(r"tl\.(load|store|atomic_add)\((\w+)", code))
        for (_, name), count in accesses.items():
            for tensor in _tensors(given.get(name)):
                total += min(_bytes(tensor), count * elements * tensor.dtype.itemsize)
    return MemoryTraffic(total or _bytes(inputs))
