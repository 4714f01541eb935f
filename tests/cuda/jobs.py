"""Running `train.py` under the null GPU, and what it asked of the card."""

import json
import os
import sys
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import torch

from maester.config import load_config
from tests.cuda import alone, driver
from tests.cuda.ahead_of_time import recording_kernels
from tests.cuda.driver import Counts
from tests.cuda.overlaps import collectives_in, trace_grouped_matmuls
from tests.support.live import before_call
from tests.support.ranks import run_together

BRIEF = {"train_num_steps": 3, "num_epochs": None, "dataset.num_data_workers": 0}
TRACED = {"enable_profiling": True, "profile_freq": 3}
UNSAVED = {"enable_checkpoint": False, "model_weights_only": False}


@dataclass
class Outcome:
    """Of rank 0."""

    status: int = 0
    output: str = ""
    steps: list[Counts] = field(default_factory=list)
    """From the start of each step to that of the next. The second is neither logged nor saved."""
    collectives: list = field(default_factory=list)
    """Those of the second step."""
    peak_gib: float = 0
    """The most that torch's tensors took of the card."""
    peak_reserved_gib: float = 0
    """The most that torch's cache held of it."""
    nccl_gib: float = 0
    """The most that NCCL took of the card, outside that cache."""
    nccl_gib_after_model: float = 0
    """What NCCL took from the moment when the job began to build its model."""
    nccl_gib_in_steps: float = 0
    """What it took from the start of the first step on."""
    pinned_gib: float = 0
    """The most host memory that was pinned, in blocks of the size that the driver was asked for."""
    kernels: list = field(default_factory=list)
    """Those that Triton compiled."""

    @property
    def warnings(self):
        return [line for line in self.output.splitlines() if "Warning" in line]

    def assert_within(self, launches, teraflop, gib):
        """Counts do not vary from run to run, so these are close above today's."""
        step = self.steps[1]
        found = step.launches, step.matmul_flops / 1e12, step.collective_bytes / 2**30
        assert all(a <= b for a, b in zip(found, (launches, teraflop, gib), strict=True)), found
        assert self.peak_gib <= 72

    def beside(self, kind, mib):
        """For each collective of that kind and size, how many matmuls may run beside it."""
        found = (x for x in self.collectives if x.kind == kind and round(x.size / 2**20) == mib)
        return [each.matmuls_beside for each in found]

    def assert_clean(self, host_waits=0, step=1):
        assert self.status == 0 and not self.warnings, self.output
        assert self.steps[step].matmuls and self.steps[step].host_waits == host_waits, self.steps


def traced_operators(folder):
    """Of a job with the settings `TRACED`."""
    (trace,) = folder.glob("jobs/*/traces/step-3/*0.json")
    return {event.get("name") for event in json.loads(trace.read_text())["traceEvents"]}


def on_text(corpus):
    return {"tokenizer_name": corpus / "tokenizer", "dataset.data_dirs": [corpus / "code"]}


def flags(settings):
    def text(value):
        return str(value) if isinstance(value, str | Path) else json.dumps(value, default=str)

    return [f"--{name}={text(value)}" for name, value in settings.items()]


def train(corpus, folder, recipe, settings=None, ranks=1, card=90, setup=None, saves=False):
    """`setup()` runs first in each process, to plant a fault.

    Only rank 0 runs, unless the job `saves`: for that the ranks must really talk to each other.
    """
    settings = BRIEF | on_text(corpus) | ({} if saves else UNSAVED) | (settings or {})
    words = [recipe, *flags({"dump_dir": folder / "jobs"} | settings)]
    environment = {
        **os.environ,
        "NULL_GPU_ARCH": str(card),
        "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),  # So that Triton sees every kernel.
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(min(ranks, alone.CARDS_IN_NODE)),
        **alone.even_routing(load_config(recipe, settings)),
    }
    present = range(ranks if saves else 1)
    calls = [(_run, words, rank, len(present) < ranks, folder, setup) for rank in present]
    return run_together(calls, environment)[0]


def _run(words, rank, is_alone, folder, setup):
    os.environ |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
    log = folder / f"rank{rank}.out"
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    alone.compile_quickly()
    if is_alone:
        alone.do_without_the_other_ranks()
    if setup:
        setup()
    outcome, marks, nccl_at_model, nccl_at_step = Outcome(), [], [], []

    def mark():
        marks.append(Counts.so_far())
        nccl_at_step.append(driver.nccl_gib_ever())
        trace = driver.take_trace()
        if len(marks) == 3:
            outcome.collectives = collectives_in(trace)

    def mark_the_model():
        nccl_at_model.append(driver.nccl_gib_ever())

    before_call("maester.training.trainer:Trainer.compute_gradients", 0, mark)
    before_call("maester.training.trainer:build_model", 0, mark_the_model)
    trace_grouped_matmuls()
    with recording_kernels() as outcome.kernels:
        try:
            alone.run_train_script(words)
        except SystemExit as end:
            outcome.status = end.code
    sys.stdout.flush()
    outcome.output, outcome.steps = log.read_text(), [b - a for a, b in pairwise(marks)]
    outcome.peak_gib = torch.cuda.max_memory_allocated() / 2**30
    outcome.peak_reserved_gib = torch.cuda.max_memory_reserved() / 2**30
    outcome.nccl_gib, outcome.pinned_gib = driver.peak_nccl_gib(), driver.peak_pinned_gib()
    at_end = driver.nccl_gib_ever()
    outcome.nccl_gib_after_model = at_end - min(nccl_at_model, default=at_end)
    outcome.nccl_gib_in_steps = at_end - min(nccl_at_step, default=at_end)
    return outcome
