"""Proving a job's step: its miniature must train as one device does in plain float32."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from maester.checkpoint.state import load_weights_and_optimizers, read_state, training_tensors
from maester.checkpoint.store import require_valid
from maester.cluster.preflight.comparison import Mismatch, worst_mismatch
from maester.cluster.preflight.miniature import Miniature
from maester.cluster.preflight.reference import Arrays, Reference, Tensors, random_sequences
from maester.config.settings import Kernel
from maester.data.dataset import Batch, own_samples
from maester.distributed.world import World
from maester.errors import SharedError
from maester.hardware.abilities import abilities_of
from maester.launcher import node_name
from maester.parallel.gradients import LossScale
from maester.parallel.layouts import SETTING_NAMES
from maester.parallel.shards import fill, local
from maester.planning.advice import as_toml
from maester.resolve.spec import RunSpec
from maester.torch_compat import reset_compiler
from maester.training.guards.watchdog import Watchdog
from maester.training.saver import Saver
from maester.training.trainer import Trainer

_STEPS = 2
"""The second step shows what the first has wrongly left behind, such as gathered weights."""
_LOSS_SCALE_PER_SEQUENCE, _MOST_LOSS_SCALE = 32.0, 2.0**14
"""These set float16's loss scale. A job's own first is meant to overflow, which skips the step."""
_LEAST_LIMIT = 1e-3


def least_limit(spec: RunSpec) -> float:
    """Returns the relative error that is accepted beyond what one device's rounding explains."""
    step = spec.step
    computing, summing = (
        torch.finfo(getattr(torch, name)).eps
        for name in (step.mixed_precision_param, step.mixed_precision_reduce)
    )
    # The ranks' and microbatches' gradients are added one by one, and each sum is rounded.
    terms = spec.dims.dp * spec.dims.cp * step.gradient_accumulation_steps
    return max(_LEAST_LIMIT, computing) + summing * terms**0.5


def prove(miniature: Miniature, world: World, say: Callable[[str], None]) -> str | None:
    """Returns what is wrong with the miniature's step, and the setting that makes it go away.

    Returns None for a sound step. All ranks must call this together, and get the same answer.
    """
    spec = miniature.resolve(world)
    fault = _first_fault(spec, world)
    if not isinstance(fault, Mismatch):
        return fault
    say(f"In a step, {fault}. Looking for the cause.")
    for cause, change, simpler in _simplifications(miniature, spec):
        try:
            simpler_spec = simpler.resolve(world)
        except SharedError:  # The other settings do not allow it.
            continue
        if _first_fault(simpler_spec, world) is None:
            return f"{fault}. The fault is in {cause}: it goes away with {as_toml(change)[0]}"
    return f"{fault}. No single setting makes it go away"


def _simplifications(
    miniature: Miniature, spec: RunSpec
) -> Iterator[tuple[str, dict[str, Any], Miniature]]:
    """Yields each of the job's features, the change that turns it off, and the result of that."""
    causes: dict[str, dict[str, Any]] = {
        "the compiled code": {"compile": False},
        "activation checkpointing": {"ac_mode": "none"},
        "float8": {"enable_float8": False},
        "Liger's kernels": {"enable_liger": False},
        "a fast kernel": {"plain_kernels": list(get_args(Kernel))},
        "offloading": {"enable_cpu_offload": False},
        "context parallelism": {SETTING_NAMES["cp"]: 1},
        "expert parallelism": {SETTING_NAMES["ep"]: 1, "expert_parallel_chunks": None},
        "tensor parallelism": {SETTING_NAMES["tp"]: 1},
        "pipeline parallelism": {SETTING_NAMES["pp"]: 1},
        "the sum over replicas": {SETTING_NAMES["dp_replicate"]: 1},
    }
    # Once the compiler is cleared, the other trials need not wait for it.
    uncompiled = miniature.changed(compile=False)
    for cause, change in causes.items():
        if any(getattr(spec.step, name) != value for name, value in change.items()):
            yield cause, change, uncompiled.changed(**change)


def _first_fault(spec: RunSpec, world: World) -> Mismatch | str | None:
    """Trains and saves the miniature, and returns the first thing that goes wrong."""
    reset_compiler()
    try:
        watchdog = Watchdog(world, spec.job, spec.guards)
        with watchdog.watching():
            trainer = _ComparedTrainer(spec, world)
            for step in range(_STEPS):
                if mismatch := trainer.compare_step(step, watchdog.beat):
                    return mismatch
            return _save_and_load(trainer)
    except SharedError as error:  # A collective is wrong, or the checkpoint is damaged.
        return str(error).rstrip(".")


