"""What a model's parameters are for, and what its loss is, as seen in passes of a tiny copy."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maester.errors import UserError
from maester.models.backend.interfaces import AttentionCall, record_attention
from maester.models.backend.modules import Module, logits_of
from maester.models.backend.tiny import EXPERT_COUNTS, VOCABULARY, value_of
from maester.models.family import Table

_BATCH, _LENGTH = 3, 19
_MATMULS = ("MmBackward", "BmmBackward", "AddmmBackward", "BaddbmmBackward")
_REARRANGING = re.compile(
    "(T|Transpose|Permute|View|UnsafeView|Reshape(Alias)?|Select|Slice|Index|Split(WithSizes)?|"
    "Unbind|Expand|Squeeze|Unsqueeze|Clone|ToCopy|Alias)Backward"
)


class Logits(NamedTuple):
    """The model's logits are `softcap * tanh(scale * x / softcap)` of the lm_head's result x."""

    scale: float
    softcap: float
    """This is 0 if there is no cap."""


@dataclass(frozen=True)
class Anatomy:
    """Describes a model by the names that its modules and parameters have in transformers."""

    blocks: list[str]
    is_training: bool
    """This is false for a model that has noise in its training mode, and so runs in the other."""
    logits: Logits
    projections: frozenset[str]
    """These linear layers of the blocks are only ever called, and on all tokens."""
    matrices: frozenset[str]
    """These parameters are an operand of a matmul, as a whole or one expert at a time."""
    idle: frozenset[str]
    """These parameters got no gradient."""
    attention: Mapping[str, AttentionCall]
    """These modules call transformers' attention interface."""
    constants: Mapping[str, tuple[float, float]]
    """This has the mean and the standard deviation with which each tensor was built."""

    def in_tiny_copy(self, name: str) -> str:
        """Returns a tensor's name in the tiny copy, whose lists of experts are shorter."""
        if name not in self.constants:
            name = re.sub(r"\.\d+(\.\D*)$", r".0\1", name)
        if name not in self.constants:
            raise UserError(f"it cannot be checked, as its tiny copy has nothing like {name}.")
        return name


def sample_ids(*shape: int) -> Tensor:
    """Draws tokens that no tiny config takes for special ones."""
    return torch.randint(16, VOCABULARY - 16, shape, generator=torch.Generator().manual_seed(0))


def differs(found: Tensor, expected: Tensor, tolerance: float = 1e-4) -> bool:
    if found.shape != expected.shape:
        return True
    return not (found - expected).norm() <= tolerance * expected.norm()


def examine(
    module: Module, constants: Mapping[str, tuple[float, float]], tiny: Table, whole: Table
) -> Anatomy:
    """Examines a tiny copy with random weights.

    `tiny` and `whole` are the configs of the copy and of the model, with all their keys.

    Raises:
        UserError: The model is no causal language model with the usual loss.
    """
    ids = sample_ids(_BATCH, _LENGTH)
    _require_tables(module)
    is_training = _settle_mode(module, ids)
    _require_causal(module, ids)
    _require_cross_entropy(module, ids)
    blocks = _blocks(module, ids)
    called, matrices = _matmul_operands(module, ids)
    experts = value_of(tiny, EXPERT_COUNTS)
    projections = {
        name
        for name, layer in called.items()
        if name.startswith(tuple(f"{block}." for block in blocks))
        and min(layer.weight.shape) > 1
        and not (experts and len(layer.weight) == experts and re.search("gate$|router", name))
    }
    module.zero_grad()
    logits_of(module, ids).square().mean().backward()
    return Anatomy(
        blocks=blocks,
        is_training=is_training,
        logits=_logits_after_the_head(module, ids, tiny, whole),
        projections=frozenset(projections),
        matrices=frozenset(matrices),
        idle=frozenset(
            name for name, x in module.named_parameters() if x.requires_grad and x.grad is None
        ),
        attention=record_attention(module, ids),
        constants=constants,
    )


def _require_tables(module: Module) -> None:
    if not isinstance(module.get_input_embeddings(), nn.Embedding):
        raise UserError("its tokens have no plain embedding.")
    if type(module.get_output_embeddings()) is not nn.Linear:
        raise UserError("its lm_head is no plain linear layer, which the chunked loss needs.")


@torch.no_grad()
def _settle_mode(module: Module, ids: Tensor) -> bool:
    """Leaves the module in a mode in which a pass is a function of the weights, and returns it."""
    for is_training in (True, False):
        module.train(is_training)
        before = {name: each.clone() for name, each in module.state_dict().items()}
        first, second = logits_of(module, ids), logits_of(module, ids)
        after = module.state_dict()
        if torch.equal(first, second) and all(x.equal(after[name]) for name, x in before.items()):
            return is_training
        module.load_state_dict(before)
    raise UserError("two passes over the same tokens give other logits, or change its weights.")


@torch.no_grad()
def _require_causal(module: Module, ids: Tensor) -> None:
    half = _LENGTH // 2
    logits = logits_of(module, ids)
    others = ids.clone()
    others[0, half:] += 1
    if differs(logits_of(module, others)[0, :half], logits[0, :half], 1e-5):
        advice = ' Its config.json needs "is_decoder": true.' * hasattr(module.config, "is_decoder")
        raise UserError(f"its tokens see later ones, so it is no causal language model.{advice}")
    if differs(logits_of(module, ids[:1, :half])[0], logits[0, :half]):
        raise UserError("a token's logits depend on the length or the other rows of its batch.")


