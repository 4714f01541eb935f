"""Scores or generates over and over under the null GPU, so that the timeline can record it.

python -m tests.cuda.timeline 1 tests/cuda/inference.py scoring|generation WEIGHTS
"""

import sys
from unittest import mock

import numpy as np
import torch

from maester.cli import main
from maester.evaluation import evaluator
from maester.evaluation.generation import Prompt
from maester.evaluation.likelihood import Continuation, share_out
from tests.cuda import alone

REQUESTS, CONTEXT, ANSWER = 64, 240, 16
TOKENS = {"scoring": REQUESTS * (CONTEXT + ANSWER), "generation": REQUESTS * ANSWER}
"""A round runs this many tokens through the model, or generates this many."""


def repeat(kind, weights):
    run = evaluator.Evaluator._run

    def five_rounds(self, _):
        texts = np.random.default_rng(0).integers(500, size=(REQUESTS, CONTEXT + ANSWER))
        if kind == "scoring":
            (rows,) = share_out([Continuation(ids, ANSWER) for ids in texts], self._runner)
            share = evaluator._Share(rows, {})
        else:
            prompts = (Prompt(ids[:CONTEXT], ANSWER, stops=frozenset()) for ids in texts)
            share = evaluator._Share([], dict(enumerate(prompts)))
        marker = torch.optim.SGD([torch.zeros(1, requires_grad=True)])  # Its step ends a round.
        for _ in range(5):
            run(self, share)
            marker.step()

    with mock.patch.object(evaluator.Evaluator, "_run", five_rounds):
        return main(["generate", weights, "--prompt=-"])


if __name__ == "__main__":
    alone.do_without_the_other_ranks()
    sys.exit(repeat(*sys.argv[1:]))
