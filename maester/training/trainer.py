"""A rank's part of the model and the optimizers, and the training step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from maester.checkpoint.state import State, load_weights_and_optimizers, training_tensors
from maester.config.settings import IGNORED, StepSettings
from maester.data.dataset import Batch, Batches, Position, own_samples
from maester.distributed.activity import doing
from maester.distributed.collectives import reduce_over_world
from maester.distributed.mesh import Mesh
from maester.distributed.world import World
from maester.evaluation.validation import Validator
from maester.hardware.abilities import abilities_of
from maester.hardware.device import end_graph
from maester.hf.generation import with_trained_stops
from maester.models.layers.base import parameter_specs
from maester.monitor.breakdowns import LayerNorms, SourceLosses
from maester.monitor.coordinates import coordinate_sizes
from maester.monitor.metrics import StepResult
from maester.monitor.sinks import Metrics
from maester.objectives.registry import auxiliary_objectives, objective_of, state_of
from maester.optimizers.groups import Optimizers, merged_values
from maester.optimizers.qk_clip import QkClip
from maester.parallel.communicators import communicators_of
from maester.parallel.context import shard_batch
from maester.parallel.gradients import LossScale, gradient_norm, unscale_and_clip
from maester.parallel.microbatches import accumulate_microbatches
from maester.parallel.model import Microbatch, ParallelModel
from maester.parallel.parallelize import build_model
from maester.parallel.pipeline.runner import PipelineRunner
from maester.parallel.tensor import align_gradients
from maester.resolve.spec import RunSpec
from maester.seeds import derive_seed, odd_numbers
from maester.training.frozen import FrozenWeights
from maester.training.guards.collective_check import connect
from maester.training.guards.steps import StepGuard
from maester.training.guards.watchdog import longest_wait
from maester.training.loading import (
    load_buffers,
    load_objective_states,
    load_starting_weights,
)

T = TypeVar("T")


@dataclass(frozen=True)
class Gradients:
    """Describes a step's backward passes, whose gradients are in the parameters."""

    batch: Batch
    own_loss: Tensor
    """This is the rank's share of the step's loss."""
    learning_rates: list[float]
    by_source: SourceLosses | None
    """This has the loss of each data source. Only a logged step has it."""


def _no_heartbeat() -> None:
    pass


