"""Tries the ways of running a model on a tiny copy, and takes the fastest that computes the same.

The reference is transformers' module as its users run it: with its plain attention and experts, its
own logits, and each document alone.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor

from maester.errors import UserError, first_line
from maester.kernels.inference import KeyValueCache, NextTokens, PrefixTree
from maester.kernels.loss import capped
from maester.models.backend.anatomy import Anatomy, differs, examine, sample_ids
from maester.models.backend.decoder import BackendDecoder, Form
from maester.models.backend.interfaces import OURS, stacks_of
from maester.models.backend.modules import Module, logits_of, named_tensors, parsed, quietly
from maester.models.backend.sizes import architecture_of
from maester.models.backend.tiny import add_noise, tiny_copy
from maester.models.family import Table

_DOCUMENTS = ((11, 3, 10), (15, 9))
"""Two rows have documents of these lengths, most of them longer than the tiny window."""
_ROWS = len(_DOCUMENTS), sum(_DOCUMENTS[0])
_GRADIENT_TOLERANCE = 1e-3
_SELECTS_KEYS = re.compile("^index|compress")
"""Such a model picks or pools keys by their place in the row, but only beyond a tiny length."""


@dataclass(frozen=True)
class Findings:
    anatomy: Anatomy
    form: Form


def findings_of(config: Table) -> Findings:
    """Checks a model, once in a process.

    Raises:
        UserError: No form of it is right. The message follows the words "cannot use this config:".
    """
    return _findings(json.dumps(config, sort_keys=True))


@lru_cache(16)
def _findings(text: str) -> Findings:
    # The caller may be building on the meta device, or be without gradients.
    with torch.device("cpu"), torch.enable_grad(), torch.random.fork_rng(devices=[]), quietly():
        try:
            trial = Trial(json.loads(text))
            return Findings(trial.anatomy, _fastest_form(trial))
        except UserError:
            raise
        except Exception as error:  # transformers' code may fail in any way.
            raise UserError(f"its tiny copy fails a check: {first_line(error)}") from None


class Trial:
    """Holds a tiny copy of a model, and compares decoders with it."""

    def __init__(self, config: Table, anatomy: Anatomy | None = None):
        self.config, self.module = tiny_copy(config)
        constants = {
            name: (x.double().mean().item(), x.double().std(correction=0).item())
            for name, x in named_tensors(self.module).items()
        }
        add_noise(self.module)
        whole = parsed(config).to_dict()
        self.anatomy = anatomy or examine(self.module, constants, self.config, whole)
        self.module.train(self.anatomy.is_training)
        self.ids = sample_ids(*_ROWS)
        self.positions = torch.stack([torch.cat([*map(torch.arange, x)]) for x in _DOCUMENTS])

    def decoder(self, form: Form) -> BackendDecoder:
        """Builds a decoder that masks documents, with the tiny copy's weights."""
        with torch.device("meta"):
            sizes = architecture_of(self.config, self.anatomy)
            decoder = BackendDecoder(sizes, self.config, self.anatomy, form, masks_documents=True)
        decoder.to_empty(device="cpu")
        for name, tensor in self.module.state_dict().items():
            held = decoder.held[name]
            getattr(held.layer, held.key).data.copy_(held.as_stored(tensor))
        return decoder

    @cached_property
    def expected(self) -> tuple[Tensor, dict[str, Tensor]]:
        """Gives the reference's logits, and its gradients by name."""
        documents = self.ids.flatten().split([n for row in _DOCUMENTS for n in row])
        logits = torch.cat([logits_of(self.module, ids[None])[0] for ids in documents])
        self.module.zero_grad()
        _loss(logits).backward()
        gradients = {
            name: torch.zeros_like(each) if each.grad is None else each.grad
            for name, each in self.module.named_parameters()
            if each.requires_grad
        }
        return logits.detach().unflatten(0, _ROWS), gradients

    def run(self, decoder: BackendDecoder) -> Tensor:
        """Returns the logits of the packed documents."""
        return decoder(self.ids, self.positions, _logits_of(decoder))

    def problem(self, decoder: BackendDecoder) -> str | None:
        """Says how the decoder's logits or gradients differ from the reference's, if they do."""
        expected, gradients = self.expected
        try:
            if differs(logits := self.run(decoder), expected):
                return "its logits differ"
            _loss(logits).backward()
        except Exception as error:
            return first_line(error).rstrip(".")
        # A gradient that is zero but for rounding, as that of the keys' bias, has no direction.
        noise = 1e-6 * max(each.norm() for each in gradients.values())
        for name, gradient in gradients.items():
            held = decoder.held[name]
            found = getattr(held.layer, held.key).grad
            difference = (
                gradient if found is None else held.arrangement.as_in_module(found) - gradient
            )
            if not difference.norm() <= _GRADIENT_TOLERANCE * gradient.norm() + noise:
                return f"the gradient of {name} differs"
        return None

    def leaks(self, decoder: BackendDecoder) -> bool:
        """Says whether a row's last document depends on the earlier ones, however slightly."""
        looked_up: list[Tensor] = []
        with decoder.tok_embeddings.register_forward_hook(lambda _, __, x: looked_up.append(x[0])):
            hidden = decoder(self.ids, self.positions)
        start = sum(_DOCUMENTS[0][:-1])
        gradients = torch.autograd.grad(_loss(hidden[0, start:]), looked_up, allow_unused=True)
        return any(each is not None and each[0, :start].any() for each in gradients)

    @torch.no_grad()
    def caches(self, decoder: BackendDecoder) -> bool:
        """Says whether two sequences can share a prefix, and then go on from a cache."""
        prefix, length = 8, 11
        sequences = sample_ids(2, length + 1)
        sequences[1, :prefix] = sequences[0, :prefix]
        expected = logits_of(self.module, sequences)
        depths = np.r_[:length, prefix:length]
        ends = np.repeat([len(depths), length, len(depths)], [prefix, *[length - prefix] * 2])
        nodes = np.r_[:length, :prefix, length : len(depths)]
        cache, tree = KeyValueCache(2, length + 1), PrefixTree(ends, depths, sequences.device)
        tree.fill(cache, np.repeat([0, 1], length), nodes)
        ids = torch.cat([sequences[0, :length], sequences[1, prefix:length]])
        head, last = _logits_of(decoder), np.array([length, length])
        step = NextTokens(cache, last, ids.device)
        try:
            first = decoder(ids[None], torch.from_numpy(depths)[None], head, inference=tree)[0]
            then = decoder(
                sequences[None, :, -1], torch.from_numpy(last)[None], head, inference=step
            )
        except Exception:
            return False
        return not differs(
            torch.cat([first[nodes].unflatten(0, (2, -1)), then[0, :, None]], 1), expected
        )


