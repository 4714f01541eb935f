"""The `maester` command, in a fresh process."""

import os
import subprocess
import sys
import tempfile

from maester.cli import main
from maester.launcher import reserved_port
from tests.support.ranks import run_alone


def outcome(*words):
    """Runs the command, and returns its exit status, stdout and stderr."""
    return run_alone(run_captured, list(map(str, words)))


def printed(*words):
    """Runs a command that must succeed, and returns its stdout."""
    status, output, errors = outcome(*words)
    assert status == 0, errors
    return output


def torchrun_on_two_ranks(*words):
    """Runs torchrun on loopback, and returns the ended process."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    with reserved_port() as port:
        command += ["--master-addr=127.0.0.1", f"--master-port={port}", *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, timeout=600)


def run_captured(words):
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        os.dup2(output.fileno(), 1)
        os.dup2(errors.fileno(), 2)
        status = main(words)
        sys.stdout.flush()
        output.seek(0)
        errors.seek(0)
        return status, output.read(), errors.read()
