"""Fresh weights by the model's own rules, which still follow from the seed, name and index alone.

Nearly all parameters start as a constant or as normal noise. For those, the model's initialization
runs on the meta device and only tells the mean and the standard deviation, so a rank draws only its
shard. For any other it runs on the CPU, with a seed of that parameter's own.
"""

import copy
import json
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from maester.models.backend.modules import Module, initialize, owner_of, quietly, skeleton
from maester.models.family import Table
from maester.seeds import derive_seed

Distribution = tuple[float, float]
"""This is a mean and a standard deviation."""


class _Recorder(TorchFunctionMode):
    """Notes what is last done to each parameter: its distribution, or None for anything else."""

    def __init__(self, module: Module):
        super().__init__()
        self.names = {id(x): name for name, x in module.named_parameters()}
        self.tables = {id(x.weight) for x in module.modules() if isinstance(x, nn.Embedding)}
        self.found: dict[str, Distribution | None] = {}

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        tensor, *values = args or [kwargs.get("tensor")]
        name, action = self.names.get(id(tensor)), function.__name__
        if name is None:
            return result
        if action == "normal_":
            given = dict(zip(("mean", "std"), values, strict=False)) | kwargs
            self.found[name] = float(given.get("mean", 0)), float(given.get("std", 1))
        elif action in ("zero_", "fill_", "constant_"):
            self.found[name] = float(values[0] if values else kwargs.get("val", 0)), 0.0
        elif action == "__getitem__" and id(tensor) in self.tables:
            pass  # The row for padding need not be zero, and a whole table is too large to draw.
        elif isinstance(
            result, Tensor | bool
        ):  # Some functions ask `is_meta`, and then do nothing.
            self.found[name] = None
        return result


def distributions(config: Table) -> Mapping[str, Distribution | None]:
    """Returns how each parameter starts, or None for one that `draw` must make.

    A parameter that the model's initialization passes over is not listed.
    """
    return _recorded(json.dumps(config))[1]


@lru_cache(8)
def _recorded(text: str) -> tuple[Module, dict[str, Distribution | None]]:
    module = copy.deepcopy(skeleton(json.loads(text)))
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), _Recorder(module) as recorder:
        initialize(module)
    return module, recorder.found


@torch.no_grad()
def draw(config: Table, name: str, unset: Distribution, seed: int) -> Tensor:
    """Returns a whole parameter as the model initializes it, from `unset` if it only scales."""
    from transformers import PreTrainedModel

    module, _ = _recorded(json.dumps(config))
    owner, key = owner_of(module, name)
    on_meta = owner.get_parameter(key)
    parts = name.split(".")[:-1]
    chain = [module.get_submodule(".".join(parts[:n])) for n in range(len(parts) + 1)]
    with torch.random.fork_rng(devices=[]), torch.device("cpu"), quietly():
        torch.default_generator.manual_seed(derive_seed(seed, name))
        parameter = nn.Parameter(torch.empty(on_meta.shape).normal_(*unset))
        setattr(owner, key, parameter)
        try:
            # As in transformers, each module follows its children, by its nearest model's rules.
            for depth in reversed(range(len(chain))):
                models = [each for each in chain[: depth + 1] if isinstance(each, PreTrainedModel)]
                models[-1]._init_weights(chain[depth])
        finally:
            setattr(owner, key, on_meta)
    return parameter.detach()
