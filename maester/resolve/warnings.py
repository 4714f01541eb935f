"""Warns of a job that would run, but not give what its user expects."""

from maester.config import Config
from maester.config.architecture import Architecture
from maester.config.settings import CheckpointSettings
from maester.errors import UserError
from maester.job.history import History
from maester.models.decoder import Decoder
from maester.models.hf_format import check_export
from maester.optimizers.checks import fresh_muon_groups, idle_groups
from maester.resolve.optimizers import with_recipe
from maester.resolve.start import Start


def with_possible_export(
    settings: CheckpointSettings, model: Decoder
) -> tuple[CheckpointSettings, list[str]]:
    """Turns off the default export, with a warning, if the model cannot be exported.

    If the config has asked for the export itself, the job is refused instead.
    """
    try:
        if settings.model_weights_only:
            check_export(model, settings.export_dtype)
    except UserError as error:
        if "model_weights_only" in settings.model_fields_set:
            raise UserError(f"{error} Set model_weights_only = false.") from None
        warning = f"model_weights_only stays off: {str(error)[0].lower()}{str(error)[1:]}"
        return settings.changed(model_weights_only=False), [warning]
    return settings, []


def extension_warnings(config: Config, history: History, model: Architecture) -> list[str]:
    """Warns of a job that keeps the default rates of a far shorter run, such as a first trial."""
    if not history.periods:
        return []
    first_steps = history.periods[0].settings["train_num_steps"]
    then, now = (
        with_recipe(Config.model_construct(), model, steps).optimizer_groups[0].opt_cfg["lr"]
        for steps in (first_steps, config.train_num_steps)
    )
    if config.optimizer_groups[0].opt_cfg.get("lr") != then or then <= 2 * now:
        return []
    return [
        f"The job keeps the rates that suited its first length of {first_steps:,} steps, with Muon "
        f"at {then}. For {config.train_num_steps:,} steps the default is {now}. Lower the rates, "
        "or better begin again under a new job_name."
    ]


def tuning_warnings(config: Config, start: Start, model: Decoder) -> list[str]:
    """Warns of tuning random weights, and of optimizer groups that do not suit the tuning."""
    warnings = []
    if config.is_tuning and not (start.name or start.resumes):
        warnings.append("There is no forced_load_path, so the job tunes random weights.")
    parameters = dict(model.named_parameters())
    groups = config.optimizer_groups
    if start.name and "optimizer" not in config.forced_load_parts:
        warnings += [
            f"optimizer_groups.{n} has Muon's learning rate for fresh weights, 0.02 or more, which "
            "can ruin trained ones. Give it a lower lr."
            for n in fresh_muon_groups(parameters, groups)
        ]
    idle = idle_groups(parameters, groups)
    return warnings + [f"optimizer_groups.{n} has no effect: it takes no adapter." for n in idle]
