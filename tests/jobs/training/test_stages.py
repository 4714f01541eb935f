"""A staged job against the same job, stopped and resumed by hand."""

import json
import os
import signal
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from maester import torch_compat
from maester.cli import main
from maester.config import load_config
from maester.config.stages import spans_of
from maester.errors import UserError
from maester.job.folder import JobFolder
from maester.job.history import History
from tests.support.compare import assert_all_close, assert_all_equal
from tests.support.jobs import (
    checkpoint_tensors,
    column,
    job_of,
    layout,
    metrics_of,
    repeatable,
    run_job,
    run_with_exact_muon,
    spec_of,
    train_on,
)
from tests.support.live import LiveJob, before_call
from tests.support.ranks import run_ranks
from tests.support.tiny import tiny_config

COMMON = layout(shard=2) | {"train_num_steps": 9, "train_batch_size": 2}
CROSSING = "maester.training.startup:_next_stage"
RATE = "optimizer_groups.0.opt_cfg.lr"


def stages_of(toy):
    """The second begins after 3 x 8 x 48 + 3 x 4 x 48 tokens, at step 7."""
    mix = {"data_dirs": [toy / "numbers", toy / "held-out"], "dataset_weights": [1, 3]}
    return [
        {"from_step": 4, "global_batch_size": 4, "dataset": mix, RATE: 0.01},
        {"from_tokens": 1600, "seq_len": 96, "model": {"rope_theta": 500.0}, "ac_mode": "full"},
    ]


def _train_until(world, config, last):
    if world.rank == 0:
        steps = last - max(JobFolder.of(config).saved_steps(), default=0)
        stop = JobFolder.of(config).stop_file.touch
        before_call("maester.training.trainer:Trainer.compute_gradients", steps, stop)
    return train_on(world, config)


@pytest.fixture(scope="module")
def by_hand(toy, tmp_path_factory):
    make = partial(tiny_config, toy, tmp_path_factory.mktemp("by-hand"), **COMMON)
    groups = make().model_dump()["optimizer_groups"]
    groups[0]["opt_cfg"]["lr"] = 0.01
    second = {"global_batch_size": 4, "dataset": stages_of(toy)[0]["dataset"]}
    second |= {"optimizer_groups": groups}
    run_ranks(2, _train_until, make(), 3)
    run_ranks(2, _train_until, make(**second), 6)
    run_job(last := make(**second, seq_len=96, model={"rope_theta": 500.0}, ac_mode="full"))
    return last


@pytest.fixture
def staged(tiny, toy):
    keeping = {"checkpoint_interval": 2, "checkpoint_keep_last": 1}
    return lambda **settings: tiny(**COMMON | keeping | {"stages": stages_of(toy)} | settings)


def assert_same_run(config, other):
    ours, theirs = JobFolder.of(config), JobFolder.of(other)
    assert repeatable(metrics_of(config)) == repeatable(metrics_of(other))
    assert_all_equal(*(checkpoint_tensors(job.checkpoint(9)) for job in (ours, theirs)))
    assert_all_equal(*(load_file(job.export / "model.safetensors") for job in (ours, theirs)))


def test_a_staged_job_is_the_one_that_is_resumed_by_hand(staged, by_hand, capsys):
    run_job(config := staged())
    assert_same_run(config, by_hand)
    job = JobFolder.of(config)
    assert job.saved_steps() == [3, 6, 9] and job.read_status()["starts"] == [0]
    assert "500" in (job.export / "config.json").read_text()
    assert "Warning: RoPE" not in job.log(0).read_text()
    assert "RoPE is not the checkpoint's" in JobFolder.of(by_hand).log(0).read_text()

    def changes(config):
        events = History(JobFolder.of(config)).events
        return {(x["step"], x["setting"], str(x["new"])): x["by"] for x in events if "by" in x}

    assert changes(config).keys() == changes(by_hand).keys() > {(7, "seq_len", "96")}
    assert (set(changes(config).values()), set(changes(by_hand).values())) == ({"stage"}, {"hand"})
    marks = [(x["event"], x["step"]) for x in History(job).events if "by" not in x]
    assert marks == [("start", 1), ("stage", 4), ("stage", 7)]

    assert main(["status", str(job.root), "--json"]) == 0
    status = json.loads(capsys.readouterr().out)
    assert (status["state"], status["stage"], status["steps"]) == ("finished", 2, 9)


def _die(target, call, rank, pids, how=signal.SIGKILL):
    before_call(target, call, partial(os.kill, os.getpid(), how))


