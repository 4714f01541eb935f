"""Every private API of torch that Maester uses, and what differs between its versions.

A new version of torch is checked against this one file. The compiler is slow to import, so each
function imports what it needs of it. A function that uses a private API also lists it in
`PRIVATE_APIS`, so that a job on a torch without it stops at its start with a clear error.
"""

import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from maester.errors import UserError
from maester.private_apis import Api, Call, Defines, Either, Name, Reads

OLDEST_TESTED, NEWEST_TESTED = "2.10", "2.16"

FSDP_SHARDS_BYTES = torch.__version__ >= "2.13"
"""Whether FSDP2 takes a parameter that is not floating-point."""

# torch 2.13 and 2.14 call that step needless, but without it their Inductor fuses nothing.
_ENABLES_SYMMETRIC_MEMORY = torch.__version__ < "2.15"

CHECKPOINT_INDEX_GLOBALS = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}
"""What DCP pickles into a checkpoint's index, by module."""

Feature = Literal[
    "any command",
    "checkpoints",
    "training",
    "sharded weights",
    "FSDP2",
    "pipeline parallelism",
    "async tensor parallelism",
    "compile",
    "compiled autograd",
    "compiled context parallelism",
    "float8",
    "flash attention over documents",
    "the grouped matmul",
    "memory snapshots",
]

_COLLECTIVES = "torch.distributed._functional_collectives"
_C10D = "torch.distributed.distributed_c10d"
_FSDP = "torch.distributed.fsdp._fully_shard"
_SCHEDULES = "torch.distributed.pipelining.schedules"


def _apis_of_this_build() -> Iterator[Api]:
    """Yield the APIs that depend on the libraries with which torch was built."""
    if torch.backends.mkldnn.is_available():
        yield Name("torch:ops.mkldnn._is_mkldnn_bf16_supported")
        yield Name("torch:ops.mkldnn._is_mkldnn_fp16_supported")
    if torch.version.cuda:
        yield Name("torch:_C._accelerator_setAllocatorSettings")
    if dist.is_nccl_available():
        yield Name("torch:_C._distributed_c10d._dump_nccl_trace")


