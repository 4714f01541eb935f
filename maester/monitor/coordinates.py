"""The coordinate check: mean sizes of activations, which muP keeps the same at any width."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from maester.config.settings import INPUT_FEATURES
from maester.distributed.collectives import reduce_over_world
from maester.kernels.matmul import matmul
from maester.monitor.sinks import Metrics
from maester.parallel.fsdp import free_gathered_weights
from maester.parallel.model import ParallelModel
from maester.parallel.tensor import gather_lm_head

_KINDS = ("embedding", "attention", "feed_forward", "residual", "logits")


@torch.no_grad()
def coordinate_sizes(
    parallel: ParallelModel, microbatches: Iterable[Mapping[str, Tensor]]
) -> Metrics:
    """Returns the mean absolute value of each kind of activation, over all ranks.

    It takes a forward pass of its own without the compiler, which would not see the hooks.
    """
    model = parallel.decoder
    sums = torch.zeros(len(_KINDS), 2, device=parallel.mesh.device)  # A total and a count each.

    def note(kind: str, value: Any) -> None:
        activation = value[0] if isinstance(value, tuple) else value
        sums[_KINDS.index(kind), 0] += activation.abs().sum(dtype=torch.float32)
        sums[_KINDS.index(kind), 1] += activation.numel()

    def lm_head(hidden: Tensor, weight: Tensor) -> Tensor:
        vocab = model.architecture.vocab_size
        weight = gather_lm_head(weight.to(hidden.dtype), vocab, parallel.mesh.tensor)
        for chunk in hidden.flatten(0, -2).split(512):
            note("logits", matmul(chunk, weight.T))
        return hidden

    def note_input(kind: str, module: Any, inputs: Any) -> None:
        note(kind, inputs)

    def note_output(kind: str, module: Any, inputs: Any, output: Any) -> None:
        note(kind, output)

    with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
        for kind, module in {"embedding": model.all_blocks[0], "residual": model.norm}.items():
            hooks.enter_context(module.register_forward_pre_hook(partial(note_input, kind)))
        for block in model.blocks:
            for kind, layer in zip(("attention", "feed_forward"), block.sublayers, strict=False):
                hooks.enter_context(layer.register_forward_hook(partial(note_output, kind)))
        for microbatch in microbatches:
            parallel.links.forward(
                microbatch["input_ids"],
                microbatch["position_ids"],
                lm_head,
                features=microbatch.get(INPUT_FEATURES),
            )
    free_gathered_weights(model)
    reduce_over_world(sums)
    return {
        f"coord/{kind}": total / count
        for kind, (total, count) in zip(_KINDS, sums.tolist(), strict=True)
    }
