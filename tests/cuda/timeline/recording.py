"""Records the fourth step of any training script under the null GPU."""

import os
import runpy
import sys
import time
from collections import defaultdict
from pathlib import Path

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from tests.cuda import alone, driver
from tests.cuda.timeline.matching import operations_of
from tests.cuda.timeline.step import Step

_CLOCK_MARGIN_NS = 3000


def _show_custom_operators():
    """torch 2.16 calls some of them by a short cut, on which the profiler does not see them."""
    for operator in torch._library.custom_ops.OPDEFS.values():
        if switch := getattr(operator._opoverload, "_enable_pyobj_dispatch", None):
            switch(False)


class _Recorder:
    """A step runs from the end of an optimizer's step to the end of the same optimizer's next.

    The first two steps compile and allocate. The third gives the host's time, and the fourth runs
    under the profiler.
    """

    def __init__(self, finish):
        self._finish = finish
        self._profiler = torch.autograd.profiler.profile(
            record_shapes=True, profile_memory=True, use_kineto=True
        )
        self._cpu_times = defaultdict(list)
        self._counts_before = None
        self._optimizer_edges = []
        self._depth = 0  # One optimizer may step others.

    def before_optimizer(self, *_):
        if not self._depth:
            self._optimizer_edges.append(time.time_ns())
        self._depth += 1

    def after_optimizer(self, optimizer, *_):
        self._depth -= 1
        if not self._depth:
            self._optimizer_edges.append(time.time_ns())
        cpu_times = self._cpu_times[optimizer]
        cpu_times.append(time.process_time())
        if len(cpu_times) == 3 and not self._counts_before:
            self._start()
        elif len(cpu_times) == 4:
            self._finish(self._stop(cpu_times[2] - cpu_times[1]))

    def _start(self):
        _show_custom_operators()
        self._profiler.__enter__()
        driver.set_margin(_CLOCK_MARGIN_NS)
        driver.clear_trace()
        self._counts_before = driver.Counts.so_far()

    def _stop(self, cpu_seconds):
        # These come first, because the profiler waits for the device when it stops.
        trace, counts = driver.take_trace(), driver.Counts.so_far() - self._counts_before
        self._profiler.__exit__(None, None, None)
        operations = operations_of(trace, self._profiler.kineto_results, self._optimizer_edges)
        peak_gib = torch.cuda.max_memory_allocated() / 2**30
        return Step(operations, cpu_seconds, peak_gib, counts._asdict())


def record(ranks, command, use):
    """Runs a script as rank 0 of `ranks`, passes its step to `use`, and ends the process."""

    def finish(step):
        use(step)
        sys.stdout.flush()
        os._exit(
            0
        )  # The script is in the middle of a step, and would take an exception for a fault.

    os.environ["WORLD_SIZE"] = str(ranks)
    alone.compile_quickly()
    alone.fake_process_groups()
    recorder = _Recorder(finish)
    register_optimizer_step_pre_hook(recorder.before_optimizer)
    register_optimizer_step_post_hook(recorder.after_optimizer)
    sys.argv = command
    sys.path.insert(0, str(Path(command[0]).resolve().parent))
    try:
        runpy.run_path(command[0], run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise
    sys.exit("The script ended before its fourth step.")
