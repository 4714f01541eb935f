"""The questions whose answers depend on the kind of device. ROCm answers as `cuda`."""

import ctypes
import functools
import os
import pickle
import platform
import resource
import socket
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from maester.config.settings import DeviceType
from maester.errors import UserError
from maester.hardware import xla
from maester.hardware.abilities import abilities_of
from maester.hardware.pinned import pinned_memory_settings, users_allocator_settings
from maester.launcher import threads_to_use
from maester.torch_compat import (
    cpu_has_fast_matmul,
    memory_snapshot,
    record_memory_history,
    set_allocator_settings,
)

# Without AVX-512 a CPU multiplies 16-bit matrices 4 to 80 times slower than float32 ones.
_CPU_MULTIPLIES = {dtype: cpu_has_fast_matmul(dtype) for dtype in (torch.bfloat16, torch.float16)}


def device_type(wish: DeviceType = "auto") -> str:
    """Returns the kind of device to use. Apple's MPS has to be asked for, as it takes one rank."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    found = accelerator.type if accelerator else "cpu"
    if xla.is_asked_for():
        found = "xla"
    if wish == "auto":
        return "cpu" if found == "mps" else found
    if wish not in ("cpu", found):
        needs = ", which needs torch-xla and PJRT_DEVICE" if wish == "xla" else ""
        raise UserError(f'device is "{wish}"{needs}, and there is none here. Give --device auto.')
    return wish


def gpu_count(wish: DeviceType = "auto") -> int:
    """Counts the GPUs or other accelerators that this process sees."""
    kind = device_type(wish)
    if kind == "xla":
        return xla.count()
    return 0 if kind == "cpu" else torch.accelerator.device_count()


def ranks_to_spawn(device: torch.device) -> int:
    """Returns the most ranks that are worth starting without a launcher. TPUs need one."""
    if not abilities_of(device).collectives or device.type == "tpu":
        return 1
    return 2 if device.type == "cpu" else gpu_count()


def select_device(local_rank: int, wish: DeviceType = "auto") -> torch.device:
    """Makes this rank's device the current one, and sets its threads and allocator."""
    if threads := threads_to_use():
        torch.set_num_threads(threads)
    kind = device_type(wish)
    if kind == "cpu":
        _keep_freed_memory()
        return torch.device("cpu")
    if kind == "xla":
        return xla.select()
    if kind == "tpu":  # torch-tpu has bound the process to its chip.
        torch.set_float32_matmul_precision("highest")
        return torch.device(kind, torch.accelerator.current_device_index())
    # Triton 3.9 warns unless this is set. It has always fused multiplications with additions.
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    if kind == "cuda":
        _configure_allocator()
    # With SLURM's --gpus-per-task=1 every task sees one GPU, whatever its local rank.
    index = local_rank % torch.accelerator.device_count()
    torch.accelerator.set_device_index(index)
    return torch.device(kind, index)


def group_device(device: torch.device) -> torch.device:
    """Returns the device for process groups and meshes: the CPU, if this one has no collectives."""
    return device if abilities_of(device).collectives else torch.device("cpu")


def backend_of(device: torch.device) -> str:
    if device.type == "tpu":
        return "tpu_dist"
    return torch.distributed.get_default_backend_for_device(group_device(device))


def _keep_freed_memory() -> None:
    """Stops glibc from returning large tensors to the kernel. Faulting them in halves the speed."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_MAX_" not in os.environ:
        trim_threshold, mmap_max = -1, -4  # The parameters' numbers in malloc.h.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, -1)


def _configure_allocator() -> None:
    """Turns on expandable segments, which leave fewer gaps between a GPU's tensors.

    ROCm has no such segments, and settings of the user's own take their place.
    """
    own = users_allocator_settings()
    if own is None:
        own = "expandable_segments:True" if torch.version.cuda else ""
    if settings := ",".join(filter(None, [own.strip(", "), *pinned_memory_settings()])):
        set_allocator_settings(settings)


def backend_with_host(device: torch.device) -> str | None:
    """Returns a back end that also takes host tensors, or None if the device's own does."""
    return None if device.type == "cpu" else f"cpu:gloo,{device.type}:{backend_of(device)}"


def device_name(device: torch.device) -> str:
    if device.type == "xla":
        return xla.name(device)
    named = getattr(torch.get_device_module(device), "get_device_name", None)
    return named(device) if named else device.type.upper()


