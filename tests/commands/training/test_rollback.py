"""Finding a spike, going back before it, and what the dump then says."""

import json
import os
import random
import re
import shutil
import signal
from collections import Counter
from functools import partial
from pathlib import Path

import pytest

from maester.cli import main
from maester.config import load_config
from maester.errors import UserError
from maester.job.folder import JobFolder
from maester.job.history import History
from maester.monitor.metrics_file import read_lines
from maester.training import trainer
from tests.support.corpora import write
from tests.support.jobs import column, contents, layout, repeatable, run_job, spec_of, train_on
from tests.support.live import LiveJob, before_call, write_config
from tests.support.pages import Page
from tests.support.paths import FIXTURES
from tests.support.ranks import RankFailed, run_alone, run_ranks


def _train_and_watch(world, config):
    seen, step = {}, trainer.Trainer.compute_gradients

    def watched(self, batch, *rest):
        seen[self.step + 1] = batch["input_ids"].tolist()
        return step(self, batch, *rest)

    trainer.Trainer.compute_gradients = watched
    train_on(world, config)
    return seen


def trained(config, ranks=1):
    """Each step's samples, in the order of the global batch."""
    found = run_ranks(ranks, _train_and_watch, config)
    return {
        x: [y for row in zip(*(each[x] for each in found), strict=True) for y in row]
        for x in found[0]
    }


@pytest.fixture
def dump(capsys):
    def run(job, first, last, *words):
        capsys.readouterr()
        steps = f"--first-step={first}", f"--last-step={last}"
        assert main(["data", "dump", str(job), *steps, *words]) == 0
        run.warnings = (said := capsys.readouterr()).err
        return [json.loads(line) for line in said.out.splitlines()]

    return run


def by_step(lines):
    return {x: [y["input_ids"] for y in lines if y["step"] == x] for x in column(lines, "step")}


def roll_back(job, step, skip=0):
    return main(["rollback", str(job.root), f"--to-step={step}", f"--skip-steps={skip}"])


def test_the_dump_has_what_each_step_trained_on(tiny, toy, tmp_path, dump):
    own = shutil.copytree(toy / "held-out", tmp_path / "more")
    stage = {"from_step": 4, "seq_len": 32, "dataset": {"data_dirs": [toy / "numbers", own]}}
    make = partial(
        tiny, stages=[stage], checkpoint_interval=2, train_batch_size=2, **layout(shard=2)
    )
    job, seen = JobFolder.of(make()), trained(make(), 2)
    seen |= trained(make(train_num_steps=10, global_batch_size=4), 2)
    before = dict(seen)
    assert roll_back(job, 8, 3) == 0
    later = by_step(dump(job.root, 9, 10))
    seen |= trained(make(train_num_steps=10, global_batch_size=4), 2)
    assert later == {9: seen[9], 10: seen[10]} != {9: before[9], 10: before[10]}
    weights = {"dataset_weights": [3, 1]}
    seen |= trained(make(train_num_steps=12, dataset=weights, document_masking=True), 2)
    assert by_step(dump(job.root, 1, 12)) == seen and not dump.warnings

    for step in job.saved_steps()[:-1]:
        shutil.rmtree(job.checkpoint(step))
    assert by_step(dump(job.root, 1, 12, "--seq-len=8")) == seen
    assert by_step(dump(job.root, 11, 11)) == {11: seen[11]}
    moved = shutil.move(own, tmp_path / "elsewhere" / "more")
    sources = json.dumps([str(toy / "numbers"), str(moved)])
    assert by_step(dump(job.root, 5, 5, f"--stages.0.dataset.data-dirs={sources}")) == {5: seen[5]}
    write(own / "0.parquet", ["the cat"] * 99)
    assert main(["data", "dump", str(job.root), "--first-step=5"]) == 2


def test_a_rollback_goes_on_with_later_data_and_deletes_nothing(tiny, dump):
    job = JobFolder.of(config := tiny(checkpoint_interval=2, train_num_steps=8))
    first = run_job(config)
    samples, files = by_step(dump(job.root, 1, 14)), contents(job.root)
    assert roll_back(job, 4, 5) == roll_back(job, 4, 2) == 0  # The second corrects the first.
    assert job.saved_steps() == [2, 4] and [*read_lines(job.metrics)] == first[:4]
    assert not job.export.exists() and job.read_status()["state"] == "stopped"
    aside = (job.root / "rolled-back-1" / "metrics.jsonl").read_text().splitlines()
    assert list(map(json.loads, aside)) == first[4:]
    kept = {digest for _, digest in contents(job.root).values()}
    lost = {path.name for path, (_, digest) in files.items() if digest not in kept}
    assert lost == {"metrics.jsonl", "status.json", "history.jsonl"}

    assert trained(config) == {step: samples[step + 2] for step in range(5, 9)}
    second = [*read_lines(job.metrics)]
    assert all(column(second, x) == column(first, x) for x in ("step", "lr", "tokens"))
    assert roll_back(job, 4, 1) == 0
    shutil.rmtree(job.checkpoint(4))  # The skip holds though the job must go further back.
    assert trained(config) == {x: samples[x + 3 * (x > 4)] for x in range(3, 9)}
    assert roll_back(job, 2) == 0  # It withdraws the later skip.
    run_job(config)
    assert repeatable([*read_lines(job.metrics)]) == repeatable(first)


