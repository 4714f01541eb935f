"""The default recipe for fresh weights, and a run's length in tokens."""

import json

import pytest

from benchmarks.published import PUBLISHED
from maester.cli import main
from maester.config import Config, load_config
from maester.config.loading import overridden
from maester.config.settings import OptimizerSettings
from maester.errors import UserError
from maester.job.folder import JobFolder
from maester.optimizers.schedules import decay_start
from tests.support.jobs import column, job_of, repeatable, run_job, spec_of
from tests.support.live import write_config

AUTO_GROUPS = OptimizerSettings().model_dump()["optimizer_groups"]
STEP_TOKENS = 8 * 48


def values(config):
    muon, adamw = (group.opt_cfg for group in config.optimizer_groups)
    return muon["lr"], muon["wd"], muon["momentum"], adamw["lr"]


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_rules_are_within_a_factor_of_two_of_published_runs(name):
    assert all(0.5 <= ratio <= 2 for ratio in PUBLISHED[name].ratios().values())


def test_the_values_follow_from_the_width_and_the_steps(tiny):
    def decided(**settings):
        return spec_of(tiny(warmup_steps=None, **{"train_num_steps": 10**6} | settings)).config

    wide = decided(model={"dim": 256})
    assert values(wide) == (0.002, 0.0042, 0.95, 0.0023)
    assert wide.warmup_steps == 1000
    assert values(decided(model={"dim": 256}, train_num_steps=10**9)) == values(wide)
    short = decided(model={"dim": 256}, train_num_steps=1000)
    assert values(short) == (0.02, 0.1, 0.92, 0.0072) and short.warmup_steps == 20
    # The same tokens in larger batches are fewer steps.
    tokens = {"train_num_steps": None, "train_num_tokens": 10**6 * STEP_TOKENS}
    assert values(decided(model={"dim": 256}, **tokens, global_batch_size=8000)) == values(short)
    # muP itself carries the rates from the base width to the model's.
    mup = decided(enable_mup=True, base_model_width=256, model_width=1024)
    assert values(mup) == values(wide)


def test_a_change_of_one_option_leaves_the_others_to_the_rules(tiny):
    config = tiny(model={"dim": 400}, train_num_steps=1000)
    lr, *others = values(spec_of(config).config)
    changed = overridden(config, {"optimizer_groups.0.opt_cfg.lr": "0.01"})
    assert values(spec_of(changed).config) == (0.01, *others)
    matched = overridden(config, {"optimizer_groups.0.opt_cfg.adjust_lr_fn": "match_rms_adamw"})
    assert values(spec_of(matched).config)[:2] == pytest.approx((lr / 4, others[0] * 4))


@pytest.mark.parametrize("groups", [None, AUTO_GROUPS])
def test_a_job_prints_its_values_and_keeps_them_when_it_is_made_longer(tiny, groups):
    run_job(config := tiny(train_num_steps=5, warmup_steps=None, optimizer_groups=groups))
    job = JobFolder.of(config)
    log = job.log(0).read_text()
    assert "Muon at 0.043 (weight decay 0.1, momentum 0.75) and AdamW at 0.015 (weight" in log
    assert "a warmup of 1 step(s), and from step 3 a decay to 0 of the peak" in log
    for steps, warns in ((500, False), (100_000, True)):
        longer = spec_of(config.changed(train_num_steps=steps))
        assert values(longer.config) == values(job.saved_config()) == (0.043, 0.1, 0.75, 0.015)
        assert decay_start(longer.config, steps) == 0.4 * steps
        assert any("the default is 0.0043" in warning for warning in longer.warnings) == warns
    assert not spec_of(load_config(job.root, {"scheduler": "linear_warmup_constant"})).warnings


def test_all_stages_share_the_recipe_of_the_whole_run(tiny):
    stages = [{"from_step": 5, "train_num_steps": 1000}, {"from_step": 9, "lr": 0.01}]
    first, second, third = (values(x.config) for x in job_of(tiny(stages=stages)).stages)
    assert first == second == values(spec_of(tiny(train_num_steps=1000)).config)
    assert third == (0.01, *first[1:3], first[3] / 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stages.0.scheduler": "linear_warmup_constant_linear_decay"}, "Set cooldown_steps"),
        ({"stages.0.optimizer_groups": json.dumps(AUTO_GROUPS)}, "Give a number"),
        ({"optimizer_groups.1.opt_class": "torch.optim.Adam"}, 'no "auto" for the lr'),
        ({"cooldown_steps": 2, "cooldown_ratio": 0.5}, "both set"),
    ],
)
def test_what_the_rules_cannot_decide_is_refused(tiny, change, message):
    with pytest.raises(UserError, match=message):
        spec_of(overridden(tiny(stages=[{"from_step": 3}]), change))


