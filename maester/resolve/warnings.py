"""Warns of a job that would run, but not give what its user expects."""

from maester.config import Config
from maester.config.settings import CheckpointSettings
from maester.errors import UserError
from maester.models.decoder import Decoder
from maester.models.hf_format import check_export
from maester.optimizers.checks import fresh_muon_groups, idle_groups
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