PRIVATE_APIS: dict[Feature, list[Api]] = {
    # These are checked when this module is imported, so none may need a slow import.
    "any command": [
        *_apis_of_this_build(),
        Name("torch:ops.aten._scaled_mm.default"),
        Name("torch:_check"),
        Name("torch:_foreach_add_"),
        Name("torch:_foreach_copy_"),
        Name("torch:_foreach_lerp"),
        Name("torch:_foreach_mul_"),
        Name("torch:_foreach_norm"),
        Name("torch:_softmax_backward_data"),
        Defines("torch._library.custom_ops", "_opoverload"),
        Either(
            Call(f"{_COLLECTIVES}:all_gather_single", 3),
            Call(f"{_COLLECTIVES}:all_gather_tensor", 3),
        ),
        Either(
            Call(f"{_COLLECTIVES}:reduce_scatter_single", 4),
            Call(f"{_COLLECTIVES}:reduce_scatter_tensor", 4),
        ),
        Call(f"{_COLLECTIVES}:all_reduce", 3),
        Call(f"{_COLLECTIVES}:all_to_all_single", 4),
        Call(f"{_COLLECTIVES}:AsyncCollectiveTensor.wait", 1),
        Name(f"{_C10D}:_resolve_process_group"),
        Call(f"{_C10D}:_get_default_store", 0),
        Name("torch.distributed:ProcessGroupGloo._Options._devices"),
        Name("torch.distributed:ProcessGroupGloo._Options._threads"),
        Name("torch.distributed:ProcessGroupGloo._Options._timeout"),
        Either(Call("torch.distributed:set_timeout", 2), Call(f"{_C10D}:_set_pg_timeout", 2)),
    ],
    "checkpoints": [
        *(Name(f"{module}:{x}") for module, xs in CHECKPOINT_INDEX_GLOBALS.items() for x in xs),
        Call("torch.distributed.checkpoint.filesystem:_StorageInfo", 3),
    ],
    "training": [
        Name("torch:_amp_update_scale_"),
        Defines("torch.optim.adam", "_step_supports_amp_scaling"),
        Reads("torch.optim.adam", "found_inf"),
        Reads("torch.optim.sgd", "found_inf"),
        Call("torch._dynamo:callback_handler.register_start_callback", 1),
        Call("torch._dynamo:callback_handler.register_end_callback", 1),
        Call("torch._dynamo:callback_handler.remove_start_callback", 1),
        Call("torch._dynamo:callback_handler.remove_end_callback", 1),
    ],
    "sharded weights": [
        Name("torch.distributed.tensor:DTensor._local_tensor"),
        Name("torch.distributed.tensor:DTensor._spec"),
    ],
    "FSDP2": [
        Call("torch.distributed.fsdp:FSDPModule._get_fsdp_state", 1),
        Call(f"{_FSDP}._fsdp_state:FSDPState._register_root_post_backward_final_callback", 1),
        Call(f"{_FSDP}._fsdp_param_group:FSDPParamGroup.post_backward", 1),
        Call(f"{_FSDP}._fsdp_param:FSDPParam.init_unsharded_param", 1),
        Call(f"{_FSDP}._fsdp_param:FSDPParam.alloc_all_gather_outputs", 1),
        Defines(_FSDP, "_comm_ctx"),
        Defines(_FSDP, "_fsdp_param_group"),
        Defines(_FSDP, "_is_root"),
        Defines(_FSDP, "_module_info"),
        Defines(_FSDP, "_orig_size"),
        Defines(_FSDP, "_post_forward_indices"),
        Defines(_FSDP, "_state_ctx"),
        Defines(_FSDP, "all_states"),
        Defines(_FSDP, "fsdp_params"),
        Defines(_FSDP, "mesh_info"),
        Defines(_FSDP, "param_name"),
        Defines(_FSDP, "post_forward_order"),
        Defines(_FSDP, "shard_mesh_size"),
        Reads(_FSDP, "_unsharded_param"),
        Reads(_FSDP, "all_gather_outputs"),
        Reads(_FSDP, "alloc_all_gather_outputs"),
        Reads(_FSDP, "init_unsharded_param"),
        Either(
            Defines(_FSDP, "unsharded_grad_dtype"), Defines(_FSDP, "to_accumulated_grad_if_needed")
        ),
    ],
    "pipeline parallelism": [
        Call(f"{_SCHEDULES}:ScheduleGPipe._get_pipeline_order", 1),
        Call(f"{_SCHEDULES}:Schedule1F1B._get_pipeline_order", 1),
        Defines(_SCHEDULES, "pipeline_order"),
        Reads(_SCHEDULES, "_prepare_schedule_with_comms"),
    ],
    "async tensor parallelism": [
        Name("torch._inductor.config:_micro_pipeline_tp"),
        Reads("torch._inductor.fx_passes", "_micro_pipeline_tp"),
        Name("torch.distributed._symmetric_memory:enable_symm_mem_for_group")
        if _ENABLES_SYMMETRIC_MEMORY
        else Name("torch.distributed._symmetric_memory:is_symm_mem_enabled_for_group"),
    ],
    "compile": [
        Name("torch._dynamo.config:recompile_limit"),
        Reads("torch._dynamo.cache_size", "recompile_limit"),
    ],
    "compiled autograd": [Call("torch._dynamo.compiled_autograd:_enable", 1, ("dynamic",))],
    "compiled context parallelism": [
        Name("torch._inductor.config:reorder_for_compute_comm_overlap"),
        Reads("torch._inductor.comms", "reorder_for_compute_comm_overlap_passes"),
        Defines("torch._inductor.comms", "raise_comms"),
        Defines("torch._inductor.comms", "sink_waits"),
    ],
    "float8": [
        Name("torch._inductor.config:emulate_precision_casts"),
        Either(
            Reads("torch._inductor", "emulate_precision_casts"),
            Reads("torch.fx.experimental.proxy_tensor", "emulate_precision_casts"),
        ),
        Defines("torchao.float8.fsdp_utils", "_tensor"),
        Defines("torchao.float8.fsdp_utils", "fsdp_pre_all_gather"),
        Reads("torchao.float8.fsdp_utils", "_precomputed_scale"),
    ],
    "flash attention over documents": [
        Name("torch:ops.aten._flash_attention_forward"),
        Name("torch:ops.aten._flash_attention_backward"),
    ],
    "the grouped matmul": [Name("torch:_grouped_mm")],
    "memory snapshots": [
        Call("torch.cuda.memory:_record_memory_history", 0, ("max_entries",)),
        Call("torch.cuda.memory:_snapshot", 0),
    ],
}
"""These are by feature, so that an API that has moved stops only the jobs that would use it."""


