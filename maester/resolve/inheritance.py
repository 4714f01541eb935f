"""Finds what a job takes over from its own earlier starts, or from its trunk.

A branch is a job whose `forced_load_path` is a checkpoint of another job, its trunk.
"""

from dataclasses import replace

from maester.config import Config, load_config
from maester.config.keeping import with_kept_settings
from maester.config.loading import restored
from maester.config.optimizers import LINEAR_COOLDOWN, OptimizerSettings
from maester.config.stages import Span
from maester.job.folder import JobFolder, job_folder_of
from maester.job.history import History, Period
from maester.optimizers.schedules import Rewarm, decay_start, rewarm_after
from maester.resolve.optimizers import with_tuning_defaults
from maester.resolve.start import Start

_KEPT_FROM_THE_TRUNK = ("optimizer_groups", "warmup_steps", "warmup_ratio")
_SCHEDULE = ("scheduler", "scheduler_cfg", "cooldown_steps", "cooldown_ratio", "min_lr_ratio")


def with_optimizer(config: Config, start: Start) -> Config:
    """Returns the config with the optimizer groups and the scheduler that suit its start.

    A branch that takes the optimizers' state goes on with the groups and the warmup that its trunk
    had at that step, and with the rest of the trunk's schedule unless it names another.
    """
    if start.checkpoint and "optimizer" in start.parts:
        if not start.resumes and start.state and (folder := job_folder_of(start.checkpoint)):
            trunk = load_config(folder)
            if period := History(JobFolder.of(trunk)).period_of(start.state.step):
                trunk = restored(period.settings, str(folder))
            is_own = "scheduler" in config.model_fields_set and config.scheduler != trunk.scheduler
            names = _KEPT_FROM_THE_TRUNK if is_own else (*_KEPT_FROM_THE_TRUNK, *_SCHEDULE)
            config = with_kept_settings(config, trunk, names)
        return config
    return with_tuning_defaults(config, start.architecture.dim) if start.architecture else config


def with_late_cooldown(config: Config, start: Start, history: History, steps: int) -> Config:
    """Starts the default cooldown at the current step, where it would otherwise lie in the past.

    A branch or a shortened job whose learning rate is still at its peak would else drop into the
    middle of the decay.
    """
    done, _ = start.progress
    is_default = config.cooldown_steps is None and config.cooldown_ratio is None
    has_begun = decay_start(config, steps) < done < steps
    if not (config.scheduler == LINEAR_COOLDOWN and is_default and has_begun and start.checkpoint):
        return config
    if not start.resumes and (trunk := job_folder_of(start.checkpoint)):
        history = History(JobFolder.of(load_config(trunk)))
    if not (before := history.period_of(done)):
        return config
    schedule = _schedule_of(before)
    was_flat = not schedule.decays or done <= decay_start(
        schedule, before.settings["train_num_steps"]
    )
    return config.changed(cooldown_steps=steps - done) if was_flat else config


def skips_of_the_trunk(start: Start, job: JobFolder) -> dict[int, int]:
    """Returns the tokens that rollbacks have left out after a branch's place in its trunk's data,
    by the branch's own step that comes after them."""
    if not (start.checkpoint and (state := start.state_for("data"))):
        return {}
    folders = (replace(job, root=each) for each in start.checkpoint.parents)
    trunk = next((each for each in folders if each.history.is_file()), None)
    skips = History(trunk).skips if trunk else {}
    offset = start.progress[0] - state.step  # A branch may count its steps from 0 again.
    return {step + offset: tokens for step, tokens in skips.items() if step > state.step}


def rewarm_of(history: History, span: Span, steps: int) -> Rewarm | None:
    """Returns the new warmup of a job that is being made longer, and else the last one it had.

    `steps` is the stage's `train_num_steps`, also where that follows from `num_epochs`.
    """
    done = span.first - 1
    earlier = [Rewarm(step, share) for step, share in history.rewarms.items() if step < done]
    last = max(earlier, default=None)
    before = history.period_of(done)
    if before and not before.is_inferred and before.stage == span.number:
        steps_before = before.settings["train_num_steps"]
        if steps > steps_before:
            return rewarm_after(done, _schedule_of(before), steps_before, last)
    return last


def _schedule_of(period: Period) -> OptimizerSettings:
    names = OptimizerSettings.model_fields.keys() & period.settings.keys()
    return OptimizerSettings(**{name: period.settings[name] for name in names})
