"""The process in which lm-eval runs. So a task can neither end the job nor keep it from saving,
and the random state that it seeds is not the job's."""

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
from maester.evaluation.harness import Order
from maester.extras import install_command

_START = "from maester.evaluation.harness import main; main()"


def has_lm_eval() -> bool:
    return find_spec("lm_eval") is not None


class HarnessProcess:
    def __init__(self, order: Order):
        if not has_lm_eval():
            raise UserError(
                f"evaluation.tasks needs lm-eval, the `eval` extra. Run: {install_command('eval')}"
            )
        self._connection, theirs = multiprocessing.Pipe()
        self._output, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        own = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "TQDM_DISABLE": "1"}
        own |= {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, str(theirs.fileno()), str(os.getpid())],
                env=os.environ | own,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                process_group=0,
            )
        self._order: Order | None = order

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, method: str, *arguments: Any) -> Any:
        """One of `Harness`'s. Raises `UserError`."""
        with self._lock:
            try:
                if self._order:
                    self._connection.send(self._order)
                    self._order = None
                self._connection.send((method, *arguments))
                result, error = self._connection.recv()
            except (EOFError, OSError):
                error = f"lm-eval's process has ended: {self._last_words()}"
        if error:
            raise UserError(error)
        return result

    def close(self) -> None:
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)  # With what a task has started.
        self._process.wait()
        with suppress(OSError), socket.socket(fileno=os.dup(self._connection.fileno())) as end:
            end.shutdown(socket.SHUT_RDWR)  # Any process that is left cannot keep a call waiting.
        with self._lock:
            self._connection.close()
            self._output.close()

    def _last_words(self) -> str:
        status, said = self._process.wait(), b""
        with suppress(ValueError):  # It has been closed.
            self._output.seek(0)
            said = self._output.read().strip().rpartition(b"\n")[2]
        return said.decode(errors="replace") if status == 1 and said else f"status {status}"
