"""Samplers that run ahead in processes of their own."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from maester.data.lanes import Corpus, Cursors, Sample, Sampler

Pending = Callable[[], list[Sample]]
"""Waits for the samples. Call them in the order in which they were ordered."""

_sampler: Sampler


class Worker:
    def __init__(self, corpus: Corpus, cursors: Cursors, cache: bool):
        # Spawned, because a fork would inherit the GPU's context and the collectives' threads.
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._started = self._pool.submit(_start, corpus, cursors, cache)

    def order(self, numbers: list[int]) -> Pending:
        future = self._pool.submit(_make, numbers)
        return lambda: self._started.result() or future.result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


class NoWorker:
    """Makes the samples in this process, when they are needed."""

    def __init__(self, corpus: Corpus, cursors: Cursors, cache: bool):
        self._sampler = Sampler(corpus, cursors, cache)

    def order(self, numbers: list[int]) -> Pending:
        return partial(_samples, self._sampler, numbers)

    def close(self) -> None:
        pass


def _samples(sampler: Sampler, numbers: list[int]) -> list[Sample]:
    return [sampler.sample(number) for number in numbers]


def _start(corpus: Corpus, cursors: Cursors, cache: bool) -> None:
    global _sampler
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the trainer's to handle.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _sampler = Sampler(corpus, cursors, cache)


def _make(numbers: list[int]) -> list[Sample]:
    return _samples(_sampler, numbers)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
