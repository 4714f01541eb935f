"""Evaluating while a job trains: what it leaves alone, where it goes, and what may go wrong."""

import functools
import http.server
import json
import os
import shutil
import signal
import threading
from contextlib import closing
from dataclasses import replace
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from maester.errors import UserError
from maester.evaluation.harness import HarnessSettings, _load_dataset, _why_passed_over
from maester.evaluation.harness_process import HarnessProcess
from maester.job.folder import JobFolder
from maester.monitor.metrics_file import read_lines
from maester.monitor.report import report_page
from maester.resolve.run import resolve
from tests.support.commands import printed
from tests.support.compare import assert_all_equal
from tests.support.jobs import checkpoint_tensors, layout, metrics_of, repeatable, run_job, spec_of
from tests.support.live import LiveJob, before_call, wait_until, write_config
from tests.support.tasks import write_task

PROMPTS = ["the cat <b>", "one\nplus"]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma3", layout(context=2) | {"compile": True, "compile_backend": "aot_eager"}),
        ("qwen3_moe", layout(shard=2, expert=2) | {"model": {"router_bias_rate": 0.01}}),
        ("llama3", layout(shard=2) | {"lora": {"dropout": 0.3}, "mixed_precision_param": "bf16"}),
    ],
    ids=["compiled", "experts", "dropout"],
)
def test_it_has_no_effect_on_training(tiny, tasks, family, settings):
    settings = settings | {"train_num_steps": 4}
    expected = run_job(without := tiny(family, job_name="without", **settings))
    evaluation = {"prompts": PROMPTS, "temperature": 1, "max_new_tokens": 5, "interval": 2}
    if family == "llama3":
        evaluation |= {"tasks": ["pick", "say"], "include_path": tasks, "limit": 5}
    found = run_job(config := tiny(family, evaluation=evaluation, **settings))
    assert repeatable(found) == repeatable(expected)
    assert [line["step"] for line in found if "eval_seconds" in line] == [2, 4]
    assert_all_equal(
        *(checkpoint_tensors(JobFolder.of(x).checkpoint(4)) for x in (config, without))
    )


def test_scores_and_samples_reach_the_folder_tensorboard_the_report_and_status(tiny, tasks):
    evaluation = {"prompts": PROMPTS, "interval": 4, "tasks": ["pick"], "include_path": tasks}
    evaluation |= {"max_new_tokens": 12, "limit": 7}
    config = tiny(evaluation=evaluation, enable_tensorboard=True, log_freq=5, checkpoint_interval=4)
    lines, job = run_job(config), JobFolder.of(config)
    assert [(x["step"], "eval/pick/acc" in x, "loss" in x) for x in lines] == [
        (step, step in (4, 6), True) for step in (1, 4, 5, 6)
    ]
    samples = list(read_lines(job.samples))
    assert [[x["prompt"] for x in each["samples"]] for each in samples] == [PROMPTS] * 2
    text = samples[-1]["samples"][1]["text"]
    events = EventAccumulator(str(job.tensorboard)).Reload()
    assert [x.step for x in events.Scalars("eval/pick/acc")] == [4, 6]
    shown = events.Tensors("samples/1")[-1].tensor_proto.string_val[0].decode()
    assert shown == f"    one\n    plus\n    ---\n    {text}"

    page = report_page([job.root])
    assert "Task scores, by tokens" in page and "<figcaption>pick/acc_norm<" in page
    assert "the cat &lt;b&gt;" in page and text in page
    assert f"pick/acc_norm {lines[-1]['eval/pick/acc_norm']:.4f}, at 2,304 tokens" in printed(
        "status", job.root
    )

    printed("rollback", job.root, "--to-step", 4)
    assert list(read_lines(job.samples)) == samples[:1]


def test_a_sweeps_summary_has_the_scores(tiny, tasks, tmp_path):
    evaluation = {"tasks": ["pick"], "include_path": tasks, "limit": 4}
    base = write_config(tiny(evaluation=evaluation, train_num_steps=2), tmp_path)
    (tmp_path / "sweep.toml").write_text(f'load_config = "{base}"\n[sweep]\nseed = [1]')
    heading, row = printed("sweep", tmp_path / "sweep.toml", "--local").splitlines()[-2:]
    assert heading.split()[-4:] == ["eval/pick/acc", "eval/pick/acc_norm", "at", "tokens"]
    assert row.split()[-1] == "768"


