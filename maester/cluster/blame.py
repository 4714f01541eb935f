"""Works out which node was first at fault in an attempt, from the ranks' evidence and srun's log.

When one rank fails, all others soon fail too. So only what came first counts, and what several
nodes had alike counts against none.
"""

import re
from collections import Counter
from typing import NamedTuple

from maester.job.evidence import Evidence

_MOST_EVIDENCE = 16
_SRUN_EXIT = re.compile(r"^srun: error: (\S+): tasks? (\d+)[\d,-]*: (.+)", re.MULTILINE)
_ENDED_BY_SLURM = ("Terminated", "User defined signal", "Interrupt")


class Blame(NamedTuple):
    nodes: list[str]
    evidence: list[Evidence]
    """This is what came first. Without `nodes`, it shows why none is blamed."""


def verdicts_among(evidence: list[Evidence]) -> Blame:
    """Blames the nodes that the ranks have found corrupt, or else those that they found slow."""
    found = _of_kind(evidence, "corrupt") or _of_kind(evidence, "slow")
    return _against(found)


def first_at_fault(
    evidence: list[Evidence], log: str, nodes: list[str], ranks_per_node: int
) -> Blame:
    """Blames the node with which an attempt's failure began, if it began with one.

    Args:
        evidence: What the ranks have recorded, from the earliest on.
        log: The attempt's part of SLURM's log.
        nodes: The attempt's nodes, in the order of their ranks.
    """
    if failed := re.search(r"^srun: error: Node failure on ([\w.-]+)$", log, re.MULTILINE):
        return _against([Evidence(kind="crash", node=failed[1], detail="SLURM lost the node")])
    if absent := _absent_ranks(log, nodes, ranks_per_node):
        return _against_a_minority(absent, nodes)
    own_word = [each for each in evidence if each.kind not in ("slow", "corrupt", "lost")]
    deaths = _silent_deaths(log, evidence)
    # A rank that a signal has ended could record nothing, and the others' errors came after that.
    is_by_signal = bool(deaths) and "Exited" not in deaths[0].detail
    if not own_word or (is_by_signal and all(each.kind == "crash" for each in own_word)):
        # The watchdog's exit is silent too, but it prints its reason.
        is_explained = not is_by_signal and re.search(r"^Error: ", log, re.MULTILINE)
        return _unless_shared([] if is_explained else deaths)
    found = _of_kind(own_word, own_word[0].kind)
    if found[0].kind == "hang":
        return _by_majority(found)
    if found[0].kind == "preflight":
        return _against_a_minority(found, nodes)
    return _unless_shared(found)


def gist(evidence: Evidence) -> str:
    """Returns the detail without its node and numbers, in which an error differs between ranks."""
    return re.sub(rf"\b{re.escape(evidence.node)}\b|0x[0-9a-f]+|\d+", "", evidence.detail)


def _silent_deaths(log: str, evidence: list[Evidence]) -> list[Evidence]:
    """Returns the ranks that srun has seen end without a word of their own, in that order.

    srun ends the other ranks once one has failed, and so only a first death by SIGKILL counts.
    """
    spoke = {each.rank for each in evidence if each.kind in ("crash", "program", "lost")}
    is_out_of_memory = re.search(r"oom[-_]kill|Out Of Memory", log)
    return [
        Evidence(
            kind="program" if is_out_of_memory else "crash",
            node=node,
            rank=int(rank),
            detail=f"srun reports: {how}",
        )
        for number, (node, rank, how) in enumerate(_SRUN_EXIT.findall(log))
        if int(rank) not in spoke
        and not how.startswith(_ENDED_BY_SLURM)
        and not (number and how == "Killed")
    ]


def _absent_ranks(log: str, nodes: list[str], ranks_per_node: int) -> list[Evidence]:
    """Returns the ranks for which rank 0 has waited in vain at the start."""
    found = re.search(r"^Error: The rank\(s\) (.+) did not join within", log, re.MULTILINE)
    return [
        Evidence(kind="hang", node=nodes[rank // ranks_per_node], rank=rank, detail="never joined")
        for rank in map(int, re.findall(r"\d+", found[1] if found else ""))
        if rank < len(nodes) * ranks_per_node
    ]


def _unless_shared(found: list[Evidence]) -> Blame:
    """Blames the node of the earliest error, unless another node has had the same one."""
    alike = [each for each in found if gist(each) == gist(found[0])]
    is_the_nodes = len({each.node for each in alike}) == 1 and alike[0].kind != "program"
    return _against(alike) if is_the_nodes else _against_none(alike)


def _by_majority(found: list[Evidence]) -> Blame:
    (node, votes), *others = Counter(each.node for each in found).most_common()
    if others and others[0][1] == votes:
        return _against_none(found)
    return _against([each for each in found if each.node == node])


def _against_a_minority(found: list[Evidence], nodes: list[str]) -> Blame:
    blame = _against(found)
    return blame if len(blame.nodes) <= max(1, len(nodes) // 2) else _against_none(found)


def _against(found: list[Evidence]) -> Blame:
    """Blames each node that the evidence names, and keeps the earliest piece against each."""
    earliest = {each.node: each for each in reversed(found)}
    return Blame(sorted(earliest), sorted(earliest.values(), key=lambda each: each.time))


def _against_none(found: list[Evidence]) -> Blame:
    return Blame([], _against(found).evidence[:_MOST_EVIDENCE])


def _of_kind(evidence: list[Evidence], kind: str) -> list[Evidence]:
    return [each for each in evidence if each.kind == kind]
