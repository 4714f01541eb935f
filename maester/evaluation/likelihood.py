"""How likely the model finds continuations."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from maester.data.formats.base import Ids
from maester.evaluation.packing import Row, pack
from maester.evaluation.runner import Runner
from maester.kernels.inference import Numbers


class Continuation(NamedTuple):
    ids: Ids
    """These are the context's ids, followed by the continuation's."""
    length: int
    """This many of the last ids are the continuation."""


class Likelihood(NamedTuple):
    log_probability: float
    is_greedy: bool
    """This is true if each of its tokens was the likeliest one."""


Work = list[tuple[Row, Numbers]]
"""This lists packed rows, each with the target of every token in its tails."""


def share_out(requests: Sequence[Continuation], runner: Runner) -> list[Work]:
    """Packs the requests into rows, and deals those to the runner's shares."""
    inputs = [request.ids[:-1] for request in requests]
    lengths = [request.length for request in requests]
    rows = pack(inputs, lengths, runner.row_tokens, runner.shares, runner.model.shares_prefixes)
    rows.sort(key=lambda row: -len(row.ids))  # Ranks wait for each other in every pass.

    def targets(row: Row) -> Numbers:
        return np.concatenate([requests[n].ids[-lengths[n] :] for n in row.members], dtype=np.int64)

    work = [(row, targets(row)) for row in rows]
    return [work[share :: runner.shares] for share in range(runner.shares)]


def likelihoods(work: Work, runner: Runner) -> dict[int, Likelihood]:
    """Returns the likelihood of each request in the rows, by its number."""
    # All passes are queued before the first result is read, which waits for the device.
    results = [_token_scores(row, targets, runner) for row, targets in work]
    by_request = {}
    for (row, _), (sorted_scores, order) in zip(work, results, strict=True):
        scores = sorted_scores.cpu().double().numpy()[:, order.argsort()]
        starts = np.cumsum([0, *map(len, row.tails)])[:-1]
        sums = np.add.reduceat(scores, starts, axis=1)
        for number, (log_probability, misses) in zip(row.members, sums.T.tolist(), strict=True):
            by_request[number] = Likelihood(log_probability, is_greedy=misses == 0)
    return by_request


def _token_scores(row: Row, targets: Numbers, runner: Runner) -> tuple[Tensor, Numbers]:
    """Returns (2, targets): each target's log-probability, and 1 if another token is likelier.

    The targets are sorted by their index in the row, and the second result is that order.
    """
    indices = np.concatenate(row.tails)
    order = indices.argsort(kind="stable")
    # Sequences that share a beginning share its logits, which are computed only once.
    wanted, logit_rows = np.unique(indices[order], return_inverse=True)
    device_logit_rows, device_targets = runner.sent(logit_rows), runner.sent(targets[order])
    parts = []

    def consume(part: slice, logits: Tensor) -> None:
        in_part = slice(*np.searchsorted(logit_rows, [part.start, part.stop]))
        rows, tokens = device_logit_rows[in_part] - part.start, device_targets[in_part]
        log_probabilities = logits[rows, tokens] - logits.logsumexp(1)[rows]
        misses = (logits.argmax(1)[rows] != tokens).float()
        parts.append(torch.stack([log_probabilities, misses]))

    runner.run_row(row, wanted, consume)
    return torch.cat(parts, 1), order
