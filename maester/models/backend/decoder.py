"""A decoder whose forward pass is that of transformers' module."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from maester.config.architecture import Architecture
from maester.hardware.device import to_device
from maester.kernels.attention import InferenceMask
from maester.kernels.inference import Inference
from maester.kernels.tree_scan import Numbers
from maester.models.backend.adoption import Adoption
from maester.models.backend.anatomy import Anatomy
from maester.models.backend.holders import BackendBlock, Held, Holder, Precision, ReachedHead
from maester.models.backend.interfaces import OURS, making_masks, register
from maester.models.backend.modules import (
    Module,
    skeleton,
    use_implementations,
    without_hub_kernels,
)
from maester.models.backend.padding import padded_passes
from maester.models.decoder import Decoder, Segment
from maester.models.family import Family, Table
from maester.models.layers.embedding import LMHeadFunction

_BIAS_COLUMNS = 8
"""An lm_head's bias becomes a column of its weight, with zeros that keep the rows aligned."""


@dataclass(frozen=True)
class Form:
    """Says how the module is run. The defaults are the slowest form, which is its users' own."""

    attention: str = "eager"
    experts: str = "eager"
    """This and `attention` name a function of transformers' interfaces."""
    packs: bool = False
    """If true, documents that share a row do not see each other. Else each takes its own row."""
    caches: bool = False
    """If true, scoring shares prefixes and generation has a cache. Else sequences run whole."""


