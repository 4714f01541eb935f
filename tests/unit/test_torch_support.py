"""The versions of torch that Maester installs beside, and what it says on an unknown one."""

import ast
import importlib
import inspect
import re
import sys
import tomllib
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, requires
from unittest import mock

import pytest
import torch
from packaging.requirements import Requirement
from torch.torch_version import TorchVersion

from maester import private_apis, torch_compat
from maester.errors import UserError
from maester.job.folder import JobFolder
from maester.private_apis import PRIVATE_APIS, Call, Defines, Either, Name, Reads
from maester.torch_compat import NEWEST_TESTED, OLDEST_TESTED
from tests.support.commands import run_captured
from tests.support.jobs import layout, spec_of
from tests.support.live import write_config
from tests.support.paths import ROOT
from tests.support.ranks import run_alone

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
TESTED = f"torch {OLDEST_TESTED} to {NEWEST_TESTED}"
pytestmark = pytest.mark.usefixtures("on_the_cpu")


def test_the_stated_range_is_the_one_that_the_tests_run_on():
    for name, version in {"oldest": OLDEST_TESTED, "newest": NEWEST_TESTED}.items():
        assert f"\ntorch=={version}." in (ROOT / f"requirements-{name}.txt").read_text()
    assert f"torch>={OLDEST_TESTED}" in PROJECT["dependencies"]
    assert f"{OLDEST_TESTED} to {NEWEST_TESTED}" in (ROOT / "README.md").read_text()


def test_no_dependency_or_extra_would_replace_a_newer_torch():
    """A limit on triton would do that too, as each torch requires one version of it."""
    extras = [line for lines in PROJECT["optional-dependencies"].values() for line in lines]
    waiting = [("maester", Requirement(line)) for line in PROJECT["dependencies"] + extras]
    seen, asking_for_torch = set(), set()
    while waiting:
        owner, needed = waiting.pop()
        if needed.name in ("torch", "triton"):
            assert "99.0" in needed.specifier, f"{owner} requires {needed}"
            asking_for_torch.add(owner)
        elif (key := (needed.name, *sorted(needed.extras))) not in seen:
            seen.add(key)
            with suppress(PackageNotFoundError):  # Its marker is for another platform.
                waiting += [
                    (needed.name, each)
                    for each in map(Requirement, requires(needed.name) or [])
                    if not each.marker
                    or any(each.marker.evaluate({"extra": x}) for x in ("", *needed.extras))
                ]
    assert {"maester", "snac"} <= asking_for_torch


def _on_version(version, *words):
    torch.__version__ = TorchVersion(version)
    return run_captured(list(map(str, words)))


def test_a_newer_torch_gets_one_line_from_each_command(tiny, tmp_path):
    config = tiny(train_num_steps=2, stages=[{"from_step": 2, "seq_len": 24}])
    path, line = (
        write_config(config, tmp_path),
        f"torch 3.0.0a0+git is untested. Maester is tested on {TESTED}.",
    )
    for words in (
        ["plan", path],
        ["submit", path, "--dry-run", "--job-name=queued", "--gpus-per-node=1"],
        ["train", path],
        ["generate", JobFolder.of(config).root, "--prompt=one", "--max-new-tokens=1"],
    ):
        status, output, errors = run_alone(_on_version, "3.0.0a0+git", *words)
        assert status == 0 and (output + errors).count(line) == 1, (words, output, errors)


@pytest.mark.parametrize(
    ("version", "is_untested"),
    [("2.9.0", False), (f"{NEWEST_TESTED}.7+rocm7.2", False), ("2.100.0.dev1+cu140", True)],
)
def test_only_a_later_minor_version_is_untested(monkeypatch, version, is_untested):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    assert len(torch_compat.untested_version_warnings()) == is_untested


@pytest.mark.parametrize("feature", PRIVATE_APIS)
def test_this_torch_has_every_private_api(feature):
    torch_compat.require_private_apis(feature)


