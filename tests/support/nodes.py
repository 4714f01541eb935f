"""Jobs whose ranks each count as a node, of which `faulty_nodes.py` may break some."""

import json
import os
from dataclasses import replace

from maester.job import evidence
from maester.job.folder import JobFolder
from maester.launcher import SUBMITTED
from tests.support.jobs import ranks_of, train_on
from tests.support.paths import ROOT
from tests.support.ranks import run_ranks

FAULTY = {"plugins": [ROOT / "tests/support/faulty_nodes.py"]}


def become_a_node(rank, faults):
    """`faults` are by rank. Rank n is on the node `node<n>`."""
    os.environ["SLURMD_NODENAME"] = f"node{rank}"
    os.environ["FAULTS"] = json.dumps({f"node{each}": fault for each, fault in faults.items()})


def run_on_nodes(config, faults=None, has_spare_nodes=False):
    """Returns the job's exit status."""
    if has_spare_nodes:
        evidence.start_afresh(JobFolder.of(config), can_replace_a_node=True)
    (status,) = set(run_ranks(ranks_of(config), train_as_a_node, config, faults, has_spare_nodes))
    return status


def train_as_a_node(world, config, faults=None, is_submitted=False):
    become_a_node(world.rank, faults or {})
    if is_submitted:
        os.environ[SUBMITTED] = "cpu"
    return train_on(replace(world, nodes=[f"node{rank}" for rank in range(world.size)]), config)
