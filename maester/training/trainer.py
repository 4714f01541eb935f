"""A rank's part of the model and the optimizers, and the training step."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from maester.training.loading import load_buffers, load_frozen, load_states, load_weights
from maester.checkpoint.state import State, load_weights_and_optimizers, training_tensors
from maester.resolve.teacher import about_the_teacher
from maester.config.settings import IGNORED
from maester.data.dataset import Batch, Batches, Position, own_samples
from maester.distributed.world import World
from maester.evaluation.validation import Validator
from maester.hardware.abilities import abilities_of
from maester.hardware.device import end_graph
from maester.models.layers.base import parameter_specs
from maester.monitor.coordinates import coordinate_sizes
from maester.monitor.breakdowns import LayerNorms, SourceLosses
from maester.monitor.metrics import StepResult
from maester.monitor.sinks import Metrics
from maester.objectives.registry import auxiliary_objectives, main_objective, state_of
from maester.optimizers.groups import Optimizers, merged_values
from maester.distributed.collectives import reduce_over_world
from maester.parallel.communicators import communicators_of
from maester.training.guards.collective_check import connect
from maester.parallel.context import shard_batch
from maester.parallel.gradients import LossScale, gradient_norm, unscale_and_clip
from maester.distributed.mesh import Mesh
from maester.parallel.microbatches import run_in_turn
from maester.parallel.model import Microbatch, ParallelModel
from maester.parallel.parallelize import build_model, build_teacher
from maester.parallel.pipeline.runner import PipelineRunner
from maester.parallel.tensor import align_gradients
from maester.seeds import derive_seed, odd_numbers
from maester.training.guards.steps import StepGuard
from maester.training.guards.watchdog import longest_wait
from maester.resolve.spec import RunSpec


class Trainer:
    def __init__(self, spec: RunSpec, world: World):
        self.spec, self.world, self.settings, device = spec, world, spec.step, world.device
        self.mesh = Mesh.build(spec.dims, device, spec.step.enable_cpu_offload)
        self.mesh.set_timeout(longest_wait(spec.guards) + 10)  # The watchdog says more.
        self.plain_model = plain = spec.model.build()
        """All of it, on the meta device."""
        groups = spec.optimizers.optimizer_groups
        teacher = spec.teacher.model.build() if spec.teacher else None
        connect(communicators_of(spec.dims, spec.step, plain, groups, teacher), self.mesh, world)
        self.model = build_model(spec.model, self.mesh, spec.step)
        self.parallel_model = ParallelModel(self.model, self.mesh, spec.step)
        self.teacher = (
            build_teacher(spec.teacher.model, self.mesh, spec.step) if spec.teacher else None
        )
        self.objectives = main_objective(spec.objective, spec.config.distillation, self.teacher)
        self.objectives |= auxiliary_objectives(self.model, self.mesh, spec.step)
        self.validator = Validator(self.model, self.mesh, spec.step, spec.held_out)
        self.parameters = dict(self.model.named_parameters())
        self.optimizers = Optimizers(
            dict(plain.named_parameters()),
            spec.optimizers,
            spec.step.train_num_steps,
            parameter_specs(plain),
            held=self.parameters,
            rewarm=spec.rewarm,
        )
        self.run_microbatches = (
            PipelineRunner(self.parallel_model, plain, spec.step)
            if spec.dims.pipeline > 1
            else partial(run_in_turn, self.parallel_model, spec.step)
        )
        self._has_rehearsed = False
        is_scaled = spec.step.mixed_precision_param == "float16"
        self.loss_scale = LossScale(device) if is_scaled else None
        self.guard = StepGuard(spec.guards, device)
        self.step, self.tokens, self.position = 0, 0, spec.position
        self.on_microbatch: Callable[[], None] = lambda: None
        self.after_backward: Callable[[], None] = lambda: None

    def load(self) -> None:
        """Take the job's checkpoint, else the starting weights, else fresh ones."""
        start, device = self.spec.start, self.world.device
        if state := start.state_for("scheduler"):
            self.step, self.tokens = state.step, state.tokens
        if start.checkpoint and (state := start.state_for("optimizer")):
            load_weights_and_optimizers(start.checkpoint, self.world, state, self.optimizers)
            load_buffers(start, self.model, self.world)
            self.guard = StepGuard(self.spec.guards, device, state.step_guard)
            self.loss_scale = LossScale(device, state.loss_scale) if self.loss_scale else None
        else:
            load_weights(start, self.model, self.world, self.spec.seed)
        load_states(start, self.objectives)
        if self.teacher and (teacher := self.spec.teacher):
            with about_the_teacher():
                load_frozen(teacher.start, self.teacher, self.world)

    def train_step(self, batch: Batch, is_logged: bool = False) -> StepResult:
        self.step += 1
        # So that no random state needs saving.
        torch.manual_seed(derive_seed(self.spec.seed, "step", self.step))
        learning_rates = self.optimizers.schedule(self.step)
        is_logged |= abilities_of(self.world.device).is_lazy  # There all steps share one graph.
        by_source = SourceLosses(self.spec.data.sources, batch, self.mesh) if is_logged else None
        own_loss = self.accumulate_gradients(batch, by_source)
        self.after_backward()
        loss = own_loss.clone()
        reduce_over_world(loss)

        scale = self.loss_scale.value.clone() if self.loss_scale else None
        has_norms = is_logged and self.spec.monitor.log_layer_norms
        by_layer = LayerNorms(self.parameters, scale, self.mesh) if has_norms else None
        trained, most = self.optimizers.trained, self.settings.max_grad_norm
        norm = unscale_and_clip(trained, self.gradient_norm(), scale, most)
        skip = self.guard.judge(self.step, loss, norm, scale)
        end_graph(self.world.device)  # An optimizer may read `skip`.
        self.optimizers.step(skip)
        if by_layer:
            by_layer.after_update()
        for objective in self.objectives.values():
            objective.end_step(skip)
        if self.loss_scale:
            self.loss_scale.update(loss, norm)

        end_graph(self.world.device)
        self.tokens += self.settings.global_batch * self.settings.seq_len
        self.position = batch.after
        details = [each for each in (by_source, by_layer) if each]
        return StepResult(loss, own_loss, norm, learning_rates, scale, details)

    def accumulate_gradients(self, batch: Batch, by_source: SourceLosses | None = None) -> Tensor:
        """Forward and backward over the microbatches. Returns this rank's share of the loss.

        Every token's loss is divided by the number of labels in the whole global batch. Then all
        that follows is a sum, and it cannot matter how the batch is split.
        """
        noise = {"noise": self.noise(batch)} if self.model.noise.is_needed else {}
        arrays = shard_batch({**batch.arrays, **noise}, self.mesh)
        count = (arrays["labels"] != IGNORED).sum()
        reduce_over_world(count)
        scale = self.loss_scale.value if self.loss_scale else 1.0
        factor = scale / (count // (self.mesh.dims.tensor * self.mesh.dims.pipeline)).clamp(min=1)

        objectives, size = self.objectives.values(), self.settings.microbatch_size
        starts, microbatches = batch.document_starts, len(batch["labels"]) // size

        def microbatch_at(number: int) -> Microbatch:
            rows = slice(number * size, (number + 1) * size)
            most_labels = int((batch["labels"][rows] != IGNORED).sum())
            own = {name: array[rows] for name, array in arrays.items()}
            tally = by_source.tally(rows, factor) if by_source else None
            return Microbatch(own, factor, scale, most_labels, starts[rows], tally=tally)

        def losses(microbatch: Microbatch) -> list[Tensor]:
            return [each.loss(self.parallel_model, microbatch) for each in objectives]

        if isinstance(self.run_microbatches, PipelineRunner) and not self._has_rehearsed:
            self.run_microbatches.rehearse(microbatches, microbatch_at(0), losses)
            self._has_rehearsed = True
        for objective in objectives:  # This also forgets what they counted in a rehearsal.
            objective.begin_step(arrays)
        total = self.run_microbatches(microbatches, microbatch_at, losses, self.on_microbatch)
        align_gradients(self.optimizers.trained)
        self.parallel_model.links.sum_tied_gradients()
        return total / scale

    def gradient_norm(self) -> Tensor:
        copies = {*self.parallel_model.links.tied_copies.values()}
        return gradient_norm((x for x in self.optimizers.trained if x not in copies), self.mesh)

    def noise(self, batch: Batch) -> NDArray[np.int32]:
        """Dropout's random numbers, which follow from each token's place in the whole run."""
        size, length = self.settings.global_batch, self.settings.seq_len
        ranks = self.mesh.data_rank, self.mesh.dims.data
        samples = np.array(own_samples(batch.after.samples - size, size, *ranks))
        places = samples[:, None] * length + np.arange(length)
        return odd_numbers(places, derive_seed(self.spec.seed, "dropout"))

    def batches(self) -> Batches:
        ranks = self.mesh.data_rank, self.mesh.dims.data
        return self.spec.data.batches(self.position, self.settings.global_batch, *ranks)

    def counts(self) -> Metrics:
        """What the job has used and skipped so far, and the objectives' metrics."""
        copies = self.world.size // self.mesh.dims.data
        metrics: Metrics = {"skipped_steps": self.guard.skipped} | self.spec.data.metrics(
            self.position, lambda own: (np.array(self.world.all_reduce_sum(own)) / copies).tolist()
        )
        for objective in self.objectives.values():
            metrics |= objective.metrics()
        return metrics

    def coordinates(self, batch: Batch) -> Metrics:
        arrays, size = shard_batch(batch.arrays, self.mesh), self.settings.microbatch_size
        starts = range(0, len(batch["labels"]), size)
        microbatches = ({name: x[n : n + size] for name, x in arrays.items()} for n in starts)
        return coordinate_sizes(self.parallel_model, microbatches)

    def snapshot(self) -> tuple[State, dict[str, Tensor]]:
        """All that a checkpoint holds. The tensors are the live ones. Rank 0 has all the state."""
        spec, tokenizer = self.spec, self.spec.data.tokenizer
        states = {key: state_of(objective) for key, objective in self.objectives.items()}
        positions = self.world.gather_on_rank0(self.position)
        state = State(
            step=self.step,
            tokens=self.tokens,
            seq_len=self.settings.seq_len,
            tokenizer_name=spec.config.tokenizer_name,
            bos_token=tokenizer.bos,
            eos_token=tokenizer.eos,
            stop_token=tokenizer.stop,
            base_model=spec.start.base_model(spec.model.architecture),
            base_is_multimodal=spec.start.is_multimodal,
            generation=spec.start.generation,
            data=spec.data.save(Position.merged(positions)) if positions else {},
            optimizer_classes=self.optimizers.classes(),
            optimizer_values=self.world.tree.reduce(self.optimizers.values(), merged_values),
            loss_scale=self.loss_scale.state() if self.loss_scale else None,
            step_guard=self.guard.state(),
            **spec.model.stored(),
            **{key: each for key, each in states.items() if each is not None},
        )
        buffers, copies = dict(self.model.named_buffers()), self.parallel_model.links.tied_copies
        return state, training_tensors(self.optimizers, buffers, without=copies)
