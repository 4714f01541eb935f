"""A user's plug-in with one thing of each kind, and some that are wrong."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F

from maester import plugins
from maester.plugins import Attention, Block, Family, FeedForward, HfFormat, Layer, Linear

SIZES = {"dim": 40, "n_layers": 2, "n_heads": 4, "ffn_dim": 54}


class Unsplit(Layer):
    def __init__(self, model):
        super().__init__()
        self.mix = Linear(model.dim, model.dim, bias=True)
        self.declare("scale", (model.dim,), "gain", std=0.1)

    def forward(self, x):
        return self.mix(x).tanh() * self.value("scale")


class Roleless(Layer):
    def __init__(self, model):
        super().__init__()
        self.mix = torch.nn.Linear(model.dim, model.dim)


class Buffered(Layer):
    def __init__(self, model):
        super().__init__()
        self.register_buffer("table", torch.ones(3))


class HalfSplit(Layer):
    def __init__(self, model):
        super().__init__()
        self.mix = Linear(model.dim, model.dim, "colwise")


class Misdeclared(Layer):
    def __init__(self, model):
        super().__init__()
        self.declare("taps", (model.dim, 1, 3), "matrix")


class Fused(Layer):
    def __init__(self, model):
        super().__init__()
        self.both = Linear(model.dim, 2 * model.dim, "colwise")
        self.down = Linear(model.dim, model.dim, "rowwise")

    def forward(self, x):
        gate, up = self.both(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


class Biased(FeedForward):
    def __init__(self, model):
        super().__init__(model)
        self.declare("bias", (model.dim,), "bias")

    def forward(self, x):
        return super().forward(x) + self.value("bias")


class Shifted(FeedForward):
    def forward(self, x):
        return super().forward(x + F.pad(x, (0, 0, 1, -1)))


class Scaled(Linear):
    def multiply(self, x):
        return 2 * super().multiply(x)


class Subclassed(FeedForward):
    def __init__(self, model):
        super().__init__(model)
        self.up_proj = Scaled(model.dim, model.ffn_dim, "colwise")


def family(make, **more):
    return Family({"debugmodel": SIZES}, lambda x, _: Block(x, Attention(x), make(x)), **more)


for kind in (
    Unsplit,
    Roleless,
    Buffered,
    HalfSplit,
    Misdeclared,
    Fused,
    Biased,
    Shifted,
    Subclassed,
):
    plugins.register_family(kind.__name__.lower(), family(kind))

_DEFAULTS = {"rope_theta": 10_000, "tie_word_embeddings": False}
_HF = HfFormat("MistralForCausalLM", ("mistral",), _DEFAULTS, {"sliding_window": None})
plugins.register_family("my_mistral", family(FeedForward, hf=_HF))


@plugins.register_format(".csv")
def read_csv(path):
    with Path(path).open(newline="") as file:
        for row in csv.DictReader(file):
            yield row["text"]


@plugins.register_objective("focal")
class Focal(plugins.Objective):
    def __init__(self, gamma=2.0):
        self.gamma, self.steps = gamma, 0

    def loss(self, model, microbatch):
        return model.token_loss(microbatch, self.focal)

    def focal(self, logits, arrays):
        nats = F.cross_entropy(logits.mT, arrays["labels"], reduction="none")
        return nats * (1 - (-nats).exp()) ** self.gamma

    def end_step(self, skip):
        self.steps += 1

    def metrics(self):
        return {"focal/steps": self.steps}

    def state(self):
        return self.steps

    def load_state(self, state, weights_only):
        self.steps = 0 if weights_only else state


@plugins.register_objective("close to")
class CloseTo(plugins.Objective):
    """Its loss depends on whole sequences, and on their order."""

    def __init__(self, reference):
        self.frozen_weights, self.sequences = reference, 0

    def loss(self, model, microbatch):
        self.sequences += len(microbatch["labels"])
        return model.sequence_loss(microbatch, self.distance)

    def distance(self, log_probs, arrays):
        gaps = (log_probs - arrays["frozen_log_probs"]) * (arrays["labels"] % 3)
        return gaps.cumsum(1).square().mean(1)

    def metrics(self):
        return {"sequences": self.sequences}

    def state(self):
        return self.sequences

    def load_state(self, state, weights_only):
        self.sequences = state


@plugins.register_objective("changes its inputs")
class ChangesItsInputs(plugins.Objective):
    def loss(self, model, microbatch):
        arrays = {**microbatch.arrays, "input_ids": microbatch["input_ids"].flip(1)}
        return model.cross_entropy(replace(microbatch, arrays=arrays))


@plugins.register_objective("careless")
class Careless(plugins.Objective):
    def __init__(self, keeps_a_tensor=False):
        self.counts = {"steps": torch.zeros(()) if keeps_a_tensor else 0}

    def loss(self, model, microbatch):
        return model.token_loss(
            microbatch, lambda x, arrays: F.cross_entropy(x.mT, arrays["labels"])
        )

    def state(self):
        return self.counts


@plugins.register_sink("notes")
class Notes:
    def __init__(self, config, steps_done):
        self.file = Path(config.dump_dir, config.job_name, "notes.txt").open("a")  # noqa: SIM115
        self.file.write(f"from {steps_done}\n")

    def write(self, step, metrics):
        if step == 8:
            raise ConnectionError("the server is gone")
        print(json.dumps([step, metrics["loss"]]), file=self.file, flush=True)

    def close(self, failed):
        self.file.close()
