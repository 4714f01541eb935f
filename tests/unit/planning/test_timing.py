"""The estimated speed against published runs, and what it must follow."""

from dataclasses import replace

import pytest

from maester.cluster.submit import submit
from maester.config import load_config
from maester.hardware.cards import _CARDS, card_named, recognize
from maester.hardware.speeds import _UNKNOWN, speeds_of
from maester.job.folder import JobFolder
from maester.planning.pace import pace_of
from maester.resolve.plan import plan_report, planned_estimate, planned_model
from tests.support.jobs import run_job

FLOAT8 = {"enable_float8": True}
MXFP8 = FLOAT8 | {"float8_recipe": "mxfp8"}
LORA = {"lora": {}, "seq_len": 4096, "global_batch_size": 32}
# torchtitan checkpoints selectively, reshards its blocks, and takes one microbatch in a step.
TITAN = {"ac_mode": "selective", "fsdp_reshard_after_forward": "default"}
EAGER = {"compile": False}
# The H100s of torchtitan's and torchao's runs have HBM2e and a limit of 500 W, at which they reach
# about this share of their clock.
LIMITED = "H100-94GB", 0.74


def titan(ranks, sequences, **more):
    sizes = {"train_batch_size": sequences, "global_batch_size": ranks * sequences}
    return ranks, TITAN | sizes | more


# The figures are tokens/s a GPU, from the performance pages of those projects.
PUBLISHED = {
    "megatron-bridge": [
        ("llama3_8b", "H100", 8, FLOAT8 | {"global_batch_size": 128}, 14_451),
        ("llama3_8b", "B200", 8, FLOAT8 | {"global_batch_size": 128}, 30_624),
        ("llama3_8b", "B200", 8, MXFP8 | {"global_batch_size": 128}, 29_521),
        ("qwen3_30b_a3b", "B200", 8, MXFP8 | {"global_batch_size": 512}, 27_136),
    ],
    "automodel": [
        (
            "llama3_70b",
            "H100",
            64,
            {
                "tensor_parallel_degree": 1,
                "context_parallel_degree": 2,
                "train_batch_size": 1,
                "global_batch_size": 128,
            },
            867,
        ),
        ("qwen3_30b_a3b", "H100", 8, {"global_batch_size": 512}, 12_040),
        ("llama3_8b", "H100", 1, LORA, 12_473),
    ],
    "torchtitan": [
        ("llama3_8b", "H100", *titan(8, 1), 7_890),
        ("llama3_8b", LIMITED, *titan(8, 2, **EAGER), 5_762),
        ("llama3_8b", LIMITED, *titan(8, 2), 6_667),
        ("llama3_8b", LIMITED, *titan(8, 2, **FLOAT8), 8_532),
        ("llama3_8b", LIMITED, *titan(128, 2, **EAGER), 5_605),
        ("llama3_8b", LIMITED, *titan(128, 2), 6_514),
        ("llama3_8b", LIMITED, *titan(128, 2, **FLOAT8), 8_380),
        ("llama3_8b", "H200", *titan(32, 2, **FLOAT8), 10_938),
    ],
    "torchao": [
        ("llama3_8b", LIMITED, *titan(8, 1), 6_150),
        ("llama3_8b", LIMITED, *titan(8, 1, **FLOAT8), 7_690),
        ("llama3_8b", "MI300X", *titan(8, 1), 5_377),
        ("llama3_8b", "MI300X", *titan(8, 1, **FLOAT8), 6_166),
    ],
}


def speed(recipe, card, ranks, settings):
    name, clock = (card, 1) if isinstance(card, str) else card
    config = load_config(recipe, settings | {"gpu": name})
    estimate = planned_estimate(config, planned_model(config)[0], ranks, None)
    machine = estimate.machine
    slowed = machine.card._replace(teraflops=clock * machine.card.teraflops)
    return pace_of(
        replace(estimate, machine=replace(machine, card=slowed)), config
    ).tokens_per_gpu_second


@pytest.mark.parametrize(
    "row", [row for rows in PUBLISHED.values() for row in rows], ids=lambda row: str(row[-1])
)
def test_it_is_within_a_fifth_of_published_runs(row):
    *run, published = row
    assert speed(*run) == pytest.approx(published, rel=0.2)


def test_a_slow_network_shows_only_between_nodes():
    def at(gbit, ranks):
        return speed("llama3_8b", "H100", ranks, {"network_gbit": gbit})

    assert at(25, 8) == at(400, 8)
    # Each microbatch reduces 32 GB of gradients through a node's 8 network cards.
    most = 8192 / (32e9 * 63 / 64 / (8 * 25e9 / 8))
    assert 0.6 * most < at(25, 64) < most < at(400, 64)


def test_every_gpu_has_its_speeds_by_either_name():
    assert all(speeds_of(x) != _UNKNOWN for x in _CARDS.values() if "TPU" not in x.name)
    reported = recognize("NVIDIA H100 PCIe")._replace(name="NVIDIA H100 PCIe")
    assert (
        speeds_of(reported) == speeds_of(card_named("H100-PCIe")) != speeds_of(card_named("H100"))
    )


def test_a_job_that_has_run_goes_by_its_own_speed_while_it_is_planned_alike(tiny):
    config = tiny(train_num_steps=4)
    assert plan_report(config, 1)["speed"] is None
    _, *speeds = (line["tokens_per_second"] for line in run_job(config))
    plan = plan_report(config, 1)
    assert plan["tokens_per_gpu_second"] == sorted(speeds)[1] and "measured" in plan["speed"]
    assert plan["gpu_hours"] == pytest.approx(4 * 8 * 48 / sorted(speeds)[1] / 3600)
    assert plan_report(config, 2)["speed"] is None
    deeper = config.model.changed(n_layers=3)
    others = {"ac_mode": "full", "global_batch_size": 16, "loss_chunk_tokens": 8, "model": deeper}
    for name, value in (others | {"gpu": "H100"}).items():
        assert plan_report(config.changed(**{name: value}), 1)["speed"] is None, name
    assert plan_report(config, 1, gbit=1)["speed"] is plan_report(config, 1, 0.4)["speed"] is None


def test_submit_takes_a_speed_that_was_measured_on_the_same_card(tiny):
    run_job(config := tiny(train_num_steps=3, mixed_precision_param="bfloat16"))
    history = JobFolder.of(config).history
    history.write_text(history.read_text().replace('"CPU"', '"NVIDIA H100 80GB HBM3"'))
    for card, source in {"H100": "as measured", "H200": "as estimated"}.items():
        said = []
        submit(
            config.changed(gpu=card, gpus_per_node=1, train_num_steps=9), True, said.append, print
        )
        assert source in "".join(said)


def test_a_run_on_another_device_says_nothing_of_the_gpus(tiny):
    run_job(config := tiny(train_num_steps=3, mixed_precision_param="bfloat16"))
    assert "estimated" in plan_report(config.changed(gpu="H100"), 1)["speed"]