def test_kills_around_a_boundary_change_nothing(staged, by_hand):
    job = JobFolder.of(config := staged())
    for target, call, saved in [
        ("maester.checkpoint.store:commit_folder", 2, 2),
        (CROSSING, 1, 3),
        ("maester.training.trainer:unscale_and_clip", 1, 3),
        ("maester.training.startup:run_stage", 2, 6),
    ]:
        with LiveJob(config, partial(_die, target, call)) as live:
            assert -signal.SIGKILL in live.statuses(), live.output()
        assert job.saved_steps()[-1] == saved
        config = load_config(job.root)  # As under SLURM.
    run_job(config)
    assert_same_run(config, by_hand)
    assert job.saved_steps() == [3, 6, 9]
    assert not [each for each in History(job).events if each.get("by") == "hand"]


def test_other_ranks_and_a_layout_for_each_stage_give_the_same_run(staged, toy):
    first, second = stages_of(toy)
    stages = [first | layout(shard=1, tensor=4), second | layout(shard=2, context=2)]
    configs = staged(stages=stages, **layout(shard=4)), staged(job_name="alone", **layout())
    found, expected = (column(run_with_exact_muon(each), "loss") for each in configs)
    assert found == pytest.approx(expected, rel=1e-5)
    assert_all_close(*(checkpoint_tensors(JobFolder.of(x).checkpoint(9)) for x in configs), 1e-3)


def _train_after_rowwise_float8(world, config):
    torch_compat.emulate_precision_casts()
    train_on(world, config)
    return torch._inductor.config.emulate_precision_casts


def test_a_stage_does_not_inherit_the_compilers_options(tiny):
    config = tiny(stages=[{"from_step": 2}], train_num_steps=2)
    assert run_ranks(1, _train_after_rowwise_float8, config) == [False]


def test_a_signal_while_the_job_crosses_stops_it_at_the_boundary(staged, by_hand):
    with LiveJob(config := staged(), partial(_die, CROSSING, 1, how=signal.SIGTERM)) as live:
        assert live.statuses() == [0, 0], live.output()
    status = live.folder.read_status()
    assert (status["state"], status["step"], live.folder.export.exists()) == ("stopped", 3, False)
    run_job(config)
    assert_same_run(config, by_hand)


def test_the_stored_config_keeps_each_stages_own_settings(tiny, toy, monkeypatch):
    monkeypatch.chdir(toy)
    stage = {"from_step": 3, "gradient_accumulation_steps": 4, "model": {"rope_theta": 9.0}}
    stage |= layout(context=2)
    stage |= {"dataset": {"data_dirs": ["numbers"]}, "train_num_steps": 4, "warmup_ratio": 0.5}
    config = tiny(global_batch_size=None, train_num_steps=2, stages=[stage], **layout(shard=2))
    assert column(run_job(config), "tokens") == [96, 192, 384, 576]
    run_job(config)  # It is now in its last stage.
    monkeypatch.chdir("/")
    stored = load_config(JobFolder.of(config).root)
    first, second = (each.config for each in spans_of(stored, lambda _, x: x.global_batch))
    assert (first.global_batch_size, second.global_batch_size) == (2, 4)
    assert (first.model.rope_theta, second.model.rope_theta) == (500_000, 9)
    assert (first.warmup_steps, first.warmup_ratio, second.warmup_ratio) == (2, None, 0.5)
    assert (len(first.dataset.data_dirs), second.dataset.data_dirs) == (2, [str(toy / "numbers")])
    (warning,) = job_of(stored.changed(warmup_ratio=0.1), 2).warnings
    assert "The change of warmup_ratio has no effect" in warning


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        ({"dataset": {"data_dirs": ["/no/such"]}}, "/no/such does not exist"),
        ({"seq_len": 2**22}, "will probably not fit"),
        ({"seq_len": 50} | layout(context=2), "seq_len"),
        ({"seq_lem": 64}, "unknown setting 'seq_lem'. Did you mean"),
        ({"global_batch_size": 6}, "not a multiple of"),
        ({"model": {"n_layers": 3}}, "n_layers is 3 here and 2 there"),
        ({"dataset": {"num_lanes": 4}}, "num_lanes is 4, but was 8"),
        ({"dataset": {"eos_token": 5}}, "eos_token"),
        ({"optimizer_groups": [{"opt_class": "torch.optim.AdamW"}]}, "has its state for Muon"),
        ({"train_num_steps": 3}, "not the stage's length"),
        ({"dataset.dataset_weights": [1]}, "dataset: dataset_weights has 1 entries"),
        ({"optimizer_groups.9.min_dim": 1}, ": there is no optimizer_groups.9"),
        ({"seed": 1}, "seed holds for the whole job"),
        ({"num_nodes": 2}, "num_nodes holds for the whole job"),
        ({"from_step": 2}, "does not begin after the stage before it"),
        ({"from_step": None, "from_tokens": 100}, "leave stage 1 no step"),
    ],
    ids=str,
)
def test_a_stage_that_cannot_work_is_refused_at_the_first_start(tiny, stage, message):
    config = tiny(stages=[{"from_step": 3}, {"from_step": 5} | stage], **COMMON)
    with pytest.raises(UserError, match=rf"^Stage 2 \(from_\w+ = \d+\).*{message}"):
        spec_of(config)
    assert not JobFolder.of(config).root.exists()


