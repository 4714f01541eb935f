"""A mixture of experts in place of the feed-forward layer. No token is ever dropped."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maester.config.architecture import Architecture
from maester.errors import UserError
from maester.kernels.fused_matmul import joined_grouped_matmul
from maester.kernels.gate import swiglu
from maester.kernels.grouped import permute
from maester.kernels.matmul import linear_into_float32
from maester.models.layers.base import Declared, Layer, declared, modules_of
from maester.models.layers.feed_forward import FeedForward, gated_footprint
from maester.models.layers.footprint import Footprint, Workload, combined
from maester.models.layers.linear import GroupedLinear, Linear, residual_std


class Routing(NamedTuple):
    """Records a router's decision. It is the block's side output, for load balancing."""

    probabilities: Tensor
    """These are (batch, length, experts), in float32."""
    chosen: Tensor
    """These are the indices of each token's experts, (batch, length, active experts)."""


class Gate(Linear):
    """Computes the router's logits in float32, whatever the working precision."""

    is_plain = False

    def use_plain_kernel(self) -> None:
        self.is_plain = True

    def multiply(self, x: Tensor) -> Tensor:
        return linear_into_float32(x, self.value(), self.is_plain)


class Router(Layer):
    """Chooses each token's top experts, and weights them by the softmax of their logits."""

    bias: Tensor
    """This sways which experts are chosen, but not their weights. `LoadBalancing` moves it."""
    always_has_bias = False

    def __init__(self, model: Architecture):
        super().__init__()
        self.active = model.n_active_experts
        self.normalizes = model.norm_topk_prob
        self.gate = Gate(model.dim, model.n_experts, role="matrix", has_fixed_outputs=True)
        self.has_bias = self.always_has_bias or model.router_bias_rate > 0
        if self.has_bias:
            self.declare_buffer("bias", (model.n_experts,), 0.0)

    def forward(self, x: Tensor) -> tuple[Tensor, Routing]:
        """Returns the chosen experts' weights, (batch, length, active experts), and the routing."""
        logits = self.gate(x)
        scores = logits + self.bias if self.has_bias else logits
        routing = Routing(logits.softmax(-1), scores.detach().topk(self.active).indices)
        if self.normalizes:
            return logits.gather(-1, routing.chosen).softmax(-1), routing
        return routing.probabilities.gather(-1, routing.chosen), routing


class GroupRouter(Router):
    """Routes as DeepSeek-V3 does, by the sigmoid of each logit.

    Experts are chosen only from the groups whose two best scores have the highest sums.
    """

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
            group_scores = scores.topk(2).values.sum(-1)
            best_groups = group_scores.topk(self.active_groups).indices
            group_mask = torch.full_like(group_scores, -torch.inf).scatter(-1, best_groups, 0)
            scores = scores + group_mask[..., None]
        chosen = scores.flatten(-2).topk(self.active).indices
        weights = affinities.gather(-1, chosen)
        weights = _normalized(weights) if self.normalizes else weights
        return weights * self.factor, Routing(_normalized(affinities), chosen)


def _normalized(x: Tensor) -> Tensor:
    return x / (x.sum(-1, keepdim=True) + 1e-20)


