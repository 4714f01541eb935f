"""LoRA and QLoRA: a frozen decoder with low-rank adapters, under PEFT's names."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from maester.config.tuning import LoraSettings
from maester.errors import UserError, suggest
from maester.kernels.nf4 import nf4_product, quantized_size
from maester.models.decoder import Decoder
from maester.models.hf_format import hf_parameter_name
from maester.models.layers import Linear, Noise
from maester.seeds import derive_seed, odd_numbers

_RANGE = 2**31


class Dropout(nn.Module):
    """Drops an element by the product of two random numbers, its token's and its feature's. So
    the mask is the same in every layout, when a block is recomputed, and after a resume."""

    def __init__(self, share: float, tokens: Noise, features: Tensor):
        super().__init__()
        self.share, self.tokens, self.features = share, tokens, features

    def forward(self, x: Tensor) -> Tensor:
        if self.tokens.keys is None or not self.share:
            return x
        drawn = (self.tokens.keys[..., None] * self.features) & (_RANGE - 1)
        return x * (drawn >= round(self.share * _RANGE)) / (1 - self.share)


class TunedLinear(Linear):
    """A frozen linear layer, which may be quantized and may have an adapter."""

    def __init__(self, inputs: int, outputs: int, lora: LoraSettings, dropout: Dropout | None):
        super().__init__(inputs, outputs)
        self.shape, self.scale = (outputs, inputs), lora.alpha / lora.r
        self.is_quantized = lora.load_in_4bit
        if self.is_quantized:
            stored = torch.empty(quantized_size(inputs * outputs), dtype=torch.uint8)
            self.weight = nn.Parameter(stored, requires_grad=False)
        self.dropout = dropout
        if dropout:
            self.lora_A, self.lora_B = Linear(inputs, lora.r), Linear(lora.r, outputs)

    def forward(self, x: Tensor) -> Tensor:
        if self.is_quantized:
            result = nf4_product(x, self.value(), self.shape[0], True)
        else:
            result = super().forward(x)
        if self.dropout is None:
            return result
        return result + self.lora_B(self.lora_A(self.dropout(x)) * self.scale)


def is_adapter(name: str) -> bool:
    return name.endswith((".lora_A.weight", ".lora_B.weight"))


def quantized_shapes(model: Decoder) -> dict[str, tuple[int, int]]:
    """The shapes of the matrices that are stored as bytes."""
    layers = ((name, x) for name, x in model.named_modules() if isinstance(x, TunedLinear))
    return {f"{name}.weight": layer.shape for name, layer in layers if layer.is_quantized}


def add_adapters(
    model: Decoder, lora: LoraSettings, precision: torch.dtype, device: torch.device
) -> None:
    """Takes a model on the meta device. Its own weights are frozen, and kept in `precision`."""
    layers = {name: each for name, each in model.named_modules() if isinstance(each, Linear)}
    is_target = _targets(model, list(layers), lora.target_modules)
    for name, layer in layers.items():
        outputs, inputs = layer.weight.shape
        features = torch.from_numpy(odd_numbers(range(inputs), derive_seed(name))).to(device)
        dropout = Dropout(lora.dropout, model.noise, features) if is_target(name) else None
        with torch.device("meta"):
            model.set_submodule(name, TunedLinear(inputs, outputs, lora, dropout))
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and not is_adapter(name):
            weight.requires_grad_(False).data = weight.data.to(precision)


def _targets(model: Decoder, names: list[str], targets: list[str]) -> Callable[[str], bool]:
    def matches(name: str, target: str) -> bool:
        return f".{hf_parameter_name(name, model.architecture)}".endswith(f".{target}")

    for target in targets:
        if not any(matches(name, target) for name in names):
            kinds = dict.fromkeys(name.rpartition(".")[2] for name in names)
            raise UserError(
                f"lora.target_modules: {target!r} matches no linear layer of a block. They are "
                f"{', '.join(kinds)}.{suggest(target, kinds)}"
            )
    return lambda name: any(matches(name, target) for target in targets)
