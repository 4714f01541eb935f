"""A plug-in whose families each break one rule of `Recurrence.scan`."""

import torch

from examples.gated_rnn import SIZES, GatedRnn, MovingAverage
from maester import plugins


class Leaky(MovingAverage):
    """It restarts for a document of one token, which is all that the check for mixing tries."""

    def scan(self, inputs, weights, positions, state):
        return super().scan(inputs, weights, positions + positions.any(), state)


class Forgetful(MovingAverage):
    def scan(self, inputs, weights, positions, state):
        return super().scan(inputs, weights, positions, ())


class Mixing(MovingAverage):
    def scan(self, inputs, weights, positions, state):
        result, state = super().scan(inputs, weights, positions, state)
        return result.cumsum(2), state


class Owning(MovingAverage):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.declare("gain", (1,), "gain")


class Miscounted(MovingAverage):
    def __init__(self, heads, shape):
        super().__init__(2 * heads, shape)


class Careless(MovingAverage):
    def scan(self, inputs, weights, positions, state):
        return super().scan(inputs, weights, torch.ones_like(positions), state)


def _register(kind):
    def block(model, index):
        mixer = GatedRnn(model)
        mixer.average = kind(model.n_heads, (model.head_dim,))
        return plugins.Block(model, mixer, plugins.FeedForward(model))

    plugins.register_family(kind.__name__, plugins.Family({"debugmodel": SIZES}, block))


for each in MovingAverage, Leaky, Forgetful, Mixing, Owning, Miscounted, Careless:
    _register(each)
