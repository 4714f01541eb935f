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
    """These are transformers' names for its submodules, where they differ. "" omits a level."""

    def __init__(self) -> None:
        super().__init__()
        self.specs: dict[str, ParameterSpec] = {}
        self.transforms: dict[str, list[Callable[[Tensor], Tensor]]] = {}
        self.buffer_starts: dict[str, float | Tensor] = {}
        self._sum_over_ranks: Callable[[Tensor], Tensor] = _identity

    def declare(
        self, name: str, shape: tuple[int, ...], role: Role, split: Split = "replicate", **more: Any
    ) -> None:
        """Adds a parameter. `more` are further fields of its `ParameterSpec`.

        Without `mean` and `std`, a gain starts at 1, a bias at 0, and a matrix as noise.
        """
        what = f"The parameter {name} of {type(self).__name__}"
        for kind, value, known in (("role", role, Role), ("split", split, Split)):
            if value not in get_args(known):
                choices = ", ".join(get_args(known))
                raise UserError(f"{what} has the {kind} {value!r}. Use one of {choices}.")
        if len(shape) != DIMENSIONS[role]:
            raise UserError(f"{what} has the shape {shape}, but a {role} is {DIMENSIONS[role]}-D.")
        start: dict[str, Any] = {
            "mean": 1.0 if role == "gain" else 0.0,
            "std": INIT_STD if len(shape) > 1 else 0.0,
        }
        self.specs[name] = ParameterSpec(tuple(shape), role, split, **start | more)
        self.transforms[name] = []
        self.register_parameter(name, nn.Parameter(torch.empty(shape)))

    def declare_buffer(self, name: str, shape: tuple[int, ...], start: float | Tensor) -> None:
        """Adds a tensor that has no gradient, and begins as `start`.

        Every rank has all of it, in float32. It is saved, imported and exported with the weights.
        """
        self.buffer_starts[name] = start
        self.register_buffer(name, torch.empty(shape))

    def value(self, name: str = "weight") -> Tensor:
        """Returns this rank's part of a parameter, in the working precision."""
        value: Tensor = getattr(self, name)
        for transform in self.transforms[name]:
            value = transform(value)
        return value

    def flops(self, keys: float) -> float:
        """Counts a token's forward FLOPs when it sees that many `keys`.

        Matmuls with weights and the work of submodules are counted elsewhere.
        """
        return 0

    def footprint(self, work: Workload) -> Footprint:
        """Estimates the activation memory of this layer and its submodules, for planning.

        By default, each matrix is taken to save its input and its output.
        """
        parts = [each.footprint(work) for each in _nearest_layers(self)]
        for spec in self.specs.values():
            if len(spec.shape) == 1:
                continue
            shape = spec.shape_on_rank(work.tensor)
            outputs, inputs = shape[-2] * work.matmul_itemsize, shape[-1] * work.matmul_itemsize
            own = Footprint(
                saved=inputs + outputs,
                saved_selectively=outputs / 2,
                temporary=2 * (inputs + outputs),
            )
            parts.append(own)
        return combined(parts)

    def tensor_parallel_problem(self, ranks: int) -> str | None:
        """Returns why that many ranks cannot split the layer, or None if they can.

        In the error, the reason follows the words "tensor_parallel_degree (N)".
        """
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
        """Tells the layer which part of its split parameters `value` will give."""

    def logit_powers(self) -> dict[str, list[float]]:
        """Tells QK-clip how to scale attention logits, as powers by the name of a `Linear`.

        If each row of a head in those `Linear`s is multiplied by its power of a factor, the head's
        attention logits are multiplied by the factor.
        """
        return {}

    def to_plain(self, name: str, read: Callable[[str], Tensor]) -> Tensor:
        """Returns a parameter as an export has it, with LoRA merged and NF4 dequantized.

        `read` returns the layer's stored parameters by name.
        """
        return read(name)

    def from_plain(self, name: str, plain: Tensor) -> Tensor:
        """Converts a plain weight for a parameter that is stored in another shape, as in NF4."""
        return plain


def _identity(x: Tensor) -> Tensor:
    return x


class Declared(NamedTuple):
    """Refers to one declared parameter of a layer."""

    layer: Layer
    key: str
    """This is the parameter's name in its layer."""

    @property
    def spec(self) -> ParameterSpec:
        return self.layer.specs[self.key]

    @property
    def parameter(self) -> nn.Parameter:
        return self.layer.get_parameter(self.key)

    def change(self, **fields: Any) -> None:
        """Replaces those fields of the parameter's spec."""
        self.layer.specs[self.key] = replace(self.spec, **fields)


def declared(model: nn.Module) -> dict[str, Declared]:
    """Returns every parameter by its full name. Refuses a tensor that nothing has declared."""
    found = {}
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        kind = type(module).__name__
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
    """Returns each parameter's spec by its full name, with its `hf_name` filled in."""
    return {
        name: replace(each.spec, hf_name=hf_name(model, name))
        for name, each in declared(model).items()
    }


def buffer_specs(model: nn.Module) -> dict[str, ParameterSpec]:
    """Describes each buffer as a bias, so that it is imported and exported like one."""
    return {
        name: ParameterSpec(tuple(buffer.shape), "bias", hf_name=hf_name(model, name))
        for name, buffer in model.named_buffers()
    }


def reset_buffers(model: nn.Module) -> None:
    """Gives each buffer its initial value."""
    for layer in modules_of(model, Layer):
        for name, start in layer.buffer_starts.items():
            layer.get_buffer(name).copy_(torch.as_tensor(start, device="cpu"))


def hf_name(model: nn.Module, name: str) -> str:
    """Translates the full name of a parameter or a module into transformers' name."""
    parts = []
    module = model
    for part in name.split("."):
        parts.append(getattr(module, "hf_names", {}).get(part, part))
        module = getattr(module, part)
    return ".".join(filter(None, parts))


def modules_of(model: nn.Module, kind: type[M]) -> list[M]:
    return [each for each in model.modules() if isinstance(each, kind)]


def _nearest_layers(module: nn.Module) -> Iterator[Layer]:
    """Yields the outermost `Layer`s below a module, looking through plain containers."""
    for child in module.children():
        if isinstance(child, Layer):
            yield child
        else:
            yield from _nearest_layers(child)


def chunk(size: int, count: int, index: int) -> slice:
    """Returns one of `count` pieces as `torch.chunk` cuts them. The last may be short or empty."""
    step = -(-size // count)
    return slice(min(size, step * index), min(size, step * (index + 1)))
