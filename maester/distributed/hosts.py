"""Holding each host's code and input files to rank 0's."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import torch
import xxhash

from maester.distributed.world import World
from maester.errors import UserError
from maester.launcher import node_name
from maester.plugin_loader import load_plugins, source_of

Files = Mapping[str, Path]
"""Each host's own paths, by names that are the same on all."""


def load_same_code(world: World, plugins: Iterable[str]) -> None:
    """Imports the plug-ins on all ranks, and refuses a host whose code is not rank 0's."""
    with world.agreeing():
        load_plugins(plugins)
    if world.is_one_node:
        return
    versions = f"torch {torch.__version__} and tokenizers {version('tokenizers')}"
    expected, leader = world.tree.broadcast((versions, node_name()))
    with world.agreeing():
        if versions != expected:
            raise UserError(f"{node_name()} has {versions}, and {leader} has {expected}.")
    files: dict[str, Path] = {}
    for source in filter(None, [Path(__file__).parents[1], *map(source_of, plugins)]):
        own = source.rglob("*.py") if source.is_dir() else [source]
        files |= {str(each.relative_to(source.parent)): each for each in own}
    require_same_files(world, files, "Install the same code on all nodes.")


def sees_the_same(world: World, path: Path) -> bool:
    """Whether that is one file for all ranks, as on a shared file system."""
    return world.is_one_node or len(_ranks_by_view(world, _view_of({"": path}))) == 1


def require_same_files(world: World, files: Files, fix: str) -> None:
    """Refuses a host on which one of the files holds something else than on rank 0's.

    Files on a shared file system are only looked at. Copies are read whole, and the ranks that see
    the same copy share that work.
    """
    if world.is_one_node or len(views := _ranks_by_view(world, view := _view_of(files))) == 1:
        return
    ranks = sorted(views[view])
    share = sorted(files)[ranks.index(world.rank) :: len(ranks)]
    own = {(ranks[0], name): _checksum(files[name]) for name in share}
    found = world.tree.reduce(own, lambda ours, theirs: ours | theirs)
    hosts = world.gather_on_rank0(node_name())

    def compare() -> None:
        for rank in sorted(map(min, views.values())):
            for name in sorted({name for _, name in found}):
                if (theirs := found.get((rank, name))) != found.get((0, name)):
                    raise UserError(
                        f"{name} is {'not the same' if theirs else 'missing'} on {hosts[rank]} "
                        f"(rank {rank}), compared with {hosts[0]}. {fix}"
                    )

    world.from_rank0(compare)


def _ranks_by_view(world: World, view: str) -> dict[str, list[int]]:
    def merged(ours: dict[str, list[int]], theirs: dict[str, list[int]]) -> dict[str, list[int]]:
        return ours | {key: ours.get(key, []) + ranks for key, ranks in theirs.items()}

    return world.all_reduce({view: [world.rank]}, merged)


def _view_of(files: Files) -> str:
    """Returns a digest that is the same for ranks that see the very same files."""
    stamps = []
    for name in sorted(files):
        with suppress(OSError):
            found = files[name].stat()
            stamps.append((name, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns))
    return xxhash.xxh3_128_hexdigest(repr(stamps).encode())


def _checksum(path: Path) -> str | None:
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    return None
