"""Samplers that run ahead in processes of their own."""

import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from typing import Any

from maester import progress
from maester.data.formats.custom import format_plugins
from maester.data.text.lanes import Corpus, Cursors, Sampler, Samples
from maester.errors import UserError, warn
from maester.launcher import spawning_safely, stop_signals
from maester.plugin_loader import load_plugins

WORKER_NAME = "maester data worker"

Pending = Callable[[], Samples]
"""This waits for samples. Call these in the order in which the samples were ordered."""

_TRIES = 3
"""An order is tried this often. What kills so many workers in a row will kill the next."""


class Worker:
    """Makes samples in a process. If that dies, another goes on after the last that arrived."""

    def __init__(self, corpus: Corpus, cursors: Cursors, lanes: range, lanes_of_rank: int):
        self._cursors = dict(cursors)
        self._sampler_arguments = corpus, self._cursors, lanes, lanes_of_rank
        self._failure: UserError | None = None
        self._starting = threading.Lock()
        self._is_closed = False
        self._thread = ThreadPoolExecutor(1)
        self._start()

    def order(self, numbers: list[int]) -> Pending:
        return self._thread.submit(self._make, numbers).result

    def close(self) -> None:
        """Kills the process without waiting for it, as it may be stuck in a file system."""
        with self._starting:
            self._is_closed = True
            self._process.kill()
        self._thread.shutdown(wait=False, cancel_futures=True)

    @spawning_safely()
    def _start(self) -> None:
        # Spawned, because a fork would inherit the GPU's context and the collectives' threads.
        context = multiprocessing.get_context("spawn")
        self._connection, other_end = context.Pipe()
        self._process = context.Process(
            target=_serve, name=WORKER_NAME, args=(other_end, format_plugins()), daemon=True
        )
        # It never gets the stop signals, so it lives until the trainer has saved.
        resource_tracker.ensure_running()  # Starting that would unblock them.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
        try:
            self._process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        other_end.close()
        self._is_new = True

    def _make(self, numbers: list[int]) -> Samples:
        for tries in range(1, _TRIES + 1):
            if self._failure:
                break
            with suppress(EOFError, OSError):
                answer = self._ask(numbers)
                if isinstance(answer, Samples):
                    self._cursors |= answer.cursors
                    return answer
                self._failure = answer
                break
            self._replace(is_last=tries == _TRIES)
        raise self._failure or UserError("The data workers have been closed.")

    def _ask(self, numbers: list[int]) -> Samples | UserError:
        if self._is_new:
            self._is_new = False
            self._connection.send(self._sampler_arguments)
        self._connection.send(numbers)
        while (answer := self._connection.recv()) is None:
            progress.report()
        return answer

    def _replace(self, is_last: bool) -> None:
        self._connection.close()
        self._process.join(10)
        status = self._process.exitcode or 0
        how = signal.Signals(-status).name if status < 0 else f"status {status}"
        with self._starting:
            if is_last or self._is_closed:
                self._failure = UserError(
                    f"{_TRIES} data workers in a row have died, the last with {how}. If memory is "
                    "short, lower dataset.num_data_workers or dataset.max_record_mib."
                )
                return
            progress.report()
            self._start()
        warn(f"A data worker has died with {how}. Another takes over.")


class NoWorker:
    """Makes the samples in this process, when they are needed."""

    def __init__(self, corpus: Corpus, cursors: Cursors, lanes: range, lanes_of_rank: int):
        self._sampler = Sampler(corpus, cursors, lanes, lanes_of_rank)

    def order(self, numbers: list[int]) -> Pending:
        return partial(self._sampler.make, numbers)

    def close(self) -> None:
        pass


def _serve(trainer: "Connection[Any, Any]", plugins: list[str]) -> None:
    """Answers each order with samples or an error. Until then it sends None, to show progress."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    sending = threading.Lock()  # The threads that fetch ahead report progress too.

    def send(answer: Samples | UserError | None) -> None:
        with sending:
            trainer.send(answer)

    with suppress(EOFError, ConnectionError):  # The trainer has ended.
        given = trainer.recv_bytes()
        try:
            load_plugins(plugins)
            sampler = Sampler(*pickle.loads(given))
            with progress.listening(partial(send, None)):
                while True:
                    send(sampler.make(trainer.recv()))
        except UserError as error:
            send(error)
            while True:  # So that the trainer can send its order, and then find the error.
                trainer.recv_bytes()
