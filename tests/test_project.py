"""Rules of the repository that no linter holds."""

import re
import tomllib
from pathlib import Path

import pytest

from maester.config import Config
from maester.config.reference import reference_page

ROOT = Path(__file__).parent.parent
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
        assert not anchor or f"#-{anchor}\n" in path.read_text().lower().replace(" ", "-")


def test_models_and_kernels_know_nothing_of_ranks():
    # import-linter cannot forbid only a part of another package.
    files = [*ROOT.glob("maester/models/*.py"), *ROOT.glob("maester/kernels/*.py")]
    pattern = r"torch\.distributed|from torch import .*distributed"
    assert files and not [path for path in files if re.search(pattern, path.read_text())]