def test_a_smaller_batch_after_a_rollback_leaves_out_as_much(tiny, dump):
    run_job(tiny(checkpoint_interval=2))
    samples = by_step(dump((job := JobFolder.of(tiny())).root, 5, 5))
    assert roll_back(job, 2, 2) == 0
    assert trained(tiny(global_batch_size=4))[3] == samples[5][:4]


def test_skipped_steps_count_as_they_were_run(tiny, dump):
    """With another batch size among them, and an earlier rollback's skip."""
    make = partial(tiny, checkpoint_interval=1, dataset={"num_lanes": 2})
    run_job(make(global_batch_size=4, train_num_steps=3))
    run_job(config := make(train_num_steps=7))
    assert roll_back(job := JobFolder.of(config), 4, 2) == 0
    wanted = trained(config)[7]
    assert roll_back(job, 2, 9) == roll_back(job, 2, 4) == 0
    assert main(["export", str(job.root), str(job.export)]) == 0
    assert trained(make(global_batch_size=4))[3] == wanted[:4]


def test_a_branchs_dump_begins_where_the_branch_did(tiny, dump):
    run_job(trunk := tiny(job_name="trunk", train_num_steps=2))
    parts = {"forced_load_path": JobFolder.of(trunk).root, "forced_load_parts": ["model", "data"]}
    seen = trained(tiny(train_num_steps=2, **parts)) | trained(tiny(train_num_steps=3))
    assert by_step(dump(JobFolder.of(tiny()).root, 1, 3)) == seen


def test_it_warns_where_skipped_data_comes_again(tiny, toy, capsys):
    """In a later mix."""
    sources = {"data_dirs": [toy / "numbers", toy / "held-out"], "dataset_weights": [4, 1]}
    stage = {"from_step": 5, "dataset": {"dataset_weights": [1, 1]}}
    run_job(config := tiny(dataset=sources, stages=[stage], checkpoint_interval=1))
    job = JobFolder.of(config)
    assert roll_back(job, 4, 2) == 0
    assert "weights changed" not in capsys.readouterr().err
    assert roll_back(job, 2, 4) == 0 and "to step 4 or later" in capsys.readouterr().err


@pytest.mark.parametrize("parts", [["model", "data"], ["model", "data", "scheduler"]])
def test_a_branch_leaves_out_what_a_rollback_of_its_trunk_did(tiny, dump, parts):
    run_job(trunk := tiny(job_name="trunk", checkpoint_interval=1))
    job = JobFolder.of(trunk)
    assert roll_back(job, 4, 2) == 0
    run_job(trunk)
    expected = by_step(dump(job.root, 3, 6))
    first = 3 if "scheduler" in parts else 1
    make = partial(tiny, forced_load_path=job.checkpoint(2), forced_load_parts=parts)
    seen = trained(make(train_num_steps=first))
    shutil.rmtree(job.root)  # The branch's own history has the skip.
    seen |= trained(make(train_num_steps=first + 3))
    assert [*seen.values()] == [*expected.values()]


def _roll_back_and_die(job, target, call):
    before_call(target, call, partial(os.kill, os.getpid(), signal.SIGKILL))
    roll_back(job, 2, 1)


def test_a_kill_leaves_a_rollback_done_or_not_begun(tiny):
    settings = {"checkpoint_interval": 2}
    untouched = run_job(first := tiny(job_name="first", **settings))
    cases = [
        ("maester.job.history:write_text", 1),
        (None, 0),
        ("maester.training.rollback:_move", 2),
    ]
    cases += [("maester.monitor.metrics_file:write_bytes", 1), ("os:truncate", 1)]
    ends = []
    for number, (target, call) in enumerate(cases):
        job = JobFolder.of(config := tiny(job_name=f"job{number}", **settings))
        shutil.copytree(JobFolder.of(first).root, job.root)
        if target:
            with pytest.raises(RankFailed, match="died"):
                run_alone(_roll_back_and_die, job, target, call)
        else:
            assert roll_back(job, 2, 1) == 0
        ends.append(repeatable(run_job(config)))
        names = sorted(path.name for path in job.root.glob("**/rolled-back-1/*"))
        assert names == ["export", "metrics.jsonl", "step-4", "step-6"] * bool(number)
    assert ends[0] == repeatable(untouched) != ends[1] and ends[2:] == [ends[1]] * 3


