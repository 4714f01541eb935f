"""Each benchmark from its `main`, at a tiny size. No test looks at a speed."""

import inspect
import io
import json
import math
import os
import re
import shutil
import zipfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
import soundfile
import torch
import transformers
from matplotlib.image import imread
from tokenizers import Tokenizer
from torch.profiler import ProfilerActivity, profile

from benchmarks import (
    checkpoint,
    convergence,
    data,
    defaults,
    distillation,
    evaluation,
    measuring,
    muon,
    muon_options,
    mup,
    plan,
    scale,
    speech,
    throughput,
    tuning,
    wheels,
    window,
)
from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.workloads import WORKLOADS
from maester.cli import main
from maester.data.toy import build_toy_corpus, train_tokenizer, write_toy_task
from maester.hardware.device import gpu_count
from maester.job.folder import MANIFEST_FILE
from maester.models.family import sizes
from maester.models.spec import parameter_shapes
from maester.parallel.shards import local
from tests.support.jobs import spec_of
from tests.support.live import write_config
from tests.support.oracle import downloaded
from tests.support.ranks import run_alone
from tests.support.speech import write_snac

ROOT = Path(__file__).parents[1]
WHISPER = "openai/whisper-tiny"
LOSS = "eval/held-out/loss"
TINY_SHAPES = parameter_shapes(WORKLOADS["tiny"].architecture)
TINY_PARAMETERS = sum(torch.Size(shape).numel() for shape in TINY_SHAPES.values())
pytestmark = pytest.mark.slow
two_ranks = pytest.mark.skipif(gpu_count() == 1, reason="Each rank needs a GPU of its own.")


def test_every_benchmark_in_the_makefile_has_a_run():
    makefile = (ROOT / "Makefile").read_text()
    named = {*re.search(r"^PARTS := (.*)", makefile, re.MULTILINE)[1].split()}
    named |= {*re.findall(r"\bbenchmarks\.(\w+)", makefile)}
    tests = [inspect.getsource(x) for name, x in globals().items() if name.startswith("test_")]
    tests.append((ROOT / "tests/test_benchmarks.py").read_text())
    assert {"window", "throughput"} <= named
    untested = named - {*re.findall(r"(\w+)\.main\b", "".join(tests))}
    assert not untested


@pytest.fixture(autouse=True)
def contained(monkeypatch, tmp_path):
    """The benchmarks share the tests' fork server, so it starts before they can set it up."""
    run_alone(int)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    monkeypatch.chdir(tmp_path)


def output_of(main, *words):
    with mock.patch("sys.argv", ["benchmark", *words]), redirect_stdout(io.StringIO()) as printed:
        assert not main()
    return printed.getvalue()


def rows_of(text):
    """The cells of Markdown tables, headings included."""
    lines = (x.strip() for x in text.splitlines() if "|" in x and "---" not in x)
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def number(text):
    return float(text.replace(",", "").rstrip("%"))


def is_drawn(path):
    """Axes and text are grey, and curves are not."""
    pixels = imread(path)[..., :3]
    return (pixels.max(-1) - pixels.min(-1) > 0.3).sum() > 200


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """The demo's, with a part of its texts."""
    build_toy_corpus(folder := tmp_path_factory.mktemp("demo") / "toy")
    for path in folder.glob("*/0.parquet"):
        pq.write_table(pq.read_table(path)[:80], path)
    return folder


@pytest.fixture(autouse=True)
def small_corpus(monkeypatch, corpus):
    def copy(folder):
        shutil.copytree(corpus, folder, dirs_exist_ok=True)

    for module in ("data", "measuring", "plan", "scale", "tuning", "workloads"):
        monkeypatch.setattr(f"benchmarks.{module}.build_toy_corpus", copy)


