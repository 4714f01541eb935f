"""From an architecture and its transforms to a decoder on the meta device."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from maester.config.architecture import BACKEND, Architecture
from maester.config.settings import OptimizerSettings
from maester.config.speech import SpeechSettings
from maester.config.tuning import LoraSettings
from maester.errors import UserError
from maester.models.backend import family as backend
from maester.models.decoder import Decoder
from maester.models.layers.base import declared, parameter_specs
from maester.models.layers.speech_adapter import SpeechAdapter
from maester.models.registry import family_of
from maester.models.transforms.lora import add_adapters
from maester.models.transforms.mup import apply_mup
from maester.models.transforms.reference import add_reference_adapters


@dataclass(frozen=True)
class ModelSpec:
    """Holds everything that is needed to build a decoder."""

    architecture: Architecture
    lora: LoraSettings | None = None
    masks_documents: bool = False
    precision: str = "float32"
    """Weights that LoRA or `is_frozen` leave frozen are kept in this precision."""
    optimizers: OptimizerSettings | None = None
    """The optimizer groups may freeze parameters."""
    is_frozen: bool = False
    """If true, no parameter is trained, as in a teacher."""
    speech: SpeechSettings | None = None
    speech_checksums: dict[str, str] = field(default_factory=dict, hash=False)
    """These identify the weights of the `encoder` and the `codec`."""
    has_reference: bool = False
    """The job keeps its starting weights. With LoRA, the model then has a frozen copy of its
    adapters, and otherwise the job has the `reference` beside it."""

    @property
    def reference(self) -> "ModelSpec | None":
        """Returns the second model that holds the starting weights, if the job needs one."""
        if self.lora or not self.has_reference:
            return None
        return replace(self, is_frozen=True, has_reference=False)

    def build(self, device: torch.device | None = None) -> Decoder:
        """Builds the decoder on the meta device, with `requires_grad` on what is trained.

        `device` is where it will run.
        """
        sizes = self.architecture
        with torch.device("meta"):
            if sizes.model_name == BACKEND:
                model: Decoder = backend.build(sizes, self.masks_documents)
            else:
                model = Decoder(sizes, family_of(sizes.model_name), self.masks_documents)
        if sizes.mup:
            apply_mup(model, sizes.mup)
        precision = getattr(torch, self.precision)
        if self.lora:
            add_adapters(model, self.lora, precision, device or torch.device("meta"))
        if self.speech and sizes.model_name == BACKEND:
            raise UserError(f'[speech] does not work with model_name = "{BACKEND}".')
        if self.speech:
            with torch.device("meta"):
                model.input_adapter = SpeechAdapter(self.speech, sizes.dim)
        for name, each in declared(model).items():
            weight = each.parameter
            if self.optimizers and self.optimizers.freezes(name, weight.ndim):
                weight.requires_grad_(False)
            if self.is_frozen and weight.is_floating_point():
                weight.requires_grad_(False)
                weight.data = weight.data.to(precision)
        if self.lora and self.has_reference:
            add_reference_adapters(model)
        return model

    def adapter_differences(self, other: "ModelSpec") -> dict[str, Any]:
        """Returns the LoRA settings that make two models' adapters unlike, with both values."""
        if self.lora is None or other.lora is None:
            on = ["on" if each.lora else "off" for each in (self, other)]
            return {} if self.lora is other.lora else {"[lora]": on}
        ours, theirs = (
            dict(lora, dropout=0, target_modules=sorted(set(lora.target_modules)))
            for lora in (self.lora, other.lora)
        )
        return {f"lora.{key}": (ours[key], theirs[key]) for key in ours if ours[key] != theirs[key]}

    def stored(self) -> dict[str, Any]:
        """Returns the fields that a checkpoint stores."""
        return {
            "architecture": self.architecture,
            "lora": self.lora,
            "speech": self.speech,
            "speech_checksums": self.speech_checksums,
            "has_reference": self.has_reference,
        }


def parameter_shapes(model: Architecture) -> dict[str, tuple[int, ...]]:
    """Returns each parameter's shape by its name, without LoRA or a speech adapter."""
    return {name: each.spec.shape for name, each in declared(ModelSpec(model).build()).items()}


def parameter_layouts(model: Architecture) -> dict[str, tuple[tuple[int, ...], ...]]:
    """Returns each parameter's shape with its sections, which say what each of its rows is."""
    specs = parameter_specs(ModelSpec(model).build())
    return {name: (spec.shape, spec.hf_sections) for name, spec in specs.items()}
