"""The few requests that Maester makes of each service, through that service's fsspec back end.

Each client finds its keys and its endpoint in the environment. Nothing here is cached or repeated.
"""

import importlib
import logging
import os
import shutil
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from maester.errors import UserError
from maester.extras import install_command
from maester.files import replacing, writing
from maester.storage.retrying import status_of
from maester.urls import HUB, HubUrl, is_url

CONNECTIONS = 32
_TIMEOUT_SECONDS = 30


class Info(NamedTuple):
    size: int
    version: str
    """This changes whenever the object is written."""


class Service:
    """Holds objects. Only the hub cannot be written."""

    def list(self, folder: str, start: str) -> dict[str, Info]:
        """Returns all objects at any depth whose path in `folder` begins with `start`, by URL."""
        raise NotImplementedError

    def info(self, url: str) -> Info:
        raise NotImplementedError

    def read(self, url: str, version: str, start: int, stop: int) -> bytes:
        """Returns a range of bytes, or raises `FileNotFoundError` if that version is gone."""
        raise NotImplementedError

    def upload(self, source: Path | bytes, url: str) -> None:
        """Writes an object, which appears whole or not at all."""
        raise NotImplementedError

    def remove(self, url: str) -> None:
        raise NotImplementedError


class _Bucket(Service):
    _scheme: str
    _files: Any

    def list(self, folder: str, start: str) -> dict[str, Info]:
        found = self._files.find(folder, prefix=start, detail=True)
        return {self._scheme + name: self._info_of(each) for name, each in found.items()}

    def upload(self, source: Path | bytes, url: str) -> None:
        if isinstance(source, bytes):
            self._files.pipe_file(url, source)
        else:
            self._files.put_file(str(source), url)

    def remove(self, url: str) -> None:
        with suppress(FileNotFoundError):
            self._files.rm_file(url)

    def _info_of(self, details: dict[str, Any]) -> Info:
        raise NotImplementedError


class _S3(_Bucket):
    _scheme = "s3://"

    def __init__(self) -> None:
        s3fs = _back_end("s3fs", "s3")

        def client(**config: Any) -> Any:
            config["max_pool_connections"] = CONNECTIONS
            return s3fs.S3FileSystem(
                config_kwargs=config, use_listings_cache=False, skip_instance_cache=True
            )

        # This one repeats a single page of a listing or part of an upload by itself.
        self._files = client()
        # This one does not, as its first pause of up to a second would hold up a step.
        self._ranges = client(retries={"total_max_attempts": 1})
        self._ranges.retries = 1

    def info(self, url: str) -> Info:
        bucket, key, _ = self._files.split_path(url)  # s3fs's own `info` lists if it finds nothing.
        head = self._ranges.call_s3("head_object", Bucket=bucket, Key=key)
        return self._info_of(head | {"size": head["ContentLength"]})

    def read(self, url: str, version: str, start: int, stop: int) -> bytes:
        from fsspec.asyn import sync

        bucket, key, _ = self._files.split_path(url)

        async def get() -> bytes:  # `cat_file` would not say which version it has read.
            wanted = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{stop - 1}"}
            answer = await self._ranges._call_s3("get_object", **wanted, **self._ranges.req_kw)
            try:
                if self._version_of(answer) != version:
                    raise FileNotFoundError(url)
                return await answer["Body"].read()
            finally:
                answer["Body"].close()

        try:
            return sync(self._ranges.loop, get)
        except OSError as error:
            if status_of(error) == 416:  # The object has become shorter.
                raise FileNotFoundError(url) from None
            raise

    def _info_of(self, details: dict[str, Any]) -> Info:
        return Info(details["size"], self._version_of(details))

    @staticmethod
    def _version_of(details: dict[str, Any]) -> str:
        """Returns the ETag, or the time of writing on a server that has no ETags."""
        return details.get("ETag", "").strip('"') or str(int(details["LastModified"].timestamp()))


