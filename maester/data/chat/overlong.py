"""How many trained tokens lie beyond `seq_len`, and which length would keep them."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from maester.errors import UserError

_MOST_LOST_PERCENT = 1


class Overflow:
    """Counts the trained tokens of conversations, and by position those that do not fit."""

    def __init__(self, seq_len: int):
        self._seq_len = seq_len
        self._conversations = self._overlong = self._trained = 0
        self._lost = np.zeros(0, np.int64)
        """Entry n counts the trained tokens at position `seq_len + n`."""
        self._longest_location: Callable[[], str] = str

    def add(self, trained: NDArray[np.bool_], location: Callable[[], str]) -> None:
        """Counts a conversation. `trained` says of each of its tokens whether it is a target."""
        self._conversations += 1
        self._trained += int(np.count_nonzero(trained))
        beyond = trained[self._seq_len :]
        if not len(beyond):
            return
        self._overlong += 1
        if len(beyond) > len(self._lost):
            self._lost = np.pad(self._lost, (0, len(beyond) - len(self._lost)))
            self._longest_location = location
        self._lost[: len(beyond)] += beyond

    def require_small(self) -> None:
        """Refuses to lose over 1% of the trained tokens, and names the lengths that would do."""
        lost_from = self._lost[::-1].cumsum()[::-1]
        too_short = int(np.count_nonzero(100 * lost_from > _MOST_LOST_PERCENT * self._trained))
        if too_short:
            raise UserError(
                f"seq_len = {self._seq_len} would lose {lost_from[0] / self._trained:.1%} of the "
                f"trained tokens, as {self._overlong:,} of {self._conversations:,} conversations "
                f"are longer. seq_len = {self._seq_len + too_short} loses at most "
                f"{_MOST_LOST_PERCENT}%, and {self._seq_len + len(self._lost)} fits the longest "
                f'({self._longest_location()}). Raise seq_len, or set sft.overlong to "truncate" '
                'to cut those conversations off, or to "drop" to leave them out.'
            )
