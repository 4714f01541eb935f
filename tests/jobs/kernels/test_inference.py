"""The attention of scoring and generation: against its definition, and in the kernel check."""

import json
import math
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from maester.errors import UserError
from maester.evaluation.packing import pack
from maester.job.folder import JobFolder
from maester.kernels import inference
from maester.kernels.inference import KeyValueCache, NextTokens, PrefixTree
from maester.resolve.run import resolve
from maester.training.guards.kernel_check import checked_step
from tests.support.commands import run_captured
from tests.support.compare import relative_error
from tests.support.jobs import layout, ranks_of, train_on
from tests.support.ranks import run_alone, run_ranks

SDPA, CPU, SCALE = F.scaled_dot_product_attention, torch.device("cpu"), 0.3
pytestmark = pytest.mark.usefixtures("on_the_cpu")


def by_definition(q, k, v, window):
    """Return attention over one whole sequence in float64. All are (tokens, heads, dim)."""
    k, v = (x.double().repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
    ages = torch.arange(len(q))[:, None] - torch.arange(len(q))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * SCALE
    scores[:, (ages < 0) | (ages >= (window or len(q)))] = -math.inf
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v)


def worst_error(tokens, heads, kv_heads, window=0, plain=False):
    """Score two prompts that begin alike, extend each by a token, and return the worst error."""
    prompts = [np.arange(40), np.r_[:30, 1000 : 1000 + tokens - 40]]
    (row,) = pack(prompts, [len(each) for each in prompts], 4096)
    assert len(row.ids) == tokens
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(tokens + 2, n, 8, generator=generator) for n in (heads, *[kv_heads] * 2)]
    lengths = np.array([len(each) for each in row.tails])
    cache, tree = KeyValueCache(2, tokens), PrefixTree(row.ends, row.depths, CPU, plain)
    tree.fill(cache, np.repeat([0, 1], lengths), np.concatenate(row.tails))
    scored = tree.attend("layer", *(x[:tokens] for x in inputs), window, SCALE)
    step = NextTokens(cache, lengths, CPU, plain)
    found = torch.cat([scored, step.attend("layer", *(x[tokens:] for x in inputs), window, SCALE)])
    errors = []
    for number, tail in enumerate(row.tails):
        places = [*tail.tolist(), tokens + number]
        expected = by_definition(*(x[places] for x in inputs), window)
        errors += map(relative_error, found[places].double(), expected)
    return max(errors)


@pytest.mark.parametrize("plain", [False, True], ids=["fast", "plain"])
@pytest.mark.parametrize("window", [0, 7])
@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (6, 2), (4, 1)])
def test_each_token_gets_what_its_own_sequence_would_give(heads, kv_heads, window, plain):
    for tokens in (65, 129, 300):
        assert worst_error(tokens, heads, kv_heads, window, plain) < 1e-5


def test_a_long_context_bounds_the_mask_and_changes_no_result(monkeypatch):
    monkeypatch.setattr(inference, "_MASK_ELEMENTS", 5000)
    monkeypatch.setattr(F, "scaled_dot_product_attention", spy := mock.Mock(wraps=SDPA))
    assert worst_error(300, 6, 2) < 1e-5
    assert 2500 < max(call.args[3].numel() for call in spy.call_args_list) <= 5000


def _with_the_first_rows_mask(q, k, v, mask, **options):
    """Act as the memory-efficient kernel of torch 2.13 does on a last block of one query."""
    mask = mask.expand(-1, -1, q.size(2), -1).clone()
    if q.size(2) % 64 == 1:
        mask[:, :, -1] = mask[:, :, 0]
    return SDPA(q, k, v, mask, **options)


def test_no_key_is_expanded_so_that_torchs_fault_is_not_met(monkeypatch):
    def as_in_torch_2_13(q, k, v, mask, **options):
        strides.extend(stride for x in (q, k, v) for stride in x.stride())
        kernel = _with_the_first_rows_mask if k.stride(1) == v.stride(1) == 0 else SDPA
        return kernel(q, k, v, mask, **options)

    strides = []
    monkeypatch.setattr(F, "scaled_dot_product_attention", as_in_torch_2_13)
    for heads, kv_heads in [(6, 2), (4, 1), (2, 2)]:
        assert worst_error(65, heads, kv_heads) < 1e-5
    assert strides and 0 not in strides