def test_a_stage_with_another_scheduler_gets_that_ones_end(tiny):
    stages = [{"from_step": 4, "scheduler": "linear_warmup_cosine"}]
    assert column(run_job(tiny(stages=stages)), "lr")[-1] == pytest.approx(0.0043)


def test_branches_go_on_with_the_trunks_schedule_or_cool_down_from_where_they_are(tiny):
    def branch_of(name, **settings):
        parts = ["model", "optimizer", "scheduler", "data"]
        start = JobFolder.of(tiny(job_name=name)).checkpoint(5)
        config = tiny(job_name=f"{name}-b", forced_load_path=start, forced_load_parts=parts)
        return column(run_job(config.changed(**settings)), "lr")

    trunk = tiny(job_name="a", scheduler="linear_warmup_cosine", checkpoint_interval=5)
    assert column(run_job(trunk), "lr")[5:] == branch_of("a")
    run_job(tiny(job_name="b", scheduler="linear_warmup_constant", train_num_steps=5))
    cooled = branch_of("b", scheduler="linear_warmup_constant_linear_decay", train_num_steps=7)
    assert cooled == pytest.approx([0.043 / 2, 0])

    run_job(tiny(job_name="c", train_num_steps=13, checkpoint_interval=5))
    assert branch_of("c", train_num_steps=7) == cooled
    with pytest.raises(UserError, match="beyond train_num_tokens"):
        start = {"forced_load_path": JobFolder.of(trunk).root, "train_num_steps": None}
        spec_of(tiny(**start, forced_load_parts=["model", "scheduler"], train_num_tokens=9))

    trained = tiny(forced_load_path=JobFolder.of(trunk).root, optimizer_groups=AUTO_GROUPS)
    with pytest.raises(UserError, match='"auto" is for fresh weights'):
        spec_of(trained)


@pytest.mark.parametrize(
    ("written", "count"),
    [(2e12, 2 * 10**12), ("2e12", 2 * 10**12), ("2T", 2 * 10**12), ("1.1 b", 11 * 10**8), ("7", 7)],
)
def test_tokens_as_people_write_them(written, count):
    assert Config(train_num_tokens=written).train_num_tokens == count


@pytest.mark.parametrize("written", ["2G", "1.5", 0, "-1B", "1e99", "nan", True, "2 tokens"])
def test_what_is_no_count_of_tokens_is_refused(written):
    with pytest.raises(UserError, match="train_num_tokens: should be"):
        load_config("demo", {"train_num_tokens": written})


@pytest.mark.parametrize("other", ["train_num_steps", "num_epochs"])
def test_one_length_replaces_another_but_two_at_once_are_refused(tiny, tmp_path, other):
    config = tiny(**{"train_num_steps": None, other: 3})
    path = write_config(config, tmp_path)
    assert spec_of(load_config(path, {"train_num_tokens": "1K"})).last_step == 3
    with pytest.raises(UserError, match="are both set"):
        spec_of(config.changed(train_num_tokens=1000))


def test_a_job_ends_with_the_step_that_reaches_its_tokens(tiny, capsys):
    expected = run_job(tiny(job_name="steps"))
    config = tiny(train_num_steps=None, train_num_tokens=5 * STEP_TOKENS + 1)
    assert repeatable(run_job(config)) == repeatable(expected)
    root = JobFolder.of(config).root
    assert spec_of(tiny(train_num_steps=None)).is_done

    longer = load_config(root, {"train_num_tokens": 10 * STEP_TOKENS, "global_batch_size": 16})
    assert column(run_job(longer), "tokens")[5:] == [n * STEP_TOKENS for n in (6, 8, 10)]
    capsys.readouterr()
    assert main(["status", str(root), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["steps"] == 8
    assert spec_of(load_config(root, {"train_num_steps": 20})).last_step == 20


def test_the_schedule_in_tokens_runs_on_over_a_change_of_the_batch(tiny):
    stages = [{"from_tokens": 4 * STEP_TOKENS, "global_batch_size": 16}]
    in_tokens = tiny(train_num_steps=None, train_num_tokens=8 * STEP_TOKENS, stages=stages)
    assert repeatable(run_job(in_tokens)) == repeatable(run_job(tiny(job_name="b", stages=stages)))
