"""The benchmarks' machinery, on a tiny job. No test looks at a speed."""

import io
import time
from contextlib import redirect_stdout
from dataclasses import replace
from unittest import mock

import pytest
import torch
import transformers

from benchmarks import checkpoint, gpu_check, throughput
from benchmarks.contenders import CONTENDERS, Contender, RunFailed, Timing
from benchmarks.job import positions_of
from benchmarks.workloads import WORKLOADS
from maester.models.decoder import parameter_shapes
from tests.support.ranks import run_ranks


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    masked = replace(WORKLOADS["tiny"], document_masking=True, seq_len=512)
    return masked.write(tmp_path_factory.mktemp("bench") / "job", "float32", 1, 3)


def test_the_clock_sees_the_steps_of_the_whole_model(job):
    timing = CONTENDERS["maester"].time(replace(job, profiles=True, overrides=["--compile=false"]))
    shapes = parameter_shapes(WORKLOADS["tiny"].architecture).values()
    assert timing.parameters == sum(torch.Size(shape).numel() for shape in shapes)
    assert min(timing.profile[kind] for kind in ("products", "attention", "optimizer")) > 0


def test_transformers_masks_the_documents_by_the_positions_that_it_gets(job):
    sample = next(each for each in job.samples() if len(set(each["document_ids"])) > 1)
    ids, positions = torch.tensor([sample["input_ids"], positions_of(sample["document_ids"])])
    config = transformers.AutoConfig.for_model(**job.hf_config, use_cache=False)
    model, last = transformers.AutoModelForCausalLM.from_config(config), positions[-1] + 1
    packed = model(ids[None], position_ids=positions[None]).logits[:, -last:]
    torch.testing.assert_close(packed, model(ids[None, -last:]).logits)


def test_ratios_pair_the_runs_of_a_round(capsys):
    speeds = {"maester": [10, 40, 30], "peer": [5, 10, 30]}
    timings = {name: [Timing(x, 1, 1, None) for x in each] for name, each in speeds.items()}
    throughput.report(timings, [50e9, 60e9, 70e9], flops=1e9)
    row = next(line for line in capsys.readouterr().out.splitlines() if "peer" in line)
    cells = [cell.strip() for cell in row.split("|")[2:-1]]
    assert cells == ["10 (5 to 30)", "17%", "1.00", "2.00 (1.00 to 4.00)"]


def time_saves(world, folder):
    small = mock.patch.dict(WORKLOADS, A=WORKLOADS["tiny"])
    with small, redirect_stdout(io.StringIO()) as printed:
        checkpoint.measure(checkpoint.stepped_trainer(folder, world), runs=1)
    return printed.getvalue()


def test_a_save_can_be_timed_without_its_checksums(tmp_path):
    assert "Checksums add" in run_ranks(1, time_saves, tmp_path)[0]


def test_gpu_check_says_what_it_skips_and_what_fails(monkeypatch, capsys):
    def fail(*_):
        raise RunFailed("it ran out of memory")

    monkeypatch.setattr(gpu_check, "find_spec", lambda name: None)
    monkeypatch.setattr(Contender, "time", fail)
    assert gpu_check.test_kernels(1)
    assert not gpu_check.time_models({"Tiny": WORKLOADS["tiny"]}, time.monotonic() + 100)
    said = capsys.readouterr().out
    assert "pytest and hypothesis not installed" in said
    assert "failed: it ran out of memory" in said
    assert "skipped: transformers and accelerate not installed" in said
