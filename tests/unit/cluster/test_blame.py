"""Which node is blamed, and which excluded, for ends that are costly to bring about."""

import json
import shlex
import shutil

import pytest
import torch
import torch.distributed as dist

from maester.cluster.allocation import Allocation
from maester.cluster.attempts import DONE, GIVE_UP, REQUEUE, begin, end
from maester.cluster.blame import first_at_fault
from maester.errors import NodeError, UserError
from maester.job.attempts_file import read_attempts
from maester.job.events import finish_notifying
from maester.job.evidence import Evidence, can_replace_a_node, record
from maester.job.folder import JobFolder, slurm_log
from maester.launcher import SUBMITTED
from maester.training.guards.crashes import kind_of
from tests.support.paths import FIXTURES

NODES = ["a", "b", "c", "d"]
GLOO = "[/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:547] Connection closed by peer"


def seen(kind, node, detail="it broke", rank=None):
    return Evidence(kind=kind, node=node, rank=rank or 2 * NODES.index(node), detail=detail)


def srun(*exits):
    return "".join(f"srun: error: {each}\n" for each in exits)


FAILURES = {
    "killed": ([], srun("c: task 4: Killed", "a: tasks 0-1: Killed", "b: task 2: Terminated"), "c"),
    "a victim leaves first": (
        [seen("lost", "a")],
        srun("a: task 0: Exited with exit code 1", "b: task 3: Bus error (core dumped)"),
        "b",
    ),
    "a victim's error is not known as one": (
        [seen("crash", "a")],
        srun("b: task 2: Killed", "a: task 0: Exited with exit code 1"),
        "b",
    ),
    "no container": ([], srun("d: tasks 6-7: Exited with exit code 255"), "d"),
    "no container anywhere": (
        [],
        srun(*(f"{x}: task 1: Exited with exit code 9" for x in "ab")),
        "",
    ),
    "a library's fault": ([], srun(*(f"{x}: task 1: Segmentation fault" for x in "ab")), ""),
    "too little memory": ([], "Detected 1 oom_kill event\n" + srun("b: task 2: Killed"), ""),
    "a lost node": ([seen("lost", "a")], srun("Node failure on d", "a: task 0: Killed"), "d"),
    "the first error": (
        [seen("lost", "a"), seen("crash", "c", "ECC"), seen("crash", "b")],
        "",
        "c",
    ),
    "one error on two nodes": ([seen("crash", x, f"{x} at {ord(x)}") for x in "bc"], "", ""),
    "bad data": ([seen("program", "b"), seen("crash", "a")], srun("c: task 4: Aborted"), ""),
    "a hang": ([seen("hang", x) for x in "acc"], srun("a: task 1: Exited with exit code 1"), "c"),
    "a hang without agreement": ([seen("hang", x) for x in "ac"], "", ""),
    "a hang of all": (
        [],
        "Error: the job made no progress\n" + srun("a: task 1: Exited with exit code 1"),
        "",
    ),
    "absent ranks": ([], "Error: The rank(s) 4 and 5 did not join within init_timeout", "c"),
    "most are absent": ([], "Error: The rank(s) 2, 4 and 6 did not join within init_timeout", ""),
    "preflight": ([seen("preflight", x) for x in "bd"], "Error: b is broken", "bd"),
    "preflight fails everywhere": ([seen("preflight", x) for x in NODES], "Error: all fail", ""),
}


@pytest.mark.parametrize(("evidence", "log", "expected"), FAILURES.values(), ids=FAILURES)
def test_the_node_that_was_first_at_fault(evidence, log, expected):
    blame = first_at_fault(evidence, log, NODES, ranks_per_node=2)
    assert blame.nodes == list(expected)
    assert {*blame.nodes} <= {each.node for each in blame.evidence}


@pytest.mark.parametrize(
    ("error", "on_several_nodes", "on_one"),
    [
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), "crash", "crash"),
        (dist.DistBackendError("NCCL error\nCuda failure 'launch failure'"), "crash", "crash"),
        (NodeError("a cannot start its GPU"), "crash", "crash"),
        (OSError("Input/output error"), "crash", "program"),
        (RuntimeError("mat1 and mat2 shapes cannot be multiplied"), "crash", "program"),
        (RuntimeError("CUDA error: device-side assert triggered"), "program", "program"),
        (torch.OutOfMemoryError("CUDA out of memory"), "program", "program"),
        (UserError("The data for step 3 is bad."), "program", "program"),
        (KeyError("labels"), "program", "program"),
        (RuntimeError(GLOO), "lost", "lost"),
        (RuntimeError("Rank 3 has ended, or cannot be reached."), "lost", "lost"),
        (dist.DistNetworkError("Broken pipe"), "lost", "lost"),
    ],
)
def test_whose_fault_an_error_can_be(error, on_several_nodes, on_one):
    assert (kind_of(error, False), kind_of(error, True)) == (on_several_nodes, on_one)


