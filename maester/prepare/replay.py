"""The data of a job's steps, for looking at and not for training."""

from dataclasses import dataclass

from maester.config import Config
from maester.data.lanes import Corpus
from maester.data.stream import Position
from maester.errors import UserError
from maester.job import JobFolder
from maester.prepare.data import lane_count, open_corpus, resume_position
from maester.prepare.start import Start, find_start, find_tokenizer


@dataclass(frozen=True)
class Replay:
    corpus: Corpus
    global_batch_size: int
    step: int
    position: Position
    """After that step."""
    warnings: list[str]


def replay_from(config: Config, first_step: int) -> Replay:
    """Starts at the job's newest checkpoint before `first_step`, or at the beginning."""
    job, warnings = JobFolder.of(config), []
    if config.global_batch_size is None:
        if ran := job.saved_config():
            size = ran.global_batch_size
        else:
            ranks = config.data_parallel_replicate_degree * max(
                1, config.data_parallel_shard_degree
            )
            size = ranks * config.train_batch_size * config.gradient_accumulation_steps
            warnings.append(
                f"global_batch_size is not set and the job has not run, so these are the steps of "
                f"{ranks} data-parallel rank(s)."
            )
        config = config.model_copy(update={"global_batch_size": size})
    assert config.global_batch_size is not None

    steps = job.saved_steps()
    latest = find_start(config, job.checkpoint(steps[-1]) if steps else None)
    lanes = lane_count(config, config.global_batch_size, latest.state_for("data"))
    corpus = open_corpus(config, find_tokenizer(config, latest)[1], lanes)
    if earlier := [step for step in steps if step < first_step]:
        start = find_start(config, job.checkpoint(earlier[-1]))
    else:
        is_branch = {"data", "scheduler"} & set(config.forced_load_parts)
        start = find_start(config, None) if is_branch else Start()
    step = state.step if (state := start.state_for("scheduler")) else 0
    if step >= first_step:
        raise UserError(f"The job's first step is {step + 1}. Give that or a later --first-step.")
    return Replay(corpus, config.global_batch_size, step, resume_position(corpus, start), warnings)