@pytest.fixture
def demo_jobs(monkeypatch):
    """Makes the jobs of `demo_pool` smaller, and lists their settings and results."""

    def shrink(smaller):
        done = []

        class Pool(ProcessPoolExecutor):
            def map(self, function, jobs):
                results = list(super().map(function, [job | smaller for job in jobs]))
                done.extend(zip(jobs, results, strict=True))
                return results

        monkeypatch.setattr(measuring, "ProcessPoolExecutor", Pool)
        return done

    return shrink


def rates_of(job):
    return tuple(group["opt_cfg"]["lr"] for group in job["optimizer_groups"])


@pytest.mark.skipif(gpu_count() > 0, reason="The profiler has no count for FlexAttention.")
def test_window_times_both_passes_of_a_layer_whose_cost_is_flat(monkeypatch):
    def teraflop_of(work):
        """In place of the seconds."""
        with profile(activities=[ProfilerActivity.CPU], with_flops=True) as trace:
            work()
        return sum(event.flops for event in trace.events()) / 1e12

    narrow = sizes(32, 1, 2, 1, 32) | {"head_dim": 16, "sliding_window": 64}
    monkeypatch.setitem(WORKLOADS, "B", replace(WORKLOADS["B"], model=narrow))
    monkeypatch.setattr(window, "LENGTHS", [1024, 2048])
    monkeypatch.setattr(window, "seconds_of", teraflop_of)
    _, short, long = rows_of(output_of(window.main, "--runs=1"))
    assert (short[0], short[2], long[0]) == ("1,024", "1.00", "2,048")
    assert number(long[2]) == pytest.approx(1, abs=0.1)  # Without the window it nearly doubles.
    weights, scores = 32 * (32 + 16 + 16 + 32), 2 * 32 * 64
    assert 1e6 * number(short[1]) > 6 * (weights + scores)


def _watch_muon(world, function, *args):
    """The rounds, and of each timed step its optimizer, seconds and the matrices that it moved."""
    steps = []

    def watched(step):
        matrices = step.__self__.param_groups[0]["params"]
        before = [local(each).clone() for each in matrices]
        seconds = measuring.seconds_of(step)
        pairs = zip(matrices, before, strict=True)
        moved = [(x.shape, len(old)) for x, old in pairs if not torch.equal(local(x), old)]
        package = type(step.__self__).__module__.partition(".")[0]
        steps.append((package, max(world.gather(seconds)), moved))
        return seconds

    with mock.patch.object(muon, "seconds_of", watched):
        return function(world, *args), steps


