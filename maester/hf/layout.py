"""How a model's parameters lie in the tensors of Hugging Face files, and under which names."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import BaseModel
from torch import Tensor

from maester.hf.files import Stored
from maester.models.layers.parameters import ParameterSpec
from maester.parallel.shards import Part

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
_BODY = "model."
_PREFIXES = {
    "model.language_model.": "",
    "language_model.model.": "language_model.",
    "model.text_model.": "",
    "language_model.": "",
    _BODY: "",
    "": "",  # The model was saved without its head.
}
"""Files have one of these in place of "model.", and then its value before "lm_head."."""
_STACK = re.compile(r"\.experts\.(gate|up|down)_proj\.weight$")


class Naming(BaseModel, frozen=True):
    """Says how a folder's names differ from those that the layers declare."""

    prefix: str = _BODY
    """The text model's tensors begin with this, apart from the lm_head."""
    experts: Literal["fused", "apart"] | None = None
    """Experts are stored in two stacks, as transformers holds them, or with a matrix for each."""

    @classmethod
    def of(cls, keys: Collection[str]) -> "Naming":
        """Finds the naming of a folder that has tensors of those names."""
        found = (x for x in _PREFIXES if any(key.startswith(f"{x}layers.") for key in keys))
        prefix = next(found, _BODY)
        # Blocks for multi-token prediction may be stored otherwise than the model's own.
        own = [key for key in keys if key.startswith(f"{prefix}layers.")]
        if any(key.endswith(".experts.0.down_proj.weight") for key in own):
            return cls(prefix=prefix, experts="apart")
        is_fused = any(key.endswith(".experts.gate_up_proj") for key in own)
        return cls(prefix=prefix, experts="fused" if is_fused else None)

    def key(self, hf_name: str) -> str:
        """Returns the folder's name for a tensor of the text model."""
        if hf_name.startswith(_BODY):
            return self.prefix + hf_name.removeprefix(_BODY)
        return _PREFIXES[self.prefix] + hf_name

    def text_name(self, key: str) -> str | None:
        """Returns the name that a tensor has in a plain text model, or None if it is outside it."""
        if key.startswith(self.key("lm_head.")):
            return key.removeprefix(_PREFIXES[self.prefix])
        return _BODY + key.removeprefix(self.prefix) if key.startswith(self.prefix) else None

    def groups(self, specs: Mapping[str, ParameterSpec]) -> list["Group"]:
        """Groups the parameters by the tensor that they are stored in."""
        found: dict[str, dict[str, ParameterSpec]] = {}
        for name, spec in specs.items():
            if not spec.is_added:
                found.setdefault(self.key(self._spelled(name, spec)), {})[name] = spec
        return [Group(key, members) for key, members in found.items()]

    def _spelled(self, name: str, spec: ParameterSpec) -> str:
        """Returns a parameter's `hf_name`, in the folder's form if it is a stack of experts."""
        stack = _STACK.search(name)
        stem, found, _ = spec.hf_name.rpartition(".experts.")
        if not (self.experts and stack and found) or spec.hf_is_transposed:
            return spec.hf_name
        if self.experts == "apart":
            return f"{stem}.experts.{{}}.{stack[1]}_proj.weight"
        return f"{stem}.experts.{'down' if stack[1] == 'down' else 'gate_up'}_proj"


