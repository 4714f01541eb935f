"""Hardware, estimates, and what follows from them."""

import json
import re
import resource
import tomllib
from types import SimpleNamespace

import pytest
import torch

from benchmarks.plan import CASES, config_of, planned_and_measured
from maester.cli import main
from maester.config import load_config
from maester.config.loading import recipes
from maester.errors import UserError
from maester.hardware import detection, pinned
from maester.hardware.cards import card_named, recognize
from maester.job.folder import JobFolder
from maester.planning.advice import savings
from maester.planning.estimate import Estimate
from maester.planning.fit import machine_for
from maester.planning.memory import estimate_memory, fits
from maester.planning.traffic import traffic
from maester.resolve.run import resolve
from tests.support.jobs import estimate_for, layout, run_job, train_on
from tests.support.oracle import SMOLLM2, downloaded
from tests.support.ranks import run_ranks


def plan(capsys, *words):
    assert main(["plan", *map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    "name",
    ["Llama, short, Muon", "Llama, LoRA", "Llama, tensor 2, selective", "Gemma, shard 2, full"],
)
def test_the_estimate_is_within_a_tenth_of_a_real_step(toy, tmp_path, name):
    config = config_of(name, toy / "tokenizer", toy / "animals", tmp_path)
    planned, measured = run_ranks(CASES[name][0], planned_and_measured, config)[0]
    assert planned == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize("recipe", [x for x in recipes() if not re.search("smol|speech|ladder", x)])
def test_recipes_plan_without_data_or_a_network(capsys, recipe):
    ranks = {"demo": 2, "llama3_8b_qlora": 1, "llama3_70b": 1024, "llama3_405b": 512}.get(
        recipe, 32
    )
    assert plan(capsys, recipe, "--gpu", "H100", "--gpus", ranks)["fits"]


@pytest.mark.parametrize("recipe", [name for name in recipes() if "smollm2" in name])
def test_recipes_plan_from_their_starting_weights_config(capsys, recipe):
    downloaded(SMOLLM2, weights=False)
    found = plan(capsys, recipe, "--gpu", "H100", "--gpus", 1)
    assert (found["parameters"], found["fits"]) == (134_515_008, True)


def test_a_plan_by_hand_and_its_recommendation_pasted(capsys, tmp_path):
    words = ["llama3_8b", "--gpu", "a100 40GB", "--gpus", "8", "--train-batch-size=8"]
    found, count = plan(capsys, *words, "--mfu=0.5"), 8_030_261_248
    assert (found["parameters"], found["fits"]) == (count, False)
    with_adamw = 2 * 128_256 * 4096 + 65 * 4096
    expected = {"weights": count, "gradients": count, "optimizer": count + with_adamw}
    for kind, elements in expected.items():
        assert found["memory_gib"][kind] == pytest.approx(4 * elements / 8 / 2**30)
    flops = 6 * (count - 128_256 * 4096 + 32 * 4096 * 8193) * 40_000 * 512 * 8192
    assert found["gpu_hours"] == pytest.approx(flops / 156e12 / 3600, rel=1e-3)

    assert main(["plan", *words]) == 0
    text = capsys.readouterr().out
    pasted = text[text.index("# Recommended") :]
    assert "DOES NOT FIT" in text and tomllib.loads(pasted) == found["recommended"]
    (tmp_path / "a.toml").write_text(f'load_config = "llama3_8b"\n{pasted}')
    again = plan(capsys, tmp_path / "a.toml", *words[1:5])
    assert again["fits"] and again["peak_memory_gib"] == found["recommended_peak_memory_gib"]
    assert again["tokens"] == found["tokens"]
    assert (
        plan(
            capsys,
            "llama3_70b",
            "--gpu=T4",
            "--gpus=1",
            "--tensor-parallel-degree=1",
            "--seq-len=65536",
            "--mixed-precision-param=fp16",
            "--data-parallel-replicate-degree=1",
        )["recommended"]
        is None
    )


def test_traffic_of_sharding_by_hand(tiny):
    groups = [{"opt_class": "torch.optim.AdamW"}]
    estimate = estimate_for(
        tiny(optimizer_groups=groups, mixed_precision_param="bf16", **layout(shard=4))
    )
    count = sum(each.trained for each in estimate.weights.values())
    # Two microbatches gather 16-bit weights twice each, and float32 gradients are summed once.
    assert traffic(estimate)["shard"] == pytest.approx(count * (2 * 2 * 2 + 4) * 3 / 4)
    assert sum(traffic(estimate).values()) == traffic(estimate)["shard"]


def test_auto_takes_the_largest_microbatch_that_fits(tiny):
    def planned(**settings):
        return resolve(
            tiny(
                **{
                    "train_batch_size": "auto",
                    "seq_len": 4096,
                    "global_batch_size": 1200,
                    "gpu": "T4",
                    "dataset": {"num_lanes": 2},
                }
                | settings
            ),
            2,
            None,
        )

    full, half = planned(), planned(vram_fraction=0.25)
    assert 1 < half.step.train_batch_size < full.step.train_batch_size < 600
    assert half.step.train_batch_size * half.step.gradient_accumulation_steps == 600
    larger = next(n for n in range(half.step.train_batch_size + 1, 601) if 600 % n == 0)
    machine = machine_for(half.config, None)
    estimate = Estimate.of(half.config, half.step, half.model.build(), half.dims, machine)
    assert fits(estimate) and not fits(estimate.changed(train_batch_size=larger))
    assert half.config.train_batch_size == "auto"
    assert "will probably not fit" in planned(train_batch_size=600).warnings[-1]
    with pytest.raises(UserError, match="needs a global_batch_size"):
        planned(global_batch_size=None)
    with pytest.raises(
        UserError, match=r'The T4 has no bfloat16. Set mixed_precision_param = "float16"'
    ):
        planned(mixed_precision_param="bf16")


def test_each_saving_is_what_the_changed_config_gets(tiny):
    settings = {"train_batch_size": 4, "seq_len": 1024, **layout(replicate=2)}
    lines = savings(estimate_for(tiny(**settings)))
    assert [line.split(" =")[0] for line in lines][:2] == ["train_batch_size"] * 2 and len(
        lines
    ) > 3
    for line in lines:
        settings |= tomllib.loads(line.partition(" saves")[0].replace(", ", "\n"))
        assert line.endswith(f"leaves {estimate_memory(estimate_for(tiny(**settings))).peak:,.2f}")


def test_running_out_of_memory_says_what_to_change(tiny):
    sizes = {"model": {"ffn_dim": 2**16}, "seq_len": 1024, "train_num_steps": 1}
    config = tiny(**sizes, train_batch_size=8, ram_limit_gb=3)
    with pytest.raises(
        UserError, match=r"(?s)ran out of memory.* 1\. train_batch_size = 4 saves \d"
    ):
        run_job(config)
    assert JobFolder.of(config).read_status()["state"] == "failed"
    run_job(config := tiny(train_batch_size="auto", ram_limit_gb=3, train_num_steps=1))
    assert load_config(JobFolder.of(config).root).train_batch_size == "auto"


def _limits_around_a_job(world, config):
    before = resource.getrlimit(resource.RLIMIT_DATA)
    train_on(world, config)
    return before, resource.getrlimit(resource.RLIMIT_DATA)


def test_a_cap_on_memory_ends_with_the_job(tiny):
    before, after = run_ranks(1, _limits_around_a_job, tiny(ram_limit_gb=3, train_num_steps=1))[0]
    assert before == after


def test_a_job_plans_for_its_own_nodes(tiny):
    assert estimate_for(tiny(gpus_per_node=4)).machine.node_size == 4


@pytest.mark.parametrize(
    ("reported", "name"),
    [
        ("Tesla V100-SXM2-32GB", "V100"),
        ("Tesla V100-SXM2-16GB", "V100-16GB"),
        ("Tesla T4", "T4"),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB"),
        ("NVIDIA H100 80GB HBM3", "h100 sxm"),
        ("NVIDIA GH200 480GB", "GH200"),
        ("NVIDIA GeForce RTX 4090", "4090"),
        ("NVIDIA GeForce RTX 5060 Ti", "RTX 5060 Ti"),
        ("AMD Instinct MI250X", "mi250x"),
    ],
)
def test_cards_by_either_name(reported, name):
    assert recognize(reported) == card_named(name)


@pytest.mark.parametrize(
    "name", ["RTX 4090 Laptop GPU", "RTX 3090 Ti", "RTX A1000", "T400", "H20", "MI250"]
)
def test_a_similar_name_gets_no_figures(name):
    assert recognize(name) is None
    with pytest.raises(UserError, match=r"is unknown\. Use one of A100"):
        card_named(name)


def test_hardware_reports_an_unknown_card_and_a_tpu(monkeypatch, capsys):
    answers = SimpleNamespace(total_memory=48 * 2**30, major=8, minor=9)
    module = SimpleNamespace(
        get_device_name=lambda _: "NVIDIA L40",
        get_device_properties=lambda _: answers,
    )
    monkeypatch.setattr(torch, "get_device_module", lambda _: module)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(detection, "device_type", lambda: "cuda")
    monkeypatch.setattr(detection, "gpu_count", lambda: 2)
    monkeypatch.setenv("TPU_NAME", "local")
    assert main(["hardware"]) == 0
    gpus, tpu, cpu = capsys.readouterr().out.splitlines()
    assert gpus == "CUDA  2 x NVIDIA L40, 48.0 GiB, bfloat16, float8, peak unknown"
    assert tpu.endswith("Install torch-tpu") and cpu.startswith("CPU")


def test_a_site_supplies_the_machine_and_a_misfit_gets_another_layout(capsys):
    found = plan(capsys, "llama3_8b", "--site=lumi", "--num-nodes=2")
    assert (found["device"], found["ranks"]) == ("MI250X", 16)
    assert main(["plan", "llama3_70b", "--gpu=H100", "--gpus=2048"]) == 2
    assert "These would work:\ndata_parallel" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("version", "is_safe"), [("2.13.0", False), ("2.14.1", False), ("2.15.0", True)]
)
def test_pinned_memory_is_only_left_unrounded_where_that_is_safe(monkeypatch, version, is_safe):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    assert bool(pinned.pinned_memory_settings()) == is_safe != pinned.rounds_pinned_memory()
