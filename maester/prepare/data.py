"""The batch's size and the corpus that a config describes."""

from pathlib import Path

from maester.checkpoint.state import State
from maester.config import Config
from maester.data.lanes import Corpus
from maester.data.source import scan_source
from maester.data.state import restore_position
from maester.data.stream import Position
from maester.data.tokenizer import Tokenizer
from maester.errors import UserError
from maester.parallel.degrees import divisors, listed
from maester.prepare.start import Start


def batch_sizes(config: Config, data_ranks: int, state: State | None) -> tuple[int, int]:
    """The global batch size and the number of lanes."""
    microbatch = config.train_batch_size * data_ranks
    accumulated = microbatch * config.gradient_accumulation_steps
    size = config.global_batch_size or accumulated
    if size % microbatch:
        fitting = divisors(size // data_ranks) if size % data_ranks == 0 else []
        fix = (
            f"Set train_batch_size to one of {listed(fitting)}."
            if fitting
            else f"Change it, or run on one of {listed(divisors(size))} data-parallel ranks."
        )
        raise UserError(
            f"global_batch_size ({size}) is not a multiple of train_batch_size "
            f"({config.train_batch_size}) x {data_ranks} data-parallel ranks. {fix}"
        )
    if "gradient_accumulation_steps" in config.model_fields_set and accumulated != size:
        raise UserError(
            f"gradient_accumulation_steps is {config.gradient_accumulation_steps}, but "
            f"global_batch_size ({size}) makes it {size // microbatch}. Set only one of them."
        )
    lanes = lane_count(config, size, state)
    if lanes % data_ranks:
        raise UserError(
            f"The job's data is in {lanes} lanes (dataset.num_lanes), which {data_ranks} "
            f"data-parallel ranks cannot share. Use one of {listed(divisors(lanes))} ranks."
        )
    return size, lanes


def lane_count(config: Config, global_batch_size: int, state: State | None) -> int:
    return config.dataset.num_lanes or (state.data["lanes"] if state else global_batch_size)


def open_corpus(config: Config, tokenizer: Tokenizer, lanes: int) -> Corpus:
    settings = config.dataset
    names = [str(Path(name).absolute()) for name in settings.data_dirs]
    sources = [scan_source(name, settings.text_column, lanes) for name in names]
    weights = settings.dataset_weights or [1.0] * len(sources)
    return Corpus(sources, weights, tokenizer, lanes, config.seq_len, config.seed)


def resume_position(corpus: Corpus, start: Start) -> Position:
    if (state := start.state_for("data")) is None:
        return Position()
    try:
        return restore_position(corpus, state.data)
    except UserError as error:
        other_way = (
            "start a new job_name with this job as its forced_load_path"
            if start.resumes
            else "take 'data' out of forced_load_parts"
        )
        raise UserError(
            f"The job cannot go on where {start.checkpoint} left the data. {error} Undo the "
            f"change, or {other_way}."
        ) from None
