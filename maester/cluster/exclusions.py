"""Decides which of the blamed nodes a job does without. All functions take one submission's
attempts, from the first on."""

from maester.cluster.blame import gist
from maester.job.attempts_file import Attempt
from maester.job.evidence import Evidence

_STRIKES = 2
_RECENT_ATTEMPTS = 5
"""A node keeps failing if it is blamed in `_STRIKES` of this many attempts in a row."""
_VERDICTS = ("corrupt", "slow")
"""The ranks have tested a node for these, so once is enough."""


def excluded_nodes(attempts: list[Attempt]) -> dict[str, Evidence]:
    """Returns the nodes that the job does without after these attempts, each with the reason."""
    found: dict[str, Evidence] = {}
    for attempt in attempts:
        found = {node: why for node, why in found.items() if node not in attempt.readmitted}
        found |= {node: attempt.evidence_against(node) for node in attempt.excluded}
    return found


def room_for_exclusions(earlier: list[Attempt], attempt: Attempt, limit: int) -> int:
    """Counts how many more nodes the job can do without after the `attempt`."""
    room = limit - len(excluded_nodes(earlier))
    return room if attempt.spare_nodes is None else min(room, attempt.spare_nodes)


def decide_exclusions(attempts: list[Attempt], limit: int) -> None:
    """Fills in which nodes the last attempt excludes and readmits, given those that it blames."""
    *earlier, last = attempts
    standing = excluded_nodes(earlier)
    last.excluded, last.readmitted = [], []
    if cleared := _nodes_that_had_the_same_fault(earlier, last):
        last.readmitted = [node for node in standing if node in cleared]
        last.blamed = []
        return
    wanted = [node for node in last.blamed if node not in standing and _is_bad(node, attempts)]
    lacking = len(wanted) - room_for_exclusions(earlier, last, limit)
    if wanted and lacking > 0:
        # A slow node is better than one that fails.
        slow = [node for node, why in standing.items() if why.kind == "slow"]
        if last.evidence[0].kind == "slow":
            wanted = wanted[:-lacking]
        elif len(slow) >= lacking:
            last.readmitted = slow[:lacking]
        else:
            return
    last.excluded = wanted


def _is_bad(node: str, attempts: list[Attempt]) -> bool:
    if attempts[-1].evidence_against(node).kind in _VERDICTS:
        return True
    strikes = [
        each
        for each in attempts[-_RECENT_ATTEMPTS:]
        if node in each.blamed and each.evidence_against(node).kind != "slow"
    ]
    return len(strikes) >= _STRIKES


def _nodes_that_had_the_same_fault(earlier: list[Attempt], last: Attempt) -> set[str]:
    """Returns other nodes on which the same rank has failed alike, after the same checkpoint.

    Such a fault follows the rank from node to node, and so lies in its data or its part of the
    model.
    """

    def faults_of(attempt: Attempt) -> dict[tuple[object, ...], str]:
        found = map(attempt.evidence_against, attempt.blamed)
        return {
            (each.kind, each.rank, gist(each), attempt.last_step): each.node
            for each in found
            if each.kind not in _VERDICTS and each.rank is not None
        }

    now = faults_of(last)
    before = [each for attempt in earlier for each in faults_of(attempt).items()]
    return {node for fault, node in before if now.get(fault, node) != node}
