"""A checkpoint of more ranks than there are processes for."""

from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

from benchmarks.many_ranks import checkpoint_costs, on_threads
from maester.checkpoint.index import INDEX_FILE
from maester.checkpoint.manifest import write_manifest
from maester.checkpoint.tensors import Shard, StoredTensors, agree_on_index, write_parts
from maester.cli import main
from maester.errors import UserError
from maester.models.layers.base import chunk
from tests.support.compare import assert_all_equal
from tests.support.jobs import checkpoint_tensors
from tests.support.paths import FIXTURES

_DRAW = torch.Generator().manual_seed(0)
TENSORS = {f"large{n}": torch.randn(2400, 1100, generator=_DRAW) for n in range(2)}
TENSORS |= {"few rows": torch.randn(5, 3, generator=_DRAW).bfloat16(), "step": torch.tensor(7.0)}


def shards_of(tensors, rank, rows, columns):
    """Beyond rows x columns ranks, they hold copies."""
    cuts, shards = [(rows, rank // columns % rows), (columns, rank % columns)], {}
    for name, tensor in tensors.items():
        part = tuple(chunk(size, *cut) for size, cut in zip(tensor.shape, cuts, strict=False))
        shards[name] = Shard(tensor[part], part, tuple(tensor.shape), None)
    return shards


def _save(folder, world):
    shards = shards_of(TENSORS, world.rank, 12, 3)
    write_parts(shards, index := agree_on_index(shards, world), folder, world.rank)
    world.from_rank0(partial(index.write, folder))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    on_threads(72, partial(_save, folder := tmp_path_factory.mktemp("step-1")))
    (folder / "state.json").write_text("{}")
    write_manifest(folder, {})
    return folder


def test_copies_are_written_once_and_by_turns(saved):
    sizes = [path.stat().st_size for path in saved.glob("*.distcp")]
    assert len(sizes) == 72 and max(sizes) < 1.1 * min(sizes)
    assert sum(sizes) < 1.02 * sum(each.nbytes for each in TENSORS.values())


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (7, 2), (12, 3)])
def test_any_layout_reads_it(saved, rows, columns):
    found = {name: torch.zeros_like(each) for name, each in TENSORS.items()}
    for rank in range(rows * columns):
        with mock.patch.object(Path, "open", autospec=True, side_effect=Path.open) as opening:
            StoredTensors(saved).fill(shards_of(found, rank, rows, columns))
    assert_all_equal(found, TENSORS)
    assert rows < 12 or len({call.args[0] for call in opening.call_args_list}) <= 3


def test_dcp_reads_it_once_it_has_its_index(saved):
    assert main(["verify", str(saved), "--write-dcp-index"]) == 0
    assert_all_equal(checkpoint_tensors(saved), TENSORS)


@pytest.mark.parametrize("name", ["step", "unknown"])
def test_a_tensor_that_it_does_not_have_is_refused(saved, name):
    with pytest.raises(UserError, match=f"{name} should have the shape"):
        StoredTensors(saved).fill({name: Shard.of(torch.zeros(2))})


def test_an_index_of_a_later_release_is_refused(saved, tmp_path):
    content = (saved / INDEX_FILE).read_bytes()
    (tmp_path / INDEX_FILE).write_bytes(content.replace(b'_version\\": 1', b'_version\\": 9'))
    with pytest.raises(UserError, match="Upgrade Maester"):
        StoredTensors(tmp_path)


def test_a_ranks_memory_hardly_grows_with_the_ranks():
    few, many = checkpoint_costs(64), checkpoint_costs(512)
    assert all(many[each][1] < few[each][1] + 1 for each in ("save", "resume"))


def test_a_stored_index_is_read_as_it_was_written():
    """Its ranks had 2 x 2 parts of these."""
    expected = {"a": torch.arange(35.0).view(5, 7), "b": torch.arange(3).bfloat16()}
    expected |= {"c": -expected["a"], "step": torch.tensor(7.0)}
    found = {name: torch.zeros_like(each) for name, each in expected.items()}
    StoredTensors(FIXTURES / "index-1").fill(shards_of(found, 0, 1, 1))
    assert_all_equal(found, expected)
