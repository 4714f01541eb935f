"""Samplers that run ahead in processes of their own."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial

from maester.data.lanes import Corpus, Cursors, Sample, Sampler
from maester.launcher import STOP_SIGNALS

Pending = Callable[[], list[Sample]]
"""Waits for the samples. Call them in the order in which they were ordered."""

_sampler: Sampler


class Worker:
    def __init__(self, corpus: Corpus, cursors: Cursors, cache: bool):
        # Spawned, because a fork would inherit the GPU's context and the collectives' threads.
        with _deaf_to_stop_signals():
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with _deaf_to_stop_signals():  # Again, as starting the pool's helper unblocks some.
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


@contextmanager
def _deaf_to_stop_signals() -> Iterator[None]:
    """A process that starts here never gets them, so it lives until the trainer has saved."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _samples(sampler: Sampler, numbers: list[int]) -> list[Sample]:
    return [sampler.sample(number) for number in numbers]


def _start(corpus: Corpus, cursors: Cursors, cache: bool) -> None:
    global _sampler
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
