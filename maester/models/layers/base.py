"""The Layer seam: a module that declares its parameters, and says what it costs."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar, get_args

import torch
from torch import Tensor, nn

from maester.errors import UserError
from maester.models.layers.footprint import Footprint, Workload, combined
from maester.models.layers.parameters import DIMENSIONS, INIT_STD, ParameterSpec, Role, Split

M = TypeVar("M", bound=nn.Module)


class Layer(nn.Module):
    """A layer is built on the meta device, and knows nothing of process groups.

    Its methods named `use_...` are all that a kernel or a kind of parallelism may swap in it.
    """

    hf_names: Mapping[str, str] = {}
    """transformers' names for its submodules, where they differ. "" leaves a level out."""

    def __init__(self) -> None:
        super().__init__()
        self.specs: dict[str, ParameterSpec] = {}
        self.transforms: dict[str, list[Callable[[Tensor], Tensor]]] = {}
        self.buffer_starts: dict[str, float] = {}
        self._sum_over_ranks: Callable[[Tensor], Tensor] = _itself

    def declare(
        self, name: str, shape: tuple[int, ...], role: Role, split: Split = "replicate", **more: Any
    ) -> None:
        """Add a parameter. `more` are fields of `ParameterSpec`. Without `mean` and `std`, a gain
        starts at 1, a bias at 0, and the others as noise."""
        what = f"The parameter {name} of {type(self).__name__}"
        for kind, value, known in (("role", role, Role), ("split", split, Split)):
            if value not in get_args(known):
                choices = ", ".join(get_args(known))
                raise UserError(f"{what} has the {kind} {value!r}. Use one of {choices}.")
        if len(shape) != DIMENSIONS[role]:
            raise UserError(f"{what} has the shape {shape}, but a {role} is {DIMENSIONS[role]}-D.")
        usual: dict[str, Any] = {"mean": float(role == "gain"), "std": INIT_STD * (len(shape) > 1)}
        self.specs[name] = ParameterSpec(tuple(shape), role, split, **usual | more)
        self.transforms[name] = []
        self.register_parameter(name, nn.Parameter(torch.empty(shape)))

    def declare_buffer(self, name: str, shape: tuple[int, ...], start: float) -> None:
        """Add a tensor that has no gradient. Every rank has all of it, in float32. It is saved,
        imported and exported with the weights."""
        self.buffer_starts[name] = start
        self.register_buffer(name, torch.empty(shape))

    def value(self, name: str = "weight") -> Tensor:
        """The parameter to compute with: this rank's part of it, in the working precision."""
        value: Tensor = getattr(self, name)
        for transform in self.transforms[name]:
            value = transform(value)
        return value

    def flops(self, keys: float) -> float:
        """A token's in forward, if it sees that many `keys`, beside those of matmuls with weights
        and those of submodules."""
        return 0

    def footprint(self, work: Workload) -> Footprint:
        """With its submodules'. This default takes each matrix to save its input and output."""
        parts = [each.footprint(work) for each in _nearest_layers(self)]
        for spec in (each for each in self.specs.values() if len(each.shape) > 1):
            *_, outputs, inputs = (
                n * work.matmul_itemsize for n in spec.shape_on_rank(work.tensor)
            )
            parts.append(Footprint(inputs + outputs, outputs / 2, 2 * (inputs + outputs)))
        return combined(parts)

    def tensor_parallel_problem(self, ranks: int) -> str | None:
        """Why that many cannot split it, to follow "tensor_parallel_degree (N)"."""
        return None

    def sum_over_ranks(self, x: Tensor) -> Tensor:
        """Sums a tensor over the tensor-parallel ranks."""
        return self._sum_over_ranks(x)

    def use_tensor_ranks(
        self, rank: int, ranks: int, all_reduce: Callable[[Tensor], Tensor]
    ) -> None:
        """Tensor parallelism calls this once it has split the parameters."""
        self._sum_over_ranks = all_reduce
        self.on_tensor_parallel(rank, ranks)

    def on_tensor_parallel(self, rank: int, ranks: int) -> None:
        """It is told which part of its split parameters `value` will give."""

    def logit_powers(self) -> dict[str, list[float]]:
        """For QK-clip. If each row of a head in these `Linear`s is multiplied by that power of a
        factor, the head's attention logits are multiplied by the factor."""
        return {}

    def to_plain(self, name: str, read: Callable[[str], Tensor]) -> Tensor:
        """The parameter as a model without transforms has it. `read` gives the stored ones."""
        return read(name)

    def from_plain(self, name: str, plain: Tensor) -> Tensor:
        """The reverse, of a parameter that is stored in another shape than it is declared with."""
        return plain


def _itself(x: Tensor) -> Tensor:
    return x


class Declared(NamedTuple):
    layer: Layer
    key: str
    """The parameter's name in its layer."""

    @property
    def spec(self) -> ParameterSpec:
        return self.layer.specs[self.key]

    @property
    def parameter(self) -> nn.Parameter:
        return self.layer.get_parameter(self.key)

    def change(self, **fields: Any) -> None:
        self.layer.specs[self.key] = replace(self.spec, **fields)


def declared(model: nn.Module) -> dict[str, Declared]:
    """Every parameter by its full name. Refuses a tensor that nothing has declared."""
    found = {}
    for path, module in model.named_modules():
        prefix, kind = f"{path}." * bool(path), type(module).__name__
        for key, _ in module.named_buffers(recurse=False):
            if key not in getattr(module, "buffer_starts", {}):
                raise UserError(
                    f"{prefix}{key} is a buffer, which nothing would initialize or save. Compute "
                    f"it in the forward of {kind}, or make it with Layer.declare_buffer."
                )
        for key, _ in module.named_parameters(recurse=False):
            if not (isinstance(module, Layer) and key in module.specs):
                raise UserError(
                    f"The parameter {prefix}{key} of {kind} has no declared role. Make it with "
                    "Layer.declare, or use a layer from maester.plugins."
                )
            found[prefix + key] = Declared(module, key)
    return found


def parameter_specs(model: nn.Module) -> dict[str, ParameterSpec]:
    return {x: replace(y.spec, hf_name=hf_name(model, x)) for x, y in declared(model).items()}


def buffer_specs(model: nn.Module) -> dict[str, ParameterSpec]:
    found = {}
    for name, buffer in model.named_buffers():
        path, _, key = name.rpartition(".")
        start = vars(model.get_submodule(path))["buffer_starts"][key]
        found[name] = ParameterSpec(
            (*buffer.shape,), "bias", mean=start, hf_name=hf_name(model, name)
        )
    return found


def hf_name(model: nn.Module, name: str) -> str:
    """Of a parameter or a module."""
    parts, module = [], model
    for part in name.split("."):
        parts.append(getattr(module, "hf_names", {}).get(part, part))
        module = getattr(module, part)
    return ".".join(filter(None, parts))


def modules_of(model: nn.Module, kind: type[M]) -> list[M]:
    return [each for each in model.modules() if isinstance(each, kind)]


def _nearest_layers(module: nn.Module) -> Iterator[Layer]:
    for child in module.children():
        yield from [child] if isinstance(child, Layer) else _nearest_layers(child)


def chunk(size: int, count: int, index: int) -> slice:
    """One of `count` pieces as `torch.chunk` cuts them: the last may be short, or empty."""
    step = -(-size // count)
    return slice(min(size, step * index), min(size, step * (index + 1)))
