"""The private APIs that Maester needs, and ways to tell whether a library still has them.

`torch_compat.py` uses these APIs, and checks them against the table at the end of this file. A
missing name would raise some error by itself, though late and obscurely. But Python accepts an
assignment to any attribute, so only the library's source can show that it no longer reads one that
Maester sets.
"""

import inspect
import pkgutil
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, Protocol

import torch
import torch.distributed as dist


class Api(Protocol):
    """An API is printed by its name in the library."""

    def is_there(self) -> bool: ...


@dataclass(frozen=True)
class Name:
    """An object can be imported from this `path`, which has the form "module:name.attribute"."""

    path: str

    def is_there(self) -> bool:
        try:
            pkgutil.resolve_name(self.path)
        except (ImportError, AttributeError):
            return False
        return True

    def __str__(self) -> str:
        return self.path.replace(":", ".")


@dataclass(frozen=True)
class Call(Name):
    """The Python function or class takes this many `positional` arguments and these `keywords`."""

    positional: int
    keywords: tuple[str, ...] = ()

    def is_there(self) -> bool:
        if not super().is_there():
            return False
        signature = inspect.signature(pkgutil.resolve_name(self.path))
        try:
            signature.bind(*range(self.positional), **dict.fromkeys(self.keywords))
        except TypeError:
            return False
        return True

    def __str__(self) -> str:
        arguments = ["_"] * self.positional + [f"{name}=_" for name in self.keywords]
        return f"{super().__str__()}({', '.join(arguments)})"


@dataclass(frozen=True)
class Defines:
    """The code of a module or package assigns this attribute, or has a method of its name.

    This is for what Maester reads from objects that exist only once a model has been built.
    """

    module: str
    attribute: str

    def is_there(self) -> bool:
        name = self.attribute
        assigned = rf"\.{name}(: [^=\n]+)? = "
        declared = rf" {name}: "
        method = rf"def {name}\("
        return any(re.search(each, _code_of(self.module)) for each in (assigned, declared, method))

    def __str__(self) -> str:
        return f"the attribute {self.attribute} in {self.module}"


@dataclass(frozen=True)
class Reads:
    """The code of a module or package reads this attribute, which Maester sets or overrides."""

    module: str
    attribute: str

    def is_there(self) -> bool:
        name = self.attribute
        directly = rf"\.{name}\b(?!(: [^=\n]+)? = )"
        by_name = rf"attr\(\w+, \"{name}\""
        return any(re.search(each, _code_of(self.module)) for each in (directly, by_name))

    def __str__(self) -> str:
        return f"a use of the attribute {self.attribute} in {self.module}"


@dataclass(frozen=True)
class Either:
    """Newer versions of the library have the first API, and older ones have the second."""

    newer: Api
    older: Api

    def is_there(self) -> bool:
        return self.newer.is_there() or self.older.is_there()

    def __str__(self) -> str:
        return str(self.newer)


@cache
def _code_of(module: str) -> str:
    """Returns a module's source without comments, or that of all files directly in a package.

    The files are found without importing them, as the compiler's modules take seconds to import.
    """
    library, *parts = module.split(".")
    spec = find_spec(library)
    if spec is None or spec.origin is None:
        return ""
    path = Path(spec.origin).parent.joinpath(*parts)
    files = [*path.glob("*.py"), *path.parent.glob(f"{path.name}.py")]
    return re.sub(r"#.*", "", "\n".join(file.read_text("utf-8") for file in files))


MUST_ENABLE_SYMMETRIC_MEMORY = torch.__version__ < "2.15"
"""torch 2.13 and 2.14 warn that this step is needless, but their Inductor needs it to fuse."""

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
"""DCP pickles these names into a checkpoint's index. The keys are their modules."""

Feature = Literal[
    "any command",
    "checkpoints",
    "training",
    "sharded weights",
    "FSDP2",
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


def _apis_of_this_build() -> Iterator[Api]:
    """Yields the APIs that depend on the libraries with which torch was built."""
    if torch.backends.mkldnn.is_available():
        yield Name("torch:ops.mkldnn._is_mkldnn_bf16_supported")
        yield Name("torch:ops.mkldnn._is_mkldnn_fp16_supported")
    if torch.version.cuda:
        yield Name("torch:_C._accelerator_setAllocatorSettings")
    if dist.is_nccl_available():
        yield Name("torch:_C._distributed_c10d._dump_nccl_trace")


PRIVATE_APIS: dict[Feature, list[Api]] = {
    # These are checked when `torch_compat` is imported, so none may need a slow import.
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
        Call(f"{_COLLECTIVES}:all_to_all_single_autograd", 4),
        Call(f"{_COLLECTIVES}:AsyncCollectiveTensor.wait", 1),
        Name(f"{_C10D}:_resolve_process_group"),
        Call(f"{_C10D}:_get_default_store", 0),
        Name("torch.distributed:ProcessGroupGloo._Options._devices"),
        Name("torch.distributed:ProcessGroupGloo._Options._threads"),
        Name("torch.distributed:ProcessGroupGloo._Options._timeout"),
        Either(Call("torch.distributed:set_timeout", 2), Call(f"{_C10D}:_set_pg_timeout", 2)),
    ],
    "checkpoints": [
        *(
            Name(f"{module}:{name}")
            for module, names in CHECKPOINT_INDEX_GLOBALS.items()
            for name in names
        ),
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
        Name("torch:ops._c10d_functional.wait_tensor.default._op_dk"),
        Name("torch:_C._dispatch_key_for_device"),
        Call("torch.library:_scoped_library", 2),
        Call(f"{_FSDP}._fsdp_param_group:FSDPParamGroup.unshard", 1),
        Call(f"{_FSDP}._fsdp_param_group:FSDPParamGroup.wait_for_unshard", 1),
        Call(f"{_FSDP}._fsdp_param_group:FSDPParamGroup.post_backward", 1),
        Call(f"{_FSDP}._fsdp_state:FSDPState._root_post_backward_final_callback", 1),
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
    "async tensor parallelism": [
        Name("torch._inductor.config:_micro_pipeline_tp"),
        Reads("torch._inductor.fx_passes", "_micro_pipeline_tp"),
        Name("torch.distributed._symmetric_memory:enable_symm_mem_for_group")
        if MUST_ENABLE_SYMMETRIC_MEMORY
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
        Name("torch:_scaled_grouped_mm"),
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
