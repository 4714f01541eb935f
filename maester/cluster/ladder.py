"""Works out the compute of a sweep's points, and of the run that they are to predict."""

from collections.abc import Sequence

from maester.config import Config
from maester.config.stages import spans_of
from maester.errors import UserError
from maester.job.folder import JobFolder
from maester.monitor.ladder import Ladder, Run
from maester.monitor.scaling_law import FEWEST_SIZES


def ladder_of(configs: Sequence[Config]) -> Ladder:
    """Fits those of the jobs that have finished. Raises a `UserError` if they are no ladder."""
    finished = [config for config in configs if _has_finished(config)]
    return Ladder.of([Run.read(config, None, _flops_per_token(config)) for config in finished])


def may_be_a_ladder(configs: Sequence[Config]) -> bool:
    """Says whether jobs have enough different sizes, without taking the time to build them."""
    sizes = ("model", "model_width", "flavor", "train_num_steps", "train_num_tokens", "num_epochs")
    return len({each.model_dump_json(include={*sizes}) for each in configs}) >= FEWEST_SIZES


def run_to_predict(config: Config) -> Run:
    """Describes a config's whole run, with the losses that its job has logged so far."""
    job = JobFolder.of(config)
    if _has_finished(config) and config.num_epochs:
        return Run.read(config, None, _flops_per_token(config))
    stored = job.saved_config()
    batch = config.global_batch_size or (stored and stored.global_batch_size)
    if config.num_epochs or not (batch or config.train_num_tokens):
        raise UserError(
            f"The tokens of {config.job_name} are not known before it has run. Give it "
            "train_num_tokens, or train_num_steps and global_batch_size."
        )
    spans = spans_of(config.changed(global_batch_size=batch or 1), lambda _, x: x.global_batch)
    tokens = [span.steps * span.config.global_batch * span.config.seq_len for span in spans]
    if not sum(tokens):
        raise UserError(f"{config.job_name} has no steps, and so no loss to predict.")
    flops = sum(n * _flops_per_token(span.config) for n, span in zip(tokens, spans, strict=True))
    return Run.read(config, sum(tokens), flops / sum(tokens))


def _has_finished(config: Config) -> bool:
    return (JobFolder.of(config).read_status() or {}).get("state") == "finished"


def _flops_per_token(config: Config) -> float:
    from maester.models.flops import flops_per_token
    from maester.resolve.plan import planned_model

    return flops_per_token(planned_model(config)[0].build(), config.seq_len)