def test_what_cannot_be_rolled_back_changes_nothing(tiny, capsys):
    job = JobFolder.of(config := tiny(checkpoint_interval=2, train_num_steps=10**6))
    with LiveJob(config) as live:
        live.wait_for_step(7)
        assert roll_back(job, 2) == 2 and "is running already" in capsys.readouterr().err
        job.stop_file.touch()
        live.statuses()
    (job.checkpoint(2) / "__0_0.distcp").write_bytes(b"")
    before = contents(job.checkpoints), job.history.read_text()
    for step, skip, message in [
        (3, 0, "no checkpoint of step 3"),
        (2, 0, "is damaged"),
        (4, 10**9, "at most"),
    ]:
        assert roll_back(job, step, skip) == 2 and message in capsys.readouterr().err
    assert (contents(job.checkpoints), job.history.read_text()) == before


def test_a_history_may_be_saved_by_an_editor_but_not_damaged(tiny):
    run_job(config := tiny())
    events = History(job := JobFolder.of(config)).events
    text = job.history.read_text()
    job.history.write_bytes(f"\ufeff{text}\n".replace("\n", "\r\n").encode())
    assert History(job).events == events
    for content, message in [
        (text[:99], "line 1, is damaged"),
        (text.replace('ion": 1', 'ion": 9'), "Upgrade"),
    ]:
        job.history.write_text(content)
        with pytest.raises(UserError, match=message):
            spec_of(config)


def test_a_stored_history_is_followed_as_it_was_written(tiny):
    (job := JobFolder.of(tiny())).root.mkdir(parents=True)
    shutil.copy(FIXTURES / "history-1.jsonl", job.history)
    history = History(job)
    found = [(x.step, x.stage, x.settings["seq_len"]) for x in history.periods]
    assert found == [(1, 0, 48), (3, 1, 32), (5, 1, 32)]
    assert (history.boundaries, history.skips) == ([2], {5: 512})


def test_a_job_without_a_history_gets_one_from_its_stored_config(tmp_path, monkeypatch, dump):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "format-1", tmp_path / "copy"))
    before = by_step(dump("job", 1, 3))
    seen = trained(load_config("job", {"train_num_steps": 5, "seq_len": 8}))
    assert by_step(dump("job", 1, 5)) == before | seen
    assert "history begins after step 1" in dump.warnings


def test_from_a_spike_to_its_file_and_past_it(tiny, toy, tmp_path, dump, monkeypatch):
    chance, folder = random.Random(0), tmp_path / "web"
    for number in range(24):
        write(folder / f"{number:02}.jsonl", ["the cat sees a dog " * 4] * 4)
    dataset = {"data_dirs": [toy / "numbers", folder], "num_lanes": 1}
    settings = {"global_batch_size": 2, "train_num_steps": 40, "checkpoint_interval": 2, "seed": 5}
    settings["optimizer_groups"] = [{"opt_class": "torch.optim.AdamW", "opt_cfg": {"lr": 0.03}}]
    config = tiny(dataset=dataset, log_layer_norms=True, scheduler="constant", **settings)
    job, out = JobFolder.of(config), tmp_path / "report.html"

    monkeypatch.setattr("maester.data.text.scan.SMALL_BYTES", 0)
    monkeypatch.setattr("maester.data.text.source.SLICES_PER_LANE", 1)
    ahead = dump(write_config(config, tmp_path), 22, 24, "--source=web")
    noise = [[chance.randrange(2, 300) for _ in range(24)] for _ in range(4)]
    bad = write(Path(ahead[0]["documents"][0]["file"]), noise)

    def spikes():
        run_ranks(1, _train_in_slices, config)
        assert main(["report", str(job.root), "--out", str(out)]) == 0
        return [each for each in Page(out).texts if each.startswith("maester data dump")]

    (command,) = spikes()
    first, last = map(int, re.findall(r"-step (\d+)", command))
    assert "--source web" in command and "Gradient norm by block" in Page(out).texts
    lines = dump(job.root, first, last, "--source=web")
    files = Counter(document["file"] for line in lines for document in line["documents"])
    assert max(files, key=files.get) == str(bad)
    step = (first - 2) // 2 * 2
    assert roll_back(job, step, last + 1 - step) == 0
    assert not spikes()


def _train_in_slices(world, config):
    """As a large source is read, so that a file's documents come together."""
    from maester.data.text import scan, source

    scan.SMALL_BYTES, source.SLICES_PER_LANE = 0, 1
    return train_on(world, config)
