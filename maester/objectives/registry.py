"""The objective that the settings name, and those that a model brings with it."""

import json
from collections.abc import Callable
from typing import Any

from maester.config.settings import ObjectiveSettings, StepSettings
from maester.config.tuning import DistillationSettings
from maester.errors import UserError, first_line
from maester.models.decoder import Decoder
from maester.objectives.base import NextToken, Objective
from maester.objectives.distillation import Distillation
from maester.objectives.load_balancing import LoadBalancing
from maester.optimizers.qk_clip import QkClip
from maester.distributed.mesh import Mesh

OBJECTIVES: dict[str, Callable[..., Objective]] = {"next_token": NextToken}
"""Plug-ins add to it."""
BUILT_IN = frozenset(OBJECTIVES)

Objectives = dict[str, Objective]
"""By the keys of their states in a checkpoint. The first gives the metric `loss`."""


def main_objective(
    settings: ObjectiveSettings,
    distillation: DistillationSettings | None = None,
    teacher: Decoder | None = None,
) -> Objectives:
    if distillation and teacher:
        return {"distillation": Distillation(distillation, teacher)}
    if (name := settings.objective) not in OBJECTIVES:
        raise UserError(
            f"objective {name!r} is unknown. Use one of {', '.join(OBJECTIVES)}, or name the file "
            "that adds it in plugins."
        )
    try:
        objective = OBJECTIVES[name](**settings.objective_cfg)
    except (TypeError, ValueError) as error:
        raise UserError(f"objective_cfg does not suit {name}: {first_line(error)}") from None
    state_of(objective)
    return {f"objective.{name}": objective}


def state_of(objective: Objective) -> Any:
    """A copy, as the objective goes on changing while a checkpoint is written."""
    try:
        return json.loads(json.dumps(objective.state()))
    except TypeError as error:
        raise UserError(f"The state of {type(objective).__name__} must be JSON. {error}.") from None


def auxiliary_objectives(model: Decoder, mesh: Mesh, step: StepSettings) -> Objectives:
    """They read what the main objective's forward and backward passes have left."""
    found: Objectives = {}
    if LoadBalancing.applies_to(model):
        found["routers"] = LoadBalancing(model, mesh.device, mesh.dims.pipeline)
    if step.qk_clip_threshold:
        found["qk_clip"] = QkClip(model, mesh, step.qk_clip_threshold)
    return found
