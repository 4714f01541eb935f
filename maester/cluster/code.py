"""The copy of Maester and of the plug-ins that a submitted job runs."""

import shutil
from pathlib import Path

import maester
from maester.config import Config
from maester.errors import UserError
from maester.files import commit_folder, write_text, writing
from maester.job.folder import CODE_FOLDER, SCRIPT_FILE
from maester.plugin_loader import source_of

_ENTRY = """import sys

from maester.cluster.entry import prepare

prepare()

from maester.cli import main

sys.exit(main())
"""


def write_script_and_code(script: str, folder: Path, plugins: list[str]) -> Path:
    """Only source files are copied, so that no `.env` or key can come along."""
    package, partial = Path(maester.__file__).parent, folder / f".{CODE_FOLDER}.partial"
    with writing(folder):
        shutil.rmtree(partial, ignore_errors=True)
        for source, place in {package: Path(package.name), **_plugin_places(plugins)}.items():
            files = [*source.rglob("*.py"), *source.rglob("*.html.j2")]
            for path in files if source.is_dir() else [source]:
                copy = partial / place / path.relative_to(source)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)
        (partial / "__main__.py").write_text(_ENTRY)
        commit_folder(partial, folder / CODE_FOLDER, replace=True)
        write_text(folder / SCRIPT_FILE, script)
    return folder / SCRIPT_FILE


def with_copied_plugins(config: Config, folder: Path) -> Config:
    """A module's name stays, as the job's Python finds its copy first."""
    places = {
        str(k): str(folder / CODE_FOLDER / v) for k, v in _plugin_places(config.plugins).items()
    }
    return config.changed(plugins=[places.get(name, name) for name in config.plugins])


def _plugin_places(plugins: list[str]) -> dict[Path, Path]:
    """Where in the code's folder each goes. A file lies apart, where it can hide no library."""
    places: dict[Path, Path] = {}
    for name in plugins:
        if source := source_of(name):
            is_file = name.endswith(".py")
            places[source] = Path("plugin-files" * is_file, source.name)
    if len({*places.values(), Path("maester")}) <= len(places):
        raise UserError("plugins: two have the same file name, or Maester's own. Rename one.")
    return places
