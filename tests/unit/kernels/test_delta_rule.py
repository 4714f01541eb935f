"""The gated delta rule, and the order of a scan over a tree, against loops over single tokens."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from maester.evaluation.packing import pack
from maester.kernels import tree_scan
from maester.kernels.delta_rule import continue_delta_rule, delta_rule
from maester.kernels.inference import KeyValueCache, NextTokens, PrefixTree
from tests.support.compare import assert_all_close, relative_error
from tests.support.delta_rule import by_tokens, random_inputs, results_and_gradients

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("length", "starts"),
    [(1, []), (7, [3]), (64, []), (150, []), (200, [1, 2, 63, 64, 65, 128, 199])],
)
def test_results_and_every_gradient(length, starts):
    inputs = random_inputs(length, starts)
    expected = results_and_gradients(by_tokens, [each.double() for each in inputs])
    if length == 1:  # There is no state to decay.
        assert not results_and_gradients(delta_rule, inputs)["log_decay"].any()
        del expected["log_decay"]
    found = results_and_gradients(delta_rule, inputs)
    assert_all_close({name: found[name].double() for name in expected}, expected, 5e-6)


def test_equal_keys_that_are_never_forgotten_lose_no_digits():
    """A power series for the chunk's inverse would have terms of 1e18 here."""
    q, k, v, log_decay, beta = random_inputs(128)
    inputs = q, k[:, :1].expand_as(k), v, 0 * log_decay, 1 - beta / 100
    expected = by_tokens(*(each.double() for each in inputs))
    assert relative_error(delta_rule(*inputs).double(), expected) < 1e-5


def test_no_bit_of_a_document_depends_on_the_one_before():
    inputs, others = random_inputs(100, [37]), random_inputs(100, [37], seed=1)
    mixed = [torch.cat([y[:, :37], x[:, 37:]], 1) for x, y in zip(inputs, others, strict=True)]
    first, second = (results_and_gradients(delta_rule, each) for each in (inputs, mixed))
    for name in first:
        assert torch.equal(first[name][:, 37:], second[name][:, 37:]), name


def test_it_goes_on_from_its_state():
    inputs = random_inputs(140, [100])
    state, results = torch.zeros(2, 4, 16, 24), []
    for part in zip(*(each.split([1, 70, 1, 2, 26, 1, 39], 1) for each in inputs), strict=True):
        result, state = continue_delta_rule(*part, state)
        results.append(result)
    assert relative_error(torch.cat(results, 1), by_tokens(*inputs)) < 5e-6


def test_its_operator_keeps_its_promises_to_the_compiler():
    inputs = [each.requires_grad_() for each in random_inputs(70)]
    checks = "test_schema", "test_faketensor", "test_autograd_registration"
    torch.library.opcheck(torch.ops.maester.delta_rule, inputs, test_utils=checks)


def _digits(inputs, positions, state):
    """Reads the tokens as the digits of a number, so that each sequence has a result of its own."""
    number, results = state[0], []
    for token, position in zip(inputs[0].T, positions.T, strict=True):
        number = (number * 7 + token + position) % 9973
        results.append(number)
    return torch.stack(results, 1), [number]


def _alone(ids):
    tokens = torch.tensor(ids)[None].float()
    return _digits([tokens], torch.arange(len(ids))[None], [torch.zeros(1)])[0][0]


@pytest.mark.parametrize("at_once", [1, 5, 256])
@pytest.mark.parametrize("seed", range(4))
def test_a_scan_of_a_tree_and_its_cache_give_each_sequence_its_own(monkeypatch, seed, at_once):
    monkeypatch.setattr(tree_scan, "CHAINS_AT_ONCE", at_once)
    chance = np.random.default_rng(seed)
    sequences = [chance.integers(1, 4, chance.integers(1, 14)) for _ in range(40)]
    sequences += [sequences[0], sequences[1][:-1] if len(sequences[1]) > 1 else sequences[2]]
    cache = KeyValueCache(len(sequences), 20)

    def empty(count):
        return [torch.zeros(count)]

    for row in pack(sequences, list(map(len, sequences)), row_tokens=100):
        tree = PrefixTree(row.ends, row.depths, CPU)
        rows = np.repeat(row.members, list(map(len, row.tails)))
        tree.fill(cache, rows, np.concatenate(row.tails))
        found = tree.scan("layer", _digits, [torch.tensor(row.ids).float()], empty)
        for number, nodes in zip(row.members, row.tails, strict=True):
            assert torch.equal(found[nodes], _alone(sequences[number]))

    kept = [41, 3, 40, 0, 17]
    cache.keep(kept)
    for step in range(2):
        positions = np.array([len(sequences[n]) + step for n in kept])
        tokens = F.pad(torch.full((len(kept),), 5.0), (0, 3))
        found = NextTokens(cache, positions, CPU).scan("layer", _digits, [tokens], empty)
        expected = [_alone([*sequences[n], *[5] * (step + 1)])[-1].item() for n in kept]
        assert found.tolist() == [*expected, 0, 0, 0]


def test_a_scan_of_many_questions_takes_few_batches_and_few_states():
    chance = np.random.default_rng(0)
    examples = chance.integers(1, 10**6, 500)
    questions = [np.r_[examples, chance.integers(1, 10**6, 20 + n % 30)] for n in range(150)]
    choices = [np.r_[x, chance.integers(1, 10**6, n)] for x in questions for n in (2, 3, 5, 8)]
    (row,) = pack(choices, [1] * len(choices), row_tokens=10**5)
    batches = list(tree_scan.pieces_of(row.ends, np.zeros(0, np.int64)))
    assert sum(each.nodes.size for each in batches) == len(row.ids)
    assert len(batches) <= 4 * math.ceil(len(choices) / 50)
    assert max(each.targets.max() for each in batches) <= tree_scan.CHAINS_AT_ONCE + 3
