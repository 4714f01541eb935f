"""`make chaos`: kill a job again and again, and compare where it ends with an unbroken run."""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import random
import resource
import signal
import tempfile
import threading
from collections import Counter
from functools import partial
from pathlib import Path

from safetensors.torch import load_file

from maester.checkpoint.manifest import find_damage
from maester.job.folder import JobFolder
from tests.support.compare import assert_all_equal
from tests.support.jobs import checkpoint_tensors, layout, metrics_of, repeatable
from tests.support.live import LiveJob, before_call
from tests.support.tiny import tiny_config, write_toy

STEPS = 16
WORKER, FULL_DISK = "a data worker", "a full disk"

# The function before which a rank dies, the latest call for that, and the ranks that call it.
PHASES = {
    "a random moment": ("maester.training.startup:damaged_newest", 1, [0, 1]),
    "loading": ("maester.checkpoint.tensors:StoredTensors.fill", 1, [0, 1]),
    WORKER: ("maester.data.feed:Feed.advance", 3, [0, 1]),
    FULL_DISK: ("maester.training.trainer:unscale_and_clip", 3, [0, 1]),
    "a step": ("maester.training.trainer:unscale_and_clip", 4, [0, 1]),
    "gathering the state": ("maester.training.trainer:training_tensors", 2, [0, 1]),
    "copying to the host": ("maester.checkpoint.tensors:wait_for_device", 2, [0, 1]),
    "writing a shard": ("maester.checkpoint.tensors:_Stream.write", 1500, [0, 1]),
    "before the manifest": ("maester.checkpoint.store:write_manifest", 2, [0]),
    "before the rename": ("maester.checkpoint.store:commit_folder", 2, [0]),
    "after the rename": ("maester.training.saver:prune", 2, [0, 1]),
    "removing an old one": ("shutil:rmtree", 2, [0]),
    "exporting": ("maester.hf.export:commit_folder", 1, [0]),
}


def _fill_the_disk(room, target, call, victim, rank, pids):
    """From then on the kernel lets no file of the rank grow beyond `room` bytes."""
    if rank == victim:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        before_call(target, call, partial(resource.setrlimit, resource.RLIMIT_FSIZE, (room, room)))


def _kill_a_worker(target, call, victim, rank, pids):
    """The job must get over that. Once it has, it dies too, so that it lasts for more kills."""

    def kill():
        (worker,) = multiprocessing.active_children()
        worker.kill()

    if rank == victim:
        before_call(target, call, kill)
        before_call(target, call + 7, partial(os.kill, os.getpid(), signal.SIGKILL))


def _plant(everyone, delay, target, call, victim, rank, pids):
    """Kills the victim, or all the job's ranks, `delay` seconds after that call of `target`."""

    def kill():
        others = [pid for pid in pids if pid and pid != os.getpid()] if everyone else []
        for pid in [*others, os.getpid()]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def kill_later():
        timer = threading.Timer(delay, kill)
        timer.daemon = True
        timer.start()

    if rank == victim:
        before_call(target, call, kill_later if delay else kill)


def campaign(make_config, kills, seed=0):
    """Returns the kills by phase and kind of save, and how many jobs they took."""
    chance, done = random.Random(seed), Counter()

    def is_enough():
        """A job may end before a planted kill, and which ones do depends on the clock."""
        has_hit_all = {phase for phase, _ in done} == PHASES.keys()
        return done.total() >= (kills if has_hit_all else 2 * kills)

    shared = layout(shard=2) | {"train_num_steps": STEPS, "train_batch_size": 4}
    with LiveJob(unbroken := make_config(job_name="unbroken", **shared)) as live:
        assert live.statuses() == [0, 0], live.output()
    shared |= {"checkpoint_interval": 2, "checkpoint_keep_last": 1}
    phases = {
        True: itertools.cycle(PHASES),
        False: itertools.cycle(p for p in PHASES if "host" not in p),
    }
    for jobs in itertools.count(1):
        is_async = jobs % 2 == 1
        without, with_workers = (
            make_config(
                job_name=f"job{jobs}",
                checkpoint_async=is_async,
                dataset={"num_data_workers": count},
                **shared,
            )
            for count in (0, 1)
        )
        config = with_workers if jobs % 5 == 3 else without  # They are slow to start.
        if jobs % 4 > 1:  # So that it has an export to replace. The step is within the warmup.
            assert not _was_killed(config.model_copy(update={"train_num_steps": 1}), None, chance)
        while True:
            phase = None if is_enough() else next(phases[is_async])
            if not _was_killed(with_workers if phase == WORKER else config, phase, chance):
                break
            done[phase, "async" if is_async else "sync"] += 1
        _assert_same_end(config, unbroken)
        if is_enough():
            return done, jobs


def _was_killed(config, phase, chance):
    """Starts the job with a kill planted in that phase, and checks what it leaves behind."""
    job = JobFolder.of(config)
    setup = None
    if phase:
        target, calls, ranks = PHASES[phase]
        delay = chance.uniform(0.001, 1.0) if phase == "a random moment" else 0
        plant = {
            WORKER: _kill_a_worker,
            FULL_DISK: partial(_fill_the_disk, int(2 ** chance.uniform(0, 16))),
        }.get(phase, partial(_plant, chance.random() < 0.5, delay))
        setup = partial(plant, target, chance.randint(1, calls), chance.choice(ranks))
    before = job.saved_steps()
    with LiveJob(config, setup) as live:
        statuses = live.statuses()  # A survivor must end by itself.
        killed = -signal.SIGKILL in statuses or (phase == FULL_DISK and 2 in statuses)
        assert killed or statuses == [0, 0], (phase, statuses, live.output())
        assert phase != WORKER or "in a row" not in live.output()
    assert max(job.saved_steps(), default=0) >= max(before, default=0)
    assert not [
        damage for step in job.saved_steps() for damage in find_damage(job.checkpoint(step))
    ]
    return killed


def _assert_same_end(config, unbroken):
    ours, theirs = JobFolder.of(config), JobFolder.of(unbroken)
    assert repeatable(metrics_of(config)) == repeatable(metrics_of(unbroken))
    assert_all_equal(*(checkpoint_tensors(job.checkpoint(STEPS)) for job in (ours, theirs)))
    assert_all_equal(*(load_file(job.export / "model.safetensors") for job in (ours, theirs)))
    assert [path.name for path in ours.checkpoints.iterdir()] == [f"step-{STEPS}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=120)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        make_config = partial(tiny_config, write_toy(Path(folder)), Path(folder, "jobs"))
        done, jobs = campaign(make_config, options.kills, options.seed)
    print(f"{'killed by or during':<22}{'async':>6}{'sync':>6}")
    for phase in PHASES:
        print(f"{phase:<22}{done[phase, 'async']:>6}{done[phase, 'sync']:>6}")
    print(f"{done.total()} kills of {jobs} jobs. Each ended as the unbroken run, bit for bit.")


if __name__ == "__main__":
    main()