_FAULTS = """
import multiprocessing, os, pathlib, time

def raises(doc, results):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.apply_async(time.sleep, (1000,))
        time.sleep(0.2)
    raise KeyError("no such field")

def dies(doc, results):
    os._exit(3)

def hangs(doc, results):
    mark = pathlib.Path(__file__).with_name("hanging")
    if not mark.exists():
        mark.touch()
        time.sleep(1000)
    return {"acc": 1.0}
"""


@pytest.fixture
def faulty(tasks, tmp_path):
    folder = shutil.copytree(tasks, tmp_path / "faulty")
    (folder / "faults.py").write_text(_FAULTS)
    for name in ("raises", "dies", "hangs"):
        write_task(folder, name, process_results=f"!function faults.{name}")
    write_task(folder, "empty", metric_list=[{"metric": "perplexity"}])
    write_task(folder, "typo", doc_to_target="anser")
    return folder


def test_a_task_that_fails_costs_only_its_own_score(tiny, faulty):
    evaluation = {
        "tasks": ["raises", "dies", "empty", "typo", "pick"],
        "include_path": faulty,
        "limit": 3,
    }
    config = tiny(evaluation=evaluation, **layout(shard=2))
    last, job = run_job(config)[-1], JobFolder.of(config)
    assert [key for key in last if key.endswith("/acc")] == ["eval/typo/acc", "eval/pick/acc"]
    assert job.read_status()["state"] == "finished"
    log = job.log(0).read_text()
    assert "raises has failed, and gives no score: KeyError: 'no such field'" in log
    assert "empty has failed" in log and "lm-eval says of typo: Label" in log
    assert "dies has failed, and gives no score: lm-eval's process has ended: status 3" in log


def test_a_stop_while_lm_eval_works_saves_and_the_next_start_makes_up_the_scores(tiny, faulty):
    evaluation = {"tasks": ["hangs"], "include_path": faulty, "limit": 3}
    config = tiny(evaluation=evaluation, **layout(shard=2))
    with LiveJob(config) as job:
        wait_until((faulty / "hanging").exists)
        os.kill(job.pids[1], signal.SIGUSR1)
        assert job.statuses() == [0, 0]
    assert (job.folder.read_status()["state"], job.folder.saved_steps()) == ("stopped", [6])
    before, after = metrics_of(config), run_job(config)
    assert after == [*before[:-1], before[-1] | after[-1]]
    assert after[-1]["eval/hangs/acc"] == 1 and job.folder.read_status()["state"] == "finished"


def _signal_in_the_third_pass(rank, pids):
    if rank == 1:
        target = "maester.evaluation.runner:Runner._forward"
        before_call(target, 3, lambda: os.kill(os.getpid(), signal.SIGTERM))
        before_call(target, 4, lambda: os._exit(9))


def _crash_in_a_pass(rank, pids):
    before_call("maester.evaluation.runner:Runner._forward", 1, mock.Mock(side_effect=MemoryError))


def test_a_stop_ends_generation_at_the_next_token(tiny):
    evaluation = {"prompts": ["a"], "interval": 2, "temperature": 50, "max_new_tokens": 6}
    config = tiny(evaluation=evaluation, **layout(shard=2))
    with LiveJob(config, _signal_in_the_third_pass) as job:
        assert job.statuses() == [0, 0]
    assert job.folder.saved_steps() == [2] and not job.folder.samples.exists()
    run_job(config)
    assert [line["step"] for line in read_lines(job.folder.samples)] == [2, 4, 6]


def test_a_job_whose_evaluations_keep_crashing_saves_and_ends_without_them(tiny):
    config = tiny(evaluation={"prompts": ["a"], "interval": 2, "max_new_tokens": 2})
    for status, saved in [(1, []), (1, [2]), (0, [6])]:
        with LiveJob(config, _crash_in_a_pass) as job:
            assert (job.statuses(), job.folder.saved_steps()) == ([status], saved)
            said = "died in 2 evaluations in a row" if not status else "evaluation.max_length"
            assert said in job.output()
    assert job.folder.export.exists() and not job.folder.samples.exists()
    run_job(tiny(evaluation={"prompts": ["b"], "max_new_tokens": 2}, train_num_steps=7))
    assert [line["step"] for line in read_lines(job.folder.samples)] == [7]


