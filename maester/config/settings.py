"""Every setting, in small groups. `Config` is all of them; a component takes its own group."""

import math
import os
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from maester.config import limits
from maester.config.architecture import NormType, SizeOverrides
from maester.config.cluster import ClusterSettings
from maester.config.evaluation import EvaluationSettings
from maester.config.fields import FolderName, Fraction, Group, PathText, Precision
from maester.config.tuning import TuningSettings
from maester.errors import UserError

IGNORED = -100
"""The label of a position that is not trained on."""
INPUT_FEATURES = "input_features"
"""A batch's array of (sequences, count, width) that a model's input adapter takes."""

AttentionBackend = Literal["auto", "flash", "flash3", "cudnn", "flex"]
DeviceType = Literal["auto", "cpu", "cuda", "xpu", "mps", "tpu", "xla"]
Kernel = Literal[
    "attention", "inference_attention", "loss", "norm", "gate", "grouped_matmul", "float8_matmul"
]
LoadPart = Literal["model", "optimizer", "scheduler", "data"]
PipelineSchedule = Literal["1f1b", "gpipe", "interleaved_1f1b", "zbv"]
TokenId = Annotated[int, Field(ge=-1)]


class JobSettings(Group):
    """Job"""

    dump_dir: PathText = "jobs/"
    """Where job folders are made."""
    job_name: FolderName = "default_job"
    """The job's folder in `dump_dir`. A job that has checkpoints there resumes."""
    load_config: PathText | None = None
    """A config that this one extends: a file, relative to this one, or a recipe's name."""
    plugins: list[PathText] = Field(default=[])
    """Python files or modules to import first. They can add a model family, a data format, an
    objective or a metrics sink."""
    device: DeviceType = "auto"
    """What to compute on: `cpu`, `cuda` (also for ROCm), `xpu`, `mps`, `tpu` or `xla`. `auto` takes
    the accelerator that PyTorch finds, but for Apple's `mps`."""
    seed: NonNegativeInt = 42
    """Decides the initial weights and the order of the data."""


class ModelSettings(Group):
    """Model"""

    model_name: str = "gemma3"
    """The family: `gemma3`, `gemma4`, `llama3`, `llama2`, `smollm2`, `mistral`, `olmo2`, `olmo3`,
    `qwen2`, `qwen3`, `qwen3_moe`, `deepseek_v3`, `glm4_moe`, or one from `plugins`."""
    flavor: str = "1B"
    """A published size, `debugmodel`, or `custom` to give all sizes in `[model]`."""
    model: SizeOverrides = SizeOverrides()
    """Overrides of the flavor's sizes."""
    norm_type: NormType = "compiled_rmsnorm"
    """`compiled_rmsnorm`, `rmsnorm` and Liger's `fused_rmsnorm` differ only in speed. `layernorm`
    has no bias, `np_layernorm` no parameters, and transformers has no model to export either to."""
    tokenizer_name: PathText = "google/gemma-3-1b-pt"
    """A hub name, a folder, a `tokenizer.json` or a SentencePiece `.model`."""
    forced_load_path: PathText | None = None
    """Starting weights: a checkpoint, a job folder, a Hugging Face folder or a hub name. Supplies
    the architecture and tokenizer unless they are set. The job's own checkpoints win over it."""
    enable_mup: bool = False
    """muP: the learning rates that are best at `base_model_width` are best at any `model_width`."""
    base_model_width: PositiveInt = 512
    """The width at which muP changes nothing."""
    model_width: limits.ScaledWidth = 4096
    """With muP, the model's `dim`. Its numbers of heads and its `ffn_dim` grow in proportion."""
    base_head_dim: PositiveInt | None = None
    """With muP, the `head_dim` at which the learning rates were tuned, if that was another."""
    mup_input_alpha: PositiveFloat = 1.0
    """With muP, a multiplier of the embeddings."""
    mup_output_alpha: PositiveFloat = 1.0
    """With muP, a multiplier of the logits."""


