import json

from maester.cli import main
from maester.job.folder import JobFolder
from maester.monitor.charts import thinned
from maester.monitor.metrics_file import of_named_tasks
from tests.support.jobs import run_job
from tests.support.pages import Page


def test_a_page_of_jobs_and_of_a_sweep(tiny, toy, tmp_path):
    name = "<script>_a & $b$"
    common = {
        "dataset": {"eval_dirs": [toy / "held-out"]},
        "mup_log_coord_check": True,
        "eval_num_batches": 1,
    }
    common |= {"train_batch_size": 8, "model_weights_only": False}
    for steps in (2, 3):
        metrics = run_job(first := tiny(job_name=name, train_num_steps=steps, **common))
    run_job(second := tiny(job_name="sweep/000", model={"dim": 48}, train_num_steps=3, **common))
    (sweep := JobFolder.of(second).root.parent / "sweep.json").write_text(
        json.dumps({"format_version": 1, "points": [{}]})
    )
    with JobFolder.of(second).metrics.open("a") as file:
        file.write('{"step": 4, "loss": null}\n{"step": 5, "lo')

    folders, out = [str(JobFolder.of(first).root), str(sweep.parent)], tmp_path / "a.html"
    assert main(["report", *folders, "--out", str(out)]) == 0
    page = Page(out)
    assert "script" not in page.tags and all(link.startswith("#") for link in page.links)
    assert page.tags.count("svg") == page.tags.count("figcaption") > 15
    row = page.texts[page.texts.index(name) :][:8]
    assert row[1:5] == ["finished", "3", "1,152", f"{metrics[-1]['loss']:.4f}"] and row[7] == "1"
    titles = {
        "Loss on held-out",
        "Share of numbers so far",
        "The last logits, by width",
        "Peak memory, GiB",
    }
    assert titles | {"model.dim", "48"} <= set(page.texts) and "seq_len" not in page.texts
    assert main(["report", str(toy), "--out", str(out)]) == 2


def test_a_long_run_keeps_its_spikes():
    points = [(step, 9.0 if step == 54_321 else 1.0) for step in range(100_000)]
    assert (54_321, 9.0) in thinned(points) and len(thinned(points)) <= 600


def test_a_long_run_keeps_its_last_value():
    points = [(step, step % 7) for step in range(100_000)]
    assert thinned(points)[-1] == points[-1]


def test_tasks_that_only_a_stage_names_keep_their_scores():
    assert of_named_tasks(["eval/piqa/acc"], []) == ["eval/piqa/acc"]
