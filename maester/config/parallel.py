"""The settings of parallelism, precision, activation checkpointing and kernels."""

from typing import Annotated, Literal

from pydantic import (
    BeforeValidator,
    Field,
    PositiveInt,
    field_validator,
)

from maester.config.fields import Group, Precision

AttentionBackend = Literal["auto", "flash", "flash3", "flash4", "cudnn", "flex"]
Kernel = Literal[
    "attention",
    "inference_attention",
    "delta_rule",
    "loss",
    "norm",
    "gate",
    "router",
    "grouped_matmul",
    "expert_dispatch",
    "float8_matmul",
    "nf4",
]
PipelineSchedule = Literal["1f1b", "gpipe", "interleaved_1f1b", "zbv"]


class ParallelSettings(Group):
    """Parallelism and speed"""

    data_parallel_shard_degree: int = -1
    """Ranks over which FSDP2 shards one copy of the model. -1 takes the ranks that the other
    degrees leave."""
    data_parallel_replicate_degree: PositiveInt = 1
    """Copies of the model, whose gradients are summed (DDP, or HSDP with sharding)."""
    tensor_parallel_degree: PositiveInt = 1
    """Ranks that split each matrix, and each sequence between the matrices."""
    context_parallel_degree: PositiveInt = 1
    """Ranks that split each sequence. FSDP2 shards the weights over these too."""
    expert_parallel_degree: PositiveInt = 1
    """Ranks that split the experts. They are taken from the shard and context ranks."""
    expert_parallel_chunks: Annotated[int, Field(ge=1, le=2)] | None = None
    """1 or 2. With 2, half of a microbatch's tokens travel while the experts work on the other
    half. Unset, it is 2 on GPUs and 1 on CPUs."""
    pipeline_parallel_degree: PositiveInt = 1
    """Ranks that each have some of the blocks, and hand microbatches on to each other."""
    pipeline_schedule: PipelineSchedule = "1f1b"
    """The order of a pipeline's passes: `1f1b` or `gpipe`, or `interleaved_1f1b` or `zbv`, which
    put two stages on each rank and wait less."""
    enable_loss_parallel: bool = True
    """Under tensor parallelism the vocabulary stays split in the loss. When false, each rank
    gathers the lm_head and takes a share of the tokens."""
    enable_async_tensor_parallel: bool = False
    """Overlap tensor parallelism's collectives with its matmuls. Needs inductor, and a group
    whose GPUs are on one node and have peer access, as with NVLink."""
    enable_symmetric_memory: bool = False
    """FSDP2's collectives work in NCCL's symmetric memory, and so leave more of the GPU to matmuls.
    Needs shard ranks whose NVIDIA GPUs are on one node and have peer access."""
    mixed_precision_param: Precision = "bfloat16"
    """The dtype of the forward and backward passes. Weights and optimizer state stay float32.
    `float16` turns on dynamic loss scaling."""
    mixed_precision_reduce: Precision = "float32"
    """The dtype in which gradients are accumulated and summed over ranks."""
    fsdp_reshard_after_forward: Literal["default", "never", "always", "auto"] = "auto"
    """Whether FSDP2 frees gathered weights between forward and backward. `default` keeps only those
    that backward needs first, and `always` none. `never` gathers each block once in a step, and
    `auto` does so for as many blocks as are estimated to fit."""
    gradient_accumulation_sync_each_step: bool = False
    """Reduce gradients after every microbatch: less memory, more traffic."""
    enable_cpu_offload: bool = False
    """Keep weights, gradients and optimizer state in host memory."""
    ac_mode: Literal["none", "full", "selective", "auto"] = "auto"
    """Activation checkpointing: `none`, `full` for every block, or `selective` as
    `selective_ac_option` says. `auto` recomputes as little as is estimated to fit."""
    selective_ac_option: Annotated[str, BeforeValidator(str)] = "op"
    """With `ac_mode = "selective"`: `op` keeps the results of attention and of every second matmul,
    and a number N checkpoints every Nth block."""
    per_op_sac_force_recompute_mm_shapes_by_fqns: list[str] = Field(default=["moe.router.gate"])
    """With `selective_ac_option = "op"`, matmuls with the shape of these linear layers are always
    recomputed."""
    compile: bool = True
    """Compile each block and the loss."""
    compile_backend: str = "inductor"
    """A `torch.compile` backend."""
    enable_compiled_autograd: bool = False
    """Compile the whole backward pass. Stays off under FSDP2, where its gradients are wrong."""
    attention_backend: AttentionBackend = "auto"
    """A GPU's attention kernel: `flash`, `flash3` or `flash4` (FlashAttention 2, 3 or 4), `cudnn`
    or `flex`. Masks that it cannot take go to flash or flex. `auto` is `flash3` if that is
    installed and suits the card, and else PyTorch's choice."""
    enable_liger: bool = False
    """Use Liger's kernels for RMSNorm, the feed-forward gate and the loss. Needs a GPU and the
    `liger` extra."""
    enable_float8: bool = False
    """Multiply the blocks' projections and experts in float8. This changes the run slightly."""
    float8_recipe: Literal["tensorwise", "rowwise", "mxfp8"] = "tensorwise"
    """How the projections' float8 is scaled: `tensorwise` has one scale for each matrix, `rowwise`
    one for each row, which outliers disturb less, and `mxfp8`, for Blackwell, one for each 32
    elements. Experts are always scaled by rows."""
    enable_float8_all_gather: bool = True
    """With `float8_recipe = "tensorwise"`, FSDP2 gathers the float8 layers' weights in float8."""
    kernel_check: bool = True
    """At the start, compare each fast kernel with its plain PyTorch form on every rank. One that
    fails is replaced by the plain form, with a warning."""
    plain_kernels: list[Kernel] = Field(default=[])
    """Kernels that always take their plain PyTorch form: `attention`, `inference_attention` (for
    scoring and generation), `delta_rule`, `loss`, `norm`, `gate`, `router`, `grouped_matmul`,
    `expert_dispatch`, `float8_matmul` or `nf4`."""

    @field_validator("data_parallel_shard_degree")
    @classmethod
    def _check_shard_degree(cls, degree: int) -> int:
        if degree < 1 and degree != -1:
            raise ValueError("should be at least 1, or -1 for the ranks that are left")
        return degree

    @field_validator("selective_ac_option")
    @classmethod
    def _check_ac_option(cls, option: str) -> str:
        if option != "op" and not (option.isdecimal() and int(option) > 0):
            raise ValueError("should be 'op', or N to checkpoint every Nth block")
        return option
