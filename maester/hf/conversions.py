"""How the weights of transformers' own modules lie in files.

transformers 5 renames, joins and splits tensors when it loads them, such as the matrices of
experts, which it stacks. Its own rules do that here too, on one group of tensors at a time.
"""

import copy
import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maester.errors import UserError
from maester.hf.files import Stored
from maester.hf.layout import Group, Naming
from maester.hf.source import Source
from maester.models.backend.decoder import BackendDecoder
from maester.models.backend.holders import Arrangement
from maester.models.backend.modules import Module, quietly, skeleton
from maester.models.layers.base import buffer_specs, parameter_specs
from maester.parallel.shards import Part


class _Member(NamedTuple):
    module_name: str
    """The tensor has this name in transformers' module."""
    arrangement: Arrangement


@dataclass(frozen=True, eq=False)
class RenamedGroup(Group):
    """Holds one parameter that files store as the module has it, under one name or several."""

    file_keys: list[str]
    members: dict[str, _Member]

    @property
    def keys(self) -> list[str]:
        return self.file_keys

    def require_fit(self, stored: Sequence[Stored]) -> None:
        for member, shape in zip(self.members.values(), self._module_shapes(stored), strict=True):
            if shape != member.arrangement.shape:
                made = f"the shape {shape}" if shape else "no tensor"
                raise UserError(
                    f"forced_load_path: {stored[0].key} in {stored[0].path} gives {made} for "
                    f"{member.module_name}, which needs {member.arrangement.shape}."
                )

    def _module_shapes(self, stored: Sequence[Stored]) -> list[tuple[int, ...] | None]:
        """Returns the shape that the stored tensors would give each member."""
        return [stored[0].shape]

    def read(self, name: str, part: Part, stored: Sequence[Stored]) -> Tensor:
        arrangement = self.members[name].arrangement
        if arrangement.is_transposed:
            return stored[0].read((*part[:-2], part[-1], part[-2])).mT
        if arrangement.shape == self.specs[name].shape:
            return stored[0].read(part)
        return stored[0].read().flatten()[part]

    def pop_tensors(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        (tensor,) = self._pop_as_in_module(weights).values()
        # safetensors refuses tensors that share their memory.
        return {key: tensor.clone() if n else tensor for n, key in enumerate(self.keys)}

    def _pop_as_in_module(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            member.module_name: member.arrangement.as_in_module(weights.pop(name)).contiguous()
            for name, member in self.members.items()
        }


@dataclass(frozen=True, eq=False)
class ConvertedGroup(RenamedGroup):
    """Holds the parameters that one of transformers' converters makes of some stored tensors."""

    config: str
    """This is the model's config.json, by which each rank finds the converters for itself."""
    patterns: list[str]
    """Each of the keys has matched this pattern of the converter."""
    target: str
    """The converter knows the group by this name."""

    def _module_shapes(self, stored: Sequence[Stored]) -> list[tuple[int, ...] | None]:
        empty = {n: torch.empty(each.shape, device="meta") for n, each in enumerate(stored)}
        try:
            made = self._converted(empty)
        except Exception:  # The tensors do not fit together.
            made = {}
        names = [member.module_name for member in self.members.values()]
        return [tuple(made[name].shape) if name in made else None for name in names]

    def read(self, name: str, part: Part, stored: Sequence[Stored]) -> Tensor:
        """Reads only the experts that the part has, and of any other group all tensors."""
        member = self.members[name]

        def converted(numbers: Sequence[int]) -> Tensor:
            return self._converted({n: stored[n].read() for n in numbers})[member.module_name]

        if not (self._stacks_experts and len(part) == 3):
            whole = converted(range(len(stored)))
            return member.arrangement.as_stored(whole, self.specs[name].shape)[part]
        by_expert = list(zip(*self._numbers_by_pattern().values(), strict=True))
        shape = (1, *self.specs[name].shape[1:])
        experts = (member.arrangement.as_stored(converted(x), shape) for x in by_expert[part[0]])
        return torch.stack([expert[0][part[1:]].clone() for expert in experts])

    def pop_tensors(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        from transformers.core_model_loading import apply_converters, dot_natural_key

        module = copy.copy(_rules(self.config).module)
        module._weight_conversions = [self._converter]
        made = _reverted(module, self._pop_as_in_module(weights))
        # The source's names may differ from these in their beginning, but not in their order.
        waiting = self._numbers_by_pattern()
        tensors = {}
        for key in sorted(made, key=dot_natural_key):
            _, pattern = apply_converters(key, [self._converter])
            tensors[self.keys[waiting[pattern].pop(0)]] = made.pop(key).contiguous().clone()
        return tensors

    @property
    def _converter(self) -> Any:
        return _rules(self.config).converters[self.patterns[0]]

    @property
    def _stacks_experts(self) -> bool:
        """Says whether the first dimension of the result comes from a tensor for each expert."""
        first, *others = self._converter.operations
        is_stacked = type(first).__name__ == "MergeModulelist" and first.dim == 0
        return is_stacked and all(type(x).__name__ == "Concatenate" and x.dim for x in others)

    def _numbers_by_pattern(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for number, pattern in enumerate(self.patterns):
            found.setdefault(pattern, []).append(number)
        return found

    def _converted(self, tensors: Mapping[int, Tensor]) -> dict[str, Tensor]:
        """Converts some of the group's tensors, which are given by their numbers."""
        module, converter = _rules(self.config).module, copy.deepcopy(self._converter)
        for n, tensor in tensors.items():
            converter.add_tensor(self.target, self.keys[n], self.patterns[n], tensor)
        made = converter.convert(self.target, model=module, config=module.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in made.items()}


class _Rules(NamedTuple):
    module: Module
    renamings: list[Any]
    converters: dict[str, Any]
    """This has each converter under each of its patterns."""


@lru_cache(4)
def _rules(config: str) -> _Rules:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter

    module = skeleton(json.loads(config))
    rules = get_model_conversion_mapping(module)
    converters = [each for each in rules if isinstance(each, WeightConverter)]
    return _Rules(
        module,
        renamings=[each for each in rules if not isinstance(each, WeightConverter)],
        converters={pattern: each for each in converters for pattern in each.source_patterns},
    )


def _reverted(module: Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    from transformers.core_model_loading import revert_weight_conversion

    with quietly():
        return revert_weight_conversion(module, tensors)


def groups_of(
    model: BackendDecoder, keys: Collection[str], naming: Naming | None
) -> list[RenamedGroup]:
    """Groups those of a folder's tensors that transformers would load into the model.

    A multimodal folder has a `naming`, which says where its text model is.
    """
    from transformers.core_model_loading import dot_natural_key, rename_source_key

    config = json.dumps(model.config)
    module, renamings, converters = _rules(config)
    state, own_names = module.state_dict(), model.own_names()
    # The groups are sent to all ranks, and a function cannot be.
    specs = {
        name: replace(spec, draw=None)
        for name, spec in (parameter_specs(model) | buffer_specs(model)).items()
    }
    distinct = list({id(each): each for each in converters.values()}.values())
    renamed: dict[str, dict[str, str]] = {}
    converted: dict[str, dict[str, str]] = {}
    for key in sorted(keys, key=dot_natural_key):
        if (name := naming.text_name(key) if naming else key) is None:
            continue
        prefix = module.base_model_prefix
        target, pattern = rename_source_key(name, renamings, distinct, prefix, state)
        if target not in state:  # It may be stored as the module has it.
            target, pattern = rename_source_key(name, [], [], prefix, state)
        if target in state and pattern:
            converted.setdefault(target, {})[key] = pattern
        elif target in state:
            renamed.setdefault(own_names[target], {})[key] = target

    def fields(file_keys: Collection[str], names: Collection[str]) -> dict[str, Any]:
        members = {own_names[x]: _Member(x, model.held[x].arrangement) for x in names}
        first, own = next(iter(file_keys)), {name: specs[name] for name in members}
        return {"key": first, "specs": own, "file_keys": list(file_keys), "members": members}

    groups = [RenamedGroup(**fields(x, x.values())) for x in renamed.values()]
    for target, patterns in converted.items():
        # A converter that splits a tensor is known by the first of its results.
        endings = converters[next(iter(patterns.values()))].target_patterns
        names = {target.replace(endings[0], each): None for each in endings}
        groups.append(
            ConvertedGroup(
                **fields(patterns, [name for name in names if name in state]),
                config=config,
                patterns=list(patterns.values()),
                target=target,
            )
        )
    return groups


def groups_to_export(model: BackendDecoder, source: Source) -> Sequence[Group]:
    """Returns the source's groups, or for fresh weights those that `save_pretrained` writes."""
    if source.keys:
        naming = source.naming if is_wrapped(model, source.config) else None
        return groups_of(model, source.keys, naming)
    module = _rules(json.dumps(model.config)).module
    # Of tied tensors, files have the one that the others are tied to.
    state = {k: v for k, v in module.state_dict().items() if k not in module.all_tied_weights_keys}
    groups = groups_of(model, _reverted(module, state), None)
    has_all = {name for group in groups for name in group.specs} == {*model.own_names().values()}
    return groups if has_all else groups_of(model, module.state_dict(), None)


def is_wrapped(model: BackendDecoder, config: Mapping[str, Any]) -> bool:
    """Says whether the model is only the text model of a folder that has this config."""
    return bool(config) and config.get("model_type") != model.config["model_type"]


def is_ignored(model: BackendDecoder, key: str) -> bool:
    """Says whether a tensor that has no place in the module may be left over.

    It may not if it is named like a parameter of one of the module's layers, such as a bias that
    the config.json has turned off.
    """
    module = _rules(json.dumps(model.config)).module
    if any(re.search(each, key) for each in module._keys_to_ignore_on_load_unexpected or ()):
        return True
    return f"{key.rpartition('.')[0]}.weight" not in model.held
