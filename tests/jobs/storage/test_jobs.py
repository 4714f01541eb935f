"""Jobs whose data is in a bucket or on the hub."""

import json
import shutil

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from maester.config import load_config
from maester.job.folder import JobFolder
from tests.support.commands import outcome, printed
from tests.support.corpora import write
from tests.support.jobs import layout, metrics_of, repeatable, run_job, spec_of
from tests.support.live import LiveJob, write_config
from tests.support.storage import published


def test_a_job_is_that_on_the_local_copy_and_keeps_its_commit_on_the_hub(store, tiny, toy):
    for name in ("animals", "numbers", "held-out"):
        shutil.copytree(toy / name, store.folder / name)
    s3, hub = published(store, "s3"), published(store, "hf")
    commit = store.branches[f"owner/{store.bucket}@main"]
    data = {"data_dirs": [f"{s3}/animals/", f"{hub}/num*"], "eval_dirs": [f"{hub}/held-out"]}
    expected = run_job(tiny(job_name="local", dataset={"eval_dirs": [toy / "held-out"]}))

    run_job(tiny(dataset=data, train_num_steps=6, checkpoint_interval=3))
    job = JobFolder.of(tiny())
    shutil.rmtree(job.checkpoint(6))
    write(store.folder / "numbers" / "0.parquet", ["other text"])
    published(store, "hf")
    metrics = run_job(tiny(dataset=data))
    assert repeatable(metrics) == repeatable(expected)
    assert metrics[-1]["eval/held-out/loss"] == expected[-1]["eval/held-out/loss"]
    stored = load_config(job.root).dataset
    assert stored.hub_commits == {f"owner/{store.bucket}": commit}
    assert stored.data_dirs == [f"{s3}/animals", f"{hub}/num*"]
    assert not any(b"made-up" in x.read_bytes() for x in job.root.rglob("*") if x.is_file())

    def dumped(name):
        words = printed("data", "dump", job.root.with_name(name), "--first-step=1", "--last-step=2")
        return [json.loads(line)["input_ids"] for line in words.splitlines()]

    assert dumped("default_job") == dumped("local")


def test_four_ranks_list_no_more_than_one(store, tiny):
    ids = [[2 + n % 299] * 3000 for n in range(3000)]
    write(store.folder / "a.bin", ids)
    data = {"data_dirs": [published(store, "s3")]}
    few = {"train_num_steps": 2, "enable_checkpoint": False, "model_weights_only": False}
    metrics = run_job(tiny(dataset=data, **few, **layout(shard=4)))
    assert sum(each.is_listing for each in store.requests) == 1
    expected = run_job(tiny(dataset={"data_dirs": [store.folder]}, job_name="local", **few))
    assert [x["loss"] for x in metrics] == pytest.approx([x["loss"] for x in expected], rel=1e-5)


@pytest.mark.parametrize("ending", ["jsonl", "parquet", "arrow", "csv"])
def test_conversations_pack_as_their_local_copy(store, chatty, ending):

    records = [{"prompt": f"one plus {n}", "completion": "the cat"} for n in range(20)]
    table, path = pa.Table.from_pylist(records), store.folder / f"chats.{ending}"
    if ending == "jsonl":
        path.write_text("".join(json.dumps(each) + "\n" for each in records))
    elif ending == "arrow":
        with pa.ipc.new_stream(str(path), table.schema) as writer:
            writer.write_table(table)
    else:
        (pq.write_table if ending == "parquet" else pa.csv.write_csv)(table, path)
    found = []
    for name in (f"{published(store, 's3')}/{path.name}", published(store, "hf"), path):
        config = chatty(dataset={"data_dirs": [name]})
        found.append(list(spec_of(config).data.fingerprints.values()))
        shutil.rmtree(f"{config.dump_dir}/.packed")
    assert found[0] == found[1] == found[2]


def test_in_an_outage_the_job_waits_beyond_its_timeout_and_then_saves_and_stops(store, tiny):

    write(store.folder / "a.bin", [[2 + n % 299] * 150 for n in range(60_000)])
    long = {"seq_len": 256, "global_batch_size": 1, "train_num_steps": 10**4}
    data = {"data_dirs": [published(store, "s3")], "max_outage_seconds": 3, "num_data_workers": 1}
    config = tiny(dataset=data, train_timeout_seconds=2, **long)
    with LiveJob(config, _take_many_batches) as job:
        job.wait_for_step(2)
        store.fault = lambda *_: 503
        assert job.statuses() == [2], job.output()
        assert "cannot be had. s3://" in job.output() and "unavailable for 3 s" in job.output()
    assert job.folder.saved_steps() == [metrics_of(config)[-1]["step"]]


def _take_many_batches(rank, pids):
    """Lets each step take 100 batches, so that the job soon needs more than it has fetched."""
    from maester.data.feed import Feed

    advance = Feed.advance
    Feed.advance = lambda feed, step: [feed.error or advance(feed, step) for _ in range(100)]


def test_submit_checks_access_and_says_what_compute_nodes_need(
    store, tiny, toy, tmp_path, no_slurm
):
    shutil.copytree(toy / "animals", store.folder / "animals")
    mirror = f"s3://{store.bucket}/mirror"
    data = {"data_dirs": [published(store, "hf")]}
    config = tiny(dataset=data, checkpoint_mirror=mirror, site="local", gpus_per_node=1)
    path, job = write_config(config, tmp_path), JobFolder.of(config)
    store.fault = lambda method, _: 403 if method == "PUT" else None
    status, _, errors = outcome("submit", path, "--dry-run")
    assert status == 2 and f"Cannot access {mirror}/default_job" in errors
    assert not job.root.exists()

    store.reset()
    status, _, errors = outcome("submit", path, "--dry-run")
    assert status == 0 and errors.count("If they have no network, set HTTPS_PROXY") == 2, errors
    script = (job.root / "slurm.sh").read_text()
    assert "HF_HUB_OFFLINE" not in script and "made-up" not in script
    assert load_config(job.root).dataset.hub_commits