def test_local_data_is_never_copied_and_the_hubs_files_are_not_looked_for_here(tasks, tmp_path):
    settings = HarnessSettings(None, None, tmp_path / "copies", (tasks.parent, tasks))
    load = mock.Mock()
    for given, expected in [
        ({"path": "json", "data_dir": tasks.name}, {"data_dir": str(tasks)}),
        ({"path": tasks.name, "data_files": "items.jsonl"}, {"path": str(tasks)}),
        ({"path": "some/set", "data_files": "items.jsonl"}, {}),
    ]:
        _load_dataset(settings, load, **given)
        load.assert_called_with(**given | expected)
        assert load.return_value.save_to_disk.called == (not expected)


def test_a_data_set_is_fetched_once_and_then_needs_no_network(tiny, tasks, tmp_path, monkeypatch):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tasks)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        files = {"data_files": {"test": f"http://127.0.0.1:{server.server_port}/items.jsonl"}}
        write_task(tmp_path, "remote", dataset_kwargs=files, training_split=None)
        config = tiny(evaluation={"tasks": ["remote"], "include_path": tmp_path})
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        resolve(config, 1, None)
        server.shutdown()
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "empty"))
    assert "eval/remote/acc" in run_job(config)[-1]


def test_what_cannot_run_is_refused_before_the_start(tiny, toy, faulty):
    generative = {"output_type": "generate_until", "doc_to_target": "text"}
    write_task(faulty, "beams", **generative, generation_kwargs={"num_beams": 4, "max_gen_toks": 5})
    write_task(faulty, "wordy", **generative, generation_kwargs={"max_gen_toks": 500})
    write_task(faulty, "unsafe", unsafe_code=True)
    write_task(faulty, "held-out")
    write_task(faulty, "lost", dataset_kwargs={"data_files": "gone.jsonl"})
    write_task(faulty, "long", doc_to_choice="{{[text * 9, text]}}")
    reasons = {
        "beams": "generation_kwargs have num_beams",
        "wordy": "up to 500 tokens, and the model sees 100",
        "unsafe": "runs the model's code",
        "held-out": "a validation source is named held-out too",
        "lost": "gone.jsonl",
        "long": "Raise evaluation.max_length",
    }
    config = tiny(
        dataset={"eval_dirs": [toy / "held-out"]}, evaluation={"prompts": ["a"], "max_length": 100}
    )
    evaluation = spec_of(config).evaluation
    settings = evaluation.settings.changed(tasks=list(reasons), include_path=str(faulty))
    evaluation = replace(evaluation, settings=settings)
    with closing(HarnessProcess(evaluation.harness_settings())) as harness:
        failures = evaluation.load(harness)[1]
    assert all(reason in failures[name] for name, reason in reasons.items()), failures

    with pytest.raises(UserError, match=r"cannot run hellaswagg: .* Did you mean 'hellaswag'"):
        spec_of(tiny(evaluation={"tasks": ["hellaswagg"]}))
    assert not JobFolder.of(config).root.exists()
    with pytest.raises(UserError, match="has no chat template"):
        spec_of(tiny(evaluation={"prompts": ["a"], "apply_chat_template": True}))
    assert tiny(evaluation={"prompts": "Hello, world"}).evaluation.prompts == ["Hello, world"]
    assert spec_of(tiny(evaluation={"limit": 5})).warnings == [
        "evaluation.limit has no effect without evaluation.tasks."
    ]


def test_a_file_that_lm_eval_passes_over_is_named(tmp_path):
    (tmp_path / "mine.yml").write_text("task: mine\nprocess_docs: !function a.b")
    assert "mine.yml. Let it end in .yaml" in _why_passed_over(str(tmp_path), "mine")
    (tmp_path / "other.yaml").write_text("task: other\n\tdataset_path: json")
    assert "other.yaml, which cannot be read" in _why_passed_over(str(tmp_path), "other")


def test_without_lm_eval_the_install_command_is_named(tiny, monkeypatch):
    monkeypatch.setattr("maester.evaluation.harness_process.find_spec", lambda _: None)
    with pytest.raises(UserError, match="pip install 'lm-eval"):
        spec_of(tiny(evaluation={"tasks": ["piqa"]}))


def test_samples_of_version_1_are_read(tiny):
    config = tiny(train_num_steps=1)
    run_job(config)
    line = {"step": 1, "format_version": 1, "samples": [{"prompt": "Once", "text": " upon"}]}
    (job := JobFolder.of(config)).samples.write_text(json.dumps(line) + "\n")
    assert "<td> upon</td>" in report_page([job.root])