def test_every_private_name_that_is_used_is_listed():
    tree = ast.parse(inspect.getsource(torch_compat))
    words = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            words.add(node.attr)
        elif isinstance(node, ast.ImportFrom):
            words |= {*node.module.split("."), *(each.name for each in node.names)}
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            words.add(node.value)
    listed = set(re.findall(r"\w+", repr(PRIVATE_APIS)))
    listed |= set(re.findall(r"\w+", inspect.getsource(private_apis._apis_of_this_build)))
    unlisted = [word for word in words - listed if re.fullmatch(r"_[A-Za-z]\w*", word)]
    assert not unlisted, "Add these to PRIVATE_APIS."


def _without(path, *words):
    """Run a command as if torch had dropped that name before Maester was imported."""
    module, name = path.split(":")
    if name:
        delattr(importlib.import_module(module), name)
    else:
        sys.modules[module] = None
    for loaded in [each for each in sys.modules if each.startswith("maester.")]:
        if not re.match(r"maester\.(cli$|errors|config)", loaded):
            del sys.modules[loaded]
    return run_captured(list(map(str, words)))


@pytest.mark.parametrize(
    ("path", "named"),
    [
        ("torch:_foreach_norm", "torch._foreach_norm"),
        ("torch.distributed._functional_collectives:", "_functional_collectives.all_gather_single"),
    ],
)
def test_a_name_that_the_import_needs_gives_a_clear_error(tiny, tmp_path, path, named):
    status, _, errors = run_alone(_without, path, "train", write_config(tiny(), tmp_path))
    assert status == 2 and errors.startswith("Error: ") and errors.count("\n") == 1
    assert named in errors and f"torch {torch.__version__}" in errors and TESTED in errors
    assert not JobFolder.of(tiny()).root.exists()


@pytest.mark.parametrize(
    ("attribute", "settings"),
    [
        ("alloc_all_gather_outputs", layout(shard=2)),
        ("recompile_limit", {"compile": True}),
        ("_precomputed_scale", {"enable_float8": True, "model": {"dim": 48, "ffn_dim": 64}}),
    ],
)
def test_an_attribute_that_is_no_longer_read_stops_only_the_jobs_that_set_it(
    tiny, attribute, settings
):
    """The library keeps its definition, so that Maester's assignment would raise no error."""
    code_of = private_apis._code_of

    def with_renamed_uses(module):
        return code_of(module).replace(f".{attribute}", ".renamed").replace(f'"{attribute}"', '""')

    with mock.patch.object(private_apis, "_code_of", with_renamed_uses):
        spec_of(tiny())
        with pytest.raises(
            UserError, match=f"a use of the attribute {attribute} in torch.*{TESTED}"
        ):
            spec_of(tiny(**settings))


LIBRARY = """
class Unit:
    declared: int

    def __init__(self):
        self.only_set: list[int] = []
        self.used = 0  # Not self.commented any more.

    def method(self, first, *, option=None):
        return self.used == getattr(self, "optional", None)
"""


def test_each_kind_of_check_tells_what_a_library_has(tmp_path, monkeypatch):
    (tmp_path / "some_library").mkdir()
    (tmp_path / "some_library/__init__.py").touch()
    (tmp_path / "some_library/units.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(tmp_path)
    module, method = "some_library.units", "some_library.units:Unit.method"
    there = [
        Name(method),
        Call(method, 2, ("option",)),
        *(Defines(module, name) for name in ("declared", "only_set", "used", "method")),
        *(Reads("some_library", name) for name in ("used", "optional")),
        Either(Name(f"{module}:Gone"), Name(method)),
    ]
    gone = [
        Name(f"{module}:Unit.gone"),
        Call("some_library.gone:Unit", 0),
        *(Call(method, *arguments) for arguments in [(1,), (3,), (2, ("other",))]),
        *(Defines(module, name) for name in ("optional", "use", "commented")),
        *(Reads(module, name) for name in ("only_set", "method", "commented", "use")),
        Reads("some_library.gone", "used"),
        Reads("no_such_library", "used"),
    ]
    assert [api for api in there + gone if api.is_there()] == there
