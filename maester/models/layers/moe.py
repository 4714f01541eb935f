"""A mixture of experts in place of the feed-forward layer. No token is ever dropped."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maester.config.architecture import Architecture
from maester.errors import UserError
from maester.kernels.grouped import permute
from maester.models.layers.base import Layer
from maester.models.layers.feed_forward import FeedForward, gated_footprint, swiglu
from maester.models.layers.footprint import Footprint, Workload, combined
from maester.models.layers.linear import GroupedLinear, Linear, residual_std


class Routing(NamedTuple):
    probabilities: Tensor
    """(batch, length, experts), in float32."""
    chosen: Tensor
    """(batch, length, active experts)."""


class Gate(Linear):
    def multiply(self, x: Tensor) -> Tensor:
        return x.float() @ self.value().float().T


class Router(Layer):
    """By the softmax of its logits."""

    bias: Tensor
    """Sways which experts are chosen, and not their weights. `LoadBalancing` moves it."""
    always_has_bias = False

    def __init__(self, model: Architecture):
        super().__init__()
        self.active, self.normalizes = model.n_active_experts, model.norm_topk_prob
        self.gate = Gate(model.dim, model.n_experts, role="matrix", has_fixed_outputs=True)
        self.has_bias = self.always_has_bias or model.router_bias_rate > 0
        if self.has_bias:
            self.declare_buffer("bias", (model.n_experts,), 0.0)

    def forward(self, x: Tensor) -> tuple[Tensor, Routing]:
        """The weights of the chosen experts, and the choice."""
        logits = self.gate(x)
        scores = logits + self.bias if self.has_bias else logits
        routing = Routing(logits.softmax(-1), scores.detach().topk(self.active).indices)
        if self.normalizes:
            return logits.gather(-1, routing.chosen).softmax(-1), routing
        return routing.probabilities.gather(-1, routing.chosen), routing


class GroupRouter(Router):
    """DeepSeek-V3's: by each logit's sigmoid, within the groups whose best two are best."""

    hf_names: Mapping[str, str] = {"bias": "gate.e_score_correction_bias"}
    always_has_bias = True

    def __init__(self, model: Architecture):
        super().__init__(model)
        self.groups, self.active_groups = model.n_expert_groups, model.n_active_groups
        self.factor = model.routed_scaling_factor

    def forward(self, x: Tensor) -> tuple[Tensor, Routing]:
        affinities = self.gate(x).sigmoid()
        scores = (affinities.detach() + self.bias).unflatten(-1, (self.groups, -1))
        if self.active_groups < self.groups:
            merits = scores.topk(2).values.sum(-1)
            best = merits.topk(self.active_groups).indices
            scores = scores + torch.full_like(merits, -torch.inf).scatter(-1, best, 0)[..., None]
        chosen = scores.flatten(-2).topk(self.active).indices
        weights = affinities.gather(-1, chosen)
        weights = _shares(weights) if self.normalizes else weights
        return weights * self.factor, Routing(_shares(affinities), chosen)


def _shares(x: Tensor) -> Tensor:
    return x / (x.sum(-1, keepdim=True) + 1e-20)


class Experts(Layer):
    def __init__(self, model: Architecture):
        super().__init__()
        share = model.n_active_experts / model.n_experts
        stack = partial(GroupedLinear, model.n_experts, active_share=share)
        self.gate_proj = stack(model.dim, model.ffn_dim, "colwise")
        self.up_proj = stack(model.dim, model.ffn_dim, "colwise")
        self.down_proj = stack(model.ffn_dim, model.dim, "rowwise", std=residual_std(model))
        self.gated = swiglu

    def forward(self, function: Callable[..., Any], *inputs: Any) -> Any:
        """Run a function that needs the experts' weights. FSDP2 gathers them for this call."""
        return function(*inputs)

    def compute(self, x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        """x: (rows, dim), sorted by expert. weights: (rows, 1). counts: how many rows each has.

        The weights apply before the last matmul, so that backward does not need its results.
        """
        features = self.gated(self.gate_proj(x, counts), self.up_proj(x, counts))
        return self.down_proj((features * weights).to(x.dtype), counts)


def sorted_by_expert(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """The order that sorts the tokens' choices, its inverse, and how many each expert has."""
    chosen = chosen.flatten()
    order = chosen.short().argsort(stable=True)  # A radix sort launches once for each byte.
    inverse = torch.empty_like(order).scatter(
        0, order, torch.arange(len(order), device=order.device)
    )
    counts = chosen.new_zeros(experts).scatter_add(0, chosen, torch.ones_like(chosen))
    return order, inverse, counts


Dispatcher = Callable[["MoE", Tensor, Tensor, Tensor], Tensor]
"""Dispatches tokens to their experts, and combines the results.

It takes the layer, x (tokens, dim), and the routing's weights and choices (tokens, active experts).
It returns the weighted sum of each token's results, (tokens, dim).
"""


def dispatch_locally(moe: "MoE", x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
    """This is the `Dispatcher` of a rank that has all experts. See also `parallel/expert.py`."""
    order, inverse, counts = sorted_by_expert(chosen, moe.n_experts)
    copies = x[:, None].expand(*chosen.shape, -1)
    dispatched = permute(copies.flatten(0, 1), order, inverse)
    results = moe.experts.compute(
        dispatched, permute(weights.reshape(-1, 1), order, inverse), counts
    )
    return permute(results, inverse, order).view(copies.shape).sum(1)


class MoE(Layer):
    hf_names: Mapping[str, str] = {"router": "", "experts": "experts.{}"}

    def __init__(self, model: Architecture, router: type[Router] = Router):
        super().__init__()
        if not model.n_experts:
            raise UserError(f"{model.model_name} needs model.n_experts.")
        self.dim, self.n_experts = model.dim, model.n_experts
        self.router, self.experts = router(model), Experts(model)
        shared = model.changed(ffn_dim=model.ffn_dim * model.n_shared_experts)
        self.shared_experts = FeedForward(shared) if model.n_shared_experts else None
        self._dispatcher: Dispatcher = dispatch_locally

    def use_dispatcher(self, dispatcher: Dispatcher) -> None:
        """Expert parallelism gives one that takes the tokens to other ranks."""
        self._dispatcher = dispatcher

    def forward(self, x: Tensor) -> tuple[Tensor, Routing]:
        weights, routing = self.router(x)
        result = self.routed(x, weights, routing)
        return result if self.shared_experts is None else result + self.shared_experts(x), routing

    def routed(self, x: Tensor, weights: Tensor, routing: Routing) -> Tensor:
        tokens = [each.flatten(0, 1) for each in (x, weights, routing.chosen)]
        return self._dispatcher(self, *tokens).view(x.shape)

    def footprint(self, work: Workload) -> Footprint:
        experts, active, ranks = self.experts, self.router.active, work.ranks["expert"]
        rows, summed = active * self.dim, self.dim / work.tensor * (work.tensor > 1)
        # Selective checkpointing keeps the rows that have arrived. Uncompiled, it also keeps what
        # backward does not need: the experts' results, and their sum that has come back.
        kept = rows * (ranks > 1) + (rows + self.dim * (ranks > 1)) * (not work.is_compiled)
        own = Footprint(
            saved=4 * self.dim + 8 * self.n_experts,  # The router's input and output.
            saved_selectively=(kept + summed) * work.matmul_itemsize,
            sent={"expert": 2 * rows * (1 - 1 / ranks) * work.itemsize},
        )
        stacks = experts.gate_proj, experts.up_proj, experts.down_proj
        shared = [self.shared_experts.footprint(work)] if self.shared_experts else []
        return combined([own, gated_footprint(work, *stacks, visits=active), *shared])
