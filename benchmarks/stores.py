"""Storage on loopback, for tests and benchmarks: rclone's S3 server, and a front of our own.

The front passes S3's requests on, stands in for the hub and for Google's JSON API, counts what it
sends, and can be slow or fail. All three services show one folder, whose subfolders are buckets.
"""

import base64
import hashlib
import http.client
import json
import random
import re
import shutil
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

RCLONE = Path(__file__).parents[1] / ".venv-s3" / "bin" / "rclone"
_KEY, _SECRET = "made-up-key", "made-up-secret"
_PROXIES = ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY")
_STALE_SECONDS = 0.002
"""rclone remembers a folder's files for this long. With 0 it would spin after a write."""
_PAGE = 3
"""The stand-ins list this many files on a page."""

Answer = tuple[int, dict[str, str], bytes]


class Request(NamedTuple):
    method: str
    target: str
    sent: int

    @property
    def is_listing(self) -> bool:
        return re.search(r"list-type=2|/tree/|/o\?|/revision/", self.target) is not None


class Front(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 512

    def __init__(self, root: Path, s3_port: int, may_change: bool):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = root
        self.s3_port = s3_port
        self.may_change = may_change
        self.writing = threading.Lock()
        self.strays: list[str] = []
        """These are the other hosts that clients have asked for, through this as their proxy."""
        self.branches: dict[str, str] = {}
        """This maps `OWNER/NAME@BRANCH` to a commit, whose files are in `hub/COMMIT`."""
        self.reset()

    def reset(self) -> None:
        self.requests: list[Request] = []
        self.latency = 0.0
        self.fault: Callable[[str, str], int | str | None] = lambda method, target: None
        """This gives the status with which a request fails, "cut" to cut it short, or None."""

    def fail_at_random(self, share: float) -> None:
        chance = random.Random(0)
        faults: list[int | str] = [500, 503, "cut", "cut"]
        self.fault = lambda *_: chance.choice(faults) if chance.random() < share else None

    @property
    def environment(self) -> dict[str, str]:
        """Returns variables with which no client looks for keys, or asks any other address."""
        host = f"127.0.0.1:{self.server_port}"
        return {
            "AWS_ACCESS_KEY_ID": _KEY,
            "AWS_SECRET_ACCESS_KEY": _SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://{host}",
            "AWS_ENDPOINT_URL_S3": f"http://{host}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": "/dev/null",
            "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
            "STORAGE_EMULATOR_HOST": f"http://{host}",
            "FSSPEC_GS_TOKEN": "anon",
            "GCSFS_NO_TELEMETRY": "1",
            "NO_GCE_CHECK": "true",
            "GCE_METADATA_HOST": host,
            "HF_ENDPOINT": f"http://{host}",
            "HF_TOKEN": "made-up-token",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            # A request for any other host ends here too, as one of the `strays`.
            **dict.fromkeys(_PROXIES, f"http://{host}"),
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def commit(self, dataset: str, folder: Path, branch: str = "main") -> str:
        """Makes a copy of the folder the newest commit of a dataset on the hub."""
        commit = hashlib.sha1(random.randbytes(20)).hexdigest()
        shutil.copytree(folder, self.root / "hub" / commit)
        self.branches[f"{dataset}@{branch}"] = commit
        return commit

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Ignores clients that have been killed."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Front

    def _serve(self) -> None:
        body = self.rfile.read(length := int(self.headers.get("Content-Length", 0)))
        if len(body) < length:
            raise ConnectionError
        if not self.path.startswith(("/", "http://127.0.0.1:")):
            self.server.strays.append(self.path)
            return self.send_error(403)
        time.sleep(self.server.latency)
        fault = self.server.fault(self.command, self.path)
        url = urlsplit(self.path)
        path, query = unquote(url.path), dict(parse_qsl(url.query))
        if isinstance(fault, int):
            code = {403: "AccessDenied", 503: "SlowDown"}.get(fault, "InternalError")
            error = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
            status, headers, content = fault, {"Retry-After": "0"}, error.encode()
        elif re.match("/(api/)?datasets/", path):
            status, headers, content = self._hub(path, query, body)
        elif "/storage/v1/" in path:
            status, headers, content = self._google(path, query, body)
        else:
            status, headers, content = self._s3(body)
        self.send_response_only(status)
        for name, value in ({"Content-Length": str(len(content))} | headers).items():
            self.send_header(name, value)
        if fault == "cut":
            content, self.close_connection = content[: len(content) // 2], True
        self.server.requests.append(Request(self.command, self.path, len(content)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = do_CONNECT = _serve

    def _s3(self, body: bytes) -> Answer:
        if not hasattr(self, "_upstream"):
            self._upstream = http.client.HTTPConnection("127.0.0.1", self.server.s3_port)
        if self.server.may_change:
            time.sleep(_STALE_SECONDS)
        with nullcontext() if self.command in ("GET", "HEAD") else self.server.writing:
            self._upstream.request(self.command, self.path, body or None, dict(self.headers))
            answer = self._upstream.getresponse()
        headers = {k: v for k, v in answer.getheaders() if k != "Transfer-Encoding"}
        return answer.status, headers, answer.read()

    def _range_of(self, file: Path) -> Answer:
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        with file.open("rb") as opened:
            opened.seek(first)
            return 206, {}, opened.read(last + 1 - first)

    def _hub(self, path: str, query: dict[str, str], body: bytes) -> Answer:
        _, owner, name, *rest = path.removeprefix("/api").strip("/").split("/")
        action, revision, *inner = rest or ["revision", "main"]
        commit = self.server.branches.get(f"{owner}/{name}@{revision}", revision)
        if not (top := self.server.root / "hub" / commit).exists():
            return 404, {"X-Error-Code": "RepoNotFound"}, b""

        def described(file: Path) -> dict[str, Any]:
            inside = str(file.relative_to(top))
            if file.is_dir():
                return {"type": "directory", "path": inside, "oid": "0"}
            return {"type": "file", "path": inside, "size": file.stat().st_size, "oid": "0"}

        place = top.joinpath(*inner)
        if action == "revision":
            return _json({"id": f"{owner}/{name}", "sha": commit})
        if action == "paths-info":
            asked = [top / value for key, value in parse_qsl(body.decode()) if key == "paths"]
            return _json([described(each) for each in asked if each.exists()])
        if action == "resolve" and place.is_file():
            return self._range_of(place)
        if action != "tree" or not place.is_dir():
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        found = place.rglob("*") if query.get("recursive") in ("true", "True") else place.iterdir()
        files, start = sorted(found), int(query.get("cursor", 0))
        status, headers, content = _json(list(map(described, files[start : start + _PAGE])))
        if start + _PAGE < len(files):
            following = f"{urlsplit(self.path).path}?recursive={query.get('recursive')}"
            following = f"http://{self.headers['Host']}{following}&cursor={start + _PAGE}"
            headers["Link"] = f'<{following}>; rel="next"'
        return status, headers, content

    def _google(self, path: str, query: dict[str, str], body: bytes) -> Answer:
        bucket, _, key = path.partition("/b/")[2].partition("/o")
        top = self.server.root / bucket

        def described(file: Path) -> dict[str, Any]:
            status, name = file.stat(), str(file.relative_to(top))
            return {"name": name, "size": status.st_size, "generation": str(status.st_mtime_ns)}

        if self.command == "POST":  # The body has the object's description, and then its content.
            mark = body.partition(b"\n")[0]
            _, about, content = body.removesuffix(b"\n%b--" % mark).split(mark + b"\n", 2)
            file = top / json.loads(about.partition(b"\n\n")[2])["name"]
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content := content.partition(b"\n\n")[2])
            md5 = base64.b64encode(hashlib.md5(content).digest()).decode()
            return _json(described(file) | {"md5Hash": md5})
        if not key:
            files = map(described, sorted(filter(Path.is_file, top.rglob("*"))))
            found = [each for each in files if each["name"].startswith(query.get("prefix", ""))]
            start = int(query.get("pageToken", 0))
            more = {"nextPageToken": str(start + _PAGE)} if start + _PAGE < len(found) else {}
            return _json({"kind": "storage#objects", "items": found[start : start + _PAGE], **more})
        file = top / key[1:]
        if not file.is_file() or query.get("generation") not in (
            None,
            str(file.stat().st_mtime_ns),
        ):
            return 404, {}, b""
        if self.command == "DELETE":
            file.unlink()
            return 204, {}, b""
        return self._range_of(file) if query.get("alt") == "media" else _json(described(file))


def _json(content: Any) -> Answer:
    return 200, {"Content-Type": "application/json"}, json.dumps(content).encode()


@contextmanager
def serving(root: Path, is_large: bool = False) -> Iterator[Front]:
    """Serves the folder. If it `is_large`, its files must not change, and get no ETags, for
    which rclone would read them whole."""
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    options = ["--etag-hash="] if is_large else [f"--dir-cache-time={_STALE_SECONDS}s"]
    options += [f"--addr=127.0.0.1:{port}", f"--auth-key={_KEY},{_SECRET}", "--config=/dev/null"]
    command: list[Any] = [RCLONE, "serve", "s3", root, "--no-cleanup", *options]
    server = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    try:
        while not _answers(port):
            assert server.poll() is None, "rclone has ended."
            time.sleep(0.05)
        with Front(root, port, may_change=not is_large) as front:
            threading.Thread(target=front.serve_forever, daemon=True).start()
            try:
                yield front
            finally:
                front.shutdown()
    finally:
        server.kill()
        server.wait()


def wait_for_fetches() -> None:
    """Waits for this process's threads that fetch ahead.

    One that outlived the front's environment would make a client for the real service.
    """
    while threads := [x for x in threading.enumerate() if x.name in ("_fetch", "_prefetch")]:
        with suppress(RuntimeError):  # It is only just starting.
            threads[0].join()


def _answers(port: int) -> bool:
    with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False
