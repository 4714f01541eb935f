"""Where the wall time went, and the ages and nodes that `status` and the report show."""

import json
import shutil
import time

import pytest

from maester.cli import main
from maester.config.loading import save_config
from maester.errors import UserError
from maester.job.folder import JobFolder
from maester.monitor.goodput import seconds_by_use
from tests.support.pages import Page
from tests.support.paths import FIXTURES

SPEED = {"loss": 3.0, "step_seconds": 100.0, "tokens_per_second": 5.0}


@pytest.fixture
def job(tiny):
    """A submitted job whose first attempt got to step 6, and whose second went on from step 4."""
    (job := JobFolder.of(config := tiny(train_num_steps=10))).root.mkdir(parents=True)
    save_config(config, job.root)
    shutil.copy(FIXTURES / "timeline-1.jsonl", job.timeline)
    shutil.copy(FIXTURES / "attempts-2.json", job.attempts)
    lines = [
        {"step": step, "slowest_rank": rank, "slowest_node": node, "slowest_rank_ratio": ratio}
        for step, rank, node, ratio in [(2, 0, "node1", 1.01), (3, 1, "<b>", 3), (4, 1, "<b>", 2)]
    ]
    job.metrics.write_text("".join(f"{json.dumps(line | SPEED)}\n" for line in lines))
    return job


def test_each_second_since_the_submission_has_one_use(job):
    assert seconds_by_use(job) == {
        "training": 300 + 120,
        "repeated steps": 130,
        "starting": 100 + 40,
        "saving": 20 + 5,
        "evaluating": 30,
        "failing": 50,
        "queue": 1000 + 100,
        "ending": 5,
        "stopped": 0,
    }


def test_outside_slurm_the_time_after_a_kill_counts_as_stopped(job):
    job.attempts.unlink()
    found = seconds_by_use(job)
    assert (found["stopped"], found["queue"], sum(found.values())) == (170, 0, 865)


def test_going_back_between_two_marks_repeats_a_share_of_their_steps(job):
    job.timeline.write_text(job.timeline.read_text().replace('4, "start"', '3, "start"'))
    assert seconds_by_use(job)["repeated steps"] == pytest.approx(130 + 300 / 3)


def test_a_job_from_before_the_timeline_counts_from_its_first_start_with_one(job):
    job.timeline.write_text("".join(job.timeline.read_text().splitlines(keepends=True)[-5:]))
    assert sum(seconds_by_use(job).values()) == 900 - 720
    job.timeline.unlink()
    assert seconds_by_use(job) == {}


def test_a_later_releases_timeline_is_refused(job):
    job.timeline.write_text(job.timeline.read_text().replace('version": 1', 'version": 2'))
    with pytest.raises(UserError, match="Upgrade Maester"):
        seconds_by_use(job)


def test_status_gives_the_age_of_its_line_and_names_the_nodes(job, monkeypatch, capsys):
    monkeypatch.setattr(time, "time", lambda: 1790000400 + 2 * 3600)
    assert main(["status", str(job.root)]) == 0
    shown = {line[:12].strip(): line[12:] for line in capsys.readouterr().out.splitlines()}
    assert shown["logged"] == "2:00:00 ago, at step 4"
    assert shown["ETA"] == "0:10:00 of running, at the speed of 2:00:00 ago"
    assert shown["slowest"] == "rank 1 on <b>, at 2.00 times the median rank's time"
    assert shown["at fault"] == "node2 (slow at rank 1: it takes 3.1 times the median)"
    assert shown["excluded"] == "node2 (slow)"


def test_the_report_has_the_goodput_the_slow_rank_and_the_excluded_node(job, tmp_path):
    assert main(["report", str(job.root), "--out", str(tmp_path / "page.html")]) == 0
    page = Page(tmp_path / "page.html")
    text = "|".join(filter(None, page.texts))
    assert "|0:31:40|22.1%|6.8%|7.4%|1.3%|1.6%|2.6%|0.3%|57.9%|0.0%|" in text
    assert "|1|<b>|2.50|2|3 to 4|" in text and "node1" not in text and "b" not in page.tags
    assert "|1|node2|slow|it takes 3.1 times the median|yes" in text