@torch.no_grad()
def _require_cross_entropy(module: Module, ids: Tensor) -> None:
    output = module(input_ids=ids, labels=ids, use_cache=False)
    logits = output.logits.mT
    # Some older models leave it to the caller to shift the labels.
    usual = F.cross_entropy(logits[..., :-1], ids[:, 1:]), F.cross_entropy(logits, ids)
    if output.loss is not None and all(differs(output.loss, each, 1e-6) for each in usual):
        raise UserError(
            "its loss is not the cross-entropy of its logits. If its config.json has a weight for "
            "another term, set that to 0 in model.options."
        )


def _blocks(module: Module, ids: Tensor) -> list[str]:
    """Returns the layers of the model's outermost lists that a pass calls with hidden states."""
    from transformers.modeling_layers import GradientCheckpointingLayer

    lists = dict(_outermost_lists(module))
    called: set[nn.Module] = set()

    def note(layer: nn.Module, args: tuple[Any, ...], kwargs: Table) -> None:
        if isinstance(args[0] if args else kwargs.get("hidden_states"), Tensor):
            called.add(layer)

    with ExitStack() as hooks, torch.no_grad():
        for layer in (layer for layers in lists.values() for layer in layers):
            hooks.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        logits_of(module, ids)
    by_list = [
        {f"{name}.{n}": x for n, x in enumerate(layers) if x in called and list(x.children())}
        for name, layers in lists.items()
    ]
    marked = [
        name
        for layers in by_list
        for name, layer in layers.items()
        if isinstance(layer, GradientCheckpointingLayer)
        or type(layer).__name__ in (module._no_split_modules or ())
    ]
    if blocks := marked or list(max(by_list, key=len, default={})):
        return blocks
    raise UserError("it has no list of blocks, by which its weights could be sharded.")


def _outermost_lists(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.ModuleList]]:
    for name, child in module.named_children():
        if isinstance(child, nn.ModuleList):
            yield prefix + name, child
        else:
            yield from _outermost_lists(child, f"{prefix}{name}.")


def is_linear(layer: nn.Module) -> bool:
    """Says whether a module only multiplies by its weight, and adds any bias."""
    return type(layer) is nn.Linear or is_transposed_linear(layer)


def is_transposed_linear(layer: nn.Module) -> bool:
    """GPT-2's linear layers have weights of (inputs, outputs)."""
    from transformers.pytorch_utils import Conv1D

    return type(layer) is Conv1D


def _matmul_operands(module: Module, ids: Tensor) -> tuple[dict[str, Any], set[str]]:
    """Returns the linear layers that an adapter could wrap, and the parameters that are matrices.

    In this pass a call of a linear layer gives its weight no gradient. So a weight that is in the
    graph all the same is also read from outside, which would pass an adapter by.
    """
    linears = {name: layer for name, layer in module.named_modules() if is_linear(layer)}
    is_on_all_tokens: dict[str, bool] = {}

    def detached(name: str, x: Tensor) -> Tensor:
        layer: Any = linears[name]
        fits = x.shape[:-1] in ((_BATCH, _LENGTH), (_BATCH * _LENGTH,)) and torch.is_grad_enabled()
        is_on_all_tokens[name] = is_on_all_tokens.get(name, True) and fits
        weight = layer.weight.T if is_transposed_linear(layer) else layer.weight
        return F.linear(x, weight.detach(), layer.bias)

    with ExitStack() as patches:
        for name, layer in linears.items():
            patches.enter_context(patch.object(layer, "forward", partial(detached, name)))
        nodes = _graph_of(logits_of(module, ids))
    in_graph = {id(node.variable) for node in nodes if hasattr(node, "variable")}
    operands = {
        id(_parameter_behind(operand))
        for node in nodes
        if node.name().startswith(_MATMULS)
        for operand, _ in node.next_functions[-2:]
    }
    operands |= {id(layer.weight) for layer in linears.values()}
    called = {
        name: layer
        for name, layer in linears.items()
        if is_on_all_tokens.get(name) and id(layer.weight) not in in_graph
    }
    return called, {name for name, x in module.named_parameters() if id(x) in operands}


def _graph_of(result: Tensor) -> set[Any]:
    """Returns all nodes of the autograd graph that has led to the result."""
    nodes: set[Any] = set()
    waiting: list[Any] = [result.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return nodes


def _parameter_behind(node: Any) -> Tensor | None:
    """Returns the parameter of which a node's result is a view or a copy, if there is one."""
    while node is not None and _REARRANGING.match(node.name()):
        node = node.next_functions[0][0]
    return getattr(node, "variable", None)


@torch.no_grad()
def _logits_after_the_head(module: Module, ids: Tensor, tiny: Table, whole: Table) -> Logits:
    """Puts known values in place of the lm_head's result, and sees what becomes of them.

    A factor or a cap must be a number of the config that the tiny copy shares with the model.
    Any other might follow from a size that has shrunk.
    """
    head = module.get_output_embeddings()
    shape = (*ids.shape, head.out_features)
    sizes = torch.logspace(-2, 4, math.prod(shape)).view(shape)
    given = sizes * (-1) ** torch.arange(head.out_features)
    with patch.object(head, "forward", lambda hidden: given.clone()):
        found = logits_of(module, ids)
    numbers = {x for key, x in tiny.items() if type(x) in (int, float) and x == whole.get(key)}
    positive = sorted(float(x) for x in numbers if 0 < x < math.inf)
    if found.shape == given.shape:
        for softcap in (0.0, *positive):
            for scale in (1.0, *positive, *(1 / x for x in positive)):
                expected = given * scale
                expected = softcap * (expected / softcap).tanh() if softcap else expected
                if torch.allclose(found, expected, rtol=1e-5, atol=0):
                    return Logits(scale, softcap)
    raise UserError(
        "its logits are not its lm_head's result, scaled or capped, which the chunked loss needs."
    )
