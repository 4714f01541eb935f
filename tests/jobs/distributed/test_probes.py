"""Connections from strangers to the ports of a job that the test has started, on loopback."""

import os
import pickle
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

from maester.distributed.handshake import Purpose, shake_hands
from maester.errors import UserError
from maester.launcher import Launch
from tests.support.jobs import layout, metrics_of, repeatable, run_job
from tests.support.live import PATIENCE_SECONDS, LiveJob

JOB = layout(shard=3) | {"global_batch_size": 6, "train_num_steps": 12, "checkpoint_interval": 4}
JOB |= {
    "stages": [{"from_step": 10, "context_parallel_degree": 3, "data_parallel_shard_degree": 1}]
}


def listening(live):
    for rank in live.ranks:
        with suppress(psutil.Error):
            found = psutil.Process(rank.pid).net_connections()
            yield from (each.laddr for each in found if each.status == psutil.CONN_LISTEN)


def probe(address, held):
    """Stays idle, resets, and sends what a scanner, a browser or another Python program would."""
    for message in (None, b"", b"\r\n", b"GET / HTTP/1.0\r\n\r\n", pickle.dumps("x" * 99)):
        with suppress(OSError):
            link = held.enter_context(socket.create_connection(address, 1))
            if message is not None:
                link.sendall(message)
                link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                link.close()


@pytest.mark.usefixtures("on_the_cpu")
def test_a_job_listens_on_loopback_and_outlives_probes_of_every_port(tiny):
    probed, deadline = {}, time.monotonic() + PATIENCE_SECONDS
    with LiveJob(config := tiny(**JOB)) as live, ExitStack() as held:
        while any(each.is_alive() for each in live.ranks) and time.monotonic() < deadline:
            for address in listening(live):
                assert address.ip == "127.0.0.1"
                if time.monotonic() - probed.get(address, 0) > 1:
                    probed[address] = time.monotonic()
                    probe(address, held)
            time.sleep(0.02)
        assert live.statuses() == [0, 0, 0], live.output()
    assert len(probed) > 6
    assert repeatable(metrics_of(config)) == repeatable(run_job(tiny(job_name="alone", **JOB)))


@pytest.mark.parametrize("kind", ["another name", "a link", "another user's"])
def test_a_forged_offer_cannot_choose_the_secret(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("maester.distributed.handshake._FILE_PATIENCE_SECONDS", 0.2)
    (known := tmp_path / "public").write_bytes(bytes(32))
    path = known if kind == "another name" else Path(tmp_path, ".maester-secret-x")
    if kind == "a link":
        path.symlink_to(known)
    elif kind == "another user's":
        known.rename(path)
        if os.geteuid():
            pytest.skip("Only root can give a file to another user.")
        os.chown(path, 1, 1)
    store = dist.HashStore()
    store.set_timeout(timedelta(seconds=1))
    offer = f'{{"job": null, "command_line": "", "ranks": 2, "files": ["{path}"]}}'
    store.set("handshake/1/offer", offer)
    store.set("handshake/1/verdict", '{"master": "127.0.0.1"}')
    with pytest.raises(UserError):
        shake_hands(store, Launch(1, 2), Purpose(), is_reused=False)
    assert b"proof" not in store.get("handshake/1/answer/1")


def test_a_rank_that_is_early_for_a_restart_passes_over_the_last_round(tmp_path):
    """torchrun keeps its store, also when it restarts with fewer ranks."""
    store = dist.HashStore()

    def meet(launch):
        time.sleep(0 if launch.rank else 0.3)
        return shake_hands(store, launch, Purpose("job", folders=[tmp_path]), is_reused=True).secret

    for size in (3, 2):
        with ThreadPoolExecutor(size) as pool:
            assert len({*pool.map(meet, (Launch(rank, size) for rank in range(size)))}) == 1
