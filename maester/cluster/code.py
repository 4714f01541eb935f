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
    """Writes `slurm.sh` and a copy of the code into the folder, and returns the script's path.

    Only source files are copied, so that no `.env` or key can come along.
    """
    package = Path(maester.__file__).parent
    partial = folder / f".{CODE_FOLDER}.partial"
    with writing(folder):
        shutil.rmtree(partial, ignore_errors=True)
        for source, place in {package: Path(package.name), **_plugin_places(plugins)}.items():
            for path in _source_files(source):
                copy = partial / place / path.relative_to(source)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)
        (partial / "__main__.py").write_text(_ENTRY)
        commit_folder(partial, folder / CODE_FOLDER, replace=True)
        write_text(folder / SCRIPT_FILE, script)
    return folder / SCRIPT_FILE


def _source_files(source: Path) -> list[Path]:
    return [*source.rglob("*.py"), *source.rglob("*.html.j2")] if source.is_dir() else [source]


def with_copied_plugins(config: Config, folder: Path) -> Config:
    """Returns the config with each plug-in file replaced by its copy in the folder.

    A module's name stays, as the job's Python finds its copy first.
    """
    copies = {
        str(source): str(folder / CODE_FOLDER / place)
        for source, place in _plugin_places(config.plugins).items()
    }
    return config.changed(plugins=[copies.get(name, name) for name in config.plugins])


def _plugin_places(plugins: list[str]) -> dict[Path, Path]:
    """Maps each plug-in's source to its place in the code's folder.

    A plug-in that is named as a file goes into a subfolder, where it can hide no library.
    """
    places: dict[Path, Path] = {}
    for name in plugins:
        if source := source_of(name):
            subfolder = "plugin-files" if name.endswith(".py") else ""
            places[source] = Path(subfolder, source.name)
    if len({*places.values(), Path("maester")}) <= len(places):
        raise UserError("plugins: two have the same file name, or Maester's own. Rename one.")
    return places
