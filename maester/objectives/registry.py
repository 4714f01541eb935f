"""The objective that the settings name, and those that a model brings with it."""

import json
from collections.abc import Callable
from typing import Any

from maester.config import Config
from maester.config.settings import ObjectiveSettings
from maester.distributed.mesh import Mesh
from maester.errors import UserError, first_line
from maester.models.decoder import Decoder
from maester.objectives.base import Needs, NextToken, Objective
from maester.objectives.distillation import Distillation
from maester.objectives.dpo import Dpo
from maester.objectives.load_balancing import LoadBalancing

OBJECTIVES: dict[str, Callable[..., Objective]] = {"next_token": NextToken, "dpo": Dpo}
"""This has each objective by the name that the settings use. Plug-ins add to it."""
BUILT_IN = frozenset(OBJECTIVES)

Objectives = dict[str, Objective]
"""The keys are those under which a checkpoint keeps the objectives' states."""


def needs_of(settings: Config) -> Needs:
    """Returns what the job's objective needs, without making it. An unknown one needs nothing."""
    needs = getattr(OBJECTIVES.get(settings.objective), "needs", None)
    if not isinstance(needs, Needs):
        return Needs()
    if needs.pairs and not settings.sft:
        raise UserError(
            f'objective = "{settings.objective}" trains on pairs of answers, which are written '
            "and packed as conversations are. Add the table [sft]."
        )
    return needs


def objective_of(settings: Config) -> tuple[str, Objective]:
    """Makes the job's objective. Also returns the key of its state in a checkpoint."""
    if settings.distillation:
        if settings.objective != ObjectiveSettings().objective:
            raise UserError("[distillation] is an objective. Remove it, or the setting objective.")
        return "distillation", Distillation(settings.distillation)
    name = settings.objective
    if name not in OBJECTIVES:
        raise UserError(
            f"objective {name!r} is unknown. Use one of {', '.join(OBJECTIVES)}, or name the file "
            "that adds it in plugins."
        )
    try:
        objective = OBJECTIVES[name](**settings.objective_cfg)
    except (TypeError, ValueError) as error:
        raise UserError(f"objective_cfg does not suit {name}: {first_line(error)}") from None
    if needs_of(settings).reference and objective.frozen_weights:
        raise UserError(f"The objective {name} can have a reference or frozen_weights, not both.")
    state_of(objective)  # A state that is not JSON should fail now, and not at the first save.
    return f"objective.{name}", objective


def state_of(objective: Objective) -> Any:
    """Returns a copy of the objective's state, which goes on changing while it is saved."""
    try:
        return json.loads(json.dumps(objective.state()))
    except TypeError as error:
        raise UserError(f"The state of {type(objective).__name__} must be JSON. {error}.") from None


def auxiliary_objectives(model: Decoder, mesh: Mesh) -> Objectives:
    """Returns the objectives that the model itself brings. They run on every pipeline stage."""
    if not LoadBalancing.applies_to(model):
        return {}
    return {"routers": LoadBalancing(model, mesh.device, mesh.dims.pp)}