def _logits_of(decoder: BackendDecoder) -> Callable[[Tensor, Tensor], Tensor]:
    softcap = decoder.architecture.logit_softcap
    return lambda hidden, weight: capped(hidden.float() @ weight.float().T, softcap)


def _loss(x: Tensor) -> Tensor:
    weights = torch.randn(x.numel(), generator=torch.Generator().manual_seed(0))
    return x.flatten().float() @ weights


def _fastest_form(trial: Trial) -> Form:
    problem = None
    for form in _forms(trial.module, trial.anatomy, trial.config):
        decoder = trial.decoder(form)
        problem = trial.problem(decoder)
        if problem or (form.packs and trial.leaks(decoder)):
            continue
        if form.attention == OURS:
            decoder.form = replace(form, caches=True)
            return decoder.form if trial.caches(decoder) else form
        return form
    raise UserError(f"a tiny copy of it does not compute the same in Maester: {problem}.")


def _forms(module: Module, anatomy: Anatomy, config: Table) -> Iterator[Form]:
    """Yields the forms that may be right, the fastest first."""
    has_extras = any(call.extras for call in anatomy.attention.values())
    own = ["sdpa", "eager"] if module._supports_sdpa and not has_extras else ["eager"]
    ours = [OURS] if anatomy.attention and not has_extras else []
    may_pack = not any(_SELECTS_KEYS.search(key) and value for key, value in config.items())
    ways = [(attention, True) for attention in ours + own if may_pack]
    ways += [(attention, False) for attention in own]
    has_stacks = any(map(stacks_of, module.modules()))
    for experts in [OURS, "eager"] if has_stacks else ["eager"]:
        for attention, packs in ways:
            yield Form(attention, experts, packs)
