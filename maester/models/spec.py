"""From an architecture and its transforms to a decoder on the meta device."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from maester.config import Config
from maester.config.architecture import Architecture
from maester.config.settings import OptimizerSettings
from maester.config.tuning import LoraSettings, ModalitySettings
from maester.errors import UserError
from maester.models.decoder import Decoder
from maester.models.layers.base import declared
from maester.models.registry import family_of
from maester.models.transforms.lora import add_adapters, with_default_targets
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
    modality: ModalitySettings | None = None
    modality_checksums: dict[str, str] = field(default_factory=dict, hash=False)
    """These identify the weights of the modality's frozen models, by their settings' names."""

    @classmethod
    def of(
        cls,
        architecture: Architecture,
        config: Config,
        source: "ModelSpec | None" = None,
        known_tokens: int | None = None,
        unlearnt_tokens: Sequence[int] = (),
    ) -> "ModelSpec":
        """The `source`, whose weights it starts from, shows which tokens are new. So are a
        modality's, unless they are among the tokenizer's `known_tokens`."""
        modality = config.modality and config.modality.package.pinned(config.modality)
        lora, vocab = config.lora, source.architecture.vocab_size if source else None
        if lora and lora.first_new_token is None and source:
            first = vocab if vocab != architecture.vocab_size else None
            own = modality.package.token_ids(modality).start if modality else 0
            if known_tokens and own >= known_tokens:  # A padded table has some of their rows.
                first = min(own, first or own)
            lora = lora.changed(
                first_new_token=source.lora.first_new_token if source.lora else first
            )
        if lora and lora.trained_tokens is None and source:
            own_ids = source.lora.trained_tokens if source.lora else [*unlearnt_tokens] or None
            lora = lora.changed(trained_tokens=own_ids)
        if lora and "target_modules" not in lora.model_fields_set:
            lora = (
                lora.changed(target_modules=source.lora.target_modules)
                if source and source.lora
                else with_default_targets(cls(architecture).build(), lora)
            )
        return cls(
            architecture,
            lora,
            config.masks_documents,
            config.mixed_precision_param,
            config.part(OptimizerSettings),
            modality=modality,
        )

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
        if self.modality:
            with torch.device("meta"):
                model.input_adapter = self.modality.package.input_adapter(self.modality, sizes.dim)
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

    def modality_differences(self, other: "ModelSpec") -> dict[str, Any]:
        """The same of the input adapter."""
        ours, theirs = self.modality, other.modality
        if ours and theirs:
            return ours.package.differences(ours, theirs, other.modality_checksums)
        either = ours or theirs
        return (
            {f"[{either.table}]": ["on" if x else "off" for x in (ours, theirs)]} if either else {}
        )

    def settings(self) -> dict[str, Any]:
        """Those that it has decided, beside the architecture's."""
        return {"lora": self.lora} | ({self.modality.table: self.modality} if self.modality else {})

    def stored(self) -> dict[str, Any]:
        """The fields that a checkpoint has."""
        return {
            "architecture": self.architecture,
            "lora": self.lora,
            "modality": self.modality,
            "modality_checksums": self.modality_checksums,
        }


def parameter_shapes(model: Architecture) -> dict[str, tuple[int, ...]]:
    """Without adapters."""
    return {name: each.spec.shape for name, each in declared(ModelSpec(model).build()).items()}


def with_modality_tokens(model: Architecture, config: Config) -> Architecture:
    """With rows for them, unless the config sets the vocabulary's size."""
    needed = config.modality.package.token_ids(config.modality).stop if config.modality else 0
    if needed <= model.vocab_size:
        return model
    if config.model.vocab_size and config.modality:
        raise UserError(
            f"model.vocab_size is {model.vocab_size:,}, and [{config.modality.table}] has tokens "
            f"up to {needed:,}. Remove it."
        )
    return model.changed(vocab_size=needed)