class Trainer:
    """Holds a rank's model and optimizers. A step is `compute_gradients` and then `update`.

    All ranks call each method together.
    """

    def __init__(self, spec: RunSpec, world: World, settings: StepSettings | None = None):
        """Builds the model without values. `settings` replace `spec.step` if a kernel has
        failed."""
        settings = settings or spec.step
        self.spec = spec
        self.world = world
        self.settings = settings
        device = world.device
        self.mesh = Mesh.build(spec.dims, device, settings.enable_cpu_offload)
        self.mesh.set_timeout(longest_wait(spec.guards) + 30)  # The watchdog should fire first.
        self.plain_model = spec.model.build()
        """This is the whole model, on the meta device."""
        self._connect_process_groups()

        self.model = build_model(spec.model, self.mesh, settings)
        self.frozen = FrozenWeights(spec.frozen, self.model, self.mesh, settings)
        self.parallel_model = ParallelModel(self.model, self.mesh, settings, self.frozen.model)
        self.pipeline = (
            PipelineRunner(self.parallel_model, self.plain_model, settings)
            if spec.dims.pp > 1
            else None
        )
        self._objective_key, self.objective = objective_of(spec.config)
        self.auxiliary_objectives = auxiliary_objectives(self.model, self.mesh)
        self.objectives = {self._objective_key: self.objective} | self.auxiliary_objectives
        self.validator = Validator(
            self.model, self.mesh, settings, spec.held_out, self.objective, self.frozen.reference
        )

        self.parameters = dict(self.model.named_parameters())
        self.optimizers = Optimizers(
            dict(self.plain_model.named_parameters()),
            spec.optimizers,
            settings.train_num_steps,
            parameter_specs(self.plain_model),
            held=self.parameters,
            rewarm=spec.rewarm,
        )
        threshold = settings.qk_clip_threshold
        self.qk_clip = QkClip(self.model, self.mesh, threshold) if threshold else None
        self.loss_scale = LossScale(device) if settings.mixed_precision_param == "float16" else None
        self.guard = StepGuard(spec.guards, device)
        self.step = 0
        self.tokens = 0
        self.position = spec.position

    def _connect_process_groups(self) -> None:
        frozen = self.spec.frozen.model.build() if self.spec.frozen else None
        groups = self.spec.optimizers.optimizer_groups
        used = communicators_of(self.spec.dims, self.settings, self.plain_model, groups, frozen)
        connect(used, self.mesh, self.world)

    def load(self) -> None:
        """Loads the job's checkpoint, else the starting weights, and else draws fresh ones.

        This is the reverse of `snapshot`. `training/loading.py` lists what is loaded and what is
        derived. `start.state_for(part)` is the checkpoint's state if that part is taken: a resume
        takes all parts, and a new job those in `forced_load_parts`.
        """
        start, device = self.spec.start, self.world.device
        if state := start.state_for("scheduler"):  # The rates follow from the step.
            self.step, self.tokens = state.step, state.tokens
        if start.checkpoint and (state := start.state_for("optimizer")):  # As in every resume.
            load_weights_and_optimizers(start.checkpoint, self.world, state, self.optimizers)
            load_buffers(start, self.model, self.world)
            self.guard = StepGuard(self.spec.guards, device, state.step_guard)
            self.loss_scale = LossScale(device, state.loss_scale) if self.loss_scale else None
        else:
            load_starting_weights(start, self.model, self.world, self.spec.seed)
        load_objective_states(start, self.objectives)
        self.frozen.load(start, self.world)

    def train_step(self, batch: Batch, is_logged: bool = False) -> StepResult:
        return self.update(self.compute_gradients(batch, is_logged))

    def repeat_step(
        self,
        step: int,
        scheduled_options: list[dict[str, Any]],
        batch: Batch,
        is_logged: bool,
        heartbeat: Callable[[], None],
    ) -> StepResult:
        """Runs a step again that the guard has held. Its tokens have been counted already."""
        tokens = self.tokens
        self.step = step - 1
        self.optimizers.restore_scheduled_options(scheduled_options)
        result = self.update(self.compute_gradients(batch, is_logged, heartbeat))
        self.tokens = tokens
        return result

    @doing("passes")
    def compute_gradients(
        self, batch: Batch, is_logged: bool = False, heartbeat: Callable[[], None] = _no_heartbeat
    ) -> Gradients:
        """Begins the next step. `heartbeat` is called after each microbatch."""
        self.step += 1
        # A seed for each step means that no random state needs saving.
        torch.manual_seed(derive_seed(self.spec.seed, "step", self.step))
        learning_rates = self.optimizers.schedule(self.step)
        is_logged |= abilities_of(self.world.device).is_lazy  # There all steps share one graph.
        by_source = None
        if is_logged:
            counted = self.objective.counted(batch.arrays)
            by_source = SourceLosses(self.spec.data.sources, batch, counted, self.mesh)
        own_loss = self.accumulate_gradients(batch, by_source, heartbeat)
        return Gradients(batch, own_loss, learning_rates, by_source)

    @doing("update")
    def update(self, gradients: Gradients) -> StepResult:
        """Ends the step: clips the gradients, and updates the weights unless the step is bad."""
        loss = gradients.own_loss.clone()
        reduce_over_world(loss)
        scale = self.loss_scale.value.clone() if self.loss_scale else None
        logs_norms = gradients.by_source is not None and self.spec.config.log_layer_norms
        by_layer = LayerNorms(self.parameters, scale, self.mesh) if logs_norms else None
        norm = unscale_and_clip(
            self.optimizers.trained, self.gradient_norm(), scale, self.settings.max_grad_norm
        )
        skip = self.guard.judge(self.step, loss, norm, scale)
        end_graph(self.world.device)  # An optimizer may read `skip`.

        self.optimizers.step(skip)
        if by_layer:
            by_layer.after_update()
        for objective in self.objectives.values():
            objective.end_step(skip)
        if self.qk_clip:
            self.qk_clip.after_update(skip)
        if self.loss_scale:
            self.loss_scale.update(loss, norm, self.guard.is_holding)
        self.parallel_model.end_step()
        end_graph(self.world.device)

        self.tokens += self.settings.global_batch * self.settings.seq_len
        self.position = gradients.batch.after
        breakdowns = [each for each in (gradients.by_source, by_layer) if each]
        return StepResult(
            loss, gradients.own_loss, norm, gradients.learning_rates, scale, breakdowns
        )

    def accumulate_gradients(
        self,
        batch: Batch,
        by_source: SourceLosses | None = None,
        heartbeat: Callable[[], None] = _no_heartbeat,
    ) -> Tensor:
        """Runs forward and backward over the microbatches. Returns this rank's share of the loss.

        Every token's loss is divided by the number of terms in the whole global batch, which are
        its labels unless the objective counts something else. Then all that follows is a sum, and
        it cannot matter how the batch is split. FSDP2 sums the gradients over the ranks in the last
        microbatch's backward pass, as `parallel/fsdp.py` tells it.
        """
        host_arrays = {**batch.arrays, "counted": self.objective.counted(batch.arrays)}
        if self.model.dropout_seeds.is_needed and "dropout_seeds" not in host_arrays:
            host_arrays["dropout_seeds"] = self.dropout_seeds(batch)
        arrays = shard_batch(host_arrays, self.mesh)
        terms = arrays.pop("counted").sum()
        reduce_over_world(terms)
        terms = terms // (self.mesh.dims.tp * self.mesh.dims.pp)  # Those ranks count the same.
        scale = self.loss_scale.value if self.loss_scale else 1.0
        factor = scale / terms.clamp(min=1)

        size = self.settings.microbatch_size
        document_starts = batch.document_starts
        count = len(batch["labels"]) // size

        def microbatch_at(number: int) -> Microbatch:
            rows = slice(number * size, (number + 1) * size)
            return Microbatch(
                arrays={name: array[rows] for name, array in arrays.items()},
                factor=factor,
                loss_scale=scale,
                most_labels=int((batch["labels"][rows] != IGNORED).sum()),
                document_starts=document_starts[rows],
                tally=by_source.tally(rows, factor) if by_source else None,
            )

        if self.pipeline:
            self.pipeline.rehearse_once(count, microbatch_at(0), self._forward)
        for objective in self.objectives.values():  # This forgets what a rehearsal has counted.
            objective.begin_step(arrays)
        if self.qk_clip:
            self.qk_clip.begin_step()
        run = self.pipeline or partial(accumulate_microbatches, self.parallel_model, self.settings)
        total = run(count, microbatch_at, self._forward, heartbeat)
        align_gradients(self.optimizers.trained)
        self.parallel_model.links.sum_tied_gradients()
        return total / scale

    def _forward(self, microbatch: Microbatch) -> list[Tensor]:
        """Returns the loss, or the next pipeline stage's input, and then the auxiliary losses."""
        model = self.parallel_model
        segment = model.segment_of(microbatch)
        if segment is None or segment.is_last:
            result = self.objective.loss(model, microbatch)
        else:
            result = model.run_inner_stage(microbatch)
        return [
            result,
            *(each.loss(model, microbatch) for each in self.auxiliary_objectives.values()),
        ]

    def gradient_norm(self) -> Tensor:
        """Returns the global norm, in which a pipeline's copy of a tied weight does not count."""
        copies = {*self.parallel_model.links.tied_copies.values()}
        return gradient_norm((x for x in self.optimizers.trained if x not in copies), self.mesh)

    def dropout_seeds(self, batch: Batch) -> NDArray[np.int32]:
        """Draws a random number for each token, which follows from its place in the whole run."""
        size, length = self.settings.global_batch, self.settings.seq_len
        first = batch.after.samples - size
        samples = np.array(own_samples(first, size, self.mesh.data_rank, self.mesh.dims.dp))
        places = samples[:, None] * length + np.arange(length)
        return odd_numbers(places, derive_seed(self.spec.seed, "dropout"))

    def batches(self) -> Batches:
        """Opens this rank's stream of batches, from the trainer's position in the data on."""
        return self.spec.data.batches(
            self.position, self.settings.global_batch, self.mesh.data_rank, self.mesh.dims.dp
        )

    def counts(self) -> Metrics:
        """Returns what the job has read and skipped so far, and the objectives' metrics."""
        copies = self.world.size // self.mesh.dims.dp  # This many ranks read the same data.

        def sum_over_data_ranks(own: Any) -> Any:
            return (np.array(self.world.all_reduce_sum(own)) / copies).tolist()

        metrics: Metrics = {"skipped_steps": self.guard.skipped}
        metrics |= self.spec.data.metrics(self.position, sum_over_data_ranks)
        metrics |= self._from_the_last_stage(self.objective.metrics())
        for objective in self.auxiliary_objectives.values():
            metrics |= objective.metrics()
        if self.qk_clip:
            metrics |= self.qk_clip.metrics()
        return metrics

    def _from_the_last_stage(self, value: T) -> T:
        """Gives rank 0 the value of the first rank on which the objective computes its loss."""
        if self.pipeline is None:
            return value
        is_inner = not any(each.is_last for each in self.model.segments.values())
        precedence = (is_inner, self.world.rank)
        _, chosen = self.world.tree.reduce(
            (precedence, value), lambda ours, theirs: ours if ours[0] < theirs[0] else theirs
        )
        return chosen

    def coordinates(self, batch: Batch) -> Metrics:
        """Returns the mean sizes of the activations on this batch, for muP's coordinate check."""
        arrays = shard_batch(batch.arrays, self.mesh)
        size = self.settings.microbatch_size
        microbatches = (
            {name: array[first : first + size] for name, array in arrays.items()}
            for first in range(0, len(batch["labels"]), size)
        )
        return coordinate_sizes(self.parallel_model, microbatches)

    def snapshot(self) -> tuple[State, dict[str, Tensor]]:
        """Returns all that a checkpoint holds. The tensors are live, and rank 0 has the state."""
        spec, tokenizer = self.spec, self.spec.data.tokenizer
        states = {key: state_of(objective) for key, objective in self.objectives.items()}
        states[self._objective_key] = self._from_the_last_stage(states[self._objective_key])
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
            generation=with_trained_stops(spec.start.generation, tokenizer),
            data=spec.data.save(Position.merged(positions)) if positions else {},
            optimizer_classes=self.optimizers.classes(),
            optimizer_values=self.world.tree.reduce(self.optimizers.values(), merged_values),
            loss_scale=self.loss_scale.state() if self.loss_scale else None,
            step_guard=self.guard.state(),
            **spec.model.stored(),
            **{key: each for key, each in states.items() if each is not None},
        )
        tied_copies = self.parallel_model.links.tied_copies
        untrained = dict(self.model.named_buffers()) | self.frozen.to_save(without=tied_copies)
        return state, training_tensors(self.optimizers, untrained, without=tied_copies)
