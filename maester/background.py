"""Runs work in threads beside the main one."""

import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from typing import Any, TypeVar

T = TypeVar("T")


def in_background(work: Callable[..., T], *arguments: Any) -> Future[T]:
    """Calls `work` in a daemon thread. Unlike an executor's, it lets a crashing rank exit."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work(*arguments))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name=work.__name__, daemon=True).start()
    return result


def read_ahead(read: Callable[[int], T]) -> Generator[T, None, None]:
    """Yields `read(0)`, `read(1)` and so on. A thread reads the next while the caller has one."""
    reader = ThreadPoolExecutor(1)
    try:
        ahead = reader.submit(read, 0)
        for number in count(1):
            result = ahead.result()
            ahead = reader.submit(read, number)
            yield result
    finally:
        reader.shutdown(wait=False)
