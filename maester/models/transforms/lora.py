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
_MASK = 2**_BITS - 1
_SPLITS_NF4_BLOCKS = "would cut through the quantized blocks of lora.load_in_4bit"


class Dropout(nn.Module):
    """Drops an element by the product of two random numbers, its token's and its feature's.

    So the mask is the same in every layout, under activation checkpointing, and after a resume.
    """

    def __init__(self, probability: float, token_seeds: DropoutSeeds, feature_seeds: Tensor):
        super().__init__()
        self.probability = probability
        self.token_seeds = token_seeds
        self.feature_seeds = feature_seeds
        if probability > 0:
            token_seeds.is_needed = True

    def forward(self, x: Tensor) -> Tensor:
        if self.token_seeds.per_token is None or not self.probability:
            return x
        tokens, features = self.token_seeds.per_token[..., None], self.feature_seeds
        # They are multiplied in halves, as products of 32 bits are much quicker than those of 64.
        drawn = (tokens & _MASK) * (features & _MASK) + (tokens >> _BITS) * (features >> _BITS)
        is_kept = (drawn & _MASK) >= round(self.probability * 2**_BITS)
        return torch.where(is_kept, x, 0) * (1 / (1 - self.probability))


class LoraLinear(Linear):
    """Replaces a frozen `Linear`. It may be quantized, and has an adapter if given a `dropout`."""

    def __init__(self, base: Linear, lora: LoraSettings, dropout: Dropout | None):
        spec = base.specs["weight"]
        outputs, inputs = spec.shape
        super().__init__(inputs, outputs, bias=base.has_bias)
        self.specs = base.specs
        self.shape = (outputs, inputs)
        self.scale = lora.alpha / lora.r
        self.is_quantized = lora.load_in_4bit
        self.decodes_plainly = False
        if self.is_quantized:
            stored = torch.empty(nf4.quantized_size(inputs * outputs), dtype=torch.uint8)
            self.weight = nn.Parameter(stored, requires_grad=False)
        self.dropout = dropout
        if dropout:
            a_split, b_split = _splits(spec)
            added: dict[str, Any] = {"role": "matrix", "is_added": True}
            like_base = {key: getattr(spec, key) for key in ("heads", "multiplier", "hf_sections")}
            # PEFT's variance for A. B is zero, so that the model starts unchanged.
            self.lora_A = Linear(inputs, lora.r, a_split, std=(3 * inputs) ** -0.5, **added)
            self.lora_B = Linear(lora.r, outputs, b_split, std=0.0, **added | like_base)

    def use_plain_decoding(self) -> None:
        self.decodes_plainly = True

    def multiply(self, x: Tensor) -> Tensor:
        if self.is_quantized:
            result = nf4.nf4_matmul(
                x, self.value(), self.shape[0], transposed=True, plain=self.decodes_plainly
            )
        else:
            result = super().multiply(x)
        if self.dropout is None:
            return result
        return result + self.lora_B(self.lora_A(self.dropout(x)) * self.scale)

    def saved_input(self, work: Workload) -> tuple[float, float]:
        size = work.matmul_itemsize if self.dropout else 0
        if self.dropout and self.dropout.probability:  # It saves an input of its own, and a mask.
            return 0, size + 1
        return (0, size) if work.is_upcast else (size, 0)

    def tensor_parallel_problem(self, ranks: int) -> str | None:
        return _SPLITS_NF4_BLOCKS if self.is_quantized and ranks > 1 else None

    def on_tensor_parallel(self, rank: int, ranks: int) -> None:
        super().on_tensor_parallel(rank, ranks)
        if self.dropout and self.specs["weight"].split == "rowwise":
            own_features = chunk(self.shape[1], ranks, rank)
            self.dropout.feature_seeds = self.dropout.feature_seeds[own_features].clone()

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
    """Replaces the experts' frozen `GroupedLinear`, with an adapter each if it `is_target`.

    It may be quantized. As in PEFT, these adapters have no dropout.
    """

    def __init__(self, base: GroupedLinear, lora: LoraSettings, is_target: bool):
        spec = base.specs["weight"]
        count, outputs, inputs = spec.shape
        super().__init__(count, inputs, outputs, spec.split)
        self.specs = base.specs
        self.hf_names = base.hf_names
        self.shape = (outputs, inputs)
        self.scale = lora.alpha / lora.r
        self.is_quantized = lora.load_in_4bit
        self.decodes_plainly = False
        self.is_target = is_target
        if self.is_quantized:
            stored = torch.empty(count, *nf4.shape_in_stack(inputs * outputs), dtype=torch.uint8)
            self.weight = nn.Parameter(stored, requires_grad=False)
        if is_target:
            a_split, b_split = _splits(spec)
            std = (3 * inputs) ** -0.5
            self.lora_A = GroupedLinear(count, inputs, lora.r, a_split, std=std, is_added=True)
            self.lora_B = GroupedLinear(count, lora.r, outputs, b_split, std=0.0, is_added=True)

    def use_plain_decoding(self) -> None:
        self.decodes_plainly = True

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        if self.is_quantized:
            result = nf4.grouped_nf4_matmul(
                x,
                self.value(),
                counts,
                self.shape[0],
                transposed=True,
                plain_decoding=self.decodes_plainly,
                plain_matmul=self.is_plain,
            )
        else:
            result = super().forward(x, counts)
        if not self.is_target:
            return result
        return result + self.lora_B(self.lora_A(x, counts) * self.scale, counts)

    def saved_input(self, work: Workload) -> tuple[float, float]:
        return (work.matmul_itemsize if self.is_target else 0), 0

    def tensor_parallel_problem(self, ranks: int) -> str | None:
        return _SPLITS_NF4_BLOCKS if self.is_quantized and ranks > 1 else None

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
    """Returns how tensor parallelism splits A and B: each where it touches the base's split."""
    a_split: Split = "rowwise" if base.split == "rowwise" else "replicate"
    b_split: Split = "colwise" if base.split == "colwise" else "replicate"
    return a_split, b_split