def require_private_apis(*features: Feature) -> None:
    """Raise a `UserError` that names the APIs of these features that are no longer there."""
    for feature in features:
        if missing := [str(api) for api in PRIVATE_APIS[feature] if not api.is_there()]:
            libraries = f"torch {torch.__version__}"
            tested = f"torch {OLDEST_TESTED} to {NEWEST_TESTED}"
            if any("torchao" in name for name in missing):
                libraries += f" with torchao {import_module('torchao').__version__}"
                tested += " with torchao 0.18"
            raise UserError(
                f"For {feature}, Maester needs private APIs that have moved or changed in "
                f"{libraries}: {'; '.join(missing)}. Maester is tested on {tested}. Install one "
                "of those versions, or a newer Maester."
            )


def untested_version_warnings() -> list[str]:
    """Return one warning if this torch is newer than any that Maester is tested on."""

    def release(version: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", version)[:2]]

    if release(torch.__version__) <= release(NEWEST_TESTED):
        return []
    return [
        f"torch {torch.__version__} is untested. Maester is tested on torch {OLDEST_TESTED} to "
        f"{NEWEST_TESTED}."
    ]


require_private_apis("any command")

# This import is itself private, and so has to follow the check.
import torch.distributed._functional_collectives as functional  # noqa: E402

SCALED_MM = torch.ops.aten._scaled_mm.default


def checkpoint_extent(file: str, start: int, length: int) -> Any:
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(file, start, length)


# Operators


def foreach_add_(tensors: list[Tensor], others: Sequence[Tensor]) -> None:
    torch._foreach_add_(tensors, list(others))


def foreach_copy_(tensors: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(tensors, sources)


def foreach_lerp(starts: list[Tensor], ends: list[Tensor], weight: float) -> list[Tensor]:
    return list(torch._foreach_lerp(starts, ends, weight))


def foreach_mul_(tensors: list[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(tensors, factor)


def foreach_norm(tensors: list[Tensor], order: float) -> list[Tensor]:
    return list(torch._foreach_norm(tensors, order))


def flash_forward(
    q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, longest: int, window: int, scale: float
) -> tuple[Tensor, Tensor]:
    """Causal attention within each document. The public `varlen_attn` takes other arguments in
    each version, and in torch 2.10 no window."""
    sizes, options = (bounds, bounds, longest, longest), _flash_options(window, scale)
    return torch.ops.aten._flash_attention_forward(q, k, v, *sizes, 0.0, True, False, **options)[:2]


def flash_backward(
    tensors: list[Tensor], log_sums: Tensor, bounds: Tensor, longest: int, window: int, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`tensors` are the result's gradient, q, k, v and the result."""
    sizes, options = (bounds, bounds, longest, longest), _flash_options(window, scale)
    unused = bounds.new_empty(2, dtype=torch.uint64)  # Dropout's state.
    return torch.ops.aten._flash_attention_backward(
        *tensors, log_sums, *sizes, 0.0, True, unused, unused, **options
    )


def _flash_options(window: int, scale: float) -> dict[str, Any]:
    """The kernel's window counts the keys before the query's own."""
    sides = {"window_size_left": window - 1, "window_size_right": 0}
    return {"scale": scale} | (sides if window else {})


def grouped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return torch._grouped_mm(a, b, ends)


def select_rows(x: Tensor, rows: Tensor) -> Tensor:
    """torch-xla 2.9 aborts on an index that is one of an operator's several results."""
    return x.index_select(0, rows + 0 if rows.device.type == "xla" else rows)


def softmax_backward(grad: Tensor, result: Tensor) -> Tensor:
    """Over the last dimension."""
    return torch._softmax_backward_data(grad, result, -1, result.dtype)


def update_loss_scale_(scale: Tensor, good_steps: Tensor, overflow: Tensor, interval: int) -> None:
    """Halve it on an overflow, and double it after `interval` steps without one."""
    torch._amp_update_scale_(scale, good_steps, overflow, 2, 0.5, interval)


def overload_of(custom_op: Any) -> Any:
    """What a dispatch mode sees of a `torch.library.custom_op`."""
    return custom_op._opoverload


class SkipsOnDevice:
    """An optimizer whose step changes nothing while its tensor `found_inf` is 1."""

    _step_supports_amp_scaling = True


def skips_on_device(optimizer: torch.optim.Optimizer) -> bool:
    """Whether it is like `SkipsOnDevice`, as torch's fused optimizers are."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


# Devices


def cpu_has_fast_matmul(dtype: torch.dtype) -> bool:
    """Of a 16-bit type."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_fp16_supported()


def set_allocator_settings(settings: str) -> None:
    torch._C._accelerator_setAllocatorSettings(settings)


def record_memory_history(entries: int) -> None:
    torch.cuda.memory._record_memory_history(max_entries=entries)


def memory_snapshot() -> Any:
    return torch.cuda.memory._snapshot()


# Distributed. torch 2.13 renames the first two, and warns of the names that 2.10 has.

_all_gather: Any = getattr(functional, "all_gather_single", None) or functional.all_gather_tensor
_reduce_scatter: Any = (
    getattr(functional, "reduce_scatter_single", None) or functional.reduce_scatter_tensor
)
_is_async_tensor_parallel = False


def all_gather(x: Tensor, dim: int, group: str) -> Tensor:
    """Like the next three, it compiles, has no gradient, and takes a process group's name."""
    if dim and _is_async_tensor_parallel:
        # torch 2.13 joins a single sequence's pieces by a view, which its async TP does not match.
        return torch.cat(all_gather(x, 0, group).split(len(x)), dim)
    return _finished(_all_gather(x.contiguous(), dim, group))


def reduce_scatter(x: Tensor, dim: int, group: str) -> Tensor:
    return _finished(_reduce_scatter(x.contiguous(), "sum", dim, group))


def all_reduce(x: Tensor, group: Any) -> Tensor:
    return _finished(functional.all_reduce(x.contiguous(), "sum", group))


def all_to_all(x: Tensor, arriving: list[int], leaving: list[int], group: Any) -> Tensor:
    return _finished(functional.all_to_all_single(x.contiguous(), arriving, leaving, group))


def _finished(x: Tensor) -> Tensor:
    """In torch 2.13, a pending tensor that enters a compiled block silently zeroes the gradients
    of what came before."""
    return x.wait() if isinstance(x, functional.AsyncCollectiveTensor) else x


def group_named(name: Any) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def gloo_pair(store: dist.Store, is_first: bool, device: Any, timeout: timedelta) -> Any:
    """Connects two ranks as a gloo group that torch's registry of groups does not know.

    Only the private options let groups share a `device`, and so an address and a listening port.
    """
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._threads, options._timeout = [device], 1, timeout
    return dist.ProcessGroupGloo(store, int(not is_first), 2, options)


def flight_record() -> bytes | None:
    """NCCL's last collectives, as its own timeout would dump them."""
    dump = getattr(torch._C._distributed_c10d, "_dump_nccl_trace", None)
    return dump and dump()


def set_group_timeout(seconds: int, group: dist.ProcessGroup | None) -> None:
    # It has had a public name since torch 2.14, where the private one warns.
    limit = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    limit(timedelta(seconds=seconds), group)


@contextmanager
def without_gloo_greetings() -> Iterator[None]:
    """In torch 2.10, gloo prints a line on each rank for each new group."""
    if torch.__version__ >= "2.13":
        yield
        return
    sys.stdout.flush()
    screen, nowhere = os.dup(1), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    try:
        yield
    finally:
        os.dup2(screen, 1)
        os.close(screen)
        os.close(nowhere)


def local_values(dtensor: Any) -> Tensor:
    """A DTensor's part on this rank, outside autograd and torchao's float8 wrapper."""
    return getattr(dtensor._local_tensor, "_tensor", dtensor._local_tensor)


def gather_side_by_side(
    unit: Any, layers: list[Any], dtype: torch.dtype, device: torch.device
) -> bool:
    """Make an FSDP2 unit gather these layers' weights into one storage, in this order. False if it
    does not gather them, or pads them."""
    if not hasattr(unit, "_get_fsdp_state"):
        return False
    members = unit._get_fsdp_state()._fsdp_param_group.fsdp_params
    known = {(x._module_info.module, x._module_info.param_name): x for x in members}
    weights = [known[layer, "weight"] for layer in layers]
    ranks = getattr(weights[0].mesh_info, "shard_mesh_size", 1)
    if ranks == 1 or any(each._orig_size[0] % ranks for each in weights):
        return False
    sizes = [each._orig_size.numel() for each in weights]
    flat = torch.empty(sum(sizes), dtype=dtype, device=device)
    storage, size = flat.untyped_storage(), flat.nbytes

    def allocate() -> None:  # FSDP2 frees each by emptying its storage, which frees them all.
        if storage.size() != size:
            storage.resize_(size)

    def create(weight: Any, create_at_the_start: Callable[[], None]) -> None:
        if hasattr(weight, "_unsharded_param"):
            return
        create_at_the_start()  # Of the storage, wherever its place is.
        first, values = (
            weight._unsharded_param,
            weight.all_gather_outputs[0].view(weight._orig_size),
        )
        if hasattr(first, "_spec"):  # A DTensor of tensor parallelism.
            values = type(first)(values, first._spec, requires_grad=False)
        weight._unsharded_param = torch.nn.Parameter(values, first.requires_grad)
        # Since torch 2.15 this is what makes microbatches' gradients add up in float32.
        weight._unsharded_param.grad_dtype = first.grad_dtype

    for weight, place in zip(weights, flat.split(sizes), strict=True):
        weight.all_gather_outputs, weight.alloc_all_gather_outputs = [place], allocate
        weight.init_unsharded_param = partial(create, weight, weight.init_unsharded_param)
    storage.resize_(0)
    return True


def forget_forward_passes(unit: Any) -> None:
    """FSDP2 lists each unit's forward passes until a backward pass, which may never come."""
    state = unit._get_fsdp_state()
    state._comm_ctx.post_forward_order.clear()
    for group in filter(None, (x._fsdp_param_group for x in state._state_ctx.all_states)):
        group._post_forward_indices.clear()


def run_post_backward(unit: Any) -> None:
    """What an FSDP2 unit does with its gradients in backward. The root does it for those that have
    not yet, and then ends the pass."""
    state = unit._get_fsdp_state()
    if state._is_root:
        # Since torch 2.15 the final callback works only if FSDP2 has queued it, which it can do
        # only during a backward pass. So this runs one that computes nothing.
        leaf = torch.zeros((), device="cpu", requires_grad=True)
        leaf.register_hook(lambda _: state._register_root_post_backward_final_callback())
        leaf.backward()
        return
    for weight in state._fsdp_param_group.fsdp_params:
        # Before torch 2.15, FSDP2 reduces a unit's gradients only if they all have one type.
        if hasattr(weight, "to_accumulated_grad_if_needed"):
            weight.accumulate_unsharded_grad_if_needed()
            weight.to_accumulated_grad_if_needed()
    state._fsdp_param_group.post_backward()


def pipeline_order(name: str, owners: list[int], microbatches: int) -> list[list[tuple[int, Any]]]:
    """For each rank, the stage and the letter of each pass in one of PyTorch's schedules. `owners`
    are the stages' ranks. In torch 2.13, 1F1B numbers the last rank's microbatches wrongly."""
    from torch.distributed import pipelining

    kind: Any = {
        "gpipe": pipelining.ScheduleGPipe,
        "1f1b": pipelining.Schedule1F1B,
        "interleaved_1f1b": pipelining.ScheduleInterleaved1F1B,
        "zbv": pipelining.ScheduleZBVZeroBubble,
    }[name]
    ranks = max(owners) + 1
    place = {"num_stages": len(owners), "group_size": ranks, "group_rank": 0, "submod": None}
    stages = [SimpleNamespace(stage_index=n, **place) for n, x in enumerate(owners) if x == 0]
    if len(stages) == 1:
        order = kind(stages[0], microbatches)._get_pipeline_order()
    else:  # Without its sends and receives, which take long to work out.
        bare = type(name, (kind,), {"_prepare_schedule_with_comms": lambda *_: None})
        order = bare(stages, microbatches).pipeline_order
    passes = (re.findall(r"(\d+)([FBIW])\d", repr(order[rank])) for rank in range(ranks))
    return [[(int(stage), letter) for stage, letter in own] for own in passes]


def allow_two_reductions(unit: Any) -> None:
    """Let two of FSDP2's reduce-scatters be under way at once. Before torch 2.13, one waits."""
    if hasattr(unit, "set_reduce_scatter_max_input_buffers"):
        unit.set_reduce_scatter_max_input_buffers(2)


def is_gathered_in_float8(weight: Tensor) -> bool:
    return hasattr(getattr(weight, "_local_tensor", None), "fsdp_pre_all_gather")


def set_float8_scale(weight: Any, scale: Tensor) -> None:
    """Without one, torchao runs a collective for each such weight that FSDP2 gathers."""
    weight._local_tensor._precomputed_scale = scale


# The compiler


def assume_not_negative(size: Any) -> None:
    """Of a size that is read from a tensor, which the compiler cannot know."""
    torch._check(size >= 0)


def compiled_autograd(compiler: Callable[..., Any]) -> AbstractContextManager[None]:
    from torch._dynamo import compiled_autograd

    return compiled_autograd._enable(compiler, dynamic=False)


@contextmanager
def around_each_compile(before: Callable[..., None], after: Callable[..., None]) -> Iterator[None]:
    from torch._dynamo import callback_handler

    callback_handler.register_start_callback(before)
    callback_handler.register_end_callback(after)
    try:
        yield
    finally:
        with suppress(ValueError):  # `torch.compiler.reset()` has removed them.
            callback_handler.remove_start_callback(before)
            callback_handler.remove_end_callback(after)


_inductor_before: dict[str, Any] = {}


def _turn_on_in_inductor(option: str) -> None:
    from torch._inductor import config

    _inductor_before.setdefault(option, getattr(config, option))
    setattr(config, option, True)


def allow_graphs(count: int) -> None:
    """For one function. torch's default is 8."""
    from torch._dynamo import config

    config.recompile_limit = max(count, config.recompile_limit)


def reset_compiler() -> None:
    """Forget the graphs and the options of one job or stage, which the next must not inherit."""
    from torch._inductor import config

    global _is_async_tensor_parallel
    torch.compiler.reset()
    while _inductor_before:
        setattr(config, *_inductor_before.popitem())
    _is_async_tensor_parallel = False


def emulate_precision_casts() -> None:
    """Make Inductor round wherever uncompiled code would."""
    _turn_on_in_inductor("emulate_precision_casts")


def enable_async_tensor_parallel(group: Any) -> None:
    """Let Inductor pipeline each of the group's collectives with the matmul beside it."""
    global _is_async_tensor_parallel
    _is_async_tensor_parallel = True
    _turn_on_in_inductor("_micro_pipeline_tp")
    if _ENABLES_SYMMETRIC_MEMORY:
        from torch.distributed._symmetric_memory import enable_symm_mem_for_group

        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            enable_symm_mem_for_group(group)


def hide_checkpoint_policy_warning() -> None:
    """The compiler warns of every selective policy that a block must not change its inputs."""
    logging.getLogger("torch._higher_order_ops.wrap").addFilter(_is_not_about_the_policy)


def _is_not_about_the_policy(record: logging.LogRecord) -> bool:
    return "context_fn is passed" not in record.getMessage()
