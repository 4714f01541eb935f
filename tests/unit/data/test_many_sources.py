"""Hundreds of sources with thousands of lanes, of which each reads only a few."""

import json
import tracemalloc
from contextlib import closing

from maester.data.dataset import Position
from tests.support.jobs import spec_of

SOURCES, LANES = 300, 2048


def test_memory_and_the_position_follow_the_lanes_that_have_read(tiny, tmp_path):
    paths = [tmp_path / f"{number}.jsonl" for number in range(SOURCES)]
    for number, path in enumerate(paths):
        path.write_text("".join(f'{{"text": "the cat {number} {n} sees"}}\n' for n in range(20)))
    spec = spec_of(tiny(dataset={"data_dirs": paths}, global_batch_size=LANES, seq_len=8))
    assert len(spec.warnings) == 1 and "So can 299 more" in spec.warnings[0]

    tracemalloc.start()
    with closing(spec.data.batches(Position(), LANES)) as batches:
        first, second = next(batches), next(batches)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * LANES * 10_000
    saved = json.loads(text := json.dumps(spec.data.save(first.after), indent=2))
    assert sum(len(each["cursors"]) for each in saved["sources"]) == LANES
    assert len(text) < 400 * LANES
    with closing(spec.data.batches(spec.data.restore(saved)[0], LANES)) as resumed:
        assert (next(resumed)["input_ids"] == second["input_ids"]).all()