@two_ranks
def test_muon_steps_both_optimizers_on_the_blocks_sharded_matrices(monkeypatch):
    steps = []

    def on_ranks(count, *call):
        rounds, steps[:] = measuring.on_ranks(count, _watch_muon, *call)
        return rounds

    monkeypatch.setattr(muon, "on_ranks", on_ranks)
    said = output_of(muon.main, "--workload=tiny", "--runs=1")
    packages, (_, _, ours, theirs), moved = zip(*steps, strict=True)
    assert packages == ("maester", "torch") * 2  # The first round warms up.
    halves = [(x, x[0] // 2) for name, x in TINY_SHAPES.items() if "_proj" in name]
    assert len(halves) == 7 and all(each == halves for each in moved)
    found = dict(re.findall(r"^(\S+): (\S+)", said, re.MULTILINE))
    expected = {"maester.optimizers.Muon": ours, "torch.optim.Muon": theirs}
    assert number(found.pop("Ratio")) == pytest.approx(theirs / ours, abs=0.01)
    assert {name: number(x) for name, x in found.items()} == pytest.approx(expected, rel=0.01)


def test_convergence_finds_each_optimizers_best_rates_and_draws_them(demo_jobs, monkeypatch):
    shape = {"model.n_layers": 1, "seq_len": 32, "global_batch_size": 4}
    done = demo_jobs(shape | {"eval_num_batches": 1, "warmup_steps": 1})
    monkeypatch.setattr(convergence, "STARTS", [(0.02, 0.02), (None, 0.01)])
    said = output_of(convergence.main, "--steps=4", "--out=new/images")
    losses = {rates_of(job): lines[-1][LOSS] for job, lines in done}
    assert len(set(losses.values())) == len(done) >= 5 + 3
    assert all(lines[-1]["step"] == 4 for _, lines in done)

    best = [min((x for x in losses if len(x) == groups), key=losses.get) for groups in (2, 1)]
    for rates in best:  # Each has had its neighbours tried.
        for n, factor in ((n, factor) for n in range(len(rates)) for factor in (0.5, 2)):
            assert (*rates[:n], factor * rates[n], *rates[n + 1 :]) in losses
    names = "Muon {:g} with AdamW {:g}".format(*best[0]), f"AdamW {best[1][0]:g} alone"
    target = f"{max(map(losses.get, best)):.3f}"
    found = re.findall(r"(.*) reaches (\S+) at step ([1-4]):", said)
    assert [each[:2] for each in found] == [(name, target) for name in names]
    assert is_drawn("new/images/time-to-loss.png")


def test_mup_compares_the_same_shapes_with_and_without_it(demo_jobs, monkeypatch):
    done = demo_jobs({"model.n_layers": 1, "seq_len": 16, "train_num_steps": 4})
    monkeypatch.setattr(mup, "WIDTHS", [128, 256])
    said = output_of(mup.main, "--only=coordinates", "--out=.")
    lines = re.findall(r"(.*), (muP|no muP), (\w+): \S+ times apart, (.*)", said)
    found = {tuple(line[:3]): json.loads(line[3]) for line in lines}
    assert len(done) == 8 and len(found) == 4 * len(mup.KINDS)
    for groups in ("AdamW", "Default groups"):
        for kind in mup.KINDS:  # At the base width, muP changes nothing.
            assert found[groups, "muP", kind][0] == found[groups, "no muP", kind][0] > 0
        assert found[groups, "muP", "residual"][1] < found[groups, "no muP", "residual"][1]
    assert found["AdamW", "muP", "residual"] != found["Default groups", "muP", "residual"]
    assert is_drawn("mup-coordinates.png") and not Path("mup-rates.png").exists()


def test_mup_names_the_rate_with_the_lowest_loss(demo_jobs, monkeypatch):
    short = {"train_num_steps": 3, "eval_num_batches": 1}
    done = demo_jobs({"model.n_layers": 1, "seq_len": 16} | short)
    monkeypatch.setattr(mup, "SWEPT_WIDTHS", [128])
    monkeypatch.setattr(mup, "RATES", {"AdamW": [1e-6, 4e-3], "Muon": [0.01, 10]})
    said = output_of(mup.main, "--only=rates", "--out=.")
    losses = [round(line[LOSS], 3) for _, line in done]
    assert said.splitlines() == [
        f"AdamW, muP, width 128: best at 0.004, {losses[:2]}",
        f"AdamW, no muP, width 128: best at 0.004, {losses[2:4]}",
        f"Muon with AdamW, muP, width 128: best at 0.01, {losses[4:]}",
    ]
    assert len(set(losses)) == 6 and is_drawn("mup-rates.png")


def _watch_saves(main, *words):
    """The output, and of each checkpoint its bytes and whether it has checksums."""
    saves, remove = [], checkpoint.remove_checkpoints

    def watched(folders):
        files = json.loads((folders[0] / MANIFEST_FILE).read_text())["files"].values()
        saves.append((sum(x["bytes"] for x in files), any(x["xxh128"] for x in files)))
        remove(folders)

    with mock.patch.object(checkpoint, "remove_checkpoints", watched):
        return output_of(main, *words), saves


def test_checkpoint_saves_the_whole_state_in_three_ways(tmp_path):
    words = "--workload=tiny", "--runs=2", f"--folder={tmp_path}"
    said, saves = run_alone(_watch_saves, checkpoint.main, *words)  # It joins a process group.
    assert [has_checksums for _, has_checksums in saves] == [True, False, True] * 2
    # In float32, each weight has one moment of Muon's or two of AdamW's.
    assert all(8 * TINY_PARAMETERS < size < 13 * TINY_PARAMETERS for size, _ in saves)
    assert len(re.findall(r"\d +\S+ to \d", said)) == 4 and "median of 2" in said
    assert said.count("The target of at most") == 2
    assert not list(tmp_path.iterdir())


@pytest.fixture
def loader_runs(monkeypatch):
    """Each run of the loader: the sizes of its files, its other arguments, and its result."""
    runs, alone = [], data.alone

    def watched(function, *args):
        result = alone(function, *args)
        if function is data.run_loader:
            runs.append(({x.name: x.stat().st_size for x in args[0].iterdir()}, args[2:], result))
        return result

    monkeypatch.setattr(data, "alone", watched)
    return runs


def test_data_reads_every_format_through_a_worker(loader_runs, corpus, monkeypatch):
    for name, value in {"SPEED_BYTES": 4e5, "TEXT_STEPS": 2, "TOKEN_STEPS": 3}.items():
        monkeypatch.setattr(data, name, value)
    said = output_of(data.main, "--only=speed", "--runs=1", f"--tokenizer={corpus}/tokenizer")
    lines = re.findall(r"^  (\S+) +(\S+)M tokens/s(.*)", said, re.MULTILINE)
    assert [x[0] for x in lines] == ["parquet", "arrow", "jsonl", "jsonl.gz", "jsonl.zst", "bin"]
    for (suffix, rate, share), (files, (*_, workers), ran) in zip(lines, loader_runs, strict=True):
        assert {f"{n}.{suffix}" for n in range(4)} <= files.keys() and workers == 1
        assert ran["tokens"] == (3 if suffix == "bin" else 2) * 8 * 2048
        assert rate == f"{ran['rate'] / 1e6:.2f}" and ("%" in share) == (suffix != "bin")
    plain, *compressed = (sum(files.values()) for files, *_ in loader_runs[2:5])
    assert max(compressed) < plain / 2 and plain == pytest.approx(4e5, rel=0.3)


def test_data_weighs_the_loader_on_large_sources(loader_runs, corpus, monkeypatch):
    monkeypatch.setattr(data, "SCALES", [(1e8, 100)])  # Too much to be read whole, even packed.
    monkeypatch.setattr(data, "STEPS_BY_LANES", {2: 2})
    said = output_of(data.main, "--only=scale", f"--tokenizer={corpus}/tokenizer")
    found = re.findall(r"^  (\S+) +0.1 GB in +100 files +(\S+) GiB", said, re.MULTILINE)
    assert [suffix for suffix, _ in found] == ["parquet", "jsonl", "jsonl.zst", "bin"]
    assert sum(loader_runs[1][0].values()) == pytest.approx(1e8, rel=0.2)  # Plain JSON lines.
    for (_, shown), (*_, ran) in zip(found, loader_runs, strict=True):
        assert (shown, ran["tokens"]) == (f"{ran['gib']:.2f}", 4 * 2048)


def test_scale_gives_a_figure_for_each_shape(corpus, monkeypatch):
    smaller = {"LANES": 2, "SOURCES": 2, "DOCUMENTS": 128, "FILES": [3], "RANKS": [2]}
    for name, value in (smaller | {"RESUMED_LANES": 4, "READERS": 2, "MEGABYTES": [1]}).items():
        monkeypatch.setattr(scale, name, value)
    monkeypatch.setattr(scale, "alone", lambda function, *args: function(*args))
    with mock.patch.dict(os.environ):
        said = output_of(scale.main, f"--tokenizer={corpus}/tokenizer")
    assert len(re.findall(r"^  .*\d", said, re.MULTILINE)) == 3 + 5 + 2 + 4 + 1 + 1
    assert "2 ranks   2 sockets" in said


def test_tuning_packs_and_weighs(monkeypatch):
    monkeypatch.setattr(tuning, "PACKED_CONVERSATIONS", 2000)
    packed, *weighed = output_of(tuning.main, "--only=packing", "--only=memory").splitlines()
    tokens = tuning.lengths(2000, 350, 4096).sum()
    assert f"2,000 conversations of {tokens:,} tokens" in packed
    assert 99 < number(re.search(r"(\S+) full", packed)[1]) <= 100
    # NF4 has 4 bits a weight, and 8 for the scale of each 64.
    shares = [re.findall(r"\d+B|[\d.]+%", line) for line in weighed]
    assert shares == [["8B", "25.8%", "35.5%"], ["70B", "25.8%", "28.0%"]]


@pytest.fixture
def local_model(corpus, tmp_path, monkeypatch):
    """In SmolLM2's place. Its tokenizer has a token for each word of the conversations."""
    chats = map(json.loads, (corpus / "orders.jsonl").read_text().splitlines())
    texts = [f"{x['role']}\n{x['content']}" for chat in chats for x in chat["messages"]]
    train_tokenizer([*texts, " word" * 999], 500, folder := tmp_path / "model")
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", pad_token="<eos>"
    )
    widths = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        **widths, num_hidden_layers=1, vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=1
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    for name in (folder, f"{folder}-Instruct"):
        tokenizer.save_pretrained(name)
    monkeypatch.setattr(tuning, "MODEL", str(folder))
    return folder


def test_evaluation_scores_the_demos_task_as_lm_eval_does(local_model, corpus):
    folder = write_toy_task(shutil.copytree(corpus, Path("toy").absolute()))
    (task := folder / "word_order.yaml").write_text(task.read_text().partition("metric_list")[0])
    words = "--task", task, "--items", folder / "word_order.jsonl", "--limit=20", "--runs=1"
    words = *map(str, words), "--batch-sizes=4"
    said = run_alone(_evaluation_output, evaluation.main, str(local_model), *words)
    _, ours, theirs = rows_of(said)
    assert ours[1:3] == theirs[1:3] and 0 < number(ours[1]) < 1


def test_distillation_trains_the_same_student_with_and_without_a_teacher(
    local_model, demo_jobs, monkeypatch
):
    done = demo_jobs({"model.n_layers": 1, "seq_len": 32, "eval_num_batches": 1, "warmup_steps": 1})
    monkeypatch.setattr(distillation, "TEACHER", str(local_model))
    _, alone, taught = rows_of(output_of(distillation.main, "--steps=3"))
    assert [job.get("distillation", {}).get("weight") for job, _ in done] == [None, 0.5]
    assert [alone[-1], taught[-1]] == [f"{lines[-1][LOSS]:.3f}" for _, lines in done]
    assert done[0][1][-1][LOSS] != done[1][1][-1][LOSS]


def test_each_of_muons_options_gets_the_steps_to_the_worst_last_loss(demo_jobs):
    done = demo_jobs({"model.n_layers": 1, "seq_len": 32, "eval_num_batches": 1, "warmup_steps": 1})
    _, *rows = rows_of(output_of(muon_options.main, "--steps=4", "--seeds=1"))
    losses = [lines[-1][LOSS] for _, lines in done]
    assert [row[1] for row in rows] == [f"{each:.3f}" for each in losses]
    assert len({*losses[:3]}) == 3 and rows[losses.index(max(losses))][2] == "4"


def _evaluation_output(main, model, *words):
    evaluation.MODEL = model
    return output_of(main, *words)


def test_defaults_scores_a_model_before_and_after_its_job(local_model, monkeypatch):
    start = {"forced_load_path": str(local_model), "lr": 0.01}
    monkeypatch.setattr(defaults, "JOBS", {"continued": start, "tuned": start | {"sft": {}}})
    heading, continued, tuned = rows_of(output_of(defaults.main, "--steps=20"))[-3:]
    before, _, after, _ = continued[heading.index("On code")].split()
    guessing = math.log(Tokenizer.from_file(str(local_model / "tokenizer.json")).get_vocab_size())
    assert number(before) == pytest.approx(guessing, rel=0.02) and number(after) < guessing - 0.5
    assert number(tuned[heading.index("Chance to stop")]) > 50


def test_tuning_counts_only_useful_tokens_of_lora_and_of_peft(local_model, monkeypatch):
    metrics, train = [], tuning.train

    def watched(*args):
        job = train(*args)
        assert json.loads((job / "config.json").read_text())["lora"]
        metrics.extend(map(json.loads, (job / "metrics.jsonl").read_text().splitlines()))
        return job

    monkeypatch.setenv("MAESTER_COMPILE_BACKEND", "eager")
    monkeypatch.setattr(tuning, "RUNS", 1)
    monkeypatch.setattr(tuning, "train", watched)
    said = output_of(tuning.main, "--only=speed")
    pattern = r"Maester (\d+), PEFT (\d+), in batches that are (\d+)% full.\nMaester is (\S+) times"
    ours, theirs, filled, ratio = map(number, re.search(pattern, said).groups())
    useful = sorted(x["tokens_per_second"] * x["data/padding_efficiency"] for x in metrics[2:])
    assert len(useful) == 3 and ours == round(useful[1])
    assert ratio == pytest.approx(ours / theirs, rel=0.02, abs=0.01)
    batches = tuning.lengths(32, 200, 1024).reshape(-1, 4)
    assert filled == pytest.approx(100 * batches.mean() / batches.max(1).mean(), abs=2)


def test_tuning_scores_the_model_before_and_after_it_has_learned(local_model, corpus, monkeypatch):
    def one_answer(folder):
        """A task that is learned at once. Of the held-out orders, 7 want just its answer."""
        shutil.copytree(corpus, folder)
        learned, others = "Oslo | cups", ["Oslo", "Oslo | cups | red", "Graz | cups"]
        answers = {"orders": [learned] * 200, "held-out-orders": [learned] * 7 + others}
        for name, each in answers.items():
            lines = (folder / f"{name}.jsonl").read_text().splitlines()[: len(each)]
            chats = list(map(json.loads, lines))
            for chat, answer in zip(chats, each, strict=True):
                chat["messages"][1]["content"] = answer
            (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, chats)))

    (recipe := local_model.with_name("recipe.toml")).write_text(
        f"""
        load_config = "{tuning.RECIPE}"
        optimizer_groups = [{{ opt_class = "torch.optim.AdamW", opt_cfg.lr = 0.01 }}]
        """
    )
    monkeypatch.setattr(tuning, "RECIPE", str(recipe))
    monkeypatch.setattr(tuning, "build_toy_corpus", one_answer)
    assert output_of(tuning.main, "--only=task").splitlines() == [
        f"{local_model} answers 0 of 10 held-out orders exactly.",
        "jobs/tuned/export answers 7 of 10 held-out orders exactly.",
    ]


