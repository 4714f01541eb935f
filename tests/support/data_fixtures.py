"""Fixtures for the tests of the data."""

import contextlib

import pytest

from maester.config.settings import DatasetSettings
from maester.data.tokenizer import load_tokenizer
from tests.support.corpora import as_if_large


@pytest.fixture(scope="session")
def tokenizer(toy):
    return load_tokenizer(str(toy / "tokenizer"), DatasetSettings())


@pytest.fixture(params=["small", "large"])
def either_size(request):
    with as_if_large() if request.param == "large" else contextlib.nullcontext():
        yield request.param