def device_memory_bytes(device: torch.device) -> int | None:
    """Returns the device's memory, or None if it computes in the host's or does not say."""
    if device.type == "xla":
        return xla.memory(device).get("bytes_limit")
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    properties = getattr(torch.get_device_module(device), "get_device_properties", None)
    return properties(device).total_memory if properties else None


def device_identity(device: torch.device) -> str | None:
    """Returns a text that is equal for two ranks on one GPU, or None for other kinds of device."""
    if device.type != "cuda":
        return None
    # The card's UUID would not do, as the two halves of an AMD MI250X may share it.
    kinds = ("CUDA", "HIP", "ROCR")
    visible = [os.environ.get(f"{kind}_VISIBLE_DEVICES") for kind in kinds]
    properties = torch.get_device_module(device).get_device_properties(device)
    bus = [getattr(properties, f"pci_{part}_id", None) for part in ("domain", "bus", "device")]
    return None if None in bus else repr((socket.gethostname(), visible, device.index, bus))


def has_bfloat16(device: torch.device) -> bool:
    """Returns whether the device multiplies bfloat16 matrices in hardware."""
    if device.type == "cpu":
        return _CPU_MULTIPLIES[torch.bfloat16]
    if device.type != "cuda":
        return device.type != "mps" or torch.backends.mps.is_macos_or_newer(14, 0)
    properties = torch.get_device_module(device).get_device_properties(device)
    return torch.version.hip is not None or getattr(properties, "major", 8) >= 8