def test_cudnn_is_off_for_these_calls_alone(monkeypatch):
    def noting(*args, **options):
        flags = torch.backends.cuda
        enabled.append((flags.cudnn_sdp_enabled(), flags.mem_efficient_sdp_enabled()))
        return SDPA(*args, **options)

    enabled = []
    monkeypatch.setattr(F, "scaled_dot_product_attention", noting)
    worst_error(65, 4, 2)
    assert enabled == [(False, True)] * 2  # One call scores, and one generates.
    assert torch.backends.cuda.cudnn_sdp_enabled()


# The kernel check. These faults spare training's attention, which gives SDPA no mask.


def _plant(kernel):
    F.scaled_dot_product_attention = lambda *args, **options: (kernel if args[3:] else SDPA)(
        *args, **options
    )


def a_last_query_has_the_first_rows_mask():
    _plant(_with_the_first_rows_mask)


def the_mask_is_ignored_while_generating():
    _plant(lambda q, k, v, mask, **kw: SDPA(q, k, v, mask if mask.size(2) > 1 else None, **kw))


def the_window_is_one_key_too_wide():
    _plant(lambda q, k, v, mask, **kw: SDPA(q, k, v, mask | mask.roll(-1, -1), **kw))


def the_cache_keeps_the_wrong_row():
    keep = KeyValueCache.keep
    KeyValueCache.keep = lambda cache, rows: keep(cache, [0] * len(rows))


def _check(world, config, plant):
    if plant:
        plant()
    said = []
    return checked_step(resolve(config, 1, world.device), world, said.append).plain_kernels, said


def real_heads(tiny, family, flavor, **settings):
    sizes = {"model_name": family, "flavor": flavor, "model": {"n_layers": 6, "vocab_size": 305}}
    return tiny(None, **sizes, evaluation={"prompts": ["one"]}, **settings)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_the_sound_kernel_passes_at_real_widths(tiny, precision):
    config = real_heads(tiny, "gemma3", "1B", mixed_precision_param=precision)
    plain, (line,) = run_ranks(1, _check, config, None)[0]
    assert not plain and line.endswith("attention, inference_attention, loss")


@pytest.mark.parametrize(
    ("plant", "family", "flavor"),
    [
        (a_last_query_has_the_first_rows_mask, "olmo2", "1B"),
        (the_mask_is_ignored_while_generating, "llama3", "8B"),
        (the_window_is_one_key_too_wide, "gemma3", "1B"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_fault_shows_in_bfloat16_at_real_widths(tiny, plant, family, flavor):
    config = real_heads(tiny, family, flavor, mixed_precision_param="bfloat16")
    plain, (warning, _) = run_ranks(1, _check, config, plant)[0]
    assert plain == ["inference_attention"] and "is off by" in warning


def test_a_fault_that_the_plain_form_shares_stops_the_job(tiny):
    config = tiny(evaluation={"prompts": ["one"]})
    with pytest.raises(UserError, match=r"inference_attention kernel fails .* plain form fails"):
        run_ranks(1, _check, config, the_cache_keeps_the_wrong_row)


def _raise_with_a_mask():
    _plant(mock.Mock(side_effect=RuntimeError("no kernel image is available")))


def _train(world, config):
    if world.rank == 1:
        _raise_with_a_mask()
    return train_on(world, config)


def _command(plant, *words):
    if plant:
        plant()
    return run_captured(list(map(str, words)))


def test_a_job_and_both_commands_retreat_and_write_the_right_text(tiny):
    evaluation = {"prompts": ["one plus", "the"], "max_new_tokens": 5}
    config = tiny("gemma3", train_num_steps=2, evaluation=evaluation, **layout(shard=2))
    assert not any(run_ranks(ranks_of(config), _train, config))
    job, warning = JobFolder.of(config), "Warning: the inference_attention kernel fails on rank"
    assert job.log(0).read_text().count(f"{warning} 1 ") == 1
    logged = json.loads((job.root / "samples.jsonl").read_text())["samples"]

    status, output, errors = run_alone(_command, None, "eval", job.root)
    assert status == 0 and warning not in errors
    expected = [each["text"] for each in json.loads(output)["samples"]]
    assert all(expected) and [each["text"] for each in logged] == expected

    _, output, errors = run_alone(_command, _raise_with_a_mask, "eval", job.root)
    assert warning in errors and [x["text"] for x in json.loads(output)["samples"]] == expected
    words = "generate", job.root, "--prompt", "one plus"
    _, output, errors = run_alone(_command, _raise_with_a_mask, *words)
    assert warning in errors and output == expected[0] + "\n"
