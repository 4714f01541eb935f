"""Work beside the main thread."""

import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from typing import Any, TypeVar

T = TypeVar("T")


def in_background(work: Callable[..., T], *arguments: Any) -> Future[T]:
    """In a daemon, unlike an executor, so that a rank that crashes does not wait for it."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work(*arguments))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name=work.__name__, daemon=True).start()
    return result


def read_ahead(read: Callable[[int], T]) -> Generator[T, None, None]:
    """`read(0)`, `read(1)` and so on, each begun in a thread when the one before it is taken."""
    reader = ThreadPoolExecutor(1)
    try:
        ahead = reader.submit(read, 0)
        for number in count(1):
            result, ahead = ahead.result(), reader.submit(read, number)
            yield result
    finally:
        reader.shutdown(wait=False)
