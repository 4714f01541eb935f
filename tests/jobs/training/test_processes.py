"""Signals, the stop file, the lock, and ranks that die or hang."""

import contextlib
import errno
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

from maester import progress
from maester.errors import UserError
from maester.job.folder import JobFolder
from maester.torch_compat import default_store
from maester.training.guards import watchdog
from tests.support.jobs import column, layout, metrics_of, repeatable, run_job, train_on
from tests.support.live import LiveJob, before_call, wait_until, write_config
from tests.support.ranks import environment_of, run_ranks
from tests.support.tiny import tiny_config

SETTINGS = layout(shard=2) | {"train_batch_size": 4}
ENDLESS = SETTINGS | {"train_num_steps": 10**6}
IN_A_STEP = "maester.training.trainer:unscale_and_clip"
EARLY_IN_A_STEP = "maester.training.trainer:shard_batch"


def _signal_twice(number, children, victims, rank, pids):
    def send():
        workers = [child.pid for child in multiprocessing.active_children()]
        assert workers
        for pid in [os.getpid(), *(workers if children else [])]:
            os.kill(pid, number)

    if rank in victims:
        before_call(EARLY_IN_A_STEP, 3, send)
        before_call("maester.checkpoint.store:write_parts", 1, lambda: os.kill(os.getpid(), number))


@pytest.fixture(scope="module")
def unbroken(toy, tmp_path_factory):
    return repeatable(run_job(tiny_config(toy, tmp_path_factory.mktemp("unbroken"), **SETTINGS)))


@pytest.mark.parametrize(
    ("number", "children", "victims"),
    [(signal.SIGTERM, True, [0, 1]), (signal.SIGUSR1, True, [1]), (signal.SIGINT, False, [0])],
)
def test_a_signal_finishes_the_step_saves_and_stops_all(tiny, unbroken, number, children, victims):
    config = tiny(dataset={"num_data_workers": 1}, **SETTINGS)
    with LiveJob(config, partial(_signal_twice, number, children, victims)) as live:
        assert live.statuses() == [0, 0], live.output()
    status = live.folder.read_status()
    assert (status["state"], status["reason"], status["step"]) == ("stopped", number.name, 3)
    assert live.folder.saved_steps() == [3] and not live.folder.export.exists()

    assert repeatable(run_job(tiny(**SETTINGS))) == unbroken
    assert live.folder.read_status()["state"] == "finished"


def _signal_late(rank, pids):
    if rank == 1:
        before_call(IN_A_STEP, 3, partial(os.kill, os.getpid(), signal.SIGTERM))


def test_a_signal_during_the_update_stops_all_after_the_next_step(tiny):
    with LiveJob(tiny(**SETTINGS), _signal_late) as live:
        assert live.statuses() == [0, 0], live.output()
    assert live.folder.saved_steps() == [4]


def _with_a_late_host(world, config, marker):
    """Rank 1's host stays in step 2 until rank 0's has begun step 3. On a GPU, its kernels would
    run meanwhile."""
    if world.rank == 0:
        before_call(EARLY_IN_A_STEP, 3, marker.touch)
    else:
        ends = "maester.objectives.base:Objective.end_step"
        before_call(ends, 2, partial(wait_until, marker.exists))
    return train_on(world, config)


def test_a_host_launches_the_next_step_without_waiting_for_the_others(tiny, tmp_path):
    config = tiny(**SETTINGS, log_freq=10)
    assert run_ranks(2, _with_a_late_host, config, tmp_path / "began") == [0, 0]


@pytest.mark.parametrize("how", ["ctrl-c in a pipe", "launcher killed"])
def test_the_ranks_of_a_real_launcher_save(tiny, tmp_path, how):
    config = tiny(dataset={"num_data_workers": 1}, **ENDLESS)
    job, path = JobFolder.of(config), write_config(config, tmp_path)
    command = [sys.executable, "-m", "maester", "train", path, "--nproc", "2"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=environment_of(2), start_new_session=True
    ) as launcher:
        try:
            assert any(b"step 2/" in line for line in launcher.stdout)
            launcher.stdout.close()
            if how == "launcher killed":
                launcher.kill()
            else:
                os.killpg(launcher.pid, signal.SIGINT)
                assert launcher.wait(120) == 0
            wait_until(lambda: job.read_status()["state"] != "running")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(launcher.pid, signal.SIGKILL)
    status = job.read_status()
    assert status["reason"] == ("SIGINT" if "ctrl" in how else "the end of its launcher")
    assert job.saved_steps() == [status["step"]]


