"""The training step, and the loop around it."""

import gc
import math
import shutil
import time
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from maester.checkpoint.hf_export import export_checkpoint
from maester.checkpoint.store import State, load_checkpoint, load_weights, save_checkpoint
from maester.config.loading import save_config
from maester.data.state import save_position
from maester.data.stream import Batch, BatchStream, Position
from maester.files import writing
from maester.hardware.device import device_name, to_device
from maester.job import JobFolder
from maester.kernels.loss import IGNORED
from maester.models.decoder import build_on_meta
from maester.models.initialization import initial_weights
from maester.monitor.console import Console
from maester.monitor.metrics import Monitor, StepResult
from maester.monitor.profiling import Profiler
from maester.optimizers.groups import Optimizers
from maester.parallel.assemble import materialize, parallel_loss, parallelize
from maester.parallel.context import own_tokens
from maester.parallel.fsdp import set_gradient_sync
from maester.parallel.gradients import LossScale, unscale_and_clip
from maester.parallel.mesh import Mesh
from maester.parallel.recompute import backward
from maester.parallel.shards import fill
from maester.parallel.world import World
from maester.prepare.plan import Plan
from maester.seeds import derive_seed


class Trainer:
    """A rank's part of the model and the optimizers, and how far they have come."""

    def __init__(self, plan: Plan, world: World):
        self.plan, self.world, self.config = plan, world, plan.config
        self.mesh = Mesh.build(plan.degrees, world.device)
        self.mesh.set_timeout(self.config.init_timeout_seconds)
        self.model = build_on_meta(plan.architecture, self.config.document_masking)
        parallelize(self.model, self.mesh, self.config)
        materialize(self.model, self.mesh, self.config)
        self.loss = parallel_loss(self.model, self.mesh, self.config, self.config)
        self.parameters = dict(self.model.named_parameters())
        self.optimizers = Optimizers(self.parameters, self.config, self.config.train_num_steps)
        scaled = self.config.mixed_precision_param == "float16"
        self.loss_scale = LossScale(world.device) if scaled else None
        self.step, self.tokens, self.position = 0, 0, plan.position

    def load(self) -> None:
        """Take the job's checkpoint, else the starting weights, else fresh ones."""
        start = self.plan.start
        if start.resumes and start.checkpoint and start.state:
            load_checkpoint(start.checkpoint, self.world, start.state, self.optimizers)
            self.step, self.tokens = start.state.step, start.state.tokens
            if self.loss_scale:
                self.loss_scale = LossScale(self.world.device, start.state.loss_scale)
        elif start.checkpoint:
            load_weights(start.checkpoint, self.world, self.parameters)
        elif start.hf_weights:
            with self.world.agreeing():
                fill(self.model, start.hf_weights.read)
        else:
            fill(self.model, partial(initial_weights, self.plan.architecture, self.config.seed))

    def train_step(self, batch: Batch) -> StepResult:
        self.step += 1
        # So that no random state needs saving.
        torch.manual_seed(derive_seed(self.config.seed, "step", self.step))
        rates = self.optimizers.schedule(self.step)
        loss = self.accumulate_gradients(batch)

        scale = self.loss_scale.value.clone() if self.loss_scale else None
        norm = unscale_and_clip(list(self.parameters.values()), scale, self.config.max_grad_norm)
        if self.loss_scale:
            overflowed = (~norm.isfinite()).float()
            self.optimizers.step(skip=overflowed)
            self.loss_scale.update(overflowed)
        else:
            self.optimizers.step()

        self.tokens += self.plan.global_batch_size * self.config.seq_len
        self.position = batch.after
        return StepResult(loss, norm, rates, scale)

    def accumulate_gradients(self, batch: Batch) -> Tensor:
        """Forward and backward over the microbatches. Returns this rank's share of the loss.

        Every token's loss is divided by the number of labels in the whole global batch. Then all
        that follows is a sum, and it cannot matter how the batch is split.
        """
        arrays = (batch.input_ids, batch.position_ids, batch.labels)
        own = (own_tokens(torch.from_numpy(array), self.mesh.context) for array in arrays)
        input_ids, position_ids, labels = (to_device(each, self.world.device) for each in own)
        count = (labels != IGNORED).sum()
        dist.all_reduce(count)
        scale = self.loss_scale.value if self.loss_scale else 1.0
        factor = scale / (count // self.mesh.degrees.tensor).clamp(min=1)

        total, size = torch.zeros_like(factor), self.config.train_batch_size
        for start in range(0, len(labels), size):
            rows, is_last = slice(start, start + size), start + size == len(labels)
            set_gradient_sync(
                self.model, is_last or self.config.gradient_accumulation_sync_each_step
            )
            head = partial(self.loss, labels=labels[rows], factor=factor)
            loss = self.model(input_ids[rows], position_ids[rows], head)
            backward(loss, self.config)
            total += loss.detach()
        return total / scale

    def batches(self) -> BatchStream:
        return BatchStream(
            self.plan.corpus,
            self.config.dataset,
            self.position,
            self.plan.global_batch_size,
            self.config.document_masking,
            self.mesh.data_rank,
            self.mesh.degrees.data,
        )

    def save(self, folder: Path) -> None:
        corpus = self.plan.corpus
        state = State(
            step=self.step,
            tokens=self.tokens,
            architecture=self.plan.architecture,
            seq_len=self.config.seq_len,
            tokenizer_name=self.config.tokenizer_name,
            bos_token=corpus.tokenizer.bos,
            eos_token=corpus.tokenizer.eos,
            data=save_position(corpus, Position.merged(self.world.gather(self.position))),
            optimizer_classes=self.optimizers.classes(),
            optimizer_counters=self.optimizers.counters(),
            loss_scale=self.loss_scale.state() if self.loss_scale else None,
        )
        save_checkpoint(folder, self.world, state, corpus.tokenizer, self.optimizers)


def train(plan: Plan, world: World) -> None:
    """Bring the job to its last step."""
    config, job = plan.config, JobFolder.of(plan.config)
    world.from_rank0(partial(_open_folder, plan, job))
    logs = world.rank == 0 or not config.log_rank0_only
    with closing(Console(job.log(world.rank) if logs else None, world.rank == 0)) as console:
        _introduce(plan, world, console)
        trainer = Trainer(plan, world)
        with closing(trainer.batches()) as batches:  # Its workers start while the weights load.
            trainer.load()
            _loop(trainer, batches, job, console)
        _finish(trainer, job, console)


def _loop(trainer: Trainer, batches: BatchStream, job: JobFolder, console: Console) -> None:
    config, world, first = trainer.config, trainer.world, trainer.step + 1
    monitor = Monitor(
        config, trainer.plan.architecture, world, console, trainer.step, trainer.tokens
    )
    profiler = Profiler(config, job, world)
    with ExitStack() as cleanup:
        cleanup.push(lambda error, *_: monitor.close(failed=error is not None))
        # Left to itself, each rank collects at another time, and all wait for each.
        gc.disable()
        cleanup.callback(gc.enable)
        world.barrier()
        for step in range(first, config.train_num_steps + 1):
            asked = time.perf_counter()
            batch = next(batches)
            waited = time.perf_counter() - asked
            with profiler.watching(step):
                result = trainer.train_step(batch)
            monitor.record(step, trainer.tokens, result, waited)

            if config.enable_checkpoint and step % config.checkpoint_interval == 0:
                _save(trainer, job.checkpoint(step), console)
            if step == first:
                trainer.mesh.set_timeout(config.train_timeout_seconds)
                gc.collect()
                gc.freeze()  # What compiling left is there to stay, and slow to look through.
            elif step % config.gc_freq == 0:
                gc.collect()


def _finish(trainer: Trainer, job: JobFolder, console: Console) -> None:
    """The last checkpoint and the export. A restart makes up for whichever is missing."""
    config, world, last = trainer.config, trainer.world, job.checkpoint(trainer.step)
    saved, exported = world.from_rank0(lambda: (last.exists(), job.exported()))
    exports = config.model_weights_only and exported != (trainer.step, config.export_dtype)
    temporary = exports and not (saved or config.enable_checkpoint)
    if temporary or (config.enable_checkpoint and not saved):
        _save(trainer, last, console)
    if exports and world.rank == 0:  # The others are done.
        export_checkpoint(last, job.export, config.export_dtype, replace=True)
        console.say(f"Exported step {trainer.step} to {job.export}")
        if temporary:
            shutil.rmtree(last)


def _save(trainer: Trainer, folder: Path, console: Console) -> None:
    began = time.perf_counter()
    trainer.save(folder)
    console.say(f"Saved {folder} in {time.perf_counter() - began:.1f} s")


def _open_folder(plan: Plan, job: JobFolder) -> None:
    with writing(job.root):
        job.root.mkdir(parents=True, exist_ok=True)
        save_config(plan.config, job.root)


def _introduce(plan: Plan, world: World, console: Console) -> None:
    config, start = plan.config, plan.start
    for warning in plan.warnings:
        console.warn(warning)
    count = sum(math.prod(p.shape) for p in build_on_meta(plan.architecture).parameters())
    console.say(f"{config.model_name} {config.flavor}: {count:,} parameters")
    console.say(f"{world.size} x {device_name(world.device)} as {plan.degrees}")
    console.say(
        f"A step is {plan.global_batch_size} sequences of {config.seq_len} tokens, in "
        f"{config.gradient_accumulation_steps} x {config.train_batch_size} a rank"
    )
    if start.resumes:
        console.say(f"Resuming from {start.checkpoint}")
    elif start.name:
        console.say(f"Starting from the weights of {start.name}")