def test_what_stages_rule_out_or_never_reach(tiny):
    stages = [{"from_step": 3, "log_freq": 2}, {"from_step": 7, "log_freq": 3}]
    assert job_of(tiny(stages=stages)).warnings == [
        "Stage 2 (from_step = 7) has no effect: the job ends at step 6. Raise train_num_steps."
    ]
    for settings in ({"enable_checkpoint": False}, {"num_epochs": 1, "train_num_steps": None}):
        with pytest.raises(UserError, match=next(iter(settings))):
            spec_of(tiny(stages=stages, **settings))
    with pytest.raises(ValueError, match="needs either from_step or from_tokens"):
        tiny(stages=[{"seq_len": 8}])


def test_the_commands_know_the_stages(staged, toy, tmp_path, capsys):
    def said(*words):
        assert main(list(map(str, words))) == 0
        return capsys.readouterr().out

    path = tmp_path / "job.json"
    path.write_text(json.dumps({"format_version": 1} | staged().model_dump(mode="json")))
    plan = json.loads(said("plan", path, "--json", "--stages.1.seq-len", 192))
    assert [(x["first_step"], x["last_step"]) for x in plan["stages"]] == [(1, 3), (4, 6), (7, 9)]
    assert plan["tokens"] == 3 * (8 * 48 + 4 * 48 + 4 * 192)
    first, _, last = (each["memory_gib"]["activations"] for each in plan["stages"])
    assert first != last and "Stage 2: steps 7 to 9" in said("plan", path)
    inspected = said("data", "inspect", path).split("Stage ")
    assert "576 tokens in 3 steps" in inspected[2] and "75.0% of the run" in inspected[2]
    assert "held-out" not in inspected[1]
    submitted = said("submit", path, "--site=local", "--gpus-per-node=2", "--dry-run")
    assert "Stage 2: steps 7 to 9" in submitted and "4 sequence(s) of 96 tokens" in submitted
    tokenized = said("data", "tokenize", path, tmp_path / "out", "--workers=1")
    assert f'dataset.data_dirs = ["{tmp_path}/out/numbers", "{tmp_path}/out/held-out"]' in tokenized
    otherwise = "--stages.1.dataset.text-column=body"
    assert main(["data", "tokenize", str(path), str(tmp_path / "other"), otherwise]) == 2
    assert "stages differ in dataset.text_column" in capsys.readouterr().err


def test_a_trunk_keeps_its_rate_whatever_its_end(tiny):
    metrics = run_job(tiny(scheduler="linear_warmup_constant", train_num_steps=5))
    assert column(metrics, "lr") == pytest.approx([0.0215, 0.043, 0.043, 0.043, 0.043])


def _stop_in_the_first_validation(world, config):
    before_call(
        "maester.evaluation.validation:shard_batch", 1, JobFolder.of(config).stop_file.touch
    )
    return train_on(world, config)


def test_a_branch_makes_up_its_first_validation_after_a_stop(tiny, toy):
    make = partial(tiny, dataset={"eval_dirs": [toy / "held-out"]}, scheduler="constant")
    trunk = make(job_name="trunk", train_num_steps=2)
    loss = run_job(trunk)[-1]["eval/held-out/loss"]
    parts = ["model", "optimizer", "scheduler", "data"]
    branch = make(
        forced_load_path=JobFolder.of(trunk).root, forced_load_parts=parts, train_num_steps=3
    )
    job = JobFolder.of(branch)
    run_ranks(1, _stop_in_the_first_validation, branch)
    assert job.saved_steps() == [2] and not metrics_of(branch)

    first, last = run_job(branch)
    assert (first["step"], last["step"]) == (2, 3)
    assert first["eval/held-out/loss"] == pytest.approx(loss, rel=1e-6)
    assert "since the start" in job.log(0).read_text().partition("step 3/3")[2]
