"""Attention against its definition, written out with a full mask."""

from unittest import mock

import hypothesis.strategies as st
import pytest
import torch
from hypothesis import given
from torch.nn.attention.flex_attention import flex_attention
from torch.profiler import profile

from maester.config.settings import ModelSettings, ParallelSettings
from maester.hardware.device import device_type
from maester.kernels.attention import attention, block_mask, make_mask
from maester.kernels.tiled_attention import tiled_attention
from maester.models.registry import resolve_architecture
from maester.parallel.activation_checkpointing import checkpoint_and_compile
from tests.support.compare import assert_all_close, relative_error
from tests.support.jobs import fresh_decoder

cases = st.fixed_dictionaries(
    {
        "lengths": st.lists(st.integers(1, 200), min_size=1, max_size=4).filter(
            lambda x: sum(x) > 3
        ),
        "window": st.sampled_from([0, 2, 17, 128, 129, 10_000]),
        "documents": st.booleans(),
        "split": st.booleans(),
    }
)


def build(lengths, window, documents, split, device, plain=False):
    """Our mask, the full one, and inputs. The second row has the documents in reverse."""
    rows, keys = (lengths, lengths[::-1]), sum(lengths)
    ids = torch.stack([torch.arange(len(row)).repeat_interleave(torch.tensor(row)) for row in rows])
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows])
    places = torch.arange(keys)
    if split:
        places = torch.cat([places[keys // 4 : keys // 2], places[-(keys // 4) :]])
    distance = places[:, None] - torch.arange(keys)
    full = ((distance >= 0) & (distance < (window or keys))).expand(2, -1, -1)
    if documents:
        full = full & (ids[:, places, None] == ids[:, None])
    own = {"places": places.to(device), "keys": keys} if split else {}
    mask = make_mask(
        positions[:, places].to(device), window, torch.float32, documents, **own, plain=plain
    )
    torch.manual_seed(0)
    shapes = (2, len(places), 4, 16), (2, keys, 2, 16), (2, keys, 2, 16)
    return (
        mask,
        full.to(device),
        [torch.randn(s, device=device, requires_grad=True) for s in shapes],
    )


def by_definition(q, k, v, full):
    k, v = k.repeat_interleave(2, dim=2), v.repeat_interleave(2, dim=2)
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * 0.3
    return torch.einsum(
        "bhqk,bkhd->bqhd", scores.masked_fill(~full[:, None], -torch.inf).softmax(-1), v
    )


@pytest.mark.parametrize("plain", [False, True], ids=["fast", "plain"])
@mock.patch("maester.kernels.plain_attention.TILE_SCORES", 2**16)  # Several tiles.
@given(case=cases)
def test_result_and_gradients(plain, case):
    torch.compiler.reset()  # On a GPU each shape is compiled.
    mask, full, inputs = build(**case, device=device_type(), plain=plain)
    grad = torch.randn_like(inputs[0])

    def results(output):
        return {"output": output, **dict(enumerate(torch.autograd.grad(output, inputs, grad)))}

    expected = results(by_definition(*inputs, full))
    assert_all_close(results(attention(*inputs, mask, 0.3)), expected, 1e-5)


def test_tiles_in_bfloat16():
    spans, full, inputs = build([150, 30, 120], 100, documents=True, split=False, device="cpu")
    narrow = [each.detach().bfloat16().requires_grad_() for each in inputs]
    found = tiled_attention(*narrow, spans.first, spans.last, 0.3)
    expected, grad = by_definition(*inputs, full), torch.randn_like(inputs[0])
    ours = found, *torch.autograd.grad(found, narrow, grad.bfloat16())
    theirs = expected, *torch.autograd.grad(expected, inputs, grad)
    assert_all_close(dict(enumerate(ours)), dict(enumerate(theirs)), 4 * 2**-8)


@given(cases.filter(lambda case: case["documents"] or case["split"]))
def test_the_gpus_block_mask_lists_the_blocks_that_the_full_mask_has(case):
    spans, full, _ = build(**case, device="cpu")
    mask = block_mask(spans.first, spans.last, full.size(2))

    def marked(counts, indices):
        listed = torch.arange(indices.size(-1)) < counts[..., None]
        return torch.zeros_like(listed).scatter(-1, indices.long(), listed)[:, 0].expand(2, -1, -1)

    mixed = marked(mask.kv_num_blocks, mask.kv_indices)
    complete = marked(mask.full_kv_num_blocks, mask.full_kv_indices)
    row, query, key = torch.meshgrid(*map(torch.arange, full.shape), indexing="ij")
    block = row, query // 128, key // 128
    assert not (mixed & complete).any()
    assert torch.equal(complete[block] | (mixed[block] & mask.mask_mod(row, 0, query, key)), full)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_takes_the_block_mask():
    spans, full, inputs = build([150, 30, 120], 100, documents=True, split=True, device="cpu")
    q, k, v = (each.detach().transpose(1, 2) for each in inputs)
    mask = block_mask(spans.first, spans.last, 300)
    found = flex_attention(q, k, v, block_mask=mask, scale=0.3, enable_gqa=True).transpose(1, 2)
    assert relative_error(found, by_definition(*inputs, full)) < 1e-5


@pytest.mark.parametrize("limit", ["window", "documents"])
def test_arithmetic_follows_the_visible_keys(limit):
    def flops_per_token(length):
        positions = (torch.arange(length) % 128)[None]
        mask = make_mask(
            positions, 128 * (limit == "window"), torch.float32, documents=limit == "documents"
        )
        x = torch.randn(1, length, 1, 8, requires_grad=True)
        with profile(with_flops=True) as trace:
            attention(x, x, x, mask, 1.0).sum().backward()
        return sum(event.flops for event in trace.events() if "bmm" in event.name) / length

    assert 0 < flops_per_token(8192) < 1.1 * flops_per_token(1024)


@pytest.mark.parametrize("ac_mode", ["full", "selective"])
def test_a_traced_model_takes_new_block_masks_without_recompiling(ac_mode, monkeypatch):
    """The GPU's path, with PyTorch's reference implementation in place of its kernel."""
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    settings = ModelSettings(model_name="gemma3", flavor="debugmodel", model={"n_layers": 2})
    tiled, flex = (fresh_decoder(resolve_architecture(settings, 300), True) for _ in range(2))

    def as_blocks(positions, *args, **_):
        spans = tiled.make_mask(positions, *args)
        return block_mask(spans.first, spans.last, positions.size(1))

    flex.make_mask = as_blocks
    checkpoint_and_compile(flex, ParallelSettings(compile_backend="aot_eager", ac_mode=ac_mode))
    for document in (70, 170):
        ids, positions = torch.randint(300, (2, 300)), (torch.arange(300) % document).repeat(2, 1)
        for model in (flex, tiled):
            model(ids, positions).sin().sum().backward()
    gradients = ({name: p.grad for name, p in each.named_parameters()} for each in (flex, tiled))
    assert_all_close(*gradients, 1e-4)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2  # Block and last norm.
