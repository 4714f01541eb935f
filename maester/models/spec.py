"""From an architecture and its transforms to a decoder on the meta device."""

from dataclasses import dataclass, field
from typing import Any

import torch

from maester.config.architecture import Architecture
from maester.config.settings import OptimizerSettings
from maester.config.speech import SpeechSettings
from maester.config.tuning import LoraSettings
from maester.models.decoder import Decoder
from maester.models.layers.base import declared
from maester.models.layers.speech_adapter import SpeechAdapter
from maester.models.registry import family_of
from maester.models.transforms.lora import add_adapters
from maester.models.transforms.mup import apply_mup


@dataclass(frozen=True)
class ModelSpec:
    architecture: Architecture
    lora: LoraSettings | None = None
    masks_documents: bool = False
    precision: str = "float32"
    """In which the weights are kept that adapters leave frozen."""
    optimizers: OptimizerSettings | None = None
    """Their groups may freeze parameters."""
    is_frozen: bool = False
    """All of it, in that `precision`."""
    speech: SpeechSettings | None = None
    speech_checksums: dict[str, str] = field(default_factory=dict, hash=False)
    """These identify the weights of the `encoder` and the `codec`."""

    def build(self, device: torch.device | None = None) -> Decoder:
        """Its parameters are on the meta device, with `requires_grad` on those that are trained.
        `device` is where it will run."""
        sizes = self.architecture
        with torch.device("meta"):
            model = Decoder(sizes, family_of(sizes.model_name), self.masks_documents)
        if sizes.mup:
            apply_mup(model, sizes.mup)
        if self.lora:
            precision = getattr(torch, self.precision)
            add_adapters(model, self.lora, precision, device or torch.device("meta"))
        if self.speech:
            with torch.device("meta"):
                model.input_adapter = SpeechAdapter(self.speech, sizes.dim)
        for name, each in declared(model).items():
            if self.optimizers and self.optimizers.freezes(name, each.parameter.ndim):
                each.parameter.requires_grad_(False)
            if self.is_frozen and (weight := each.parameter).is_floating_point():
                weight.requires_grad_(False).data = weight.data.to(getattr(torch, self.precision))
        return model

    def adapter_differences(self, other: "ModelSpec") -> dict[str, Any]:
        """What keeps one's adapters from being the other's, with both values."""
        if self.lora is None or other.lora is None:
            on = ["on" if each.lora else "off" for each in (self, other)]
            return {} if self.lora is other.lora else {"[lora]": on}
        pair = self.lora, other.lora
        a, b = (dict(x, dropout=0, target_modules=sorted({*x.target_modules})) for x in pair)
        return {f"lora.{key}": (a[key], b[key]) for key in a if a[key] != b[key]}

    def stored(self) -> dict[str, Any]:
        """The fields that a checkpoint has."""
        return {
            "architecture": self.architecture,
            "lora": self.lora,
            "speech": self.speech,
            "speech_checksums": self.speech_checksums,
        }


def parameter_shapes(model: Architecture) -> dict[str, tuple[int, ...]]:
    """Without adapters."""
    return {name: each.spec.shape for name, each in declared(ModelSpec(model).build()).items()}