def _freeze_the_worker(rank, pids):
    def freeze():
        (worker,) = multiprocessing.active_children()
        os.kill(worker.pid, signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGHUP)

    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    before_call(EARLY_IN_A_STEP, 2, freeze)


def test_a_stuck_data_worker_does_not_keep_the_job_from_saving(tiny):
    with LiveJob(tiny(dataset={"num_data_workers": 1}), _freeze_the_worker) as live:
        assert live.statuses() == [0], live.output()
    assert live.folder.saved_steps() == [2]


def test_a_second_job_is_refused_and_the_stop_file_ends_the_first(tiny):
    config = tiny(**ENDLESS)
    with LiveJob(config) as live:
        live.wait_for_step(2)
        written = (live.folder.root / "config.json").read_text()
        with pytest.raises(UserError, match=rf"running already \(process {live.pids[0]} on"):
            run_job(tiny())
        assert (live.folder.root / "config.json").read_text() == written

        live.folder.stop_file.touch()
        assert live.statuses() == [0, 0]
    steps = column(metrics_of(config), "step")
    assert steps == list(range(1, len(steps) + 1))
    assert live.folder.saved_steps() == steps[-1:]
    assert live.folder.read_status()["reason"] == "the stop file"
    assert not live.folder.stop_file.exists()


def _train_without_locks(world, config):
    lacking = mock.Mock(side_effect=OSError(errno.ENOSYS, "Not implemented"))
    with mock.patch.multiple("fcntl", flock=lacking, lockf=lacking):
        return train_on(world, config)


def test_a_file_system_without_locks_gives_a_warning(tiny):
    assert run_ranks(1, _train_without_locks, tiny()) == [0]
    assert "has no locks" in JobFolder.of(tiny()).log(0).read_text()


def test_a_dead_rank_ends_the_job_and_leaves_no_lock(tiny):
    with LiveJob(tiny(**ENDLESS)) as live:
        live.wait_for_step(2)
        live.ranks[1].kill()
        assert live.statuses() == [1, -signal.SIGKILL]
        assert live.folder.read_status()["state"] == "failed"
    assert len(run_job(tiny())) == 6


def _die_while_the_ranks_form_groups(rank, pids):
    watchdog._ALONE_SECONDS = 1
    watchdog._LAST_WORDS_SECONDS = 0.5
    if rank == 1:
        before_call(
            "maester.distributed.mesh:_grid", 1, partial(os.kill, os.getpid(), signal.SIGKILL)
        )


def test_a_rank_does_not_wait_for_a_dead_one_to_join_a_group(tiny):
    with LiveJob(tiny(**layout(shard=2, tensor=2)), _die_while_the_ranks_form_groups) as live:
        assert live.statuses() == [1, -signal.SIGKILL, 1, 1]
    assert live.folder.read_status()["reason"] == "rank 1 has ended"


def _read_slowly(rank, pids):
    def skip_far():
        for _ in range(50):
            time.sleep(0.1)
            progress.report()

    if rank == 1:
        before_call("maester.data.text.lanes:Sampler.make", 4, skip_far)


def test_reading_that_gets_on_is_no_hang_on_any_rank(tiny):
    config = tiny(train_timeout_seconds=2, slow_timeout_seconds=3, **SETTINGS)
    with LiveJob(config, _read_slowly) as live:
        assert live.statuses() == [0, 0], live.output()


def stuck_here():
    time.sleep(3600)


def _hang(victim, frozen, rank, pids):
    if frozen:  # No other rank will write its stacks.
        watchdog._LAST_WORDS_SECONDS = 0
    watchdog.flight_record = lambda: b"the record of %d" % rank
    if rank == victim:
        before_call(
            IN_A_STEP, 3, partial(os.kill, os.getpid(), signal.SIGSTOP) if frozen else stuck_here
        )


