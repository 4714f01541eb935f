"""LoRA and QLoRA: a frozen decoder with low-rank adapters, under PEFT's names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from maester.config.tuning import LoraSettings
from maester.errors import UserError, suggest
from maester.kernels import nf4
from maester.models.decoder import Decoder, DropoutSeeds
from maester.models.layers.base import chunk, declared, hf_name, modules_of
from maester.models.layers.embedding import Table
from maester.models.layers.footprint import Workload
from maester.models.layers.linear import GroupedLinear, Linear
from maester.models.layers.parameters import ParameterSpec, Split
from maester.seeds import derive_seed, odd_numbers

_BITS = 15
_LOW = 2**_BITS - 1
_CUT = "would cut through the quantized blocks of lora.load_in_4bit"


class Dropout(nn.Module):
    """Drops an element by a product of two random numbers, its token's and its feature's. So
    the mask is the same in every layout, under activation checkpointing, and after a resume."""

    def __init__(self, share: float, tokens: DropoutSeeds, features: Tensor):
        super().__init__()
        self.share, self.tokens, self.features = share, tokens, features
        tokens.is_needed |= share > 0

    def forward(self, x: Tensor) -> Tensor:
        if self.tokens.keys is None or not self.share:
            return x
        a, b = self.tokens.keys[..., None], self.features
        # In halves, as products of 32 bits are much quicker than those of 64.
        drawn = (a & _LOW) * (b & _LOW) + (a >> _BITS) * (b >> _BITS)
        is_kept = (drawn & _LOW) >= round(self.share * 2**_BITS)
        return torch.where(is_kept, x, 0) * (1 / (1 - self.share))


class LoraLinear(Linear):
    """A frozen linear layer. It may be quantized, and with a `dropout` it has an adapter."""

    def __init__(self, base: Linear, lora: LoraSettings, dropout: Dropout | None):
        spec = base.specs["weight"]
        outputs, inputs = spec.shape
        super().__init__(inputs, outputs, bias=base.has_bias)
        self.specs, self.shape = base.specs, (outputs, inputs)
        self.scale, self.is_quantized = lora.alpha / lora.r, lora.load_in_4bit
        if self.is_quantized:
            stored = torch.empty(nf4.quantized_size(inputs * outputs), dtype=torch.uint8)
            self.weight = nn.Parameter(stored, requires_grad=False)
        self.dropout = dropout
        if dropout:
            of_a, of_b = _splits(spec)
            added: dict[str, Any] = {"role": "matrix", "is_added": True}
            like_base: dict[str, Any] = {"heads": spec.heads, "multiplier": spec.multiplier}
            # PEFT's variance for A. B is zero, so that the model starts unchanged.
            self.lora_A = Linear(inputs, lora.r, of_a, std=(3 * inputs) ** -0.5, **added)
            self.lora_B = Linear(lora.r, outputs, of_b, std=0.0, **added | like_base)

    def multiply(self, x: Tensor) -> Tensor:
        if self.is_quantized:
            result = nf4.nf4_matmul(x, self.value(), self.shape[0], True)
        else:
            result = super().multiply(x)
        if self.dropout is None:
            return result
        return result + self.lora_B(self.lora_A(self.dropout(x)) * self.scale)

    def saved_input(self, work: Workload) -> tuple[float, float]:
        size = work.matmul_itemsize * bool(self.dropout)
        if self.dropout and self.dropout.share:  # An input of its own, and a mask.
            return 0, size + 1
        return (0, size) if work.is_upcast else (size, 0)

    def tensor_parallel_problem(self, ranks: int) -> str | None:
        return _CUT if self.is_quantized and ranks > 1 else None

    def on_tensor_parallel(self, rank: int, ranks: int) -> None:
        super().on_tensor_parallel(rank, ranks)
        if self.dropout and self.specs["weight"].split == "rowwise":
            self.dropout.features = self.dropout.features[chunk(self.shape[1], ranks, rank)].clone()

    def to_plain(self, name: str, read: Callable[[str], Tensor]) -> Tensor:
        value = read(name)
        if name == "weight" and self.is_quantized:
            value = nf4.dequantize(value, *self.shape, torch.float32)
        if name == "weight" and self.dropout:
            value.addmm_(read("lora_B.weight"), read("lora_A.weight"), alpha=self.scale)
        return value

    def from_plain(self, name: str, plain: Tensor) -> Tensor:
        return nf4.quantize(plain)


class LoraStack(GroupedLinear):
    """The same of each matrix of a stack. As in PEFT, these adapters have no dropout."""

    def __init__(self, base: GroupedLinear, lora: LoraSettings, is_target: bool):
        spec = base.specs["weight"]
        count, outputs, inputs = spec.shape
        super().__init__(count, inputs, outputs, spec.split)
        self.specs, self.hf_names, self.shape = base.specs, base.hf_names, (outputs, inputs)
        self.scale, self.is_quantized, self.is_target = (
            lora.alpha / lora.r,
            lora.load_in_4bit,
            is_target,
        )
        if self.is_quantized:
            stored = torch.empty(count, *nf4.shape_in_stack(inputs * outputs), dtype=torch.uint8)
            self.weight = nn.Parameter(stored, requires_grad=False)
        if is_target:
            (of_a, of_b), added = _splits(spec), {"is_added": True}
            self.lora_A = GroupedLinear(
                count, inputs, lora.r, of_a, std=(3 * inputs) ** -0.5, **added
            )
            self.lora_B = GroupedLinear(count, lora.r, outputs, of_b, std=0.0, **added)

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        if self.is_quantized:
            result = nf4.grouped_nf4_matmul(
                x, self.value(), counts, self.shape[0], True, self.is_plain
            )
        else:
            result = super().forward(x, counts)
        if not self.is_target:
            return result
        return result + self.lora_B(self.lora_A(x, counts) * self.scale, counts)

    def saved_input(self, work: Workload) -> tuple[float, float]:
        return work.matmul_itemsize * self.is_target, 0

    def tensor_parallel_problem(self, ranks: int) -> str | None:
        return _CUT if self.is_quantized and ranks > 1 else None

    def to_plain(self, name: str, read: Callable[[str], Tensor]) -> Tensor:
        value = read(name)
        if self.is_quantized:
            value = nf4.dequantize_stack(value, *self.shape, torch.float32)
        if self.is_target:
            value.baddbmm_(read("lora_B.weight"), read("lora_A.weight"), alpha=self.scale)
        return value

    def from_plain(self, name: str, plain: Tensor) -> Tensor:
        return nf4.quantize_stack(plain)


def _splits(base: ParameterSpec) -> tuple[Split, Split]:
    """Of A and B."""
    of_a: Split = "rowwise" if base.split == "rowwise" else "replicate"
    return of_a, "colwise" if base.split == "colwise" else "replicate"


def add_adapters(
    model: Decoder, lora: LoraSettings, precision: torch.dtype, device: torch.device
) -> None:
    """Takes a model on the meta device. Its own weights are frozen, and kept in `precision`."""
    if model.architecture.router_bias_rate:
        raise UserError("[lora] keeps the routers frozen. Set model.router_bias_rate = 0.")
    for name, each in declared(model).items():
        if (
            lora.load_in_4bit
            and each.spec.role == "stack"
            and type(each.layer) is not GroupedLinear
        ):
            raise UserError(f"lora.load_in_4bit cannot quantize {name}. Set it to false.")
        is_own_kind = each.spec.role == "projection" and type(each.layer) is not Linear
        if is_own_kind and any(
            _matches(model, name.rpartition(".")[0], x) for x in lora.target_modules
        ):
            raise UserError(
                f"[lora] cannot adapt {name}, as {type(each.layer).__name__} is no plain Linear. "
                "Leave it out of lora.target_modules."
            )
    targets = targets_of(model, lora)
    for name, layer in _projections(model).items():
        inputs = layer.weight.size(1)
        features = torch.from_numpy(odd_numbers(range(inputs), derive_seed(name))).to(device)
        is_target = any(_matches(model, name, target) for target in targets)
        dropout = Dropout(lora.dropout, model.dropout_seeds, features) if is_target else None
        with torch.device("meta"):
            model.set_submodule(name, LoraLinear(layer, lora, dropout))
    for name, stack in _stacks(model).items():
        is_target = any(_names_stack(name, target) for target in targets)
        if is_target or lora.load_in_4bit:
            with torch.device("meta"):
                model.set_submodule(name, LoraStack(stack, lora, is_target))
    if ids := trained_rows(lora, model.architecture.vocab_size):
        for table in modules_of(model, Table):
            with torch.device("meta"):
                table.train_rows(ids)
    for each in declared(model).values():
        if (weight := each.parameter).is_floating_point() and not each.spec.is_added:
            weight.requires_grad_(False).data = weight.data.to(precision)


def trained_rows(lora: LoraSettings, vocab_size: int) -> list[int]:
    """Returns the ids whose rows of the embedding and the lm_head are trained, in rising order."""
    first, ids = lora.first_new_token, lora.trained_tokens or []
    for name, highest in {
        "first_new_token": first or 0,
        "trained_tokens": max(ids, default=0),
    }.items():
        if highest >= vocab_size:
            raise UserError(f"lora.{name} must be below the vocabulary's {vocab_size:,}.")
    return sorted({*ids, *range(vocab_size if first is None else first, vocab_size)})


def targets_of(model: Decoder, lora: LoraSettings) -> list[str]:
    """Of the default targets, those that the model has as linear layers."""
    names = list(_projections(model))
    found = [
        target
        for target in lora.target_modules
        if any(_matches(model, name, target) for name in names)
        or any(_names_stack(name, target) for name in _stacks(model))
    ]
    if lora.target_modules != LoraSettings().target_modules or not found:
        for target in (each for each in lora.target_modules if each not in found):
            kinds = dict.fromkeys(name.rpartition(".")[2] for name in names)
            kinds |= dict.fromkeys(".".join(x.split(".")[-2:]) for x in _stacks(model))
            raise UserError(
                f"lora.target_modules: {target!r} matches no linear layer of a block. They are "
                f"{', '.join(kinds)}.{suggest(target, kinds)}"
            )
    return found


def with_default_targets(model: Decoder, lora: LoraSettings) -> LoraSettings:
    """Adapts each kind of projection, where a model has others than the usual seven."""
    kinds = [*dict.fromkeys(hf_name(model, x).rpartition(".")[2] for x in _projections(model))]
    return lora if {*kinds} <= {*lora.target_modules} else lora.changed(target_modules=kinds)


def adapter_warnings(model: Decoder, lora: LoraSettings | None) -> list[str]:
    """About what one would expect the targets to cover."""
    if lora is None:
        return []
    warnings, stacks = [], _stacks(model)
    if stacks and not any(_names_stack(x, y) for x in stacks for y in lora.target_modules):
        name = next(iter(stacks))
        warnings.append(
            f"Stacks such as {name}.weight get no adapters, and stay frozen. For adapters, add "
            f"{name.split('.')[-2]!r} to target_modules."
        )
    targets = targets_of(model, lora)
    left = [x for x in _projections(model) if not any(_matches(model, x, y) for y in targets)]
    if (plain := [x.rpartition(".")[2] for x in left]) and targets != lora.target_modules:
        warnings.append(
            f"The default target_modules give no adapters to {', '.join(dict.fromkeys(plain))}. "
            "For adapters, list them there."
        )
    return warnings


def _projections(model: Decoder) -> dict[str, Linear]:
    return {
        name: layer
        for name, layer in model.named_modules()
        if type(layer) in (Linear, LoraLinear) and layer.specs["weight"].role == "projection"
    }


def _stacks(model: Decoder) -> dict[str, GroupedLinear]:
    found = ((x, y) for x, y in model.named_modules() if type(y) in (GroupedLinear, LoraStack))
    return {name: layer for name, layer in found if not layer.specs["weight"].is_added}


def _names_stack(name: str, target: str) -> bool:
    """Not by its last part alone, which the default targets have."""
    holder, own = name.split(".")[-2:]
    return target in (holder, f"{holder}.{own}")


def _matches(model: Decoder, name: str, target: str) -> bool:
    return f".{hf_name(model, name)}".endswith(f".{target}")
