"""The process in which lm-eval runs.

There a task can neither end the job nor keep it from saving, and the random state that lm-eval
seeds is not the job's.
"""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from maester.errors import UserError
from maester.evaluation.harness import HarnessSettings
from maester.extras import install_command

_START = "from maester.evaluation.harness import main; main()"


def has_lm_eval() -> bool:
    return find_spec("lm_eval") is not None


class HarnessProcess:
    def __init__(self, settings: HarnessSettings):
        if not has_lm_eval():
            raise UserError(
                f"evaluation.tasks needs lm-eval, the `eval` extra. Run: {install_command('eval')}"
            )
        self._connection, child_end = multiprocessing.Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "TQDM_DISABLE": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "HIP_VISIBLE_DEVICES": "",
        }
        with child_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, str(child_end.fileno()), str(os.getpid())],
                env=environment,
                pass_fds=[child_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                process_group=0,
            )
        self._unsent_settings: HarnessSettings | None = settings

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, method: str, *arguments: Any) -> Any:
        """Calls a method of `Harness` in the process. Any failure there becomes a `UserError`."""
        with self._lock:
            try:
                if self._unsent_settings:
                    self._connection.send(self._unsent_settings)
                    self._unsent_settings = None
                self._connection.send((method, *arguments))
                result, error = self._connection.recv()
            except (EOFError, OSError):
                error = f"lm-eval's process has ended: {self._why_it_ended()}"
        if error:
            raise UserError(error)
        return result

    def close(self) -> None:
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)  # That includes what a task has started.
        self._process.wait()
        with suppress(OSError), socket.socket(fileno=os.dup(self._connection.fileno())) as end:
            end.shutdown(socket.SHUT_RDWR)  # Now no process that is left can keep a call waiting.
        with self._lock:
            self._connection.close()
            self._output.close()

    def _why_it_ended(self) -> str:
        """Returns the last line of a traceback, or else the exit status."""
        status = self._process.wait()
        last_line = b""
        with suppress(ValueError):  # The output has been closed.
            self._output.seek(0)
            last_line = self._output.read().strip().rpartition(b"\n")[2]
        return (
            last_line.decode(errors="replace") if status == 1 and last_line else f"status {status}"
        )