def add_adapters(
    model: Decoder, lora: LoraSettings, precision: torch.dtype, device: torch.device
) -> None:
    """Adds LoRA to a model on the meta device, whose own weights are frozen in `precision`.

    `device` is where the model will run.
    """
    _refuse_unsupported_layers(model, lora)
    targets = matched_lora_targets(model, lora)
    for name, layer in _projections(model).items():
        inputs = layer.weight.size(1)
        seeds = torch.from_numpy(odd_numbers(range(inputs), derive_seed(name))).to(device)
        is_target = any(_matches(model, name, target) for target in targets)
        dropout = Dropout(lora.dropout, model.dropout_seeds, seeds) if is_target else None
        with torch.device("meta"):
            model.set_submodule(name, LoraLinear(layer, lora, dropout))
    for name, stack in _expert_layers(model).items():
        is_target = any(_matches_experts(name, target) for target in targets)
        if is_target or lora.load_in_4bit:
            with torch.device("meta"):
                model.set_submodule(name, LoraStack(stack, lora, is_target))
    if ids := trained_rows(lora, model.architecture.vocab_size):
        for table in modules_of(model, Table):
            with torch.device("meta"):
                table.train_rows(ids)
    for each in declared(model).values():
        weight = each.parameter
        if weight.is_floating_point() and not each.spec.is_added:
            weight.requires_grad_(False)
            weight.data = weight.data.to(precision)


def _refuse_unsupported_layers(model: Decoder, lora: LoraSettings) -> None:
    """A subclass of `Linear` or `GroupedLinear` would lose its own code if LoRA replaced it."""
    if model.architecture.router_bias_rate:
        raise UserError("[lora] keeps the routers frozen. Set model.router_bias_rate = 0.")
    for name, each in declared(model).items():
        role, kind = each.spec.role, type(each.layer)
        if lora.load_in_4bit and role == "stack" and kind is not GroupedLinear:
            raise UserError(f"lora.load_in_4bit cannot quantize {name}. Set it to false.")
        if role != "projection" or kind is Linear:
            continue
        layer_name = name.rpartition(".")[0]
        if any(_matches(model, layer_name, target) for target in lora.target_modules):
            raise UserError(
                f"[lora] cannot adapt {name}, as {kind.__name__} is no plain Linear. "
                "Leave it out of lora.target_modules."
            )


