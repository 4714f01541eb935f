"""The folders that a container must be given, so that the job's paths lead where they do here."""

import glob
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from maester.config import Config
from maester.config.stages import stage_configs
from maester.files import nearest_existing
from maester.job.folder import JobFolder
from maester.urls import is_url

_MOST_BINDS = 64
_ROOT = Path("/")
# Binding one of these would hide the image's own.
_SYSTEM = {Path("/", x) for x in ("", "bin", "etc", "lib", "lib64", "opt", "sbin", "usr", "var")}


def binds(configs: list[Config], root: Path, python: str | None) -> list[Path]:
    """Returns the folders to bind for the job or sweep in `root`. None is inside another."""
    from huggingface_hub.constants import HF_HUB_CACHE

    configs = [stage for config in configs for stage in stage_configs(config)]
    folders = {root}
    paths: set[Path] = set()
    for job in map(JobFolder.of, configs):
        folders.add(job.root.parent)  # Jobs share the caches in dump_dir.
        paths.update([job.checkpoints, job.tensorboard, job.traces, job.snapshots])
    mirrors = {config.checkpoint_mirror for config in configs}
    paths.update(nearest_existing(Path(each)) for each in mirrors if each and not is_url(each))
    for name in {name for config in configs for name in _inputs(config)}:
        if Path(name).is_absolute():
            paths.update(_with_links(Path(name)))
        else:  # Only a name on the hub is still relative. The cache's links stay inside it.
            paths.add(Path(HF_HUB_CACHE))

    resolver = _LinkResolver()
    for path in paths:
        folders |= resolver.folders_for(path)
    for path in _python_paths(python):
        # The image's own Python may have the path of one on this machine.
        found = resolver.folders_for(path) - _SYSTEM
        folders |= {folder for folder in found if _ROOT / folder.parts[1] not in _SYSTEM}
    return _fewest(folders - _SYSTEM)


def _inputs(config: Config) -> list[str]:
    """Returns the paths and hub names of all that the job reads."""
    from maester.resolve.frozen_model import names_of_starting_weights

    names = [
        config.tokenizer_name,
        *names_of_starting_weights(config),
        config.sft.packed_path if config.sft else None,
        config.evaluation.include_path,
        config.speech.codec if config.speech else None,
        *config.dataset.data_dirs,
        *config.dataset.eval_dirs,
    ]
    return [name for name in names if name and not is_url(name)]


def _with_links(path: Path) -> Iterator[Path]:
    """Yields what a file, folder or glob names, and all links below that.

    A file comes with those that have its stem, such as its index.
    """
    if not path.is_dir():
        yield from path.parent.glob(f"{glob.escape(path.stem)}.*")
    # A glob is matched again at each start, from the folder before its first pattern.
    yield next(each for each in (path, *path.parents) if each.exists())
    names = [str(path)] if path.exists() else glob.glob(str(path), recursive=True)  # noqa: PTH207
    waiting = list(map(Path, names))
    seen: set[Path] = set()
    yield from waiting
    while waiting:
        folder = waiting.pop()
        if os.access(folder, os.R_OK) and folder.is_dir() and folder.resolve() not in seen:
            seen.add(folder.resolve())
            with os.scandir(folder) as found:
                entries = [each for each in found if not each.name.startswith(".")]
            yield from (Path(each) for each in entries if each.is_symlink())
            waiting += [Path(each) for each in entries if each.is_symlink() or each.is_dir()]


def _python_paths(python: str | None) -> list[Path]:
    """Returns the job's Python, its environment, and the installation that it links to."""
    if not (python and Path(python).is_absolute()):
        return []
    programs = [Path(python), Path(os.path.realpath(python))]
    return [programs[0], *(each.parents[1] for each in programs if each.parent.name == "bin")]


class _LinkResolver:
    """Follows symbolic links as the kernel does, and notes the folders that hold them.

    Each must be a link in the container too, because the next may be relative to its target.
    """

    def __init__(self) -> None:
        self._known: dict[Path, tuple[Path, set[Path]]] = {}

    def folders_for(self, path: Path) -> set[Path]:
        """Returns the folders that a container needs to reach the path, if that exists."""
        if not os.access(path, os.F_OK):
            return set()
        real, holders = self._follow(path)
        is_bound_itself = real.is_dir() or real.parent in _SYSTEM
        return {*holders, real if is_bound_itself else real.parent}

    def _follow(self, path: Path) -> tuple[Path, set[Path]]:
        """Returns where the path leads, and the folders that hold the links on the way."""
        if path == path.parent:
            return _ROOT, set()
        if path.parent not in self._known:
            self._known[path.parent] = self._follow(path.parent)
        parent, holders = self._known[path.parent]
        if path.name == "..":
            return parent.parent, holders | {parent}
        place = parent / path.name
        if not place.is_symlink():
            return place, holders
        real, further = self._follow(parent / place.readlink())
        return real, holders | further | {place if parent in _SYSTEM else parent}


def _fewest(folders: set[Path]) -> list[Path]:
    """Returns the outermost folders. If they are too many, it takes common ancestors instead."""
    for depth in range(max(len(each.parts) for each in folders), 1, -1):
        above = {each: Path(*each.parts[:depth]) for each in folders}
        shared = {top for top, count in Counter(above.values()).items() if count > 1} - _SYSTEM
        cut = {top if top in shared else each for each, top in above.items()}
        folders = {each for each in cut if cut.isdisjoint(each.parents)}
        if len(folders) <= _MOST_BINDS:
            break
    return sorted(folders)
