"""Which failed requests are repeated, and for how long.

Amazon, Google and the hub all ask for the same: repeat a request after a broken connection, a
timeout, throttling or a server's error, with pauses that grow and are random. Repeat no other.
"""

import itertools
import random
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from maester.errors import Outage, UserError, first_line

T = TypeVar("T")

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 20
_OF_THE_NETWORK = {
    *("ConnectionError", "TimeoutError"),
    *("HTTPClientError", "IncompleteReadError", "ResponseParserError"),  # botocore's
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp's
    *("TransportError", "ChecksumError"),  # httpx's and Google's
}
"""These classes are known by name, as their libraries need not be installed."""
_SECRETS = re.compile(r"""(?<=://)[^/\s]*@|(?<=\S)\?[\w-]+=[^\s'"]*""")
"""A URL in a client's error may have a proxy's password, or a signature in its query."""
_ACCESS = {
    "s3": "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, and AWS_ENDPOINT_URL. "
    "For a public bucket, set FSSPEC_S3_ANON=true.",
    "gs": "Check GOOGLE_APPLICATION_CREDENTIALS. For a public bucket, set FSSPEC_GS_TOKEN=anon.",
    "hf": "Check the name and the revision. A private or gated dataset needs HF_TOKEN.",
}

_patience = 30.0
"""A command gives up soon, as a wrong endpoint looks just like an outage."""


def patience() -> float:
    """Returns the seconds for which this process waits for a service that fails."""
    return _patience


def set_patience(seconds: float) -> None:
    global _patience
    _patience = seconds


def retried(url: str, request: Callable[[], T]) -> T:
    """Returns what `request` does, once it succeeds. `url` names the object in errors.

    Raises `FileNotFoundError` for a missing object, `Outage` if the service keeps failing, and
    `UserError` if it refuses.
    """
    failing_since = None
    for attempt in itertools.count():
        try:
            return request()
        except (FileNotFoundError, UserError):
            raise
        except Exception as error:  # Each client has errors of its own.
            reason = _SECRETS.sub("", first_line(error)).rstrip(".")
            if not _may_pass(error):
                advice = _ACCESS.get(url.partition("://")[0], "")
                raise UserError(f"Cannot access {url}: {reason}. {advice}".rstrip()) from None
            failing_since = failing_since or time.monotonic()
            if (left := failing_since + _patience - time.monotonic()) <= 0:
                raise Outage.of(url, _patience, reason) from None
        longest = min(_LONGEST_PAUSE_SECONDS, _FIRST_PAUSE_SECONDS * 2 ** min(attempt, 20))
        time.sleep(min(left, random.uniform(longest / 2, longest)))
    raise AssertionError


def status_of(error: BaseException) -> int | None:
    """Returns the HTTP status behind a client's error, if the service has answered."""
    for each in (error, error.__cause__):
        response: Any = getattr(each, "response", None)
        if isinstance(response, dict):
            # S3 gives the status 400 to a request that has timed out.
            is_timeout = response.get("Error", {}).get("Code") == "RequestTimeout"
            return 408 if is_timeout else response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        status = getattr(response, "status_code", None) or getattr(each, "code", None)
        if isinstance(status, int):
            return status
    return None


def _may_pass(error: Exception) -> bool:
    # The class counts first, as aiohttp gives an answer that is cut short the status 400.
    is_of_the_network = any(kind.__name__ in _OF_THE_NETWORK for kind in type(error).__mro__)
    return is_of_the_network or status_of(error) in (408, 429, 500, 502, 503, 504)
