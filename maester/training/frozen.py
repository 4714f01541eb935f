"""The weights that an objective runs and never trains: a teacher's, or the job's own at its start.

A teacher is read from its own files at every start. The starting weights, which are called the
reference, are copied from the model when the job begins, and every checkpoint holds them. So a
resume has the same reference, whatever has become of `forced_load_path`. With LoRA only the
adapters are copied, and there is no second model.
"""

from collections.abc import Container
from typing import NamedTuple

import torch
from torch import Tensor

from maester.checkpoint.state import StoredWeights
from maester.config.settings import StepSettings
from maester.distributed.mesh import Mesh
from maester.distributed.world import World
from maester.models.decoder import Decoder
from maester.models.transforms.reference import original_of
from maester.parallel.parallelize import build_frozen_model
from maester.parallel.shards import local
from maester.resolve.frozen_model import FrozenModelSpec, blaming_setting
from maester.resolve.start import Start
from maester.training.loading import load_frozen


class _Copy(NamedTuple):
    """Holds one tensor of the reference, and names the trained model's tensor that it is of."""

    tensor: Tensor
    original: str


class FrozenWeights:
    """Builds, loads and saves a rank's part of them. All ranks call its methods together."""

    def __init__(
        self, spec: FrozenModelSpec | None, trained: Decoder, mesh: Mesh, settings: StepSettings
    ):
        self._spec = spec
        self.model: Decoder | None = None
        """This is the second model, if there is one."""
        self.reference: Decoder | None = None
        """This is that model again, if it holds the starting weights."""
        if spec:
            copy_of = trained if spec.is_reference else None
            self.model = build_frozen_model(spec.model, mesh, settings, copy_of)
            self.reference = self.model if spec.is_reference else None

        # They are listed now, as after a forward pass FSDP2 shows gathered weights in their place.
        self._originals = _tensors_of(trained)
        self._copies = {
            name: _Copy(tensor, original)
            for name, tensor in self._originals.items()
            if (original := original_of(name))
        }
        """These are the reference's tensors, by their names in a checkpoint."""
        if self.reference:
            for name, tensor in _tensors_of(self.reference).items():
                self._copies[f"reference.{name}"] = _Copy(tensor, name)

    @torch.no_grad()
    def load(self, start: Start, world: World) -> None:
        """Fills the weights, once the trained model has those of its `start`."""
        if self._spec and self.model and not self.reference:
            with blaming_setting(self._spec.setting):
                load_frozen(self._spec.start, self.model, world)
        elif start.checkpoint and start.has_reference:
            with world.agreeing():
                StoredWeights(start.checkpoint).load(self.to_save())
        else:
            for tensor, original in self._copies.values():
                local(tensor).copy_(local(self._originals[original]))

    def to_save(self, without: Container[str] = ()) -> dict[str, Tensor]:
        """Returns the reference's tensors by name, but for the copies of those in `without`."""
        return {name: x.tensor for name, x in self._copies.items() if x.original not in without}


def _tensors_of(model: Decoder) -> dict[str, Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}
