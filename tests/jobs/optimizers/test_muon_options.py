"""Cautious decay, NorMuon and QK-clip, each against its plain definition."""

import shutil
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from maester.errors import UserError
from maester.job.folder import JobFolder
from maester.optimizers import Muon
from tests.support.compare import assert_all_close, assert_all_equal
from tests.support.jobs import (
    checkpoint_tensors,
    layout,
    loaded_trainer,
    ranks_of,
    run_job,
    spec_of,
    whole,
)
from tests.support.oracle import by_our_names, hf_config, randomized, transformers
from tests.support.ranks import run_ranks

SHAPES = {"tall": (21, 6), "wide": (3, 10), "stack": (4, 9, 5)}
OPTIONS = [{"cautious": True}, {"normuon_beta": 0.9}, {"cautious": True, "normuon_beta": 0.0}]


def _drawn(seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}


def _plain(weight, gradients, cautious=False, normuon_beta=None):
    momentum, squares = torch.zeros_like(weight), torch.zeros(len(weight), 1)
    for gradient in gradients:
        momentum = momentum.lerp(gradient, 0.05)
        x = gradient.lerp(momentum, 0.95)
        x = x / x.norm()
        for _ in range(5):
            gram = x @ x.T
            x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
        if normuon_beta is not None:
            squares = normuon_beta * squares + (1 - normuon_beta) * x.square().mean(1, True)
            x = (scaled := x / squares.sqrt()) * x.norm() / scaled.norm()
        decayed = weight * (x * weight >= 0) if cautious else weight
        weight = weight - 0.1 * (x * max(1, len(x) / x.size(1)) ** 0.5 + 0.5 * decayed)
    return weight


def _steps(world, placements):
    """Three, and before the last one that is skipped."""

    def placed(tensor):
        tensor = tensor.to(world.device)
        return distribute_tensor(tensor, mesh, placements) if placements else tensor

    mesh, results = init_device_mesh(world.device.type, (2, 2)) if placements else None, []
    for options in OPTIONS:
        weights = {name: torch.nn.Parameter(placed(each)) for name, each in _drawn(0).items()}
        muon = Muon(weights.values(), lr=0.1, wd=0.5, **options)
        for seed in (1, 2, 0, 3):
            muon.found_inf = torch.tensor(float(seed == 0), device=world.device)
            for name, gradient in _drawn(seed).items():
                weights[name].grad = placed(gradient / bool(seed))
            with mock.patch("maester.optimizers.muon.working_dtype", return_value=torch.float32):
                muon.step()
        results.append(whole(world, weights))
    return results


@pytest.mark.parametrize(
    "placements", [None, [Shard(0), Shard(1)], [Replicate(), Shard(1)]], ids=str
)
def test_the_update_is_the_plain_one(placements):
    results = run_ranks(4 if placements else 1, _steps, placements)[0]
    for options, found in zip(OPTIONS, results, strict=True):
        expected = {}
        for name, shape in SHAPES.items():
            series = torch.stack([_drawn(seed)[name].view(-1, *shape[-2:]) for seed in range(4)], 1)
            expected[name] = torch.stack([_plain(x[0], x[1:], **options) for x in series]).view(
                shape
            )
        assert_all_close(found, expected, 1e-5)


def test_row_scaling_can_begin_in_a_stage_and_resumes_exactly(tiny):
    stages = [{"from_step": 2, "optimizer_groups.0.opt_cfg.normuon_beta": 0.95}]
    config = tiny("qwen3_moe", stages=stages, checkpoint_interval=3, train_num_steps=4)
    run_job(config := config.changed(train_batch_size=4, **layout(shard=2, expert=2)))
    expected = checkpoint_tensors(last := JobFolder.of(config).checkpoint(4))
    assert expected["optimizer.layers.0.moe.experts.up_proj.weight.row_moments"].min() > 0
    shutil.rmtree(last)
    run_job(config)
    assert_all_equal(checkpoint_tensors(last), expected)


def _largest_logits(model, ids):
    """(layers, heads), from transformers' own queries, keys and masks."""
    found = []

    def watch(module, q, k, v, mask, scaling, **more):
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
        logits = q @ k.mT * scaling + mask
        found.append(logits.amax((0, 2, 3)))
        return (logits.softmax(-1) @ v).transpose(1, 2), None

    with mock.patch(f"{type(model).__module__}.eager_attention_forward", watch), torch.no_grad():
        model(ids)
    return torch.stack(found)


def _step_without_an_update(world, config):
    trainer = loaded_trainer(world, config)
    trainer.train_step(batch := next(trainer.batches()))
    ids = torch.cat([torch.tensor(each) for each in world.gather(batch["input_ids"])]).long()
    return ids, whole(world, trainer.parameters), trainer.qk_clip.metrics()


@pytest.mark.parametrize(
    ("family", "kv_heads", "settings"),
    [
        ("qwen2", 4, {}),
        ("mistral", 2, layout(context=2, tensor=2) | {"ac_mode": "full"}),
        (
            "deepseek_v3",
            4,
            layout(shard=2)
            | {"compile": True, "compile_backend": "aot_eager", "ac_mode": "selective"},
        ),
    ],
)
def test_qk_clip_brings_each_head_down_to_the_threshold(tiny, tmp_path, family, kv_heads, settings):
    sizes = hf_config(family)
    sizes.num_key_value_heads = kv_heads
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(sizes, attn_implementation="eager")
    randomized(theirs).save_pretrained(tmp_path / "base")
    still = [{"opt_class": "torch.optim.SGD", "opt_cfg": {"lr": 0.0}}]
    own = {"forced_load_path": tmp_path / "base", "optimizer_groups": still, "global_batch_size": 4}
    config = tiny(None, qk_clip_threshold=1e9, **own)
    ids = run_ranks(1, _step_without_an_update, config)[0][0]
    before = _largest_logits(theirs, ids)
    config = config.changed(qk_clip_threshold=(most := before[0].mean().item()), **settings)
    _, weights, metrics = run_ranks(ranks_of(config), _step_without_an_update, config)[0]
    assert metrics["max_attention_logit"] == pytest.approx(before.max().item(), rel=1e-4)
    assert metrics["clipped_heads"] == (before > most).sum()

    # Each block by itself, as clipping one changes the inputs of the next.
    held = by_our_names(theirs, spec_of(config).model.architecture)
    for layer in reversed(range(len(before))):
        for name in (each for each in weights if each.startswith(f"layers.{layer}.")):
            held[name].data.copy_(weights[name])
        after = _largest_logits(theirs, ids)[layer]
        torch.testing.assert_close(after, before[layer].clamp(max=most), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [("gemma3", {}, "normalized"), ("llama3", {"lora": {}}, "frozen")],
)
def test_qk_clip_is_refused_where_it_cannot_act(tiny, family, settings, message):
    with pytest.raises(UserError, match=message):
        spec_of(tiny(family, qk_clip_threshold=100, **settings))
