"""Fixtures with a real SLURM, and without any."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

TOOL = Path(__file__).with_name("local-slurm")


def require_programs(*names):
    if missing := [x for x in names if not shutil.which(x, path=f"{os.environ['PATH']}:/usr/sbin")]:
        message = f"Needs {', '.join(missing)}. See .ci/run for the Debian packages."
        pytest.fail(message) if os.environ.get("CI") else pytest.skip(message)


@pytest.fixture(scope="session")
def shellcheck():
    require_programs("shellcheck")
    return "shellcheck"


@pytest.fixture(scope="session")
def cluster():
    require_programs("munged", "slurmctld", "slurmd", "sbatch")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # Its sockets need a short path.
        subprocess.run([TOOL, "up", folder], check=True)
        try:
            yield Path(folder, "slurm.conf")
        finally:
            subprocess.run([TOOL, "down", folder], check=True)


@pytest.fixture
def slurm(cluster, monkeypatch):
    """A real SLURM on this machine, of two nodes, or in the partition "roomy" of six."""
    monkeypatch.setenv("SLURM_CONF", str(cluster))
    yield
    subprocess.run(["scancel", f"--user={os.getuid()}"], check=True)


@pytest.fixture
def no_slurm(monkeypatch, tmp_path):
    """SLURM's commands are not on the path, and programs in the returned folder are."""
    (folder := tmp_path / "bin").mkdir()
    for name in ("bash", "grep", "head", "sed", "shellcheck"):
        if found := shutil.which(name):
            (folder / name).symlink_to(found)
    monkeypatch.setenv("PATH", str(folder))
    return folder
