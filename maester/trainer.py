"""The training step, and the loop around it."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from maester.checkpoint.saver import Saver
from maester.checkpoint.state import (
    State,
    load_weights,
    load_weights_and_optimizers,
    training_tensors,
)
from maester.data.state import save_position
from maester.data.stream import Batch, BatchStream, Position
from maester.guards.steps import StepGuard
from maester.guards.stopping import StopRequests
from maester.guards.watchdog import Watchdog, longest_wait
from maester.hardware.device import to_device
from maester.job import JobFolder
from maester.kernels.loss import IGNORED
from maester.models.decoder import build_on_meta
from maester.models.initialization import initial_weights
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
from maester.parallel.tensor import align_gradients
from maester.parallel.world import World
from maester.prepare.plan import Plan
from maester.seeds import derive_seed


class Trainer:
    """A rank's part of the model and the optimizers, and how far they have come."""

    def __init__(self, plan: Plan, world: World):
        self.plan, self.world, self.config = plan, world, plan.config
        self.mesh = Mesh.build(plan.degrees, world.device)
        self.mesh.set_timeout(longest_wait(self.config) + 10)  # The watchdog says more.
        self.model = build_on_meta(plan.architecture, self.config.document_masking)
        parallelize(self.model, self.mesh, self.config)
        materialize(self.model, self.mesh, self.config)
        self.loss = parallel_loss(self.model, self.mesh, self.config, self.config)
        self.parameters = dict(self.model.named_parameters())
        self.optimizers = Optimizers(self.parameters, self.config, self.config.train_num_steps)
        scaled = self.config.mixed_precision_param == "float16"
        self.loss_scale = LossScale(world.device) if scaled else None
        self.guard = StepGuard(self.config, world.device)
        self.step, self.tokens, self.position = 0, 0, plan.position
        self.on_microbatch: Callable[[], None] = lambda: None

    def load(self) -> None:
        """Take the job's checkpoint, else the starting weights, else fresh ones."""
        start, device = self.plan.start, self.world.device
        if state := start.state_for("scheduler"):
            self.step, self.tokens = state.step, state.tokens
        if start.checkpoint and (state := start.state_for("optimizer")):
            load_weights_and_optimizers(start.checkpoint, self.world, state, self.optimizers)
            self.guard = StepGuard(self.config, device, state.step_guard)
            self.loss_scale = LossScale(device, state.loss_scale) if self.loss_scale else None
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
        own_loss = self.accumulate_gradients(batch)
        loss = own_loss.clone()
        dist.all_reduce(loss)

        scale = self.loss_scale.value.clone() if self.loss_scale else None
        norm = unscale_and_clip(list(self.parameters.values()), scale, self.config.max_grad_norm)
        self.optimizers.step(skip=self.guard.judge(self.step, loss, norm, scale))
        if self.loss_scale:
            self.loss_scale.update(loss, norm)

        self.tokens += self.plan.global_batch_size * self.config.seq_len
        self.position = batch.after
        return StepResult(loss, own_loss, norm, rates, scale)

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
            self.on_microbatch()
        align_gradients(self.parameters.values())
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

    def snapshot(self) -> tuple[State, dict[str, Tensor]]:
        """All that a checkpoint holds. The tensors are the live ones."""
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
            optimizer_values=self.optimizers.values(),
            loss_scale=self.loss_scale.state() if self.loss_scale else None,
            step_guard=self.guard.state(),
        )
        return state, training_tensors(self.optimizers)


def train(
    trainer: Trainer,
    batches: Iterator[Batch],
    saver: Saver,
    monitor: Monitor,
    watchdog: Watchdog,
    requests: StopRequests,
) -> int:
    """Train until the last step, too many bad ones, or a request to stop, which is returned."""
    config, world, guard, first = trainer.config, trainer.world, trainer.guard, trainer.step + 1
    profiler = Profiler(config, JobFolder.of(config), world, slow=watchdog.patient)
    trainer.on_microbatch = watchdog.beat
    (request,) = world.highest(requests.pending())
    watchdog.allow("init_timeout_seconds")

    with _without_automatic_collection():
        while trainer.step < config.train_num_steps and not (request or guard.failed_steps):
            step, asked = trainer.step + 1, time.perf_counter()
            batch = next(batches)
            waited = time.perf_counter() - asked
            with profiler.watching(step):
                result = trainer.train_step(batch)

            # Between the hosts alone, so nobody waits for a device.
            request, saves, save_failed = world.highest(
                requests.pending(), saver.is_due(step), saver.has_failed
            )
            logs = monitor.count(step, waited)
            if logs or saves:
                guard.catch_up(monitor.console.warn)
            if logs:
                monitor.log(step, trainer.tokens, result, guard.skipped)
            if save_failed or (saves and not guard.failed_steps):
                with watchdog.patient():
                    saver.wait()
                    saver.start(*trainer.snapshot())

            if step == first:
                gc.collect()
                gc.freeze()  # What compiling left is there to stay, and slow to look through.
                watchdog.allow("train_timeout_seconds")
            elif step % config.gc_freq == 0:
                gc.collect()
    watchdog.allow("slow_timeout_seconds")
    return int(request)


@contextmanager
def _without_automatic_collection() -> Iterator[None]:
    """Left to itself, each rank collects garbage at another time, and all wait for each."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