@two_ranks
def test_plan_sets_the_estimate_beside_a_real_steps_peak():
    _, *rows = rows_of(output_of(plan.main, "--only=short, AdamW"))
    ((name, planned, measured, error),) = rows
    assert name == "Llama, short, AdamW, shard 2"
    # A rank has half of 7M weights, of their gradients and of both moments, in float32.
    assert 50 < number(measured) < 2 * 55
    assert number(error) == pytest.approx(100 * (number(planned) / number(measured) - 1), abs=2.5)
    assert abs(number(error)) <= 10


def test_every_case_of_plan_is_a_job_that_could_start(toy, tmp_path):
    for name, (ranks, _) in plan.CASES.items():
        if "QLoRA" not in name or torch.__version__ >= "2.13":  # Earlier ones cannot shard it.
            spec_of(plan.config_of(name, toy / "tokenizer", toy / "animals", tmp_path), ranks)


def test_throughput_times_maester_and_a_peer_on_the_same_model(monkeypatch):
    peer, timings, time = "hugging-face-eager", [], Contender.time

    def watched(*args):
        timings.append(time(*args))
        return timings[-1]

    # Without packages of its own, it runs on this environment's transformers.
    monkeypatch.setitem(CONTENDERS, peer, replace(CONTENDERS[peer], packages=[]))
    monkeypatch.setattr(Contender, "time", watched)
    monkeypatch.setattr(measuring, "MATMUL_SIZE", 128)
    words = "--workloads=tiny", "--runs=1", "--steps=3", "--precision=float32"
    said = output_of(throughput.main, *words, "--set=compile=false", "--trainers", "maester", peer)
    assert [each.parameters for each in timings] == [TINY_PARAMETERS] * 2
    _, first, second = rows_of(said)
    ours, theirs = (each.tokens_per_second for each in timings)
    assert (first[:2], second[:2]) == (["maester", f"{ours:,.0f}"], [peer, f"{theirs:,.0f}"])
    assert (first[-1], second[-1]) == ("", f"{ours / theirs:.2f}")


