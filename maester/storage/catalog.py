"""Which objects there are. A process remembers what it has listed, and then need not ask again."""

import re
import threading
from collections.abc import Mapping
from contextlib import suppress

from maester.storage.retrying import retried
from maester.storage.services import Hub, Info, service_of
from maester.urls import HubUrl

_known: dict[str, Info | None] = {}
"""None stands for an object that is known to be missing."""
_listed: set[str] = set()
"""All objects whose URLs begin with one of these are in `_known`."""
_changing = threading.Lock()


def listing(folder: str, start: str = "") -> dict[str, Info]:
    """Lists the objects at any depth whose path in `folder` begins with `start`, by their URLs."""
    prefix = f"{folder}/{start}"
    found = {}
    with suppress(FileNotFoundError):
        found = retried(folder, lambda: service_of(folder).list(folder, start))
    # Some programs mark a folder by an empty object whose name ends with a slash.
    found = {url: x for url, x in found.items() if url.startswith(prefix) and url[-1] != "/"}
    with _changing:
        _known.update(found)
        _listed.add(prefix)
        for url in [x for x in list(_known) if x.startswith(prefix) and x not in found]:
            _known[url] = None
    return found


def matching(name: str) -> dict[str, list[str]]:
    """Lists the objects in a folder, or those in or among the matches of a glob.

    Each URL comes with the names that lead to it from the folder, or from the innermost match.
    """
    from fsspec.utils import glob_translate

    if not (magic := re.search(r"[*?[]", name)):
        return {url: url[len(name) + 1 :].split("/") for url in listing(name)}
    folder, _, start = name[: magic.start()].rpartition("/")
    parts = name[len(folder) + 1 :].split("/")
    # Within a name, `**` means no more than `*`.
    pattern = "/".join(x if x == "**" else re.sub(r"\*+", "*", x) for x in parts)
    matches = re.compile(glob_translate(pattern)).match
    found = {}
    for url in listing(folder, start):
        names = url[len(folder) + 1 :].split("/")
        if any(x.startswith(".") for x in names):  # As on a disk, no wildcard matches those.
            continue
        for depth in range(1, len(names) + 1):
            if matches("/".join(names[:depth])):
                found[url] = names[depth:]
    return found


def info_of(url: str) -> Info | None:
    """Returns an object's size and version as this process last saw them, or None if missing."""
    if url in _known:
        return _known[url]
    return None if url.startswith(tuple(_listed)) else look_up(url)


def look_up(url: str) -> Info | None:
    """Asks the service about an object, whatever is known of it."""
    info = None
    with suppress(FileNotFoundError):
        if url.count("/") > 2:  # A bucket is no object.
            info = retried(url, lambda: service_of(url).info(url))
    _known[url] = info
    return info


def remember(objects: Mapping[str, Info | None]) -> None:
    """Takes over what another process has found, so that this one need not ask."""
    _known.update(objects)


def forget(prefix: str) -> None:
    """Makes this process ask again about the objects whose URLs begin so."""
    with _changing:
        _listed.difference_update(
            [x for x in _listed if prefix.startswith(x) or x.startswith(prefix)]
        )
        for url in [x for x in list(_known) if x.startswith(prefix)]:
            del _known[url]


def commit_of(url: HubUrl) -> str:
    """Returns the commit that a dataset's branch or tag stands for now."""
    name = url.at(url.revision)
    hub = service_of(name)
    assert isinstance(hub, Hub)
    return retried(name, lambda: hub.commit_of(url))


def pinned(name: str) -> str:
    """Returns a URL on the hub with a commit as its revision, and any other name as it is."""
    url = HubUrl.of(name)
    return url.at(commit_of(url)) if url and not url.is_pinned else name