def trained_rows(lora: LoraSettings, vocab_size: int) -> list[int]:
    """Returns the ids whose rows of the embedding and the lm_head are trained, in rising order."""
    first = lora.first_new_token
    ids = lora.trained_tokens or []
    highest_ids = {"first_new_token": first or 0, "trained_tokens": max(ids, default=0)}
    for name, highest in highest_ids.items():
        if highest >= vocab_size:
            raise UserError(f"lora.{name} must be below the vocabulary's {vocab_size:,}.")
    return sorted({*ids, *range(vocab_size if first is None else first, vocab_size)})


def matched_lora_targets(model: Decoder, lora: LoraSettings) -> list[str]:
    """Returns the `target_modules` that match a layer of the model.

    A target that matches none is refused, unless the targets are the defaults and another matches.
    """
    names = list(_projections(model))
    found = [
        target
        for target in lora.target_modules
        if any(_matches(model, name, target) for name in names)
        or any(_matches_experts(name, target) for name in _expert_layers(model))
    ]
    unmatched = [target for target in lora.target_modules if target not in found]
    are_defaults = lora.target_modules == LoraSettings().target_modules
    if unmatched and not (are_defaults and found):
        kinds = dict.fromkeys(name.rpartition(".")[2] for name in names)
        kinds |= dict.fromkeys(".".join(name.split(".")[-2:]) for name in _expert_layers(model))
        raise UserError(
            f"lora.target_modules: {unmatched[0]!r} matches no linear layer of a block. They are "
            f"{', '.join(kinds)}.{suggest(unmatched[0], kinds)}"
        )
    return found


def adapted_layers(model: Decoder, target: str) -> list[str]:
    """Returns transformers' names of the linear layers that a target matches, without experts."""
    return [hf_name(model, name) for name in _projections(model) if _matches(model, name, target)]


def with_default_targets(model: Decoder, lora: LoraSettings) -> LoraSettings:
    """Targets each kind of projection, if the model has others than the usual seven."""
    last_names = (hf_name(model, name).rpartition(".")[2] for name in _projections(model))
    kinds = list(dict.fromkeys(last_names))
    return lora if set(kinds) <= set(lora.target_modules) else lora.changed(target_modules=kinds)


def adapter_warnings(model: Decoder, lora: LoraSettings | None) -> list[str]:
    """Warns of layers that get no adapter although one would expect the targets to cover them."""
    if lora is None:
        return []
    warnings = []
    stacks = _expert_layers(model)
    if stacks and not any(
        _matches_experts(name, target) for name in stacks for target in lora.target_modules
    ):
        name = next(iter(stacks))
        warnings.append(
            f"Stacks such as {name}.weight get no adapters, and stay frozen. For adapters, add "
            f"{name.split('.')[-2]!r} to target_modules."
        )
    targets = matched_lora_targets(model, lora)
    left_out = dict.fromkeys(
        name.rpartition(".")[2]
        for name in _projections(model)
        if not any(_matches(model, name, target) for target in targets)
    )
    if left_out and targets != lora.target_modules:
        warnings.append(
            f"The default target_modules give no adapters to {', '.join(left_out)}. "
            "For adapters, list them there."
        )
    return warnings


def _projections(model: Decoder) -> dict[str, Linear]:
    return {
        name: layer
        for name, layer in model.named_modules()
        if type(layer) in (Linear, LoraLinear) and layer.specs["weight"].role == "projection"
    }


def _expert_layers(model: Decoder) -> dict[str, GroupedLinear]:
    """Returns the experts' layers by name, without the adapters inside them."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if type(layer) in (GroupedLinear, LoraStack) and not layer.specs["weight"].is_added
    }


def _matches_experts(name: str, target: str) -> bool:
    """Returns whether a target such as `experts` or `experts.up_proj` names this layer.

    `up_proj` alone does not, because the default targets have it and leave the experts frozen.
    """
    holder, own = name.split(".")[-2:]
    return target in (holder, f"{holder}.{own}")


def _matches(model: Decoder, name: str, target: str) -> bool:
    """Returns whether the layer's name in transformers ends in the target, as PEFT matches it."""
    return f".{hf_name(model, name)}".endswith(f".{target}")
