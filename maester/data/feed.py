"""Taking each step's batch, so that bad data stops all ranks together."""

import time
from collections.abc import Iterator, Mapping

from maester import progress
from maester.data.dataset import Batch
from maester.errors import UserError


class Feed:
    """Holds a rank's next batch. Bad data is kept as `error`, until all ranks can stop together."""

    batch: Batch

    def __init__(self, batches: Iterator[Batch], skips: Mapping[int, int], step_tokens: int):
        """`skips` has the tokens to leave out before some steps, rounded up to whole batches."""
        self._batches = batches
        self.waited = 0.0
        self._skips = {step: -(-tokens // step_tokens) for step, tokens in skips.items()}
        self.error: UserError | None = None

    def advance(self, step: int) -> None:
        """Takes that step's batch, and sets `waited` to the seconds that it took."""
        asked = time.perf_counter()
        try:
            for _ in range(self._skips.get(step, 0)):
                next(self._batches)
                progress.report()
            self.batch = next(self._batches)
        except UserError as error:
            self.error = error
        self.waited = time.perf_counter() - asked
