"""The scaling law, and the report of a ladder. The ladders' losses are made up from a known law."""

import json

import numpy as np
import pytest

from maester.cli import main
from maester.cluster.grid import points_of
from maester.cluster.ladder import run_to_predict
from maester.config import load_config
from maester.config.loading import load_with_grid, save_config
from maester.job.folder import JobFolder
from maester.monitor.scaling_law import ScalingLaw
from tests.support.live import write_config
from tests.support.pages import Page

FLOPS = np.geomspace(1e17, 1e20, 6)


def known_law(flops):
    return 1.8 + 2 * (flops / 1e17) ** -0.15


def test_an_exact_ladder_gives_its_law():
    loss, low, high = ScalingLaw.fit(FLOPS, known_law(FLOPS)).predict(1e22)
    assert low <= loss <= high and [low, high] == pytest.approx([known_law(1e22)] * 2, rel=0.01)


def test_the_interval_holds_a_new_run_about_nine_times_in_ten():
    chance, hits = np.random.default_rng(1), 0
    for _ in range(100):
        law = ScalingLaw.fit(FLOPS, known_law(FLOPS) + chance.normal(0, 0.01, len(FLOPS)))
        _, low, high = law.predict(1e21)
        hits += low <= known_law(1e21) + chance.normal(0, 0.01) <= high
    assert 82 <= hits <= 97


def test_the_floor_is_never_negative():
    falling_faster = [4.0, 3.8, 3.5, 3.1, 2.6, 2.0]
    assert ScalingLaw.fit(FLOPS, falling_faster).predict(1e40).low >= 0


def sized(tiny, name, size, **settings):
    sizes = {"model": {"dim": 16 * size}, "train_num_steps": 20 * size}
    return tiny(job_name=name, **sizes | settings)


def loss_at(flops, share=1.0):
    return 2 + 3 * (flops / 1e8) ** -0.2 + (1 - share)


def write_run(config, until=1.0, worse=0.0):
    """Writes the folder that the job would have after that share of its steps."""
    job, run = JobFolder.of(config), run_to_predict(config)
    job.root.mkdir(parents=True)
    save_config(config, job.root)
    steps = config.train_num_steps
    lines = [
        {"step": n, "tokens": n * run.tokens // steps, "loss": loss_at(run.flops, n / steps)}
        for n in range(1, round(until * steps) + 1)
    ]
    lines[-1]["eval/books/loss"] = lines[-1]["loss"] + worse
    job.metrics.write_text("".join(json.dumps(line) + "\n" for line in lines))
    job.write_status("finished" if until == 1 else "running", step=len(lines))


@pytest.fixture
def report(tiny, tmp_path, capsys):
    """Reports on a ladder that also has a badly tuned run, and one that has not finished."""
    for number, size in enumerate((1, 2, 3, 4)):
        write_run(sized(tiny, f"ladder/00{number}", size))
    write_run(sized(tiny, "ladder/004", 4, train_num_steps=82), worse=1)
    write_run(sized(tiny, "ladder/005", 5), until=0.5)
    listing = {"format_version": 1, "points": [{}] * 6}
    (tmp_path / "jobs/ladder/sweep.json").write_text(json.dumps(listing))

    def run(*words, status=0):
        out = tmp_path / "a.html"
        jobs = str(tmp_path / "jobs/ladder")
        assert main(["report", jobs, *map(str, words), "--out", str(out)]) == status
        printed = capsys.readouterr()
        return printed.err if status else (printed.out, Page(out))

    return run


def test_a_report_predicts_a_run_before_it_starts_while_it_trains_and_after(report, tiny, tmp_path):
    printed, page = report()
    assert "A fit to 4 runs gives the final loss on books" in printed
    assert "Final loss, by FLOPs" in page.texts

    large = sized(tiny, "<b>large", 10)
    path = write_config(large, tmp_path)
    printed, _ = report("--predict", path)
    predicted = float(printed.partition("predicted loss is ")[2].partition(",")[0])
    assert predicted == pytest.approx(loss_at(run_to_predict(large).flops), rel=0.003)
    assert "differs" not in printed and "ended" not in printed

    write_run(large, until=0.45)
    printed, page = report("--predict", path)
    assert "From 30% to 40% of its tokens its training loss was" in printed
    assert "Training loss of <b>large, by tokens" in page.texts and "b" not in page.tags

    write_run(ended := sized(tiny, "ended", 10), worse=0.1 * predicted)
    assert "or +10.0%" in report("--predict", JobFolder.of(ended).root)[0]


def test_a_prediction_says_what_it_cannot_know(report, tiny, tmp_path):
    unlike = sized(tiny, "a", 10, train_num_steps=10**6, seq_len=96)
    printed, _ = report("--predict", write_config(unlike, tmp_path))
    assert "differs from the ladder in seq_len, its tokens for its size" in printed
    in_epochs = write_config(tiny(train_num_steps=None, num_epochs=1), tmp_path)
    assert "Give it train_num_tokens" in report("--predict", in_epochs, status=2)
    # A run is left out of the fit that predicts it, which here leaves too few.
    assert "there are 3" in report("--predict", tmp_path / "jobs/ladder/000", status=2)


def test_the_shipped_ladder_is_like_the_run_that_it_predicts():
    large = run_to_predict(load_config("llama3_8b"))
    _, grid = load_with_grid("llama3_8b_ladder", {})
    configs = [load_with_grid("llama3_8b_ladder", point)[0] for point in points_of(grid, "")]
    runs = [run_to_predict(config) for config in configs]
    assert sum(run.flops for run in runs) / large.flops == pytest.approx(0.04, abs=0.005)
    for run in runs:
        assert run.tokens / run.flops_per_token == pytest.approx(
            large.tokens / large.flops_per_token, rel=0.2
        )
        assert run.config.global_batch_size % (8 * run.config.num_nodes) == 0