def is_emulated(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor's device lacks a fast matmul for its precision."""
    return tensor.device.type == "cpu" and not _CPU_MULTIPLIES.get(tensor.dtype, True)


@functools.cache
def has_matmul_into_float32(device: torch.device, dtype: torch.dtype) -> bool:
    """Returns whether the device can add a matmul of 16-bit matrices into a float32 one.

    That depends on the card, its libraries and torch, so this tries it.
    """
    if device.type != "cuda":
        return False
    a = torch.ones(32, 16, device=device, dtype=dtype)
    try:
        total = torch.mm(a.T, a, out_dtype=torch.float32)
        torch.addmm(total, a.T, a, out_dtype=torch.float32, out=total)
    except (RuntimeError, TypeError):
        return False
    return not (total != 64).any()


def has_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    """Returns whether flash attention takes documents and windows here. ROCm's has other shapes."""
    return is_nvidia_gpu(device) and dtype.itemsize == 2 and has_bfloat16(device)


def has_grouped_matmul(tensor: torch.Tensor) -> bool:
    """Returns whether torch's grouped matmul is fast for this tensor.

    On other GPUs than Hopper's and Blackwell's, it loops over the groups while the host waits.
    """
    if tensor.is_cpu:
        return True
    has_kernel = architecture_of(tensor.device).startswith(("sm_9", "sm_10"))
    return has_kernel and tensor.dtype == torch.bfloat16


def flushes_small_factors(device: torch.device, dtype: torch.dtype) -> bool:
    """Returns whether matrix cores take subnormal numbers for zero, as an MI200's do in float16.

    rocBLAS has another way to multiply gradients there, and a Triton kernel has none.
    """
    return dtype == torch.float16 and architecture_of(device) == "gfx90a"


def has_scaled_grouped_matmul(device: torch.device, result: torch.dtype) -> bool:
    """Returns whether torch has a grouped matmul in float8 with a scale for each row."""
    return architecture_of(device) == "sm_90" and result == torch.bfloat16


def has_host_memory_only(device: torch.device) -> bool:
    return device.type == "cpu"


def is_nvidia_gpu(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None


class PeerAccess(NamedTuple):
    """This says where a rank's GPU is, and into which other GPUs' memory it can write."""

    host: str
    ordinal: int
    """The GPU has this index among those that its rank can see."""
    uuid: str
    peers: frozenset[str]
    """These are the UUIDs of the visible GPUs to which it has peer access."""


def peer_access_of(device: torch.device) -> PeerAccess | None:
    """Asks NVIDIA's driver, which creates no context on the other GPUs. Other devices get None."""
    if not is_nvidia_gpu(device):
        return None
    count = torch.cuda.device_count()
    own = device.index
    uuids = [str(torch.cuda.get_device_properties(index).uuid) for index in range(count)]
    others = (index for index in range(count) if index != own)
    peers = frozenset(uuids[x] for x in others if torch.cuda.can_device_access_peer(own, x))
    return PeerAccess(socket.gethostname(), own, uuids[own], peers)


def has_symmetric_memory(group: Sequence[PeerAccess | None]) -> bool:
    """Returns whether these ranks' GPUs can map each other's memory, as async TP needs.

    torch hands the memory over by a Unix socket, which stays within a node. It also refuses two
    ranks whose GPUs have the same index, as they do when each task sees only its own.
    """
    gpus = [each for each in group if each is not None]
    is_one_node = len({each.host for each in gpus}) == 1
    are_distinct = len({each.ordinal for each in gpus}) == len(group)
    uuids = {each.uuid for each in gpus}
    return is_one_node and are_distinct and all(uuids - {x.uuid} <= x.peers for x in gpus)


def architecture_of(device: torch.device) -> str:
    """Returns a GPU's instruction set as compilers name it, such as `sm_90` or `gfx90a`."""
    if device.type != "cuda":
        return device.type
    card = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return card.gcnArchName.partition(":")[0]
    return f"sm_{card.major}{card.minor}"


def makes_the_host_wait(work: Callable[[], object], device: torch.device) -> bool:
    """Runs `work`, and returns whether it synchronized the host with the GPU."""
    if device.type != "cuda":
        return False
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode(before)
    return any("called a synchronizing" in str(each.message) for each in caught or [])


def free_cached_memory(device: torch.device) -> None:
    if _has_allocator(device):
        torch.accelerator.empty_cache()


def _has_allocator(device: torch.device) -> bool:
    """Returns whether the device has an allocator that `torch.accelerator` can ask."""
    return device.type not in ("cpu", "xla", "mps")


def forget_peak_memory(device: torch.device) -> None:
    """Frees a GPU's cache and resets its peak. A CPU's peak resident size cannot be reset."""
    free_cached_memory(device)
    if _has_allocator(device):
        torch.accelerator.reset_peak_memory_stats(device)


def peak_memory_bytes(device: torch.device) -> int:
    """Returns the most that tensors have taken on a GPU, or on a CPU the peak resident size."""
    if _has_allocator(device):
        return torch.accelerator.max_memory_allocated(device)
    if device.type == "mps":  # It keeps no peak, but seldom gives memory back.
        return torch.mps.driver_allocated_memory()
    if device.type == "xla" and (peak := xla.memory(device).get("peak_bytes_used")):
        return peak
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies from pinned memory on a stream of its own, beside the work that is still queued."""
    if not abilities_of(device).pinned_memory:
        return tensor.to(device)
    streams = torch.get_device_module(device)
    copying = _copying_stream(device)
    with streams.stream(copying):
        copy = tensor.pin_memory().to(device, non_blocking=True)
    streams.current_stream(device).wait_stream(copying)
    copy.record_stream(streams.current_stream(device))
    return copy


@functools.cache
def _copying_stream(device: torch.device) -> torch.Stream:
    return torch.get_device_module(device).Stream(device)


def host_buffer(like: torch.Tensor) -> torch.Tensor:
    """Returns an empty host tensor of the same shape, into which the device copies quickly."""
    is_pinned = abilities_of(like.device).pinned_memory
    return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=is_pinned)


def wait_for_device(device: torch.device) -> None:
    if device.type == "xla":
        xla.run_recorded(wait=True)
    elif device.type != "cpu":
        torch.accelerator.synchronize(device)


def end_graph(device: torch.device) -> None:
    """Has a lazy device compile and start what it has recorded. Call it where work repeats."""
    if device.type == "xla":
        xla.run_recorded(wait=False)


def read_scalars(tensors: list[torch.Tensor]) -> list[float]:
    """Brings scalars to the host with a single wait.

    A lazy device reads them one by one, as it would compile a graph for each number of tensors.
    """
    if not tensors or abilities_of(tensors[0].device).is_lazy:
        return [each.item() for each in tensors]
    return torch.stack(tensors).tolist()


def record_allocations(device: torch.device) -> bool:
    """Starts the allocator's history, and returns False if the device's allocator keeps none."""
    if device.type != "cuda":
        return False
    record_memory_history(entries=100_000)
    return True


def dump_allocations(path: Path) -> None:
    """Writes the allocator's history in the format of PyTorch's memory viewer."""
    path.write_bytes(pickle.dumps(memory_snapshot()))