class Submission:
    """Plays SLURM, which gives the job the first two nodes that it does not avoid."""

    def __init__(self, config, nodes):
        self.config, self.job, self.nodes = config, JobFolder.of(config), nodes
        self.job.log(0).parent.mkdir(parents=True)
        self.avoided, self.step = ["z"], 0

    def begin(self):
        usable = [node for node in self.nodes if node not in self.avoided]
        allocation = Allocation(tuple(usable[:2]), tuple(self.avoided), len(usable))
        return begin(self.job, self.config, "1", allocation)[0]

    def meets(self, kind, *nodes, saves=False, obeys=True, rank=None):
        assert self.begin() == DONE
        self.could_replace = can_replace_a_node(self.job)
        slurm_log(self.job.root, "1").write_text("Error: it went wrong")
        for node in nodes:
            record(self.job, seen(kind, node, rank=rank), witness=0)
        if saves:
            self.step += 1
            self.job.checkpoint(self.step).mkdir(parents=True)
        if kind == "slow":
            self.job.write_status("stopped", "a slow node" if self.could_replace else "SIGUSR1", 1)
        verdict, _ = end(self.job, self.config, "RUNNING|None|N/A|")
        if obeys and self.job.exclusions.exists():
            self.avoided = self.job.exclusions.read_text().split(",")
        return verdict, "".join(self.avoided)

    @property
    def last(self):
        return read_attempts(self.job)[-1]


@pytest.fixture
def submit(tiny, monkeypatch):
    monkeypatch.setenv(SUBMITTED, "cpu")
    return lambda nodes=NODES, **settings: Submission(tiny(**settings), nodes)


@pytest.mark.parametrize("kind", ["crash", "hang", "preflight"])
def test_a_node_that_keeps_failing_is_excluded_and_the_job_gets_its_retries_back(submit, kind):
    job = submit()
    assert [job.meets(kind, "b") for _ in range(2)] == [(REQUEUE, "z"), (REQUEUE, "zb")]
    assert job.last.evidence_against("b").kind == kind
    assert [job.meets("program", "a")[0] for _ in range(3)] == [REQUEUE, REQUEUE, GIVE_UP]


def test_failures_far_apart_exclude_no_node(submit):
    job = submit()
    for _ in range(3):
        assert job.meets("crash", "b", saves=True) == (REQUEUE, "z")
        assert {job.meets("lost", "a", saves=True) for _ in range(4)} == {(REQUEUE, "z")}


def test_a_fault_that_follows_its_rank_to_another_node_clears_the_first(submit):
    job = submit()
    found = [job.meets("crash", node, rank=1) for node in "bbc"]
    assert found == [(REQUEUE, "z"), (REQUEUE, "zb"), (GIVE_UP, "z")]
    assert (job.last.blamed, job.last.readmitted) == ([], ["b"])


@pytest.mark.parametrize("limit", [{"max_excluded_nodes": 1}, {"nodes": NODES[:3]}], ids=str)
def test_at_the_limit_a_slow_node_stays_or_makes_room_and_a_corrupt_one_ends_the_job(submit, limit):
    job = submit(**limit)
    assert (job.meets("slow", "a", saves=True), job.last.outcome) == ((REQUEUE, "za"), "bad node")
    assert (job.meets("slow", "b", saves=True), job.could_replace) == ((REQUEUE, "za"), False)
    assert job.meets("corrupt", "c") == (REQUEUE, "zc")
    assert job.meets("corrupt", "b") == (GIVE_UP, "zc")
    why = "there is no other node" if "nodes" in limit else "max_excluded_nodes is reached"
    assert f"b cannot be excluded, as {why}" in job.last.error


def test_both_suspects_of_wrong_numbers_go(submit):
    assert submit().meets("corrupt", "a", "b") == (REQUEUE, "zab")


@pytest.mark.parametrize(("kind", "in_the_end"), [("slow", DONE), ("corrupt", GIVE_UP)])
def test_a_slurm_that_ignores_the_exclusion_cannot_make_the_job_loop(submit, kind, in_the_end):
    job = submit()
    job.meets(kind, "b", obeys=False)
    assert [job.begin() for _ in range(3)] == [REQUEUE, REQUEUE, in_the_end]
    assert in_the_end == GIVE_UP or not can_replace_a_node(job.job)


def test_evidence_counts_also_if_the_script_has_died_with_its_node(submit):
    job = submit()
    job.begin()
    record(job.job, seen("corrupt", "a"), witness=1)
    (job.job.evidence / "crash-cut-short.json").write_text("{")
    assert job.begin() == REQUEUE
    assert job.job.exclusions.read_text() == "z,a"


def test_the_owner_hears_of_each_end_once(submit, tmp_path):
    heard = tmp_path / "heard"
    job = submit(notify_command=f"cat >>{shlex.quote(str(heard))}", nodes=NODES[:3])
    for node in "bc":
        job.meets("corrupt", node)
        end(job.job, job.config, "RUNNING|None|N/A|")
    finish_notifying()
    events = [json.loads(line) for line in heard.read_text().splitlines()]
    assert sorted((each["event"], each["node"] or "") for each in events) == [
        *(("end", ""), ("excluded", "b"), ("failure", "b"), ("failure", "c"))
    ]


@pytest.mark.parametrize(("version", "avoided"), [(1, None), (2, "node2")])
def test_stored_attempts_are_carried_on(tiny, version, avoided):
    (job := JobFolder.of(tiny())).log(0).parent.mkdir(parents=True)
    shutil.copy(FIXTURES / f"attempts-{version}.json", job.attempts)
    before = read_attempts(job)
    assert begin(job, tiny(), before[-1].slurm_job)[0] == DONE
    assert read_attempts(job)[:-2] == before[:-1]
    assert (job.exclusions.read_text() if job.exclusions.exists() else None) == avoided
