import json
import tracemalloc
from unittest import mock

import pytest

from maester.monitor import metrics_file
from maester.monitor.metrics_file import MetricsFile, read_lines
from maester.monitor.report import _points


def line(step, size=0):
    return json.dumps({"step": step, "expert_load": [[1.5] * size]}).encode() + b"\n"


@pytest.mark.parametrize("block", [1, 7, 2**16])
@pytest.mark.parametrize(
    ("kept", "dropped"),
    [
        (line(1) + line(4, 50), line(5, 50) + line(6)),
        (line(1) + line(3), b'{"step": 4, "lo'),
        (line(3), b"\0\0\xff\n[]\n" + line(5) + b'\n{"step": Infinity}\n{"st'),
        (b"\xef\xbb\xbf" + line(1).replace(b"\n", b"\r\n"), line(5)),
        (b'{"st' + line(2) + line(4), b""),
        (line(4)[:-1], b""),
        (b"", line(10)),
        (b"", b""),
    ],
    ids=["later", "torn", "junk", "windows", "torn before", "no line break", "all", "empty"],
)
def test_a_resume_drops_the_tail(tmp_path, monkeypatch, block, kept, dropped):
    monkeypatch.setattr(metrics_file, "_BLOCK_BYTES", block)
    (path := tmp_path / "metrics.jsonl").write_bytes(kept + dropped)
    MetricsFile(path, 4, pytest.fail).write(5, {})
    assert path.read_bytes().splitlines() == [*kept.splitlines(), b'{"step": 5}']


def test_a_resume_does_not_read_or_rewrite_what_it_keeps(tmp_path):
    with (path := tmp_path / "metrics.jsonl").open("wb") as file:
        file.writelines(line(step, 100) for step in range(1, 10_001))
    before = path.stat()
    with mock.patch("json.loads", wraps=json.loads) as parse:
        assert peak_bytes(lambda: MetricsFile(path, 9_998, pytest.fail)) < before.st_size / 10
    assert parse.call_count == 3 and path.stat().st_ino == before.st_ino
    assert path.read_bytes().endswith(line(9_998, 100))


def test_a_report_does_not_hold_the_file(tmp_path):
    with (path := tmp_path / "metrics.jsonl").open("wb") as file:
        file.writelines(line(step, 1000) for step in range(1, 702))
    assert peak_bytes(lambda: _points(read_lines(path))) < path.stat().st_size / 10


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