@dataclass(frozen=True, eq=False)
class Group:
    """Holds the parameters that files store as one tensor, joined along their outputs."""

    key: str
    """This is the tensor's name. It has a {} for the expert's number, if each is stored apart."""
    specs: dict[str, ParameterSpec]

    @property
    def is_by_expert(self) -> bool:
        return "{}" in self.key

    @property
    def keys(self) -> list[str]:
        count = self._first.shape[0] if self.is_by_expert else 1
        return [self.key.format(expert) for expert in range(count)]

    @property
    def shape(self) -> tuple[int, ...]:
        """Returns the shape that each of the `keys` has in the files."""
        if self._first.hf_shape:
            return self._first.hf_shape
        shape = list(self._first.shape)
        shape[self._outputs] = sum(spec.shape[self._outputs] for spec in self.specs.values())
        if experts := self._first.experts:
            return experts, shape[0] // experts
        if self._first.hf_is_transposed:
            shape[-2:] = shape[-1], shape[-2]
        return tuple(shape[1:] if self.is_by_expert else shape)

    @property
    def _first(self) -> ParameterSpec:
        return next(iter(self.specs.values()))

    @property
    def _outputs(self) -> int:
        """Returns the parameters' dimension along which they are joined."""
        return max(0, len(self._first.shape) - 2)

    def read(self, name: str, part: Part, stored: Sequence[Stored]) -> Tensor:
        """Reads part of a parameter from the tensors that are `stored` under the `keys`."""
        dim, position = self._outputs, list(self.specs).index(name)
        own = part[dim]
        if self._first.hf_is_interleaved:
            step = len(self.specs)
            rows, taken = slice(own.start * step, own.stop * step), slice(position, None, step)
        else:
            start = sum(spec.shape[dim] for spec in list(self.specs.values())[:position])
            rows, taken = slice(start + own.start, start + own.stop), slice(None)
        joined = self._read_joined((*part[:dim], rows, *part[dim + 1 :]), stored)
        return joined[(*[slice(None)] * dim, taken)]

    def _read_joined(self, part: Part, stored: Sequence[Stored]) -> Tensor:
        if self.is_by_expert:
            return torch.stack([expert.read(part[1:]) for expert in stored[part[0]]])
        if self._first.experts or self._first.hf_shape:
            return _from_sections(stored[0].read().flatten(), self._first)[part]
        if self._first.hf_sections:
            return _read_sections(stored[0], part, self._first)
        if self._first.hf_is_transposed:
            return stored[0].read((*part[:-2], part[-1], part[-2])).mT
        return stored[0].read(part)

    def pop_tensors(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Makes the files' tensors of these parameters, and takes those out of `weights`."""
        parts = [in_hf_order(weights.pop(name), spec) for name, spec in self.specs.items()]
        dim = self._outputs
        if self._first.hf_is_interleaved:
            joined = torch.stack(parts, dim + 1).flatten(dim, dim + 1)
        else:
            joined = torch.cat(parts, dim) if len(parts) > 1 else parts[0]
        if self.is_by_expert:  # They are copied, as safetensors refuses tensors that share memory.
            return {key: expert.clone() for key, expert in zip(self.keys, joined, strict=True)}
        if self._first.hf_is_transposed:
            joined = joined.mT
        return {self.key: joined.contiguous().view(self.shape)}


def in_hf_order(weight: Tensor, spec: ParameterSpec) -> Tensor:
    """Sorts a parameter's outputs by their `hf_sections`, if it has any."""
    if not spec.hf_sections:
        return weight
    sections = weight.unflatten(0, (-1, sum(spec.hf_sections))).split(list(spec.hf_sections), 1)
    return torch.cat([each.flatten(0, 1) for each in sections])


def _from_sections(stored: Tensor, spec: ParameterSpec) -> Tensor:
    """Undoes `in_hf_order`, for all of the groups or a run of them."""
    if not spec.hf_sections:
        return stored
    groups = len(stored) // sum(spec.hf_sections)
    sections = stored.split([groups * length for length in spec.hf_sections])
    return torch.cat([each.unflatten(0, (groups, -1)) for each in sections], 1).flatten(0, 1)


def _read_sections(stored: Stored, part: Part, spec: ParameterSpec) -> Tensor:
    """Reads part of a parameter from each section of only the groups that the part touches."""
    rows, size = part[0], sum(spec.hf_sections)
    groups = spec.shape[0] // size
    first = min(rows.start // size, groups - 1)  # A rank's part may be empty.
    stop = max(first + 1, -(-rows.stop // size))
    pieces, start = [], 0
    for length in spec.hf_sections:
        pieces.append(
            stored.read((slice(start + first * length, start + stop * length), *part[1:]))
        )
        start += groups * length
    touched = _from_sections(torch.cat(pieces), spec)
    return touched[rows.start - first * size : rows.stop - first * size]
