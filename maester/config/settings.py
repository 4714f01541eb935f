"""Every setting, in small groups. `Config` has all of them, and a component takes its own group.

The docstring of a group that `Config` inherits is the title of its section in docs/settings.md. The
larger groups have their own modules, and can be imported from here too.
"""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import (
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
from maester.config.data import DatasetSettings, DataSettings
from maester.config.evaluation import EvaluationSettings
from maester.config.fields import FolderName, Fraction, Group, PathOrBucket, PathText, Precision
from maester.config.optimizers import OptimizerGroup, OptimizerSettings, with_peak_lr
from maester.config.parallel import AttentionBackend, Kernel, ParallelSettings, PipelineSchedule
from maester.config.tuning import TuningSettings

__all__ = [
    "IGNORED",
    "INPUT_FEATURES",
    "SIDE_IDS",
    "AttentionBackend",
    "CheckpointSettings",
    "Config",
    "DataSettings",
    "DatasetSettings",
    "DeviceType",
    "GuardSettings",
    "JobSettings",
    "Kernel",
    "LoadPart",
    "LossSettings",
    "MemorySettings",
    "ModelSettings",
    "MonitorSettings",
    "ObjectiveSettings",
    "OptimizerGroup",
    "OptimizerSettings",
    "ParallelSettings",
    "PipelineSchedule",
    "Stage",
    "StageSettings",
    "StepSettings",
    "TrainingSettings",
    "ValidationSettings",
    "with_peak_lr",
]

IGNORED = -100
"""A position with this label is not trained on."""
INPUT_FEATURES = "input_features"
"""This names a batch's speech features, of shape (sequences, frames, width)."""
SIDE_IDS = "side_ids"
"""This names an array in a batch of pairs. The tokens of a sequence's pair n have 2n on the chosen
side and 2n + 1 on the rejected one. Padding has -1."""

DeviceType = Literal["auto", "cpu", "cuda", "xpu", "mps", "tpu", "xla"]
LoadPart = Literal["model", "optimizer", "scheduler", "data"]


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
    the accelerator that PyTorch finds, except Apple's `mps`."""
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
    """The kind of norm. `compiled_rmsnorm`, `rmsnorm` and Liger's `fused_rmsnorm` differ only in
    speed. `layernorm` has no bias and `np_layernorm` no parameters; neither can be exported to
    transformers."""
    tokenizer_name: PathText = "google/gemma-3-1b-pt"
    """A hub name, a folder, a `tokenizer.json` or a SentencePiece `.model`."""
    forced_load_path: PathOrBucket | None = None
    """Starting weights: a checkpoint, a job folder, a Hugging Face folder or a hub name. A folder
    may be under `s3://` or `gs://`. They also supply the architecture and tokenizer, unless those
    are set. A job that has checkpoints resumes from its own."""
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
    train_num_tokens: limits.Tokens | None = None
    """The run's length in tokens, such as `2e12`, `"2T"` or `"300B"`, in place of
    `train_num_steps`. The job ends with the step that reaches it."""
    num_epochs: limits.Epochs | None = None
    """The run's length in passes over all the sources' tokens, in place of `train_num_steps`."""
    seq_len: limits.SequenceLength = 8192
    """Tokens in a sequence."""
    document_masking: bool = False
    """Attention and positions restart at each document. Always on with `[sft]`."""
    train_batch_size: limits.Sequences | Literal["auto"] = "auto"
    """Sequences in a data-parallel rank's microbatch. `auto` takes the fastest number that is
    estimated to fit. The default is 2 instead if `global_batch_size` is unset or
    `gradient_accumulation_steps` is set."""
    gradient_accumulation_steps: limits.Sequences = 1
    """Microbatches per step."""
    global_batch_size: limits.Sequences | None = None
    """Sequences per step. The accumulation follows from it, so the run is the same on any number of
    GPUs."""
    max_grad_norm: NonNegativeFloat = 2.0
    """Gradients are clipped to this global norm. 0 turns clipping off."""
    qk_clip_threshold: PositiveFloat | None = None
    """QK-clip, which keeps Muon stable: after each update, a head whose largest attention logit was
    above this is scaled down to it. 100 is usual."""
    gc_freq: PositiveInt = 4
    """Python's garbage is collected every N steps, so that all ranks pause together."""

    @property
    def microbatch_size(self) -> int:
        """Returns `train_batch_size`, or 1 while that is still "auto"."""
        return 1 if self.train_batch_size == "auto" else self.train_batch_size

    @property
    def global_batch(self) -> int:
        """Returns `global_batch_size`, which must have been decided."""
        assert self.global_batch_size
        return self.global_batch_size

    @model_validator(mode="wrap")
    @classmethod
    def _default_microbatch(cls, given: Any, build: Any) -> Any:
        """Defaults `train_batch_size` to 2, not "auto", where it decides the global batch."""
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
    """Holds one of the `[[stages]]`. Its entries besides `from_*` are the settings it changes."""

    model_config = ConfigDict(extra="allow")

    from_step: Annotated[int, Field(gt=0, le=2**63 - 1)] | None = None
    from_tokens: limits.Tokens | None = None

    @property
    def start(self) -> tuple[str, int]:
        """Returns the name and the value of the entry that says when the stage begins."""
        if self.from_step:
            return "from_step", self.from_step
        return "from_tokens", self.from_tokens or 0

    @property
    def settings(self) -> dict[str, Any]:
        """Returns what the stage sets, with a quoted name like "dataset.data_dirs" put in its
        table. Dotted names within `optimizer_groups` stay as they are."""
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
    """Changes of settings during the run. Each `[[stages]]` table has `from_step` or `from_tokens`,
    and any settings that may change at a resume. Those hold until a later stage sets them."""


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
    """Global batches to validate on, of each source. Unset, the whole source, up to 16.8 million
    tokens."""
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
    """Tokens in a chunk of `enable_cut_cross_entropy`. Unset, it follows from the vocabulary and
    the device."""


class ObjectiveSettings(Group):
    """Objective"""

    objective: str = "next_token"
    """What is minimized: `next_token` for the labels' cross-entropy, `dpo` for preferences between
    pairs of answers, or an objective from `plugins`."""
    objective_cfg: dict[str, Any] = Field(default_factory=dict)
    """The objective's arguments. `dpo` takes `beta`, `length_normalized` and `sft_weight`."""


class CheckpointSettings(Group):
    """Checkpoints"""

    enable_checkpoint: bool = True
    """Save every `checkpoint_interval` steps, and at the last step."""
    checkpoint_folder: FolderName = "checkpoints"
    """The checkpoints' folder, within the job's folder."""
    checkpoint_interval: PositiveInt = 1000
    """Steps between checkpoints."""
    checkpoint_interval_seconds: PositiveFloat | None = 1800
    """Also save when this long has passed since the last save. Such a checkpoint is removed once
    there is a newer one. `none` turns it off."""
    checkpoint_async: bool = True
    """Copy the state to host memory, and write it while training goes on."""
    checkpoint_keep_last: PositiveInt | None = None
    """Keep only this many of the newest checkpoints, and each stage's last. Unset, all stay."""
    checkpoint_keep_every: PositiveInt | None = None
    """With `checkpoint_keep_last`, also keep the checkpoints whose step is a multiple of this."""
    checkpoint_mirror: PathOrBucket | None = None
    """A folder, or a URL under `s3://` or `gs://`. The job copies its checkpoints and records to
    `<mirror>/<job_name>` in the background, and resumes from there if its own folder is gone."""
    forced_load_parts: list[LoadPart] = Field(default=["model"])
    """What to take from `forced_load_path`: `model`, and of a checkpoint also `optimizer`, `data`
    (the position in it) and `scheduler` (the step)."""
    model_weights_only: bool = True
    """At the end, also write the weights alone to `export/`, as a Hugging Face model."""
    export_dtype: Precision = "bfloat16"
    """The dtype of the weights in `export/`."""

    @field_validator("forced_load_parts")
    @classmethod
    def _check_parts(cls, parts: list[LoadPart]) -> list[LoadPart]:
        if "model" not in parts:
            raise ValueError("should include 'model'")
        return parts


class GuardSettings(Group):
    """Bad steps, bad nodes and hangs"""

    max_nonfinite_steps: PositiveInt = 5
    """A step whose loss or gradient is not finite is skipped. This many in a row stop the job."""
    skip_grad_spike_factor: Annotated[float, Field(gt=1)] | None = None
    """Skip a step whose gradient norm is more than this many times the recent mean."""
    corruption_check_interval: PositiveInt | None = 200
    """At the first logged step after this many, and before each save, every device repeats a known
    computation and replicas compare their weights. `none` turns off those checks and the replay of
    bad steps."""
    slow_node_ratio: Annotated[float, Field(gt=1)] | None = 1.3
    """A node is slow if a rank computes this many times as long as its peers, beyond what more work
    explains. `none` takes no node for slow."""
    slow_node_seconds: NonNegativeFloat = 600
    """A node must stay slow this long, and for 5 lines of metrics, before the job acts on it."""
    init_timeout_seconds: limits.Timeout = 300
    """How long a rank waits for the others at the start, and for a first step's microbatch."""
    train_timeout_seconds: limits.Timeout = 100
    """After the first step, a rank that finishes no microbatch for this long ends the job."""
    slow_timeout_seconds: limits.Timeout = 1800
    """How long compiling, loading, saving or validating may make no progress before the job
    ends."""
    notify_command: str | None = None
    """A shell command that gets each event, such as a failure or a spike, as JSON on its standard
    input."""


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
    """TensorBoard's folder, within the job's folder."""
    enable_wandb: bool = False
    """Send the metrics to Weights & Biases, as one run across restarts."""
    wandb_entity: str | None = None
    """The W&B team or user. Unset, `WANDB_ENTITY` or your default one."""
    wandb_project: str = "default-project"
    """The W&B project. `WANDB_PROJECT` overrides the default."""
    wandb_mode: Literal["online", "offline", "disabled"] = "online"
    """`online`, `disabled`, or `offline` to keep the W&B run in the job folder for `wandb sync`.
    `WANDB_MODE` overrides the default."""
    enable_profiling: bool = False
    """Write a profiler trace of every `profile_freq`th step, for each rank."""
    profile_freq: PositiveInt = 10
    """Steps between traces, and between memory snapshots."""
    traces_folder: FolderName = "traces"
    """The profiler traces' folder, within the job's folder."""
    enable_memory_snapshot: bool = False
    """Write the GPU allocator's history every `profile_freq` steps, and when memory runs out."""
    memory_snapshot_folder: FolderName = "snapshots"
    """The memory snapshots' folder, within the job's folder."""
    mup_log_coord_check: bool = False
    """Log the mean sizes of activations, with or without muP. A logged step runs forward again."""

    def wandb_choice(self, name: Literal["wandb_mode", "wandb_project"]) -> Any:
        """Returns the setting if it is not the default, and else W&B's variable for it, or None.

        A stored config has every setting, so it does not show whether a default was written.
        """
        if (value := getattr(self, name)) != MonitorSettings.model_fields[name].default:
            return value
        return os.environ.get(name.upper()) or None


class StepSettings(ParallelSettings, LossSettings, TrainingSettings):
    """Says how a step is computed. A `RunSpec` has these settings with nothing left to decide."""

    ac_level: int = 0
    """`ac_mode = "auto"` resolves to this. Each level checkpoints one more block selectively, and
    once all are, one more fully."""
    gathered_units: int = 0
    """`fsdp_reshard_after_forward = "auto"` resolves to this: how many of the last blocks stay
    gathered. The embedding counts as a block before the first."""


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
    """Holds all settings of a job. Arguments beat `MAESTER_*` variables, which beat `.env`."""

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
