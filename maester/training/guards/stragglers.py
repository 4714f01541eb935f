"""Times each rank's own work, names the slowest in the metrics, and acts if a node stays slow."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from maester.config.settings import IGNORED
from maester.data.dataset import Batch
from maester.distributed.activity import Stopwatch
from maester.distributed.world import World
from maester.errors import Warn
from maester.hardware.clocks import clock_of
from maester.hardware.device import wait_for_device
from maester.job.events import notify
from maester.job.evidence import Evidence, can_replace_a_node, record
from maester.monitor.sinks import Metrics
from maester.resolve.spec import RunSpec
from maester.training.guards.slow_nodes import Load, SlowNodes, lower_median
from maester.training.guards.stopping import StopRequests


class Stragglers:
    """A GPU is timed only in logged steps, as the events cost its host time. Data always is."""

    def __init__(self, spec: RunSpec, world: World, requests: StopRequests, warn: Warn):
        self._spec = spec
        self._world = world
        self._requests = requests
        self._warn = warn
        self._clock = clock_of(world.device) if world.size > 1 else None
        guards = spec.guards
        self._slow_nodes = (
            SlowNodes(spec.dims, world.nodes, guards.slow_node_ratio, guards.slow_node_seconds)
            if guards.slow_node_ratio and world.rank == 0
            else None
        )
        self._reported: set[str] = set()
        self._is_first_line = True
        self._begin_line()

    @contextmanager
    def timing(self, batch: Batch, data_wait: float, is_logged: bool) -> Iterator[None]:
        """Times the step on that batch, for which the rank has waited `data_wait` seconds."""
        self._steps += 1
        self._data_wait += data_wait
        if not (self._stopwatch and self._clock and (is_logged or self._clock.is_free)):
            yield
            return
        with self._stopwatch.running():
            yield
        self._timed_steps += 1
        self._attended_keys += int(batch["position_ids"].sum(dtype=np.int64))
        self._labels += int((batch["labels"] != IGNORED).sum())

    def measure(self, step: int) -> Metrics:
        """Gives rank 0 the metrics of a logged step. All ranks must call this together."""
        if not self._stopwatch:
            return {}
        loads = np.array(self._world.gather_on_rank0(self._own_load(self._stopwatch)))
        seconds = time.monotonic() - self._line_began
        self._begin_line()
        if self._world.rank:
            return {}
        if self._slow_nodes and not self._is_first_line:  # That one has the compiling.
            for evidence in self._slow_nodes.add(loads, seconds):
                self._act_on(evidence.model_copy(update={"step": step}))
        self._is_first_line = False
        each = Load(*loads.T)
        own_seconds = np.asarray(each.passes + each.update + each.data)
        rank = int(own_seconds.argmax())
        slowest = Load(*loads[rank].tolist())
        return {
            "slowest_rank": rank,
            "slowest_node": self._world.nodes[rank],
            "slowest_rank_ratio": float(own_seconds[rank] / lower_median(own_seconds)),
            "slowest_rank_compute_seconds": slowest.passes + slowest.update,
            "slowest_rank_data_seconds": slowest.data,
        }

    def _own_load(self, stopwatch: Stopwatch) -> tuple[float, ...]:
        """Returns a `Load` as a plain tuple, which is quicker to send."""
        wait_for_device(self._world.device)
        seconds, steps = stopwatch.read(), self._timed_steps
        load = Load(
            passes=seconds["passes"] / steps,
            update=seconds["update"] / steps,
            data=self._data_wait / self._steps,
            waiting=seconds["waiting"] / steps,
            attended_keys=self._attended_keys / steps,
            labels=self._labels / steps,
            expert_rows=stopwatch.expert_rows / steps,
        )
        return tuple(load)

    def _begin_line(self) -> None:
        self._stopwatch = Stopwatch(self._clock) if self._clock else None
        self._line_began = time.monotonic()
        self._steps = self._timed_steps = self._attended_keys = self._labels = 0
        self._data_wait = 0.0

    def _act_on(self, evidence: Evidence) -> None:
        """Stops the job if it can get another node, and else tells of each slow one once."""
        if evidence.node in self._reported:
            return
        self._reported.add(evidence.node)
        job = self._spec.job
        if is_replaceable := can_replace_a_node(job):
            record(job, evidence, self._world.rank)
            self._requests.note_a_slow_node()
        outcome = "saves, to go on without it" if is_replaceable else "goes on with it"
        message = f"A node is slow: {evidence.detail}. The job {outcome}."
        self._warn(message)
        where = evidence.model_dump(include={"step", "node", "rank"})
        notify(job, self._spec.guards, "slow", message, **where)
