"""TensorBoard's event files."""

# mypy: disable-error-code="import-untyped"

import socket
import textwrap
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.compat.proto.types_pb2 import DT_STRING
from tensorboard.summary.writer.record_writer import RecordWriter

from maester.errors import printable


class TensorBoard:
    """This `Sink` writes an event file for each start of the job.

    It writes in the caller's thread, so that a kill loses nothing and a failure is raised at once.
    """

    def __init__(self, folder: Path, steps_done: int):
        folder.mkdir(parents=True, exist_ok=True)
        now = time.time()
        # TensorBoard reads a folder's files in the order of their names.
        self._path = folder / f"events.out.tfevents.{now:.6f}.{socket.gethostname()}"
        self._append(Event(wall_time=now, file_version="brain.Event:2"))
        restart = SessionLog(status=SessionLog.START)  # It hides older records from its step on.
        self._append(Event(wall_time=now, step=steps_done + 1, session_log=restart))

    def write(self, step: int, metrics: dict[str, float]) -> None:
        values = [Summary.Value(tag=printable(key), simple_value=x) for key, x in metrics.items()]
        self._append(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))

    def write_samples(self, step: int, samples: list[tuple[str, str]]) -> None:
        kind = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
        values = []
        for number, (prompt, text) in enumerate(samples):
            # Indenting keeps TensorBoard from reading it as Markdown.
            shown = textwrap.indent(printable(f"{prompt}\n---\n{text}"), "    ", lambda _: True)
            tensor = TensorProto(dtype=DT_STRING, string_val=[shown.encode()])
            values.append(Summary.Value(tag=f"samples/{number}", metadata=kind, tensor=tensor))
        self._append(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))

    def close(self, failed: bool) -> None:
        pass

    def _append(self, event: Event) -> None:
        with self._path.open("ab") as file:
            RecordWriter(file).write(event.SerializeToString())
