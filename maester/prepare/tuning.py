"""What may be amiss in a config that fine-tunes."""

from collections.abc import Mapping

from torch import Tensor

from maester.config import Config
from maester.config.settings import OptimizerSettings
from maester.optimizers.groups import idle_groups
from maester.prepare.start import Start


def tuning_warnings(config: Config, start: Start, parameters: Mapping[str, Tensor]) -> list[str]:
    warnings, tunes = [], config.sft or config.lora
    if tunes and not (start.name or start.resumes):
        warnings.append("There is no forced_load_path, so the job tunes random weights.")
    if tunes and start.name and config.optimizer_groups == OptimizerSettings().optimizer_groups:
        return [
            "The default optimizer_groups have rates for fresh weights, which can ruin trained "
            "ones. The recipes gemma3_4b_sft and llama3_8b_qlora have rates for tuning."
        ]
    idle = idle_groups(parameters, config.optimizer_groups)
    return warnings + [f"optimizer_groups.{n} has no effect: it takes no adapter." for n in idle]