class _ComparedTrainer(Trainer):
    """Takes the miniature's steps beside two references, in float32 and in the job's precision."""

    def __init__(self, spec: RunSpec, world: World):
        super().__init__(spec, world)
        self.load()
        scale = min(_LOSS_SCALE_PER_SEQUENCE * spec.step.global_batch, _MOST_LOSS_SCALE)
        self._scale = scale if self.loss_scale else 1.0
        if self.loss_scale:
            self.loss_scale = LossScale(world.device, {"value": self._scale, "good_steps": 0})
        # Where plain kernels are all that a device has, the host's results show its faults.
        host = world.device if abilities_of(world.device).tuned_kernels else torch.device("cpu")
        precision = getattr(torch, spec.step.mixed_precision_param)
        self._exact = Reference(spec, host, torch.float32, is_exact=True)
        self._rounded = Reference(spec, host, precision, is_exact=False)

    def dropout_seeds(self, batch: Batch) -> NDArray[np.int32]:
        return batch["dropout_seeds"]

    def compare_step(self, seed: int, heartbeat: Callable[[], None]) -> Mismatch | None:
        """Takes a step from new weights, and returns the first thing that is off."""
        self._take_new_weights(seed)
        sequences = random_sequences(self.spec, seed)
        exact_loss, exact = self._exact.gradients(sequences, self._scale)
        rounded_loss, rounded = self._rounded.gradients(sequences, self._scale)
        given = _of_full_rank(exact, seed)
        before = {name: x.detach().clone() for name, x in self._exact.trained.items()}

        gradients = self.compute_gradients(self._own_batch(sequences), heartbeat=heartbeat)
        own = {name: x.grad for name, x in self.parameters.items() if x.grad is not None}
        found = {name: x.clone() for name, x in own.items()}
        for gradient in found.values():
            local(gradient).div_(self._scale)
        # All optimizers get the same gradients, as they would magnify any rounding.
        fill(own, lambda name, _, part: given[name][part] * self._scale)
        result = self.update(gradients)
        self.guard.catch_up(lambda warning: None)
        exact_norm, exact_changes = self._exact.update(given)
        rounded_norm, rounded_changes = self._rounded.update(given)

        compare = partial(worst_mismatch, self.world, least_limit(self.spec))
        losses = _as_tensors(result.loss, exact_loss, rounded_loss)
        norms = _as_tensors(result.grad_norm, exact_norm, rounded_norm)
        return (
            compare("the gradient of {}", found, exact, rounded)
            or compare("the loss", *losses)
            or compare("the gradients' norm", *norms)
            or compare("the update of {}", self.parameters, exact_changes, rounded_changes, before)
        )

    def _take_new_weights(self, seed: int) -> None:
        self._exact.draw_weights(self.world, seed)
        self._rounded.copy_weights(self._exact)
        for model, source in (
            (self.model, self._exact.model),
            (self.frozen.model, self._exact.teacher),
        ):
            if model and source:
                _copy_own_parts(dict(model.named_parameters()), dict(source.named_parameters()))

    def _own_batch(self, sequences: Arrays) -> Batch:
        samples = own_samples(0, self.settings.global_batch, self.mesh.data_rank, self.mesh.dims.dp)
        rows = np.array(samples) % len(sequences["labels"])
        arrays = {name: array[rows] for name, array in sequences.items()}
        return Batch(arrays, self.position, sources=np.zeros_like(arrays["labels"]))


def _as_tensors(*scalars: Tensor) -> list[Tensors]:
    return [{"": each.reshape(1)} for each in scalars]


def _of_full_rank(gradients: Tensors, seed: int) -> Tensors:
    """Adds noise of each gradient's own size, which gives it full rank.

    Muon would blow up the rounding in the directions that a gradient of few tokens lacks.
    """
    generator = torch.Generator().manual_seed(seed)
    return {
        name: x + x.square().mean().sqrt() * torch.randn(x.shape, generator=generator).to(x)
        for name, x in gradients.items()
    }


def _copy_own_parts(sharded: Tensors, whole: Tensors) -> None:
    fill(sharded, lambda name, _, part: whole[name][part])


def _save_and_load(trainer: Trainer) -> str | None:
    """Returns a fault unless all weights and optimizer states survive a checkpoint bit for bit."""
    spec, world = trainer.spec, trainer.world
    state, tensors = trainer.snapshot()
    expected = {name: local(x).detach().clone() for name, x in tensors.items()}
    saver = Saver(spec.checkpoints, spec.job, world, spec.data.tokenizer, lambda line: None)
    saver.start(state, tensors)
    loaded = training_tensors(trainer.optimizers, without=trainer.parallel_model.links.tied_copies)
    for tensor in loaded.values():  # Training too changes them during an async save.
        local(tensor).detach().fill_(1)
    saver.wait()
    folder = spec.job.checkpoint(state.step)
    require_valid(folder, world)
    load_weights_and_optimizers(folder, world, read_state(folder), trainer.optimizers)
    changed = [name for name, x in loaded.items() if (local(x) != expected[name]).any()]
    place = f"rank {world.rank} ({node_name()})"
    own = f"{changed[0]} differs after a save and a load, on {place}" if changed else None
    return next(filter(None, world.gather(own)), None)
