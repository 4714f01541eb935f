import json
import math
import shutil
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.flop_counter import FlopCounterMode

from maester.config.settings import ModelSettings
from maester.hardware.cards import peak_flops
from maester.job.folder import JobFolder
from maester.models.flops import flops_per_token, torchtitan_flops_per_token
from maester.models.registry import resolve_architecture
from maester.models.spec import ModelSpec
from maester.monitor import metrics as metrics_module
from maester.monitor.sinks import open_sinks
from tests.support.jobs import (
    column,
    fresh_decoder,
    layout,
    metrics_of,
    run_job,
    spec_of,
    train_on,
)
from tests.support.ranks import run_ranks


def restarted_at_step_4(config):
    """The metrics of a job that logged 6 steps, lost the last two, and did them again."""
    run_job(config)
    shutil.rmtree(JobFolder.of(config).checkpoint(6))
    return run_job(config)


def test_metrics_file(tiny):
    lines = run_job(tiny(log_freq=4, train_num_steps=10, **layout(shard=2)))
    assert column(lines, "step") == [1, 4, 8, 10]
    assert column(lines, "tokens") == [step * 8 * 48 for step in (1, 4, 8, 10)]
    assert lines[0]["loss"] == pytest.approx(math.log(305), rel=0.02)
    assert (lines[0]["lr"], lines[0]["lr_group_1"]) == (0.0215, 0.0075)
    for line in lines:
        assert line["tokens_per_second"] == pytest.approx(8 * 48 / line["step_seconds"])
        assert line["data_wait_seconds"] > 0 and 0 < line["peak_memory_gib"] < 4
        assert not {"mfu", "mfu_torchtitan"} & line.keys()


def test_what_is_not_finite_is_null(tiny):
    config = tiny()
    JobFolder.of(config).root.mkdir(parents=True)
    sink, _ = open_sinks(config, 0, print)
    sink.write(1, {"loss": math.nan})
    sink.close(failed=False)
    assert metrics_of(config) == [{"step": 1, "loss": None}]


def test_tensorboards_reader_finds_each_loss_once(tiny):
    config = tiny(enable_tensorboard=True, checkpoint_interval=4)
    lines = restarted_at_step_4(config)
    reader = EventAccumulator(str(JobFolder.of(config).tensorboard)).Reload()
    assert [event.step for event in reader.Scalars("loss")] == [1, 2, 3, 4, 5, 6]
    assert [event.value for event in reader.Scalars("loss")] == pytest.approx(column(lines, "loss"))


def test_traces_and_logs_of_every_rank(tiny):
    config = tiny(enable_profiling=True, profile_freq=3, log_rank0_only=False, **layout(shard=2))
    run_job(config)
    job = JobFolder.of(config)
    assert sorted(job.traces.rglob("*.json")) == [job.trace(s, r) for s in (3, 6) for r in (0, 1)]
    names = {event["name"] for event in json.loads(job.trace(3, 1).read_text())["traceEvents"]}
    assert {"aten::mm", "Optimizer.step#Muon.step"} <= names
    assert job.log(1).read_text().count("rank 1  loss share") == 6


@pytest.mark.parametrize("frozen", [False, True])
def test_flops_are_the_counted_products_plus_the_visible_keys(tiny, frozen):
    model = spec_of(tiny("gemma3")).model.architecture
    ids = torch.zeros(1, 48, dtype=torch.long)
    decoder = fresh_decoder(model).requires_grad_(not frozen)
    decoder.layers[0].attention_norm.requires_grad_()  # So that backward goes through all.
    with FlopCounterMode(display=False) as counter:
        decoder(ids, ids, F.linear).sum().backward()
    products = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    pairs = sum(
        min(place, 11) + place for place in range(1, 49)
    )  # A windowed layer and a full one.
    attention = pairs * 4 * 8 * 2 * 2 * 3  # Heads, their width, two products, 2 FLOP, three passes.
    assert flops_per_token(decoder, 48) * 48 == pytest.approx(products + attention)


@pytest.mark.parametrize(
    ("model_name", "flavor", "parameters", "attention_width"),
    [
        ("llama3", "8B", 8_030_261_248 - 128_256 * 4096, 32 * 32 * 128),
        ("llama3", "1B", 1_235_814_400, 16 * 32 * 64),
        ("gemma3", "1B", 999_885_952, 26 * 4 * 256),
        (
            "qwen3_moe",
            "30B-A3B",
            30_532_122_624 - 151_936 * 2048 - 48 * 120 * 3 * 2048 * 768,
            48 * 32 * 128,
        ),
    ],
    ids=["untied", "tied", "windows", "experts"],
)
def test_torchtitans_flops(model_name, flavor, parameters, attention_width):
    """From the published sizes, less an untied embedding and the idle experts."""
    model = resolve_architecture(ModelSettings(model_name=model_name, flavor=flavor), 300)
    model = ModelSpec(model).build()
    assert torchtitan_flops_per_token(model, 8192) == 6 * parameters + 12 * attention_width * 8192


def _train_on_a_known_card(world, config):
    with mock.patch.object(metrics_module, "device_name", lambda device: "NVIDIA A100-SXM4-80GB"):
        train_on(world, config)


def test_mfu_is_per_rank_against_the_cards_peak(tiny):
    config = tiny(mixed_precision_param="bfloat16", train_num_steps=1, **layout(shard=2))
    run_ranks(2, _train_on_a_known_card, config)
    (line,) = metrics_of(config)
    flops = line["tokens_per_second"] / 2 * flops_per_token(spec_of(config).model.build(), 48)
    assert (line["tflops"], line["mfu"]) == pytest.approx((flops / 1e12, flops / 312e12))
    theirs = torchtitan_flops_per_token(spec_of(config).model.build(), 48)
    assert line["mfu_torchtitan"] * 312e12 == pytest.approx(line["tokens_per_second"] / 2 * theirs)
    assert line["mfu_torchtitan"] > line["mfu"]


def test_float32_has_neither_mfu(tiny):
    config = tiny(mixed_precision_param="float32", train_num_steps=1)
    run_ranks(1, _train_on_a_known_card, config)
    (line,) = metrics_of(config)
    assert not {"mfu", "mfu_torchtitan"} & line.keys()


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("AMD Instinct MI250X", 191.5),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
    ],
)
def test_peaks(name, teraflops):
    assert peak_flops(name) == (teraflops and teraflops * 1e12)
