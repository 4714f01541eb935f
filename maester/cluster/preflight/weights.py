"""Random weights with which every parameter has a gradient, and rounding has little effect."""

import torch

from maester.distributed.world import World
from maester.models.backend.decoder import BackendDecoder
from maester.models.decoder import Decoder
from maester.models.layers.base import declared, modules_of
from maester.models.layers.moe import Router
from maester.models.layers.parameters import INIT_STD
from maester.resolve.start import Start
from maester.training.loading import load_starting_weights


@torch.no_grad()
def draw_weights(model: Decoder, world: World, seed: int) -> None:
    """Fills a model that is not parallel. All ranks must call this together, and get the same."""
    load_starting_weights(Start(), model, world, seed)
    generator = torch.Generator().manual_seed(seed)
    for each in declared(model).values():
        if not each.spec.std:  # Next to LoRA's zeros, the other matrix would have no gradient.
            noise = INIT_STD * torch.randn(each.spec.shape, generator=generator)
            each.parameter.add_(noise.to(each.parameter))
    if isinstance(model, BackendDecoder):  # Its norms and routers are not known.
        return
    _damp_post_norms(model)
    _decide_routing(model, generator)


def _damp_post_norms(model: Decoder) -> None:
    """Scales the norms after the sublayers, so that together they add as much as the embedding.

    Fresh norms would drown the embedding out in the residual stream, and each block would then
    magnify rounding.
    """
    embedded, _ = model.embed(torch.arange(8, device=model.tok_embeddings.value().device), None)
    factor = embedded.std() / (2 * len(model.blocks)) ** 0.5
    for block in model.blocks:
        for norm in (block.post_attention_norm, block.post_ffn_norm):
            for gain in declared(norm).values():
                gain.parameter.add_(gain.spec.offset).mul_(factor).sub_(gain.spec.offset)


def _decide_routing(model: Decoder, generator: torch.Generator) -> None:
    """Points each token's embedding at the routers' rows for some random experts of one group.

    Fresh routers make close choices, and rounding sends about one token in a hundred elsewhere.
    That changes gradients by 10% or more, which would hide a fault or be taken for one.
    """
    routers = modules_of(model, Router)
    if not routers:
        return
    sizes = model.architecture
    table = model.tok_embeddings.value()
    rows = INIT_STD * torch.randn(sizes.n_experts, sizes.dim, generator=generator)
    group_size = sizes.n_experts // sizes.n_expert_groups
    groups = torch.randint(sizes.n_expert_groups, (len(table), 1), generator=generator)
    members = torch.rand(len(table), group_size, generator=generator).topk(sizes.n_active_experts)
    table.add_(rows[groups * group_size + members.indices].sum(1).to(table), alpha=1.5)
    by_group = rows.unflatten(0, (-1, group_size))
    for number, router in enumerate(routers):  # Each block sends a token to other experts.
        router.gate.weight.copy_(by_group.roll(number, 1).flatten(0, 1))