class Experts(Layer):
    """Holds the gated MLPs of all of a layer's routed experts, as three stacks of matrices."""

    def __init__(self, model: Architecture):
        super().__init__()
        share = model.n_active_experts / model.n_experts
        stack = partial(GroupedLinear, model.n_experts, active_share=share)
        self.gate_proj = stack(model.dim, model.ffn_dim, "colwise")
        self.up_proj = stack(model.dim, model.ffn_dim, "colwise")
        self.down_proj = stack(model.ffn_dim, model.dim, "rowwise", std=residual_std(model))
        self.gated: Callable[[Tensor, Tensor], Tensor] = swiglu
        self.joins_gate_and_up = False

    def use_joined_matmul(self) -> None:
        """Multiplies by the stacks of the gate and of `up_proj` at once."""
        self.joins_gate_and_up = True

    def forward(self, function: Callable[..., Any], *inputs: Any) -> Any:
        """Only calls that function: the experts run in `compute`.

        FSDP2 gathers a module's weights when the module is called. `parallel/fsdp.py` therefore
        runs the whole block within this call, outside of compiled code.
        """
        return function(*inputs)

    def compute(self, x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        """Runs each row of x, (rows, dim) and sorted by expert, through its expert.

        `counts` says how many rows each expert has. The router's `weights`, (rows, 1), apply before
        the last matmul, so that backward does not need that matmul's results.
        """
        if self.joins_gate_and_up and torch.is_grad_enabled():  # Only the backward pass gains.
            stacks = [self.gate_proj.value(), self.up_proj.value()]
            both = joined_grouped_matmul(x, stacks, counts)
            gate, up = self.add_biases(both, counts, "gate", "up").chunk(2, dim=1)
        else:
            gate = self.add_biases(self.gate_proj(x, counts), counts, "gate")
            up = self.add_biases(self.up_proj(x, counts), counts, "up")
        return self.down_proj((self.gated(gate, up) * weights).to(x.dtype), counts)

    def add_biases(self, x: Tensor, counts: Tensor, *names: str) -> Tensor:
        """Adds any biases to x, which has the results of the named projections side by side."""
        return x


def parameters_of_experts(model: Layer) -> set[Declared]:
    """Returns the parameters that expert parallelism splits between the experts' ranks."""
    return {each for experts in modules_of(model, Experts) for each in declared(experts).values()}


def sorted_by_expert(chosen: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the order that sorts the tokens' choices, its inverse, and each expert's count."""
    chosen = chosen.flatten()
    # The keys are made short, as a GPU's radix sort launches a kernel for each of their bytes.
    order = chosen.short().argsort(stable=True)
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


def chance_of_a_rank(experts: int, active: int, ranks: int) -> float:
    """Returns how likely a given expert rank is to hold any of a token's experts, by even load."""
    elsewhere = experts - experts // ranks
    return 1 - math.comb(elsewhere, active) / math.comb(experts, active)


class MoE(Layer):
    """Sends each token to its active experts and sums their results, with any shared expert's."""

    hf_names: Mapping[str, str] = {"router": "", "experts": "experts.{}"}

    def __init__(self, model: Architecture, router: type[Router] = Router):
        super().__init__()
        if not model.n_experts:
            raise UserError(f"{model.model_name} needs model.n_experts.")
        self.dim = model.dim
        self.n_experts = model.n_experts
        self.router = router(model)
        self.experts = Experts(model)
        shared = model.changed(ffn_dim=model.ffn_dim * model.n_shared_experts)
        self.shared_experts = FeedForward(shared) if model.n_shared_experts else None
        self._dispatcher: Dispatcher = dispatch_locally

    def use_dispatcher(self, dispatcher: Dispatcher) -> None:
        """Expert parallelism gives one that takes the tokens to other ranks."""
        self._dispatcher = dispatcher

    def forward(self, x: Tensor) -> tuple[Tensor, Routing]:
        """Takes x, (batch, length, dim), and returns a result of that shape and the routing."""
        weights, routing = self.router(x)
        result = self.routed(x, weights, routing)
        if self.shared_experts is not None:
            result = result + self.shared_experts(x)
        return result, routing

    def routed(self, x: Tensor, weights: Tensor, routing: Routing) -> Tensor:
        """Returns the weighted sum of the routed experts' results, (batch, length, dim)."""
        tokens, weights, chosen = (each.flatten(0, 1) for each in (x, weights, routing.chosen))
        return self._dispatcher(self, tokens, weights, chosen).view(x.shape)

    def footprint(self, work: Workload) -> Footprint:
        experts, active = self.experts, self.router.active
        expert_ranks = work.ranks["expert"]
        dispatched = active * self.dim
        summed = self.dim / work.tensor if work.tensor > 1 else 0.0
        # Selective checkpointing keeps the rows that other ranks have dispatched. Uncompiled, it
        # also keeps what backward does not need: the experts' results, and their combined sum.
        kept = dispatched if expert_ranks > 1 else 0
        if not work.is_compiled:
            kept += dispatched + (self.dim if expert_ranks > 1 else 0)
        chance = chance_of_a_rank(self.n_experts, active, int(expert_ranks))
        own = Footprint(
            saved=work.itemsize * self.dim + 8 * self.n_experts,  # The router's input and output.
            saved_selectively=(kept + summed) * work.matmul_itemsize,
            sent={"expert": 2 * self.dim * (expert_ranks - 1) * chance * work.itemsize},
        )
        routed = gated_footprint(
            work, experts.gate_proj, experts.up_proj, experts.down_proj, copies=active
        )
        shared = [self.shared_experts.footprint(work)] if self.shared_experts else []
        return combined([own, routed, *shared])