def test_a_hung_rank_ends_the_job_with_everyones_stacks(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FR_DUMP_TEMP_FILE", str(tmp_path / "rank"))
    with LiveJob(tiny(train_timeout_seconds=2, **ENDLESS), partial(_hang, 1, False)) as live:
        assert live.statuses() == [1, 1]
        assert "made no progress for 2 s" in live.output()
    assert "stuck_here" in live.folder.stacks(1).read_text()
    assert "all_to_all" in live.folder.stacks(0).read_text()
    assert "no progress" in live.folder.read_status()["reason"]
    assert (tmp_path / "rank1").read_text() == "the record of 1"


@pytest.mark.parametrize("victim", [0, 1])
def test_a_frozen_rank_ends_the_others(tiny, victim):
    with LiveJob(tiny(train_timeout_seconds=2, **ENDLESS), partial(_hang, victim, True)) as live:
        assert live.statuses([1 - victim]) == [1]
    assert "all_to_all" in live.folder.stacks(1 - victim).read_text()


def _hang_in_the_first_step(rank, pids):
    watchdog._LAST_WORDS_SECONDS = 0
    before_call(IN_A_STEP, 1, stuck_here)


def test_the_first_step_has_a_limit_of_its_own(tiny):
    with LiveJob(tiny(init_timeout_seconds=2), _hang_in_the_first_step) as live:
        assert live.statuses() == [1]
        assert "raise init_timeout_seconds" in live.output()


def _hang_in(what, rank, pids):
    def compile_for_ever():
        torch.compile(lambda x: x + 1, backend=lambda *_: stuck_here())(torch.ones(1))

    watchdog._LAST_WORDS_SECONDS = 0  # No launcher kills the other rank here.
    if rank == 1 and what == "the last save":
        before_call("maester.checkpoint.store:write_parts", 1, stuck_here)
    elif rank == 1:
        before_call(IN_A_STEP, 3, compile_for_ever)


@pytest.mark.parametrize("what", ["the last save", "compiling"])
def test_what_may_be_slow_has_a_limit_too(tiny, what):
    config = tiny(train_timeout_seconds=2, slow_timeout_seconds=4, **SETTINGS)
    with LiveJob(config, partial(_hang_in, what)) as live:
        assert live.statuses() == [1, 1]
        assert "raise slow_timeout_seconds" in live.output()
    assert "stuck_here" in live.folder.stacks(1).read_text()


def _be_slow(rank, pids):
    def slow_backend(graph, inputs):
        time.sleep(4)
        return graph

    if rank == 1:
        before_call("maester.checkpoint.store:write_parts", 1, partial(time.sleep, 4))
        before_call(
            IN_A_STEP,
            4,
            lambda: torch.compile(lambda x: x + 1, backend=slow_backend)(torch.ones(1)),
        )


def test_one_ranks_slow_save_or_compilation_is_no_hang(tiny):
    config = tiny(
        train_timeout_seconds=3, checkpoint_interval=2, checkpoint_async=False, **SETTINGS
    )
    with LiveJob(config, _be_slow) as live:
        assert live.statuses() == [0, 0], live.output()


def _wait_in_the_store_for_a_compiling_rank(rank, pids):
    """As NCCL does when it sets up a communicator."""

    def slow_backend(graph, inputs):
        time.sleep(7)
        default_store().set("compiled", "yes")
        return graph

    compiled = torch.compile(lambda x: x + 1, backend=slow_backend)
    wait = (lambda: compiled(torch.ones(1))) if rank else (lambda: default_store().get("compiled"))
    before_call(IN_A_STEP, 3, wait)


def test_a_rank_that_waits_in_the_store_still_hears_that_another_compiles(tiny):
    config = tiny(train_timeout_seconds=2, init_timeout_seconds=5, **SETTINGS)
    with LiveJob(config, _wait_in_the_store_for_a_compiling_rank) as live:
        assert live.statuses() == [0, 0], live.output()


def _export_slowly(rank, pids):
    def look_for_the_other():
        time.sleep(1)
        state = Path(f"/proc/{pids[1]}/stat").read_text().rpartition(") ")[2][0]
        print(f"The other rank's state is {state}.", flush=True)

    before_call("maester.training.saver:export_checkpoint", 1, look_for_the_other)


def test_no_rank_ends_before_the_export_has(tiny):
    """Under a WaitTime, srun kills the ranks that are left."""
    with LiveJob(tiny(**SETTINGS), _export_slowly) as live:
        assert live.statuses() == [0, 0], live.output()
        assert "The other rank's state is S." in live.output()
