"""A miniature's step on a single device, with plain kernels, no compiler and no collectives."""

from collections.abc import Mapping
from dataclasses import replace
from typing import get_args

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from maester.cluster.preflight.weights import draw_weights
from maester.config.settings import IGNORED, Kernel
from maester.distributed.world import World
from maester.kernels.loss import capped
from maester.models.decoder import Decoder
from maester.models.layers.base import parameter_specs
from maester.models.spec import ModelSpec
from maester.models.transforms.kernels import choose_kernels
from maester.optimizers import Muon
from maester.optimizers.groups import Optimizers
from maester.resolve.spec import RunSpec
from maester.seeds import derive_seed, odd_numbers

Tensors = dict[str, Tensor]
Arrays = dict[str, NDArray[np.int64] | NDArray[np.int32]]

_SEQUENCES = 7
"""A larger global batch repeats these, so that the reference is as quick for any number of ranks.
It is a prime, so that a rank's own sequences differ."""


def random_sequences(spec: RunSpec, seed: int) -> Arrays:
    """Draws the distinct sequences of a step, as arrays of shape (sequences, seq_len).

    Sequence n of the global batch is row n modulo their number.
    """
    generator = np.random.default_rng(seed)
    seq_len = spec.step.seq_len
    shape = min(_SEQUENCES, spec.step.global_batch), seq_len
    ids, labels = generator.integers(spec.model.architecture.vocab_size, size=(2, *shape))
    indices = np.broadcast_to(np.arange(seq_len), shape)
    starts_document = indices == 0
    if spec.model.masks_documents:
        starts_document = starts_document | (generator.random(shape) < 3 / seq_len)
    return {
        "input_ids": ids,
        "labels": np.where(generator.random(shape) < 0.1, IGNORED, labels),
        "position_ids": indices - np.maximum.accumulate(indices * starts_document, axis=1),
        "document_ids": starts_document.cumsum(axis=1) - 1,
        "dropout_seeds": odd_numbers(np.arange(ids.size).reshape(shape), seed),
    }


class Reference:
    """Computes a miniature's step on one device, in `dtype`.

    In float32 it gives the right result. In the job's precision it shows how far from that a sound
    result may be.
    """

    def __init__(self, spec: RunSpec, device: torch.device, dtype: torch.dtype, is_exact: bool):
        self._spec = spec
        self._device = device
        self._dtype = dtype
        has_float8 = spec.step.enable_float8 and not is_exact
        self.model = self._build(spec.model, has_float8)
        self.teacher = self._build(spec.frozen.model, has_float8=False) if spec.frozen else None
        self.parameters: Tensors = dict(self.model.named_parameters())
        self.trained = {name: x for name, x in self.parameters.items() if x.requires_grad}
        self._optimizers = Optimizers(
            self.parameters, spec.optimizers, spec.step.train_num_steps, parameter_specs(self.model)
        )
        for optimizer in self._optimizers.optimizers:
            if is_exact and isinstance(optimizer, Muon):
                optimizer.iteration_dtype = torch.float32

    def _build(self, spec: ModelSpec, has_float8: bool) -> Decoder:
        model = replace(spec, precision="float32").build(self._device)
        plain = self._spec.step.changed(
            plain_kernels=list(get_args(Kernel)), enable_float8=has_float8, enable_liger=False
        )
        choose_kernels(model, plain, self._device)
        model.use_precision(self._dtype)
        return model.to_empty(device=self._device)

    def draw_weights(self, world: World, seed: int) -> None:
        """Draws the weights of the model and its teacher. All ranks must call this together."""
        for number, model in enumerate(filter(None, [self.model, self.teacher])):
            draw_weights(model, world, derive_seed(seed, number))

    def copy_weights(self, other: "Reference") -> None:
        self.model.load_state_dict(other.model.state_dict())
        if self.teacher and other.teacher:
            self.teacher.load_state_dict(other.teacher.state_dict())

    def gradients(self, sequences: Arrays, loss_scale: float) -> tuple[Tensor, Tensors]:
        """Returns the loss of the global batch, and the gradient of each trained parameter."""
        repeats = np.bincount(np.arange(self._spec.step.global_batch) % len(sequences["labels"]))
        labels = int(repeats @ (sequences["labels"] != IGNORED).sum(axis=1))
        total = torch.zeros((), device=self._device)
        gradients = {name: torch.zeros_like(x) for name, x in self.trained.items()}
        for row, count in enumerate(repeats.tolist()):
            # Backward gets the job's own factor, so that float16 underflows as it does there.
            loss = self._summed_loss(self._sequence(sequences, row)) / labels
            weights = list(self.trained.values())
            found = torch.autograd.grad(loss * loss_scale, weights, materialize_grads=True)
            for gradient, term in zip(gradients.values(), found, strict=True):
                gradient.add_(term, alpha=count / loss_scale)
            total += count * loss.detach()
        return total, gradients

    @torch.no_grad()
    def update(self, gradients: Mapping[str, Tensor]) -> tuple[Tensor, Tensors]:
        """Clips those gradients and takes a step. Returns their norm, and each weight's change."""
        before = {name: x.clone() for name, x in self.trained.items()}
        for name, weight in self.trained.items():
            weight.grad = gradients[name].clone()
        max_norm = self._spec.step.max_grad_norm or torch.inf
        norm = torch.nn.utils.clip_grad_norm_(self.trained.values(), max_norm)
        self._optimizers.step(skip=torch.zeros((), device=self._device))
        return norm, {name: x - before[name] for name, x in self.trained.items()}

    def _sequence(self, sequences: Arrays, row: int) -> Tensors:
        return {
            name: torch.tensor(array[row : row + 1], device=self._device)
            for name, array in sequences.items()
        }

    def _summed_loss(self, sequence: Tensors) -> Tensor:
        step = self._spec.step
        labels = sequence["labels"][0]
        logits = self._logits(self.model, sequence, dropout_seeds=sequence["dropout_seeds"])
        losses = F.cross_entropy(
            logits, labels, reduction="none", label_smoothing=step.label_smoothing
        )
        losses = losses + step.z_loss_weight * logits.logsumexp(-1).square()
        if self.teacher and (settings := self._spec.config.distillation):
            with torch.no_grad():
                wanted = self._logits(self.teacher, sequence) / settings.temperature
            found = (logits / settings.temperature).log_softmax(-1)
            divergence = (wanted.softmax(-1) * (wanted.log_softmax(-1) - found)).sum(-1)
            losses = losses.lerp(divergence * settings.temperature**2, settings.weight)
        return torch.where(labels == IGNORED, 0, losses).sum()

    def _logits(
        self, model: Decoder, sequence: Tensors, dropout_seeds: Tensor | None = None
    ) -> Tensor:
        """Returns the logits of one sequence in float32, with shape (tokens, vocabulary)."""
        weights = {
            name: x.to(self._dtype) if x.is_floating_point() else x
            for name, x in model.named_parameters()
        }
        inputs = sequence["input_ids"], sequence["position_ids"], F.linear, dropout_seeds
        logits = torch.func.functional_call(model, weights, inputs)
        return capped(logits[0].float(), model.architecture.logit_softcap)
