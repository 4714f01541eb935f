"""What a job says about itself at the start of each stage."""

from maester.distributed.world import World
from maester.hardware.device import device_name
from maester.monitor.console import Console
from maester.optimizers.description import describe_optimizers
from maester.planning.automatic import describe_choices
from maester.planning.estimate import Estimate
from maester.resolve.spec import HOW_TO_EXTEND, JobSpec


def introduce(job: JobSpec, estimate: Estimate, world: World, console: Console) -> None:
    """Prints the model, the data, the layout, the optimizers, and where the stage starts from."""
    spec = job.current
    config, start = spec.config, spec.start
    count, trained = estimate.parameters, estimate.trained_parameters
    which = "" if trained == count else f", and {trained:,} to train"
    console.say(f"{config.model_name} {config.flavor}: {count:,} parameters{which}")
    for line in spec.data.summary(spec.span.steps * spec.step.global_batch * spec.step.seq_len):
        console.say(line)
    console.say(f"{world.size} x {device_name(world.device)} as {spec.dims}")
    for line in step_lines(estimate):
        console.say(line)
    if spec.model.has_reference:
        console.say("The reference is the starting weights, which each checkpoint keeps")
    elif spec.frozen:
        console.say(f"Learning from {spec.frozen.start.name}")
    if job.stored.stages:
        console.say(str(spec.span))
    if skipped := spec.skips.get(spec.span.first):
        console.say(f"After a rollback, the next {skipped:,} tokens of the data are left out")
    for line in describe_optimizers(config):
        console.say(line)
    if job.kept:
        console.say(
            f"The config leaves these unset, and the job keeps its own: {', '.join(job.kept)}"
        )
    if start.resumes and spec.is_done:
        console.say(f"The job has finished, at step {spec.last_step:,}. {HOW_TO_EXTEND}")
    if start.resumes:
        console.say(f"Resuming from {start.checkpoint}")
    elif start.name:
        console.say(f"Starting from {start.name}: its {', '.join(config.forced_load_parts)}")


def step_lines(estimate: Estimate) -> list[str]:
    """Describes the batch's sizes, and what the settings that were "auto" have come to."""
    step = estimate.step
    batch = (
        f"A step is {step.global_batch} sequence(s) of {step.seq_len} tokens. A rank takes "
        f"{step.gradient_accumulation_steps} microbatch(es) of {step.train_batch_size}"
    )
    return [batch, *describe_choices(estimate)]
