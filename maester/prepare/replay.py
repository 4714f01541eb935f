"""The data of a job's steps, for looking at and not for training."""

from dataclasses import dataclass

from maester.checkpoint.store import read_state
from maester.config import Config
from maester.data.lanes import Corpus
from maester.data.stream import Position
from maester.job import JobFolder
from maester.prepare.data import lane_count, open_corpus, resume_position
from maester.prepare.start import find_start, find_tokenizer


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
    newest = job.checkpoint(steps[-1]) if steps else None
    latest = read_state(newest) if newest else None
    _, tokenizer = find_tokenizer(config, find_start(config, newest, latest))
    corpus = open_corpus(config, tokenizer, lane_count(config, config.global_batch_size, latest))
    step = max((each for each in steps if each < first_step), default=0)
    state = read_state(job.checkpoint(step)) if step else None
    return Replay(
        corpus, config.global_batch_size, step, resume_position(corpus, state, job), warnings
    )
