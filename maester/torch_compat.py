"""Every use of a private API of torch, and what differs between its versions.

A new version of torch is checked against this one file. The compiler is slow to import, so each
function imports what it needs of it. Each private API that is used here is also listed in
`private_apis.py`, so that a job on a torch without it stops at its start with a clear error.
"""

import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import partial, wraps
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from maester.errors import UserError
from maester.private_apis import CHECKPOINT_INDEX_GLOBALS as CHECKPOINT_INDEX_GLOBALS
from maester.private_apis import MUST_ENABLE_SYMMETRIC_MEMORY, PRIVATE_APIS, Feature

OLDEST_TESTED, NEWEST_TESTED = "2.10", "2.16"

FSDP_SHARDS_BYTES = torch.__version__ >= "2.13"
"""Says whether FSDP2 can shard a parameter that is not floating-point."""
FSDP_HAS_SYMMETRIC_MEMORY = torch.__version__ >= "2.13"
_WAIT_IS_DIFFERENTIABLE = torch.__version__ >= "2.11"


def require_private_apis(*features: Feature) -> None:
    """Raises a `UserError` that names the APIs of these features that are no longer there."""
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
    """Returns one warning if this torch is newer than any that Maester is tested on."""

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
    """Returns DCP's record of where in a file a tensor's bytes lie."""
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
    """Runs causal flash attention within each document. Returns the result and its log-sum-exps.

    q, k and v are (tokens, heads, head_dim). `bounds` are the documents' cumulative lengths, and no
    document exceeds `longest`. The public `varlen_attn` takes other arguments in each version, and
    in torch 2.10 no window.
    """
    dropout, is_causal, returns_debug_mask = 0.0, True, False
    result, log_sums, *_ = torch.ops.aten._flash_attention_forward(
        q,
        k,
        v,
        bounds,
        bounds,
        longest,
        longest,
        dropout,
        is_causal,
        returns_debug_mask,
        **_flash_options(window, scale),
    )
    return result, log_sums


