"""Works out the size of the global batch, and checks that the ranks can split it."""

from maester.config import Config
from maester.config.stages import config_of_stage
from maester.divisors import divisors, listed
from maester.errors import UserError
from maester.job.folder import JobFolder
from maester.parallel.pipeline.schedules import usable_microbatches


def global_batch(settings: Config, data_ranks: int) -> int:
    """Returns the number of sequences in a step, on that many data-parallel ranks."""
    if settings.train_batch_size == "auto" and not settings.global_batch_size:
        raise UserError('train_batch_size = "auto" needs a global_batch_size to keep. Set one.')
    microbatch = settings.microbatch_size * data_ranks
    accumulated = microbatch * settings.gradient_accumulation_steps
    size = settings.global_batch_size or accumulated
    if size % microbatch:
        fitting = divisors(size // data_ranks) if size % data_ranks == 0 else []
        fix = (
            f"Set train_batch_size to one of {listed(fitting)}."
            if fitting
            else f"Change it, or run on one of {listed(divisors(size))} data-parallel ranks."
        )
        raise UserError(
            f"global_batch_size ({size}) is not a multiple of train_batch_size "
            f"({settings.microbatch_size}) x {data_ranks} data-parallel ranks. {fix}"
        )
    is_given = "gradient_accumulation_steps" in settings.model_fields_set
    if is_given and settings.train_batch_size == "auto":
        raise UserError(
            'train_batch_size = "auto" decides gradient_accumulation_steps. Remove that.'
        )
    if is_given and accumulated != size:
        raise UserError(
            f"gradient_accumulation_steps is {settings.gradient_accumulation_steps}, but "
            f"global_batch_size ({size}) makes it {size // microbatch}. Set only one of them."
        )
    _check_microbatches(settings, size // microbatch, microbatch)
    return size


def _check_microbatches(settings: Config, count: int, sequences: int) -> None:
    """Refuses a `count` of microbatches, each of that many `sequences`, that the pipeline cannot
    run."""
    schedule, ranks = settings.pipeline_schedule, settings.pipeline_parallel_degree
    if (needed := usable_microbatches(schedule, ranks, count)) != count:
        fix = (
            f"Set global_batch_size = {needed * sequences}, or use a smaller train_batch_size or "
            "fewer data-parallel ranks."
            if settings.global_batch_size
            else f"Set gradient_accumulation_steps = {needed}."
        )
        raise UserError(
            f'A step has {count} microbatch(es), and pipeline_schedule = "{schedule}" needs '
            f"{needed} with pipeline_parallel_degree = {ranks}. {fix}"
        )


def guess_global_batch(config: Config, stage: int = 0) -> tuple[int, list[str]]:
    """Returns the global batch size without knowing the job's ranks, and a warning if it
    guessed."""
    if config.global_batch_size:
        return config.global_batch_size, []
    if ran := JobFolder.of(config).saved_config():
        return config_of_stage(ran, stage).global_batch, []
    ranks = config.data_parallel_replicate_degree * max(1, config.data_parallel_shard_degree)
    warning = (
        "global_batch_size is not set and the job has not run, so a step is taken to be that of "
        f"{ranks} data-parallel rank(s)."
    )
    return ranks * config.microbatch_size * config.gradient_accumulation_steps, [warning]
