"""Refuses a config whose unset values would harm the job, and for which no default is right."""

from maester.config import Config
from maester.config.architecture import Architecture
from maester.config.keeping import has_same_sources
from maester.config.loading import LENGTHS
from maester.config.settings import StepSettings
from maester.data.dataset import Dataset, Position
from maester.errors import UserError
from maester.job.folder import JobFolder, earlier_config
from maester.job.history import History
from maester.models.registry import CUSTOM
from maester.resolve.start import Start

_MOST_EPOCHS_BY_DEFAULT = 10


def require_starting_weights(config: Config, start: Start) -> None:
    """Refuses tuning without weights. A flavor reads like the published model, but is random."""
    is_published = config.flavor not in ("debugmodel", CUSTOM)
    is_chosen = start.resumes or "forced_load_path" in config.model_fields_set
    if config.is_tuning and is_published and not is_chosen:
        named = "model.config" if config.model.config else f"{config.model_name} {config.flavor}"
        raise UserError(
            f"The job would tune random weights: {named} only gives "
            'the sizes. Set forced_load_path to the model to tune, or to "none" if that is meant.'
        )


def require_a_known_context(config: Config, start: Start, model: Architecture) -> None:
    """Refuses a default `seq_len` that is longer than the context of the starting weights."""
    context = model.context_length(1)
    is_chosen = start.resumes or "seq_len" in config.model_fields_set
    if start.name and not is_chosen and config.seq_len > context:
        raise UserError(
            f"{start.name} has a context of {context:,} tokens, and the default seq_len is "
            f"{config.seq_len:,}. Set seq_len = {context}, or more to lengthen the context."
        )


def require_a_sound_length(config: Config, start: Start, data: Dataset, step: StepSettings) -> None:
    """Refuses a default number of steps in which trained weights would memorize their data."""
    is_chosen = start.resumes or config.model_fields_set & {*LENGTHS}
    if not start.name or is_chosen:
        return
    tokens = step.train_num_steps * step.global_batch * step.seq_len
    epochs = tokens / max(1, data.tokens_left(1, Position(), 0))
    if epochs > _MOST_EPOCHS_BY_DEFAULT:
        raise UserError(
            f"The default of {step.train_num_steps:,} steps would read the data {epochs:,.0f} "
            "times. Set num_epochs or train_num_steps."
        )


def require_the_same_job(config: Config, start: Start, data: Dataset) -> None:
    """Refuses to resume on wholly other data if the config has no `job_name`.

    All such configs have the same folder, so one would resume the other by mistake.
    """
    is_meant = "job_name" in config.model_fields_set or config.dataset.restart_changed_sources
    if is_meant or not start.resumes:
        return
    job, earlier = JobFolder.of(config), earlier_config(config)
    if earlier is None or earlier.stages or has_same_sources(config, earlier):
        return
    read = {each for period in History(job).periods for each in period.fingerprints.values()}
    if read.isdisjoint(data.fingerprints.values()):
        raise UserError(
            f"The config has no job_name, and {job.root} holds a job on other data. Set job_name: "
            f'a new one, or "{config.job_name}" to go on with that job.'
        )