def flash_backward(
    tensors: list[Tensor], log_sums: Tensor, bounds: Tensor, longest: int, window: int, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of q, k and v in `flash_forward`.

    `tensors` are the result's gradient, q, k, v and the result.
    """
    dropout, is_causal = 0.0, True
    unused_rng_state = bounds.new_empty(2, dtype=torch.uint64)
    return torch.ops.aten._flash_attention_backward(
        *tensors,
        log_sums,
        bounds,
        bounds,
        longest,
        longest,
        dropout,
        is_causal,
        unused_rng_state,
        unused_rng_state,
        **_flash_options(window, scale),
    )


def _flash_options(window: int, scale: float) -> dict[str, Any]:
    if not window:
        return {"scale": scale}
    # The kernel's window counts only the keys before the query's own.
    return {"scale": scale, "window_size_left": window - 1, "window_size_right": 0}


def grouped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """Multiplies matrices group by group. `ends` are the cumulative sizes of the groups."""
    return torch._grouped_mm(a, b, ends)


def scaled_grouped_mm(
    a: Tensor, b: Tensor, row_scales: Tensor, column_scales: Tensor, ends: Tensor
) -> Tensor:
    """Is `grouped_mm` in float8, with a result in bfloat16. Each of b's columns is contiguous."""
    return torch._scaled_grouped_mm(a, b, row_scales, column_scales, ends, out_dtype=torch.bfloat16)


def select_rows(x: Tensor, rows: Tensor) -> Tensor:
    """Returns `x[rows]`, in a way that torch-xla 2.9 can run.

    That version aborts on an index that is one of an operator's several results.
    """
    return x.index_select(0, rows + 0 if rows.device.type == "xla" else rows)


def softmax_backward(grad: Tensor, result: Tensor) -> Tensor:
    """Returns the input's gradient in a softmax over the last dimension that gave `result`."""
    return torch._softmax_backward_data(grad, result, -1, result.dtype)


def update_loss_scale_(scale: Tensor, good_steps: Tensor, overflow: Tensor, interval: int) -> None:
    """Halves the scale on an overflow, and doubles it after `interval` steps without one."""
    torch._amp_update_scale_(scale, good_steps, overflow, 2, 0.5, interval)


def overload_of(custom_op: Any) -> Any:
    """Returns the operator that a dispatch mode sees for a `torch.library.custom_op`."""
    return custom_op._opoverload


class SkipsOnDevice:
    """Marks an optimizer whose step changes nothing while its tensor `found_inf` is 1."""

    _step_supports_amp_scaling = True


def skips_on_device(optimizer: torch.optim.Optimizer) -> bool:
    """Says whether the optimizer obeys `found_inf`, as Muon and torch's fused optimizers do."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


# Devices


def cpu_has_fast_matmul(dtype: torch.dtype) -> bool:
    """Says whether this CPU has matmul instructions for `dtype`, which is bfloat16 or float16."""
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


# Collectives and process groups

# torch 2.13 renames these two, and warns of the names that 2.10 has.
_all_gather: Any = getattr(functional, "all_gather_single", None) or functional.all_gather_tensor
_reduce_scatter: Any = (
    getattr(functional, "reduce_scatter_single", None) or functional.reduce_scatter_tensor
)
_is_async_tensor_parallel = False


def all_gather(x: Tensor, dim: int, group: str) -> Tensor:
    """Joins the ranks' tensors along `dim`. `group` is the name of a process group.

    This, `reduce_scatter` and `all_reduce` are for use outside autograd.
    `distributed/collectives.py` gives them their gradients.
    """
    if dim and _is_async_tensor_parallel:
        # torch 2.13 joins a single sequence's pieces by a view, which its async TP does not match.
        return torch.cat(all_gather(x, 0, group).split(len(x)), dim)
    return _finished(_all_gather(x.contiguous(), dim, group))


def reduce_scatter(x: Tensor, dim: int, group: str) -> Tensor:
    return _finished(_reduce_scatter(x.contiguous(), "sum", dim, group))


def all_reduce(x: Tensor, group: Any) -> Tensor:
    return _finished(functional.all_reduce(x.contiguous(), "sum", group))


def all_to_all(x: Tensor, arriving: list[int], leaving: list[int], group: Any) -> Tensor:
    """Runs torch's differentiable all-to-all over the rows of `x`."""
    result = functional.all_to_all_single_autograd(x.contiguous(), arriving, leaving, group)
    if not _WAIT_IS_DIFFERENTIABLE:
        # In torch 2.10 an explicit wait has no autograd kernel, and makes the backward pass warn.
        # The result waits by itself when it is first used.
        return result
    return _finished(result)


def _finished(x: Tensor) -> Tensor:
    """Waits for a collective's result, and returns it as a plain tensor.

    In torch 2.13, a pending tensor that enters a compiled block silently zeroes the gradients of
    what came before.
    """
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
    options._devices = [device]
    options._threads = 1
    options._timeout = timeout
    return dist.ProcessGroupGloo(store, 0 if is_first else 1, 2, options)


def flight_record() -> bytes | None:
    """Returns NCCL's record of its last collectives, or None if torch has no NCCL."""
    dump = getattr(torch._C._distributed_c10d, "_dump_nccl_trace", None)
    return dump() if dump else None


@contextmanager
def around_each_wait(
    context: Callable[[], AbstractContextManager[None]], device: torch.device
) -> Iterator[None]:
    """Within the block, torch is inside `context()` wherever it may wait for other ranks.

    That is in FSDP2, and at the end of each functional collective, also in compiled code. torch has
    no hook for either.
    """
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    def within_context(function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def call(*arguments: Any, **options: Any) -> Any:
            with context():
                return function(*arguments, **options)

        return call

    methods = {
        FSDPParamGroup: ("unshard", "wait_for_unshard", "post_backward"),
        FSDPState: ("_root_post_backward_final_callback",),
    }
    wait = torch.ops._c10d_functional.wait_tensor.default
    kernel = partial(wait._op_dk, torch.DispatchKey.CompositeExplicitAutograd)
    with ExitStack() as undo:
        for owner, names in methods.items():
            for name in names:
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, within_context(getattr(owner, name)))
        library = undo.enter_context(torch.library._scoped_library(wait.namespace, "IMPL"))
        library.impl(wait, within_context(kernel), torch._C._dispatch_key_for_device(device.type))
        yield


def set_group_timeout(seconds: int, group: dist.ProcessGroup | None) -> None:
    # It has had a public name since torch 2.14, where the private one warns.
    set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    set_timeout(timedelta(seconds=seconds), group)


@contextmanager
def without_gloo_greetings() -> Iterator[None]:
    """Hides the line that gloo prints in torch 2.10 on each rank for each new group."""
    if torch.__version__ >= "2.13":
        yield
        return
    sys.stdout.flush()
    screen = os.dup(1)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    try:
        yield
    finally:
        os.dup2(screen, 1)
        os.close(screen)
        os.close(nowhere)


# DTensor and FSDP2


def local_values(dtensor: Any) -> Tensor:
    """Returns a DTensor's shard on this rank, outside autograd and torchao's float8 wrapper."""
    return getattr(dtensor._local_tensor, "_tensor", dtensor._local_tensor)


def gather_side_by_side(
    unit: Any, layers: list[Any], dtype: torch.dtype, device: torch.device
) -> bool:
    """Makes an FSDP2 unit all-gather these layers' weights into one storage, in this order.

    One matmul can then take them as a single matrix without a copy. Returns False, and changes
    nothing, if the unit does not gather the weights or has to pad them.
    """
    if not hasattr(unit, "_get_fsdp_state"):
        return False
    members = unit._get_fsdp_state()._fsdp_param_group.fsdp_params
    by_owner = {(x._module_info.module, x._module_info.param_name): x for x in members}
    weights = [by_owner[layer, "weight"] for layer in layers]
    ranks = getattr(weights[0].mesh_info, "shard_mesh_size", 1)
    if ranks == 1 or any(each._orig_size[0] % ranks for each in weights):
        return False
    sizes = [each._orig_size.numel() for each in weights]
    flat = torch.empty(sum(sizes), dtype=dtype, device=device)
    storage = flat.untyped_storage()
    nbytes = flat.nbytes

    def allocate() -> None:
        # FSDP2 frees a weight by emptying its storage, which here frees them all.
        if storage.size() != nbytes:
            storage.resize_(nbytes)

    def init_unsharded_param(weight: Any, original_init: Callable[[], None]) -> None:
        if hasattr(weight, "_unsharded_param"):
            return
        # FSDP2 puts the parameter at the start of the storage, so it is made again at its offset.
        original_init()
        misplaced = weight._unsharded_param
        values = weight.all_gather_outputs[0].view(weight._orig_size)
        if hasattr(misplaced, "_spec"):  # Tensor parallelism has made it a DTensor.
            values = type(misplaced)(values, misplaced._spec, requires_grad=False)
        weight._unsharded_param = torch.nn.Parameter(values, misplaced.requires_grad)
        # Since torch 2.15 this is what makes microbatches' gradients add up in float32.
        weight._unsharded_param.grad_dtype = misplaced.grad_dtype

    for weight, output in zip(weights, flat.split(sizes), strict=True):
        weight.all_gather_outputs = [output]
        weight.alloc_all_gather_outputs = allocate
        weight.init_unsharded_param = partial(
            init_unsharded_param, weight, weight.init_unsharded_param
        )
    storage.resize_(0)
    return True


def forget_forward_passes(unit: Any) -> None:
    """Clears FSDP2's record of forward passes, which otherwise only a backward pass does.

    A frozen model never has one, so its record would grow without end.
    """
    state = unit._get_fsdp_state()
    state._comm_ctx.post_forward_order.clear()
    for unit_state in state._state_ctx.all_states:
        if group := unit_state._fsdp_param_group:
            group._post_forward_indices.clear()


def run_post_backward(unit: Any) -> None:
    """Makes an FSDP2 unit reduce or accumulate its gradients, as it does after its backward pass.

    The root does so for all units that have not yet, and then ends the pass.
    """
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


def allow_two_reductions(unit: Any) -> None:
    """Lets two of FSDP2's reduce-scatters be under way at once, if torch is 2.13 or later."""
    if hasattr(unit, "set_reduce_scatter_max_input_buffers"):
        unit.set_reduce_scatter_max_input_buffers(2)


def is_gathered_in_float8(weight: Tensor) -> bool:
    return hasattr(getattr(weight, "_local_tensor", None), "fsdp_pre_all_gather")


def set_float8_scale(weight: Any, scale: Tensor) -> None:
    """Gives a weight the scale with which FSDP2 gathers it in float8.

    Without one, torchao runs a collective for each such weight.
    """
    weight._local_tensor._precomputed_scale = scale


# The compiler


def assume_not_negative(size: Any) -> None:
    """Tells the compiler that a size which was read from a tensor is at least 0."""
    torch._check(size >= 0)


def compiled_autograd(compiler: Callable[..., Any]) -> AbstractContextManager[None]:
    from torch._dynamo import compiled_autograd

    return compiled_autograd._enable(compiler, dynamic=False)


@contextmanager
def around_each_compile(before: Callable[..., None], after: Callable[..., None]) -> Iterator[None]:
    """Calls `before` and `after` around each compilation that happens within the block."""
    from torch._dynamo import callback_handler

    callback_handler.register_start_callback(before)
    callback_handler.register_end_callback(after)
    try:
        yield
    finally:
        with suppress(ValueError):  # `torch.compiler.reset()` has removed them.
            callback_handler.remove_start_callback(before)
            callback_handler.remove_end_callback(after)


_original_inductor_options: dict[str, Any] = {}


def _turn_on_in_inductor(option: str) -> None:
    from torch._inductor import config

    _original_inductor_options.setdefault(option, getattr(config, option))
    setattr(config, option, True)


def allow_graphs(count: int) -> None:
    """Lets the compiler make that many graphs for one function. torch's default is 8."""
    from torch._dynamo import config

    config.recompile_limit = max(count, config.recompile_limit)


def reset_compiler() -> None:
    """Forgets the graphs and options of one job or stage, which the next must not inherit."""
    from torch._inductor import config

    global _is_async_tensor_parallel
    torch.compiler.reset()
    while _original_inductor_options:
        setattr(config, *_original_inductor_options.popitem())
    _is_async_tensor_parallel = False


def emulate_precision_casts() -> None:
    """Makes Inductor round wherever uncompiled code would."""
    _turn_on_in_inductor("emulate_precision_casts")


def enable_async_tensor_parallel(group: Any) -> None:
    """Lets Inductor overlap each of the group's collectives with the matmul beside it."""
    global _is_async_tensor_parallel
    _is_async_tensor_parallel = True
    _turn_on_in_inductor("_micro_pipeline_tp")
    if MUST_ENABLE_SYMMETRIC_MEMORY:
        from torch.distributed._symmetric_memory import enable_symm_mem_for_group

        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            enable_symm_mem_for_group(group)


def hide_checkpoint_policy_warning() -> None:
    """Hides the compiler's warning that a selectively checkpointed block must not mutate inputs."""
    logging.getLogger("torch._higher_order_ops.wrap").addFilter(_is_not_about_the_policy)


def _is_not_about_the_policy(record: logging.LogRecord) -> bool:
    return "context_fn is passed" not in record.getMessage()
