"""What a submitted job's Python does before it runs the command."""

import os
import socket
import subprocess
import venv
from pathlib import Path
from unittest import mock

import pytest

from maester.cluster import entry
from maester.cluster.code import write_script_and_code

SHOW = """
import mine, shared, subprocess, sys

def main():
    print(mine.PLACE, shared.PLACE, flush=True)
    subprocess.run([sys.executable, "-c", "import shared; print(shared.PLACE)"])
"""


def test_in_a_container_a_virtual_environment_wins_over_the_images_packages(tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    (own,) = tmp_path.glob("venv/lib/*/site-packages")
    places = {"user": tmp_path / "user", "image": tmp_path / "site-packages", "venv": own}
    for place, folder in places.items():
        folder.mkdir(exist_ok=True)
        for module in ["mine"] if place == "user" else ["mine", "shared"]:
            (folder / f"{module}.py").write_text(f"PLACE = {place!r}")
    code = write_script_and_code("", tmp_path, []).with_name("code")
    (code / "maester" / "cli" / "__init__.py").write_text(SHOW)

    def run(**environment):
        environment["PYTHONPATH"] = f"{places['user']}:{places['image']}"
        command = [Path(tmp_path, "venv", "bin", "python"), code]
        return subprocess.check_output(command, env=environment, text=True).split()

    assert run(SINGULARITY_CONTAINER="a.sif") == ["user", "venv", "venv"]
    assert run() == ["user", "image", "image"]


def test_the_route_to_an_address_names_its_interface():
    assert entry.interface_to("127.0.0.1") == entry.interface_to("127.0.1.1") == "lo"


@pytest.mark.parametrize(
    ("routes", "interfaces", "own", "expected"),
    [
        (["eth1", "eth2"], [], {}, ("eth1", "=eth1")),
        (["lo", "eth2"], [], {}, ("eth2", "=eth2")),
        ([None, "eth2"], ["ib0"], {}, ("eth2", None)),
        (["eth1", "eth1"], [], {"GLOO_SOCKET_IFNAME": "a", "NCCL_SOCKET_IFNAME": "b"}, ("a", "b")),
        (["lo", None], [], {}, (None, None)),
    ],
)
def test_a_rank_takes_the_interface_to_the_other_nodes(
    monkeypatch, routes, interfaces, own, expected
):
    monkeypatch.setattr(entry, "interface_to", dict(zip("ab", routes, strict=True)).get)
    monkeypatch.setattr(socket, "if_nameindex", lambda: list(enumerate(interfaces)))
    environment = {"SLURM_STEP_NUM_TASKS": "2", entry.PEERS: "a b", **own}
    with mock.patch.dict(os.environ, environment, clear=True):
        entry.prepare()
        assert tuple(os.environ.get(f"{x}_SOCKET_IFNAME") for x in ("GLOO", "NCCL")) == expected
