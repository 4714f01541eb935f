"""Users' text stays text."""

import shutil
import subprocess
import sys

import pytest

from maester.cli import main
from maester.cli.arguments import warn_once
from maester.errors import UserError, first_line, printable
from maester.monitor.console import Console
from tests.support.live import write_config

RAW = "å\x1b[2J\x07\r\x9b\u202e"
SHOWN = r"å\x1b[2J\x07\r\x9b\u202e"


def test_ordinary_text_is_left_alone():
    text = "C:\\data\tä 日本語 \u0645\u06cc\u200c\u0631\u0648\u0645 👩\u200d🔬\u00a0\n"
    assert printable(text) == text


def test_the_log_and_the_screen(tmp_path, capsys):
    Console(tmp_path / "log", on_screen=True).say(f"{RAW}\udcff")  # A name that is not UTF-8.
    for text in (capsys.readouterr().out, (tmp_path / "log").read_text()):
        assert text.endswith(f" {SHOWN}\\udcff\n")


def test_errors_and_warnings(capsys):
    assert str(UserError(RAW)) == SHOWN and first_line(ValueError("\x1b[2J")) == r"\x1b[2J"
    warn_once()(RAW)
    assert capsys.readouterr().err == f"Warning: {SHOWN}\n"


@pytest.mark.parametrize("command", [["data", "inspect"], ["data", "dump", "--text"]])
def test_commands_that_show_data(tiny, toy, tmp_path, capsys, command):
    shutil.copytree(toy / "animals", source := tmp_path / "\x1b[2J")
    (source / "more.txt").write_text("\x1b[2J" * 20_000)
    path = write_config(tiny(dataset={"data_dirs": [source]}, global_batch_size=64), tmp_path)
    assert main([*command, str(path)]) == 0
    text = "".join(capsys.readouterr())
    assert "\x1b" not in text and "1b[2J" in text


def test_a_traceback(tmp_path):
    program = f"from maester.cli import main; main(['--help']); raise ValueError({RAW!r})"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.endswith(f"ValueError: {SHOWN}\n")
