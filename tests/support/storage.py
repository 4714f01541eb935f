"""Fixtures with a real S3 server on loopback, and stand-ins for the hub and Google's storage."""

import os
import uuid

import pytest
from huggingface_hub import close_session, constants

from benchmarks import stores
from maester.storage import catalog, retrying, services


@pytest.fixture(scope="session")
def _front(tmp_path_factory):
    if not stores.RCLONE.exists():
        message = "Needs the S3 server. Run `make .venv-s3/.installed`."
        pytest.fail(message) if os.environ.get("CI") else pytest.skip(message)
    with stores.serving(tmp_path_factory.mktemp("store")) as front:
        yield front


@pytest.fixture
def store(_front, monkeypatch, tmp_path):
    """Has a new `bucket`, whose files are in `folder`."""
    for name in [x for x in os.environ if x.startswith(("AWS_", "GOOGLE_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in (_front.environment | {"XDG_CACHE_HOME": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    # These two libraries have read the environment already.
    close_session()
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("fsspec.config.conf", {"gs": {"token": "anon"}})
    monkeypatch.setattr(retrying, "_patience", retrying.patience())
    _front.bucket = f"bucket-{uuid.uuid4().hex[:8]}"
    _front.folder = _front.root / _front.bucket
    _front.folder.mkdir()
    _front.reset()
    yield _front
    _front.reset()
    stores.wait_for_fetches()
    catalog.forget("")
    services.connected.cache_clear()
    close_session()
    strays, _front.strays = _front.strays, []
    assert not strays, "The test has asked for another host."


def published(store, scheme):
    """Returns the URL of the bucket's folder, which for the hub is committed as it is now."""
    if scheme != "hf":
        return f"{scheme}://{store.bucket}"
    store.commit(f"owner/{store.bucket}", store.folder)
    return f"hf://datasets/owner/{store.bucket}"
