"""Running `train.py` under the null GPU, and what it asked of the card."""

import ctypes
import json
import os
import runpy
import sys
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

from maester.config import load_config
from maester.models.registry import resolve_architecture
from maester.parallel.tree import Tree
from maester.parallel.world import World
from tests.cuda.ahead_of_time import recording_kernels
from tests.cuda.overlaps import collectives_in, take_trace, trace_grouped_matmuls
from tests.support.live import before_call
from tests.support.ranks import run_together

SCRIPT = Path(__file__).parents[2] / "train.py"
BRIEF = {"train_num_steps": 3, "num_epochs": None, "dataset.num_data_workers": 0}
TRACED = {"enable_profiling": True, "profile_freq": 3}
UNSAVED = {"enable_checkpoint": False, "model_weights_only": False}


class Counts(NamedTuple):
    """In the order of `Counter` in null_gpu/null_gpu.h."""

    kernels: float
    """Launches other than cuBLAS's."""
    matmuls: float
    matmul_flops: float
    host_waits: float
    collectives: float
    collective_bytes: float

    @classmethod
    def so_far(cls):
        array = ctypes.c_double * len(cls._fields)
        return cls(*array.in_dll(ctypes.CDLL(None), "null_gpu_counts"))

    @property
    def launches(self):
        return self.kernels + self.matmuls

    def __sub__(self, other):
        return Counts(*(a - b for a, b in zip(self, other, strict=True)))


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
    environment = (
        os.environ
        | _even_routing(load_config(recipe, settings))
        | {
            "NULL_GPU_ARCH": str(card),
            "TORCHINDUCTOR_CACHE_DIR": str(
                folder / "inductor"
            ),  # So that Triton sees every kernel.
            "DISABLE_PTXAS_OPT": "1",  # These kernels never run. Spills are counted elsewhere.
            "TRITON_DISABLE_LINE_INFO": "1",
            "WORLD_SIZE": str(ranks),
            "LOCAL_WORLD_SIZE": str(ranks),
        }
    )
    present = range(ranks if saves else 1)
    calls = [(_run, words, rank, len(present) < ranks, folder, setup) for rank in present]
    return run_together(calls, environment)[0]


def _even_routing(config):
    """The rows of a chunk that each expert rank sends to each other one, for the host to read."""
    if (ranks := config.expert_parallel_degree) == 1:
        return {}
    tokens = config.microbatch_size * config.seq_len // config.context_parallel_degree
    chunks = config.expert_parallel_chunks or 2
    rows = tokens * resolve_architecture(config, 1).n_active_experts // ranks // chunks
    return {"NULL_GPU_LIST_LENGTH": str(2 * ranks * chunks), "NULL_GPU_LIST_VALUE": str(rows)}


def _zeros(seed, name, spec, part):
    return torch.zeros(()).expand([each.stop - each.start for each in part])


def _run(words, rank, is_alone, folder, setup):
    os.environ |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
    log = folder / f"rank{rank}.out"
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    torch._inductor.config.triton.autotune_pointwise = False  # There is nothing to time.
    if is_alone:  # Drawing a large model's weights would take a third of the time.
        mock.patch("maester.checkpoint.loading.initial_weights", _zeros).start()
        do_without_the_other_ranks()
        mock.patch("maester.parallel.world.device_identity", return_value=None).start()
    if setup:
        setup()
    outcome, marks = Outcome(), []

    def mark():
        marks.append(Counts.so_far())
        trace = take_trace()
        if len(marks) == 3:
            outcome.collectives = collectives_in(trace)

    before_call("maester.training.trainer:Trainer.train_step", 0, mark)
    trace_grouped_matmuls()
    sys.argv = [str(SCRIPT), *words]
    with recording_kernels() as outcome.kernels:
        try:
            runpy.run_path(str(SCRIPT), run_name="__main__")
        except SystemExit as end:
            outcome.status = end.code
    sys.stdout.flush()
    outcome.output, outcome.steps = log.read_text(), [b - a for a, b in pairwise(marks)]
    outcome.peak_gib = torch.cuda.max_memory_allocated() / 2**30
    return outcome


def do_without_the_other_ranks():
    """NCCL's process group is the real one. On the host, the absent ranks echo this one."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401

    start, new_group = dist.init_process_group, dist.new_group

    def start_alone(backend, **options):
        place = {"rank": 0, "world_size": int(os.environ["WORLD_SIZE"])}
        return start(without_gloo(backend), **options | place | {"store": dist.HashStore()})

    def new_group_alone(*args, backend=None, **options):
        return new_group(*args, backend=without_gloo(backend), **options)

    def without_gloo(backend):
        return backend and backend.replace("gloo", "fake")

    mock.patch.multiple(dist, init_process_group=start_alone, new_group=new_group_alone).start()
    mock.patch("torch.distributed.device_mesh.new_group", new_group_alone).start()
    mock.patch("maester.parallel.world.connect", lambda *_: Tree(0, {})).start()
    mock.patch.multiple(
        World,
        gather_on_rank0=lambda world, value: [value] * world.size,
        scatter=lambda world, values: values[0],
    ).start()