class _GoogleStorage(_Bucket):
    _scheme = "gs://"

    def __init__(self) -> None:
        # For its usage statistics, gcsfs would ask a metadata address what machine this is.
        os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
        logging.getLogger("gcsfs").setLevel(logging.CRITICAL)  # It logs each error's traceback.
        # The package's default class would also ask another endpoint about each bucket, by gRPC.
        self._files = _back_end("gcsfs.core", "gs").GCSFileSystem(
            consistency="md5",
            session_kwargs={"trust_env": True},  # Else it would ignore HTTPS_PROXY.
            use_listings_cache=False,
            skip_instance_cache=True,
        )

    def info(self, url: str) -> Info:
        from fsspec.asyn import sync

        # gcsfs's own `info` also lists.
        return self._info_of(sync(self._files.loop, self._files._get_object, url))

    def read(self, url: str, version: str, start: int, stop: int) -> bytes:
        return self._files.cat_file(url, start, stop, generation=version)

    def _info_of(self, details: dict[str, Any]) -> Info:
        return Info(details["size"], str(details["generation"]))


class Hub(Service):
    """Reads datasets by URLs that name a commit, which is then each file's version."""

    def __init__(self) -> None:
        from huggingface_hub import HfApi, constants

        if constants.HF_HUB_OFFLINE:
            raise UserError(f"{HUB} needs a network, and HF_HUB_OFFLINE is set. Unset it.")
        self._api = HfApi(endpoint=os.environ.get("HF_ENDPOINT"))

    def commit_of(self, url: HubUrl) -> str:
        revision = url.revision and unquote(url.revision)
        found = self._api.dataset_info(
            url.repository, revision=revision, timeout=_TIMEOUT_SECONDS, expand=["sha"]
        )
        return str(found.sha)

    def list(self, folder: str, start: str) -> dict[str, Info]:
        from huggingface_hub import HfFileSystem

        files = HfFileSystem(endpoint=self._api.endpoint, skip_instance_cache=True)
        found: Any = files.find(folder, detail=True)
        commit = str(self._parsed(folder).revision)
        return {f"hf://{name}": Info(each["size"], commit) for name, each in found.items()}

    def info(self, url: str) -> Info:
        if url.count("/") < HUB.count("/") + 2:  # A dataset is no file.
            raise FileNotFoundError(url)
        repository, commit, path = self._parsed(url)
        for each in self._api.get_paths_info(
            repository, path, revision=commit, repo_type="dataset"
        ):
            if (size := getattr(each, "size", None)) is not None:  # A folder has none.
                return Info(size, str(commit))
        raise FileNotFoundError(url)

    def read(self, url: str, version: str, start: int, stop: int) -> bytes:
        """Makes the request that `HfFileSystem` would, without its listing of the file's folder.

        `http_backoff` waits for as long as the hub asks when it throttles.
        """
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

        repository, commit, path = self._parsed(url)
        answer = http_backoff(
            "GET",
            hf_hub_url(
                repository, path, repo_type="dataset", revision=commit, endpoint=self._api.endpoint
            ),
            headers=build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}"},
            timeout=_TIMEOUT_SECONDS,
            retry_on_exceptions=(),
            retry_on_status_codes=429,
        )
        hf_raise_for_status(answer)
        return answer.content

    @staticmethod
    def _parsed(url: str) -> HubUrl:
        parsed = HubUrl.of(url)
        assert parsed and parsed.is_pinned
        return parsed


class _Folder(Service):
    """Stands in for a bucket where a mirror is a plain folder. Its files are read directly."""

    def list(self, folder: str, start: str) -> dict[str, Info]:
        def refuse(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):  # Else the folder would seem to be empty.
                raise error

        found = {}
        for parent, _, names in os.walk(folder, onerror=refuse):
            for path in (Path(parent, name) for name in names):
                with suppress(FileNotFoundError):
                    status = path.stat()
                    found[str(path)] = Info(status.st_size, str(status.st_mtime_ns))
        return found

    def upload(self, source: Path | bytes, url: str) -> None:
        with writing(path := Path(url)):
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as partial:
                if isinstance(source, bytes):
                    partial.write_bytes(source)
                else:
                    shutil.copyfile(source, partial)

    def remove(self, url: str) -> None:
        with writing(path := Path(url)):
            path.unlink(missing_ok=True)


_SERVICES = {"s3": _S3, "gs": _GoogleStorage, "hf": Hub, "": _Folder}
_connecting = threading.Lock()


def service_of(url: str) -> Service:
    with _connecting:
        return connected(url.partition("://")[0] if is_url(url) else "")


@cache
def connected(scheme: str) -> Service:
    return _SERVICES[scheme]()


def _back_end(module: str, scheme: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        name = module.partition(".")[0]
        raise UserError(f"{scheme}:// needs {name}. Run `{install_command(scheme)}`.") from None
