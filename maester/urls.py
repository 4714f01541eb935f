"""The URLs that may stand in for a path: `s3://`, `gs://` and `hf://datasets/`."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

BUCKETS = ("s3://", "gs://")
HUB = "hf://datasets/"

_SCHEME = re.compile(r"[A-Za-z][\w+]*://")
_ON_THE_HUB = re.compile(
    rf"{HUB}(\w[\w.-]*/\w[\w.-]*)(?:@(refs/(?:convert|pr)/[\w.-]+|[^/@]+))?(?:/(.*))?", re.DOTALL
)


def is_url(name: str) -> bool:
    return _SCHEME.match(name) is not None


def absolute(name: str) -> str:
    """Returns a name for the same file or folder that holds in any working folder."""
    return name.rstrip("/") if is_url(name) else str(Path(name).absolute())


def checked_url(name: str, schemes: Collection[str]) -> str:
    """Returns a path as it is, and a URL if it begins with one of `schemes`.

    The messages do not quote the URL, which may hold a key.
    """
    if not is_url(name):
        return name
    if not name.startswith(tuple(schemes)):
        raise ValueError(f"should be a path, or a URL that begins with {' or '.join(schemes)}")
    if name.startswith(HUB):
        if not HubUrl.of(name):
            raise ValueError(f"should be like {HUB}OWNER/NAME/PATH or {HUB}OWNER/NAME@REVISION")
    elif not re.fullmatch(r"[\w.-]+", name.split("/")[2]):
        raise ValueError(
            "should have a bucket's name alone after the ://. Give keys and the endpoint in the "
            "environment, because a job's settings are written to its folder"
        )
    return name.rstrip("/")


class HubUrl(NamedTuple):
    """Names a dataset on the Hugging Face hub, or a path or glob in it."""

    repository: str
    revision: str | None
    path: str

    @classmethod
    def of(cls, name: str) -> "HubUrl | None":
        found = _ON_THE_HUB.fullmatch(name)
        return cls(found[1], found[2], found[3] or "") if found else None

    @property
    def dataset(self) -> str:
        """Returns `OWNER/NAME`, with `@REVISION` if the URL has one."""
        return f"{self.repository}@{self.revision}" if self.revision else self.repository

    @property
    def is_pinned(self) -> bool:
        return re.fullmatch(r"[0-9a-f]{40}", self.revision or "") is not None

    def at(self, revision: str | None) -> str:
        """Returns the URL of the same path in another revision."""
        return f"{HUB}{self._replace(revision=revision).dataset}/{self.path}".rstrip("/")
