"""What a job does once a device has computed wrong numbers."""

from maester.distributed.world import World
from maester.job.events import notify
from maester.job.evidence import Evidence, can_replace_a_node, record
from maester.monitor.console import Console
from maester.resolve.spec import RunSpec
from maester.training.guards.corruption import Corruption

_MOST_TRIES = 2
"""A job that keeps its devices goes back to one checkpoint this often, as a fault may pass."""


class GoingBack:
    """Decides whether the job goes back to its newest checkpoint here, or ends this attempt."""

    def __init__(self, world: World):
        self._world = world
        self._returns: list[int] = []
        """The job has gone back to each of these steps."""

    def tries_again(self, fault: Corruption, spec: RunSpec, console: Console) -> bool:
        """Reports the fault, and records the job's failure unless it goes on. Rank 0 calls it."""
        job = spec.job
        saved = max(job.saved_steps(), default=0)
        back = f"the checkpoint of step {saved}" if saved else "its start"
        by_node = {self._world.nodes[rank]: rank for rank in reversed(fault.suspects)}
        gets_other_nodes = bool(by_node) and can_replace_a_node(job)
        tries_again = not gets_other_nodes and self._returns.count(saved) < _MOST_TRIES
        self._returns.append(saved)

        reason = f"a device computes wrong numbers: {fault}"
        if tries_again:
            message = f"By step {fault.step}, {reason}. The job goes back to {back}."
            console.warn(message)
        else:
            message = f"{reason}. Start the job on other devices, and it goes on from {back}."
            console.say(f"Error: {message}")
            job.write_status("failed", reason)
            for node, rank in by_node.items():
                seen = Evidence(
                    kind="corrupt", node=node, rank=rank, detail=str(fault), step=fault.step
                )
                record(job, seen, self._world.rank)
        only_node, its_rank = by_node.popitem() if len(by_node) == 1 else (None, None)
        notify(job, spec.guards, "corrupt", message, step=fault.step, node=only_node, rank=its_rank)
        return tries_again