def test_wheels_gathers_a_package_and_runs_a_module_of_it(tmp_path, monkeypatch, capfd):
    with zipfile.ZipFile(name := "carried-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("carried.py", "import sys; print('carried got', *sys.argv[1:])")
        wheel.writestr("carried-1.dist-info/METADATA", "Name: carried\nVersion: 1")
        wheel.writestr("carried-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr("carried-1.dist-info/RECORD", "")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setattr(wheels, "FOLDER", tmp_path / "wheels")
    monkeypatch.setattr(wheels, "_FEW", ["carried"])
    output_of(wheels.main, "gather")
    assert [path.name for path in wheels.FOLDER.iterdir()] == [name]
    output_of(wheels.main, "run", "carried", "--only=this")
    assert "carried got --only=this" in capfd.readouterr().out


def _with_a_tiny_recipe(benchmark, recipe, folder):
    """With the commands in this process, and one Whisper for both jobs."""
    tiny = {"RECIPE": str(recipe), "JUDGE": WHISPER, "maester": lambda *words: main(list(words))}
    with mock.patch.multiple(speech, **tiny), redirect_stdout(io.StringIO()) as output:
        benchmark(["no-piper", f"--folder={folder}"])
    return output.getvalue()


def test_speech_scores_held_out_and_shuffled_questions(spoken, tmp_path):
    """Piper is not here, so the recordings are there already."""
    downloaded(WHISPER)
    (raw := tmp_path / speech.RAW).mkdir(parents=True)
    for name, pitch in {"train": 0.1, "held-out": 0.2}.items():
        soundfile.write(raw / f"{name}.wav", np.sin(np.arange(6400) * pitch) / 2, 16_000)
        record = dict.fromkeys(["question_audio", "answer_audio"], f"{name}.wav")
        record |= {"answer_text": "a cat", "word_times": [[0, 0.2], [0.2, 0.4]]}
        (raw / f"{name}.jsonl").write_text(json.dumps(record))
    write_snac(tmp_path / "snac", has_weights=True)
    own, data = {"encoder": WHISPER, "encoder_dim": None}, {"data_dirs": ["data/speech/train"]}
    config = spoken(speech=own, dataset=data, train_num_steps=2, global_batch_size=1)
    said = run_alone(_with_a_tiny_recipe, speech.main, write_config(config, tmp_path), tmp_path)
    assert "held-out: 0 of 1 right" in said and "shuffled: 0 of 1 right" in said
    assert "the data's own answers: 1 of 1 right" in said and "Of 1 edges between" in said
