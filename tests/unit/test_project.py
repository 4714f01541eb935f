"""The docs agree with the code, and `--help` answers quickly."""

import re
import subprocess
import sys
import tomllib

import pytest

from maester.config import Config
from maester.config.reference import reference_page
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_settings_page_is_current():
    assert (ROOT / "docs" / "settings.md").read_text() == reference_page(), "Run `make docs`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_are_valid_configs_and_links_lead_somewhere(page):
    for example in re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL):
        settings = tomllib.loads(example.replace("${", "{"))
        Config(**{name: value for name, value in settings.items() if name != "sweep"})
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            assert f"#-{anchor}\n" in path.read_text().lower().replace(" ", "-").replace("'", "")


def test_help_and_a_bad_config_load_nothing_that_is_slow():
    program = (
        "import contextlib, sys; from maester.cli import _COMMANDS, main\n"
        "assert main(['--help']) == 0 and main(['train', 'demo', '--no-such-setting']) == 2\n"
        "for name in _COMMANDS:\n"
        "    with contextlib.suppress(SystemExit): main([*name.split(), '--help'])\n"
        "sys.exit(' '.join({'torch', 'transformers', 'matplotlib', 'wandb'} & {*sys.modules}) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
