"""Building and loading a trained model that is only run, as by `maester eval` and `generate`."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

from maester.checkpoint.store import holding
from maester.config import Config
from maester.distributed.mesh import Mesh
from maester.distributed.world import World
from maester.evaluation.runner import Runner
from maester.evaluation.validation import Validator
from maester.hardware.limits import cap_memory
from maester.parallel.communicators import communicators_of
from maester.parallel.parallelize import build_model
from maester.resolve.frozen_model import reference_of
from maester.resolve.weights import WeightsSpec
from maester.training.frozen import FrozenWeights
from maester.training.guards.collective_check import connect
from maester.training.guards.kernel_check import with_sound_kernels
from maester.training.loading import load_frozen


def build_for_evaluation(
    spec: WeightsSpec, config: Config, world: World, say: Callable[[str], None]
) -> tuple[Runner, Validator, FrozenWeights]:
    """Builds the parallel model, and what runs it. `load_for_evaluation` then fills its weights."""
    cap_memory(config, world.device)
    infers = spec.evaluation.settings.is_on
    step = with_sound_kernels(spec.step, spec.model, spec.dims, world, say, infers)
    mesh = Mesh.build(spec.dims, world.device, step.enable_cpu_offload)
    mesh.set_timeout(config.slow_timeout_seconds)
    connect(communicators_of(spec.dims, step, spec.model.build(), ()), mesh, world)
    # Weights that are only run are kept in the working precision, and so need no cast in each pass.
    only_run = replace(spec.model, is_frozen=True, precision=step.mixed_precision_param)
    model = build_model(only_run, mesh, step)
    frozen = FrozenWeights(reference_of(only_run), model, mesh, step)
    validator = Validator(model, mesh, step, spec.held_out, spec.objective, frozen.reference)
    return Runner(model, mesh, world, step, config), validator, frozen


def load_for_evaluation(
    spec: WeightsSpec, runner: Runner, frozen: FrozenWeights, seed: int
) -> None:
    """Loads the weights. Meanwhile rank 0 keeps a running job from removing the checkpoint."""
    start, world = spec.start, runner.world
    with holding(start.checkpoint) if start.checkpoint and world.rank == 0 else nullcontext():
        load_frozen(start, runner.model, world, seed)
        frozen.load(start, world)