class BackendDecoder(Decoder):
    """Has the layers of every decoder, but those only hold weights for the module that it runs.

    `layers` has the blocks, and `rest` whatever else is neither the embedding nor the lm_head.
    """

    module: Module

    def __init__(
        self,
        model: Architecture,
        config: Table,
        anatomy: Anatomy,
        form: Form,
        masks_documents: bool,
    ):
        with torch.device("cpu"):
            module = copy.deepcopy(skeleton(config)).train(anatomy.is_training)
        register()
        without_hub_kernels(module)
        use_implementations(module, form.attention, form.experts)

        def block(_: Architecture, index: int) -> BackendBlock:
            layer = module.get_submodule(anatomy.blocks[index])
            return BackendBlock(layer, model.dim, self.dropout_seeds)

        no_norm: Any = nn.Identity
        super().__init__(model, Family({}, block, norm=no_norm), masks_documents)
        vars(self)["module"] = module  # As a submodule it would be a second way to the weights.
        self.config, self.anatomy, self.form = config, anatomy, form
        self.backend_blocks = [each for each in self.blocks if isinstance(each, BackendBlock)]
        self.rest = Holder()
        self.hf_names: dict[str, str] = {"layers": "", "rest": ""}
        vars(self.layers)["hf_names"] = {str(n): name for n, name in enumerate(anatomy.blocks)}
        self.precision = Precision()
        self.held: dict[str, Held] = {}
        """This has each tensor of the module's `state_dict`, by its name there."""
        self.cast_buffers: list[tuple[nn.Module, str]] = []
        """The module keeps these buffers itself, and has them in the working precision."""
        self._device = torch.device("cpu")
        self._tied_weight: Tensor | None = None
        Adoption(self, anatomy).run()

    @property
    def shares_prefixes(self) -> bool:
        return self.form.caches

    def own_names(self) -> dict[str, str]:
        """Maps each name of the module's `state_dict` to that of the parameter or buffer here."""
        paths = {layer: path for path, layer in self.named_modules()}
        return {name: f"{paths[each.layer]}.{each.key}" for name, each in self.held.items()}

    def use_precision(self, precision: torch.dtype) -> None:
        self.precision.dtype = precision
        for owner, name in self.cast_buffers:
            setattr(owner, name, owner.get_buffer(name).to(precision))

    def forward(
        self,
        ids: Tensor,
        position_ids: Tensor,
        lm_head: LMHeadFunction | None = None,
        dropout_seeds: Tensor | None = None,
        on_side_output: Callable[[Any], None] = lambda output: None,
        document_starts: NDArray[Any] | None = None,
        inference: Inference | None = None,
        segment: Segment | None = None,
        hidden: Tensor | None = None,
        features: Tensor | None = None,
    ) -> Tensor:
        """Returns the lm_head's input, (batch, length, dim), or what `lm_head` makes of it."""
        if ids.device != self._device:
            self._device = ids.device
            self.module.to(ids.device)
        self.dropout_seeds.per_token = dropout_seeds
        if inference and self.form.caches:
            x = self._run(ids, position_ids, partial(InferenceMask, inference))
        elif inference:
            tokens, lengths, wanted = inference.whole_sequences(ids[0])
            x = self._run_apart(tokens, lengths)[self._sent(wanted)][None]
        elif self.masks_documents and not self.form.packs:
            starts = position_ids.cpu().numpy() == 0 if document_starts is None else document_starts
            firsts = np.flatnonzero(starts | (np.arange(ids.size(1)) == 0))
            lengths = np.diff(firsts, append=ids.numel())
            x = self._run_apart(ids.flatten(), lengths, dropout_seeds).unflatten(0, ids.shape)
        else:
            dtype = self.precision.dtype
            make_mask = partial(self._mask, position_ids, dtype=dtype, starts=document_starts)
            x = self._run(ids, position_ids if self.masks_documents else None, make_mask)
        tied_weight, self._tied_weight = self._tied_weight, None
        x = x.to(self.precision.dtype)
        if (scale := self.anatomy.logits.scale) != 1:
            x = x * scale
        if lm_head and (bias := self.module.get_output_embeddings().bias) is not None:
            lm_head = partial(_with_bias, lm_head, bias * scale)
        return self.head(x, tied_weight, lm_head)

    def look_up(self, ids: Tensor) -> Tensor:
        """The module's embedding calls this."""
        rows, self._tied_weight = self.tok_embeddings(ids)
        return rows

    def _run(
        self, ids: Tensor, positions: Tensor | None, make_mask: Callable[[int], Any]
    ) -> Tensor:
        """Runs the module up to its lm_head. Without `positions`, each row is one sequence."""
        inputs = {} if positions is None else {"position_ids": positions}
        if self.form.attention == OURS:
            # Without this, transformers would wait for the device to look for packed documents.
            inputs["attention_mask"] = torch.ones_like(ids, dtype=torch.bool)
        try:
            with making_masks(cache(make_mask)):
                self.module(input_ids=ids, use_cache=False, **inputs)
        except ReachedHead as reached:
            return reached.args[0]
        raise RuntimeError("The model has not called its lm_head.")

    def _run_apart(self, ids: Tensor, lengths: Numbers, seeds: Tensor | None = None) -> Tensor:
        """Runs sequences of those lengths, which lie one after another in `ids`, each in a row.

        `ids` is (tokens,), and the result (tokens, dim).
        """
        results, places = [], []
        for indices, is_real in padded_passes(lengths):
            on_device = self._sent(indices)
            for block in self.backend_blocks:
                block.seeds_of_pass = None if seeds is None else seeds.flatten()[on_device]
            positions = torch.arange(indices.shape[1], device=ids.device).expand(indices.shape)
            make_mask = partial(self.make_mask, positions, dtype=self.precision.dtype, plain=True)
            x = self._run(ids[on_device], None, make_mask)
            results.append(x.flatten(0, 1).index_select(0, self._sent(np.flatnonzero(is_real))))
            places.append(indices[is_real])
        return torch.cat(results).index_select(0, self._sent(np.concatenate(places).argsort()))

    def _sent(self, numbers: Numbers) -> Tensor:
        return to_device(torch.from_numpy(numbers), self._device)


def _with_bias(function: LMHeadFunction, bias: Tensor, hidden: Tensor, weight: Tensor) -> Tensor:
    """Adds a feature that is always 1, so that the loss need not know of a bias."""
    columns = F.pad(bias[:, None].to(weight.dtype), (0, _BIAS_COLUMNS - 1))
    return function(F.pad(hidden, (0, _BIAS_COLUMNS), value=1), torch.cat([weight, columns], 1))