class TrainingSettings(Group):
    """Training"""

    train_num_steps: limits.Steps = 1000
    """The last step. Raise it to extend a finished job."""
    num_epochs: limits.Epochs | None = None
    """In place of `train_num_steps`: train on this many times the tokens that the sources have."""
    seq_len: limits.SequenceLength = 8192
    """Tokens in a sequence."""
    document_masking: bool = False
    """Attention and positions restart at each document. Always on with `[sft]`."""
    train_batch_size: limits.Sequences | Literal["auto"] = "auto"
    """Sequences per data-parallel rank and microbatch. `auto` takes the fastest number that is
    estimated to fit, and needs `global_batch_size`. Without that, or beside
    `gradient_accumulation_steps`, the default is 2."""
    gradient_accumulation_steps: limits.Sequences = 1
    """Microbatches per step."""
    global_batch_size: limits.Sequences | None = None
    """Sequences per step. Accumulation follows from it, so any number of GPUs gives one run."""
    max_grad_norm: NonNegativeFloat = 2.0
    """Gradients are clipped to this global norm. 0 turns clipping off."""
    qk_clip_threshold: PositiveFloat | None = None
    """QK-clip, which keeps Muon stable: after each update, a head whose largest attention logit
    was above this is scaled down to it. 100 is usual."""
    gc_freq: PositiveInt = 4
    """Python's garbage is collected every N steps, so that all ranks pause together."""

    @property
    def microbatch_size(self) -> int:
        """1 until `auto` has been decided."""
        return 1 if self.train_batch_size == "auto" else self.train_batch_size

    @property
    def global_batch(self) -> int:
        """`global_batch_size`, once that has been decided."""
        assert self.global_batch_size
        return self.global_batch_size

    @model_validator(mode="wrap")
    @classmethod
    def _default_microbatch(cls, given: Any, build: Any) -> Any:
        """Where the microbatch decides the global batch, it cannot be "auto"."""
        if not isinstance(given, dict) or "train_batch_size" in given:
            return build(given)
        if given.get("global_batch_size") and "gradient_accumulation_steps" not in given:
            return build(given)
        settings = build(given | {"train_batch_size": 2})
        settings.model_fields_set.discard("train_batch_size")
        return settings

    @field_validator("train_batch_size", mode="wrap")
    @classmethod
    def _check_batch_size(cls, value: Any, check: Any) -> Any:
        try:
            return check(value)
        except ValueError:
            raise ValueError(
                f'should be a whole number from 1 to {limits.MOST_SEQUENCES:,} or "auto", '
                f"but is {value!r}"
            ) from None

    @model_validator(mode="after")
    def _check_step_size(self) -> Self:
        name, size = "global_batch_size", self.global_batch_size
        if not size:
            name = "train_batch_size x gradient_accumulation_steps"
            size = self.microbatch_size * self.gradient_accumulation_steps
        most = min(limits.MOST_SEQUENCES, limits.MOST_STEP_TOKENS // self.seq_len)
        if size > most:
            raise ValueError(
                f"{name} is {size:,}, and a step can have {most:,} sequences of seq_len = "
                f"{self.seq_len}. Lower it: it counts sequences, not tokens"
            )
        return self


class Stage(Group):
    """Its other entries are settings."""

    model_config = ConfigDict(extra="allow")

    from_step: Annotated[int, Field(gt=0, le=2**63 - 1)] | None = None
    from_tokens: limits.Tokens | None = None

    @property
    def start(self) -> tuple[str, int]:
        return (
            ("from_step", self.from_step)
            if self.from_step
            else ("from_tokens", self.from_tokens or 0)
        )

    @property
    def settings(self) -> dict[str, Any]:
        """A quoted name with a dot reaches into its table."""
        table = {key: value for key, value in (self.model_extra or {}).items() if "." not in key}
        for key, value in (self.model_extra or {}).items():
            name, dot, entry = key.partition(".")
            if dot and name != "optimizer_groups" and isinstance(table.get(name, {}), dict):
                table[name] = table.get(name, {}) | {entry: value}
            elif dot:
                table[key] = value
        return table

    def as_table(self) -> dict[str, Any]:
        return dict([self.start]) | self.settings

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        if (self.from_step is None) == (self.from_tokens is None):
            raise ValueError("needs either from_step or from_tokens")
        return self


class StageSettings(Group):
    """Stages"""

    stages: list[Stage] = Field(default_factory=list, max_length=100)
    """Tables of `from_step` or `from_tokens`, and of settings that may change at a resume. They
    hold from there on, until a later stage sets them."""


class MemorySettings(Group):
    """Memory"""

    vram_fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of its GPU's memory that a rank's tensors may take."""
    ram_limit_gb: limits.MemoryLimit | None = None
    """The GiB of host memory that a rank's process may allocate. Only Linux enforces it."""


class ValidationSettings(Group):
    """Validation and evaluation"""

    eval_interval: PositiveInt | None = None
    """Steps between validations on `dataset.eval_dirs`. The last step always has one."""
    eval_num_batches: PositiveInt | None = None
    """Global batches of each source. Unset, all of it, up to 16.8 million tokens."""
    evaluation: EvaluationSettings = EvaluationSettings()
    """Task scores and samples."""


class LossSettings(Group):
    """Loss"""

    label_smoothing: Fraction = 0.0
    """The share of each target that is spread over the whole vocabulary."""
    z_loss_weight: NonNegativeFloat = 0.0
    """Weight of the squared log-sum-exp of the logits, which keeps them from drifting."""
    enable_cut_cross_entropy: bool = True
    """Compute the lm_head and the loss in chunks, so that the full logits never exist."""
    loss_chunk_tokens: limits.Tokens | None = None
    """Tokens in such a chunk. Unset, it follows from the vocabulary and the device."""


class ObjectiveSettings(Group):
    """Objective"""

    objective: str = "next_token"
    """What is minimized: the next token's cross-entropy, or an objective from `plugins`."""
    objective_cfg: dict[str, Any] = Field(default_factory=dict)
    """The arguments of a plug-in's objective."""


class OptimizerGroup(Group):
    opt_class: str
    """An optimizer's import path, or `frozen` for parameters that are not trained."""
    opt_cfg: dict[str, Any] = Field(default_factory=dict)
    """Its arguments."""
    min_dim: NonNegativeInt = 0
    """The group takes parameters with at least this many dimensions..."""
    exclude_names: list[str] = Field(default_factory=list)
    """...unless one of these is part of the parameter's name..."""
    include_names: list[str] = Field(default_factory=list)
    """...or there are any of these, and none is."""

    @property
    def is_frozen(self) -> bool:
        return self.opt_class == "frozen"

    def takes(self, name: str, ndim: int) -> bool:
        included = any(part in name for part in self.include_names or [""])
        excluded = any(part in name for part in self.exclude_names)
        return ndim >= self.min_dim and included and not excluded

    @model_validator(mode="after")
    def _check_frozen(self) -> Self:
        if self.is_frozen and self.opt_cfg:
            raise ValueError("a frozen group takes no opt_cfg")
        return self


def _default_groups() -> list[OptimizerGroup]:
    muon = {"lr": 0.02, "momentum": 0.95, "ns_steps": 5, "wd": 0.01}
    adamw = {"lr": 3e-4, "betas": [0.9, 0.95], "weight_decay": 0.0, "eps": 1e-9, "fused": True}
    return [
        OptimizerGroup(
            opt_class="maester.optimizers.Muon",
            opt_cfg=muon,
            min_dim=2,
            exclude_names=["tok_embeddings", "output"],
        ),
        OptimizerGroup(opt_class="torch.optim.AdamW", opt_cfg=adamw),
    ]


def with_peak_lr(groups: list[OptimizerGroup], lr: float) -> list[OptimizerGroup]:
    """Gives the first trained group that rate, and scales the others' in proportion."""
    rates = [group.opt_cfg.get("lr") for group in groups if not group.is_frozen]
    if not (rates and rates[0] and None not in rates):
        raise UserError(
            "lr cannot scale optimizer_groups that have no lr. Set it in their opt_cfg."
        )

    def scaled(group: OptimizerGroup) -> OptimizerGroup:
        own = float(f"{lr * group.opt_cfg['lr'] / rates[0]:.12g}")
        return group.changed(opt_cfg=group.opt_cfg | {"lr": own})

    return [group if group.is_frozen else scaled(group) for group in groups]


class OptimizerSettings(Group):
    """Optimizers and schedule"""

    lr: PositiveFloat | None = None
    """The peak learning rate of the default optimizer groups: the first one's, with the others in
    proportion. Unset, it follows from the job."""
    optimizer_groups: list[OptimizerGroup] = Field(default_factory=_default_groups, min_length=1)
    """Tables of `opt_class`, `opt_cfg`, `min_dim`, `exclude_names` and `include_names`. A
    parameter joins the first that takes it. For fresh weights the default is Muon for all matrices
    but the embedding and the lm_head, and AdamW for the rest. Trained weights get AdamW alone."""
    scheduler: str = "linear_warmup_cosine"
    """`linear_warmup_cosine`, `linear_warmup_linear`, `linear_warmup_constant_sqrt_decay`,
    `linear_warmup_constant`, `constant`, or the import path of a torch scheduler."""
    scheduler_cfg: dict[str, Any] = Field(default_factory=dict)
    """The arguments of a torch scheduler."""
    warmup_steps: NonNegativeInt | None = None
    """Step s of the warmup has s / `warmup_steps` of the learning rate. Unset, a tenth of the run,
    up to 2,000 steps."""
    warmup_ratio: Fraction | None = None
    """The warmup as a share of `train_num_steps`, in place of `warmup_steps`."""
    cooldown_steps: PositiveInt = 200
    """The length of the decay in `linear_warmup_constant_sqrt_decay`."""
    min_lr_ratio: Fraction = 0.1
    """The share of the learning rate that is left at the last step."""

    @model_validator(mode="after")
    def _check_lr(self) -> Self:
        if self.lr is not None and "optimizer_groups" in self.model_fields_set:
            raise ValueError(
                "lr is for the default optimizer groups, and optimizer_groups is set too. Remove "
                "one of them, or set optimizer_groups.0.opt_cfg.lr"
            )
        return self

    def freezes(self, name: str, ndim: int) -> bool:
        takers = (group for group in self.optimizer_groups if group.takes(name, ndim))
        return next((group.is_frozen for group in takers), False)


class ParallelSettings(Group):
    """Parallelism and speed"""

    data_parallel_shard_degree: int = -1
    """Ranks that share one copy of the model. -1 takes the ranks that are left."""
    data_parallel_replicate_degree: PositiveInt = 1
    """Copies of the model."""
    tensor_parallel_degree: PositiveInt = 1
    """Ranks that split each matrix, and each sequence between the matrices."""
    context_parallel_degree: PositiveInt = 1
    """Ranks that split each sequence. They share the weights as shard ranks do."""
    expert_parallel_degree: PositiveInt = 1
    """Ranks that split the experts. They are taken from the shard and context ranks."""
    expert_parallel_chunks: Annotated[int, Field(ge=1, le=2)] | None = None
    """With 2, half of a microbatch's tokens travel while the experts work on the other half.
    Unset, it is 2 on GPUs and 1 on CPUs."""
    pipeline_parallel_degree: PositiveInt = 1
    """Ranks that each have some of the blocks, and hand microbatches on to each other."""
    pipeline_schedule: PipelineSchedule = "1f1b"
    """The order of their passes: `1f1b`, `gpipe`, or with two stages on each rank and less waiting,
    `interleaved_1f1b` or `zbv`."""
    enable_loss_parallel: bool = True
    """Under tensor parallelism the vocabulary stays split in the loss. When false, each rank
    gathers the lm_head and takes a share of the tokens."""
    enable_async_tensor_parallel: bool = False
    """Overlap tensor parallelism's collectives with its matmuls. Needs inductor, and a group
    whose GPUs are on one node and have peer access, as with NVLink."""
    mixed_precision_param: Precision = "bfloat16"
    """What forward and backward compute in. Weights and optimizer state stay float32. `float16`
    turns on dynamic loss scaling."""
    mixed_precision_reduce: Precision = "float32"
    """What gradients are accumulated and summed over ranks in."""
    fsdp_reshard_after_forward: Literal["default", "never", "always", "auto"] = "auto"
    """Free gathered weights between forward and backward. `default` keeps only those that
    backward needs first. `never` gathers each block once in a step, and `auto` does so with as
    many blocks as are estimated to fit."""
    gradient_accumulation_sync_each_step: bool = False
    """Reduce gradients after every microbatch: less memory, more traffic."""
    enable_cpu_offload: bool = False
    """Keep weights, gradients and optimizer state in host memory."""
    ac_mode: Literal["none", "full", "selective", "auto"] = "auto"
    """Activation checkpointing: of nothing, of every block, or as `selective_ac_option` says.
    `auto` recomputes the least with which the step is estimated to fit."""
    selective_ac_option: Annotated[str, BeforeValidator(str)] = "op"
    """`op` keeps attention and every second matmul. N checkpoints every Nth block."""
    per_op_sac_force_recompute_mm_shapes_by_fqns: list[str] = Field(default=["moe.router.gate"])
    """With `op`, matmuls with the shape of these linear layers are always recomputed."""
    compile: bool = True
    """Compile each block and the loss."""
    compile_backend: str = "inductor"
    """A `torch.compile` backend."""
    enable_compiled_autograd: bool = False
    """Compile the whole backward pass. Stays off under FSDP2, where its gradients are wrong."""
    attention_backend: AttentionBackend = "auto"
    """A GPU's attention kernel: `flash`, `flash3` (FlashAttention 3), `cudnn` or `flex`. A mask
    that it cannot take goes to flash or flex. `auto` is `flash3` if that is installed and suits the
    card, and else PyTorch's choice."""
    enable_liger: bool = False
    """Use Liger's kernels for RMSNorm, the feed-forward gate and the loss. Needs a GPU and the
    `liger` extra."""
    enable_float8: bool = False
    """Multiply the blocks' dense matrices in float8. This changes the run slightly."""
    float8_recipe: Literal["tensorwise", "rowwise"] = "tensorwise"
    """One scale for each matrix, or one for each row, which outliers disturb less."""
    enable_float8_all_gather: bool = True
    """With `tensorwise`, FSDP2 gathers those matrices in float8."""
    kernel_check: bool = True
    """At the start, compare each fast kernel with its plain form on every rank's device. One that
    fails is replaced by that form, with a warning."""
    plain_kernels: list[Kernel] = Field(default=[])
    """Kernels that take their plain form in any case: `attention`, `inference_attention` (that of
    scoring and generation), `loss`, `norm`, `gate`, `grouped_matmul` or `float8_matmul`."""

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


class DatasetSettings(Group):
    data_dirs: list[PathText] = Field(default=["data/toy"], min_length=1)
    """One source each: a folder (searched recursively), a file or a glob."""
    dataset_weights: list[NonNegativeFloat] | None = None
    """Each source's share of the tokens, as `"0.7,0.3"` or a list. Unset, they follow the
    sources' sizes in tokens."""
    max_epochs: list[PositiveFloat] | None = None
    """The most epochs that the run takes of a source: one number, or one for each. That caps its
    share, and the other sources take up the rest."""
    eval_dirs: list[PathText] = Field(default=[])
    """Sources to validate on, each named after its folder."""
    text_column: str = "text"
    """The column or JSON key with the text or token ids. `a.b` reaches into nested records."""
    text_documents: Literal["file", "paragraph", "line"] = "file"
    """What makes a document in a `.txt` file. Paragraphs end at blank lines."""
    skip_bad_records: bool = False
    """Skip and count a record that cannot be read, where the job would stop."""
    keep_rejected_answers: bool | None = None
    """Whether to train on conversations that are marked as rejected, as by `"label": false`.
    Unset, they are left out, unless the job has begun with them."""
    max_record_mib: limits.MemoryLimit = 32
    """A larger record is a bad one. A long book has about 3 MiB."""
    restart_changed_sources: bool = False
    """If a source's files have changed at a resume, read it from its start, and do not refuse."""
    allow_tokenizer_mismatch: bool = False
    """Accept starting weights and token files that belong to another tokenizer than the job's."""
    bos_token: TokenId | None = None
    """The id put before each document. Unset, the tokenizer's; -1 for none."""
    eos_token: TokenId | None = None
    """The id put after each document. Unset, the tokenizer's; -1 for none."""
    drop_tokens: list[NonNegativeInt] = Field(default=[])
    """Ids to strip from a document's two ends, as `"0,2"` or a list. BOS and EOS always are."""
    num_lanes: limits.Sequences | None = None
    """The data is read as this many independent streams, and the job can run on any number of
    data-parallel ranks that divides it. Unset, the job's first global batch size."""
    cache_row_groups: bool = True
    """Keep small Parquet row groups decoded in memory. Does not change the samples."""
    num_data_workers: NonNegativeInt = 1
    """Processes per rank that read and tokenize; 0 for none. Does not change the samples."""

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        weights, sources = self.dataset_weights, len(self.data_dirs)
        if weights is not None and len(weights) != sources:
            raise ValueError(
                f"dataset_weights has {len(weights)} entries and data_dirs has {sources}. "
                "Give one weight for each source"
            )
        if weights is not None and not any(weights):
            raise ValueError("dataset_weights needs a weight above 0")
        if self.max_epochs is not None and len(self.max_epochs) not in (1, sources):
            raise ValueError(
                f"max_epochs has {len(self.max_epochs)} entries and data_dirs has {sources}. "
                "Give one number, or one for each source"
            )
        if math.isinf(sum(weights or [])):
            raise ValueError("the sum of dataset_weights overflows. Scale them down")
        return self


class DataSettings(Group):
    """Data"""

    dataset: DatasetSettings = DatasetSettings()
    """What to read, and how."""


class CheckpointSettings(Group):
    """Checkpoints"""

    enable_checkpoint: bool = True
    """Save every `checkpoint_interval` steps, and at the last step."""
    checkpoint_folder: FolderName = "checkpoints"
    """Their folder, in the job's."""
    checkpoint_interval: PositiveInt = 1000
    """Steps between checkpoints."""
    checkpoint_interval_seconds: PositiveFloat | None = 1800
    """Also save when this long has passed since the last save. Such a checkpoint goes once there is
    a newer one. `none` turns it off."""
    checkpoint_async: bool = True
    """Copy the state to host memory, and write it while training goes on."""
    checkpoint_keep_last: PositiveInt | None = None
    """Keep only this many of the newest checkpoints, and each stage's last. Unset, all stay."""
    checkpoint_keep_every: PositiveInt | None = None
    """But keep those whose step is a multiple of this."""
    forced_load_parts: list[LoadPart] = Field(default=["model"])
    """What to take from `forced_load_path`: `model`, and of a checkpoint also `optimizer`, `data`
    (the position in it) and `scheduler` (the step)."""
    model_weights_only: bool = True
    """At the end, also write the weights alone to `export/`, as a Hugging Face model."""
    export_dtype: Precision = "bfloat16"
    """The precision of that export."""

    @field_validator("forced_load_parts")
    @classmethod
    def _check_parts(cls, parts: list[LoadPart]) -> list[LoadPart]:
        if "model" not in parts:
            raise ValueError("should include 'model'")
        return parts


class GuardSettings(Group):
    """Bad steps and hangs"""

    max_nonfinite_steps: PositiveInt = 5
    """A step whose loss or gradient is not finite is skipped. This many in a row stop the job."""
    skip_grad_spike_factor: Annotated[float, Field(gt=1)] | None = None
    """Skip a step whose gradient norm is more than this many times the recent mean."""
    init_timeout_seconds: limits.Timeout = 300
    """How long a rank waits for the others at the start, and for a first step's microbatch."""
    train_timeout_seconds: limits.Timeout = 100
    """Later, a rank that finishes no microbatch for this long ends the job."""
    slow_timeout_seconds: limits.Timeout = 1800
    """The limit in place of those two for compiling, loading, saving and validating."""


class MonitorSettings(Group):
    """Monitoring"""

    log_freq: PositiveInt = 10
    """Steps between lines of metrics. The first and last step are logged too."""
    log_rank0_only: bool = True
    """When false, every rank writes its own loss, memory and data wait to `logs/`."""
    log_layer_norms: bool = False
    """Log the norms of each block's gradient, weights and update. A logged step holds a copy of
    the rank's weights."""
    enable_tensorboard: bool = False
    """Write the metrics for TensorBoard."""
    save_tb_folder: FolderName = "tb"
    """TensorBoard's folder, in the job's."""
    enable_wandb: bool = False
    """Send the metrics to Weights & Biases, as one run across restarts."""
    wandb_entity: str | None = None
    """The W&B team or user. Unset, `WANDB_ENTITY` or your default one."""
    wandb_project: str = "default-project"
    """The W&B project. The default gives way to `WANDB_PROJECT`."""
    wandb_mode: Literal["online", "offline", "disabled"] = "online"
    """`offline` keeps the run in the job folder, for `wandb sync`. The default gives way to
    `WANDB_MODE`."""
    enable_profiling: bool = False
    """Write a profiler trace of every `profile_freq`th step, for each rank."""
    profile_freq: PositiveInt = 10
    """Steps between traces, and between memory snapshots."""
    traces_folder: FolderName = "traces"
    """The traces' folder, in the job's."""
    enable_memory_snapshot: bool = False
    """Write the GPU allocator's history every `profile_freq` steps, and on running out."""
    memory_snapshot_folder: FolderName = "snapshots"
    """The snapshots' folder, in the job's."""
    mup_log_coord_check: bool = False
    """Log the mean sizes of activations, with or without muP. A logged step runs forward again."""

    def wandb_choice(self, name: Literal["wandb_mode", "wandb_project"]) -> Any:
        """The setting if it is not the default, or else W&B's variable of that name, or None.

        A stored config has every setting, so it does not show whether a default was written.
        """
        if (value := getattr(self, name)) != MonitorSettings.model_fields[name].default:
            return value
        return os.environ.get(name.upper()) or None


class StepSettings(ParallelSettings, LossSettings, TrainingSettings):
    """How a step is computed. A `RunSpec` has these with nothing left to decide."""

    ac_level: int = 0
    """What `ac_mode = "auto"` has come to. Each level checkpoints one more block selectively, and
    once all are, one more fully."""
    gathered_units: int = 0
    """What `fsdp_reshard_after_forward = "auto"` has come to: how many of the last blocks stay
    gathered. The embedding counts as the one before the first."""


# Pydantic orders fields from the last base to the first.
class Config(
    ClusterSettings,
    MonitorSettings,
    GuardSettings,
    CheckpointSettings,
    TuningSettings,
    DataSettings,
    MemorySettings,
    ParallelSettings,
    OptimizerSettings,
    ObjectiveSettings,
    LossSettings,
    ValidationSettings,
    StageSettings,
    TrainingSettings,
    ModelSettings,
    JobSettings,
    BaseSettings,
):
    """All settings of a job. Arguments beat `MAESTER_*` variables, which beat `.env`."""

    model_config = SettingsConfigDict(
        frozen=True,
        extra="forbid",
        protected_namespaces=(),
        env_prefix="MAESTER_",
        env_nested_delimiter="__",
        env_file=".env",
        env_file_encoding="utf-8-sig",
        dotenv_filtering="match_prefix",
        enable_decoding=False,
    )

    @property
    def masks_documents(self) -> bool:
        return self.document_masking or self.sft is not None
