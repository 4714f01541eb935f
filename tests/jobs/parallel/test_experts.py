"""Mixtures of experts in the trainer: layouts, balancing, Muon and checkpoints."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func

from maester.cli import main
from maester.errors import UserError
from maester.job.folder import JobFolder
from maester.kernels.grouped import grouped_matmul
from maester.kernels.matmul import linear_into_float32
from maester.models.flops import flops_per_token
from maester.optimizers import Muon
from tests.support.compare import assert_all_close, assert_all_equal, relative_error
from tests.support.interpreter import own_triton_kernels, skip_without_triton
from tests.support.jobs import (
    assert_settings_took_effect,
    checkpoint_tensors,
    column,
    first_step,
    first_step_on,
    layout,
    loaded_trainer,
    ranks_of,
    repeatable,
    run_job,
    spec_of,
    whole,
)
from tests.support.marks import slow
from tests.support.oracle import by_our_names, hf_model, load_hf
from tests.support.ranks import run_ranks

TRACED = {"compile": True, "compile_backend": "aot_eager"}
HALVES = {"expert_parallel_chunks": 2}
_references = {}


def _step(world, config, starved):
    """Step 1, after a step that left the load uneven. The `starved` experts get no token."""
    trainer = loaded_trainer(world, config)
    balancing = trainer.objectives["routers"]
    balancing.load_state({"load": [[2.5, 0.5, 1, 0]] * 2, "bias": []}, weights_only=False)
    for block in trainer.model.layers:
        block.moe.router.bias[starved] = -100
    before, batch = whole(world, trainer.parameters), next(trainer.batches())
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        trainer.accumulate_gradients(batch)
    assert exchange.called == (config.expert_parallel_degree > 1)
    assert_settings_took_effect(trainer, config)
    gradients = whole(world, {name: p.grad for name, p in trainer.parameters.items()})
    for optimizer in trainer.optimizers.optimizers:
        optimizer.zero_grad()
    norm = trainer.train_step(batch).grad_norm.item()
    changes = {name: x - before[name] for name, x in whole(world, trainer.parameters).items()}
    return before, gradients, norm, changes, balancing.metrics()


@pytest.mark.parametrize(
    ("settings", "starved"),
    [
        (layout(shard=4, expert=4) | HALVES | {"ac_mode": "selective"}, [1]),
        (layout(shard=2, tensor=2) | {"ac_mode": "full"}, []),
        (layout(shard=4, tensor=2, expert=4) | HALVES, [2, 3]),
        (layout(shard=2, context=2, expert=4) | {"enable_cpu_offload": True}, []),
        slow(layout(shard=2, context=2, tensor=2, expert=2), [1]),
        (layout(replicate=2, shard=2, expert=2) | {"fsdp_reshard_after_forward": "always"}, []),
        slow(layout(shard=8, expert=2) | HALVES | {"ac_mode": "full"}, []),
        (layout(shard=2, expert=2) | TRACED | HALVES | {"ac_mode": "selective"}, [2, 3]),
    ],
    ids=lambda x: (
        ",".join(f"{k}={v}" for k, v in x.items() if v != 1) if isinstance(x, dict) else x
    ),
)
def test_every_layout_gives_the_step_of_one_process(tiny, settings, starved):
    def step(**settings):
        model = {"router_aux_loss_coef": 0.5, "router_bias_rate": 0.01}
        config = tiny("qwen3_moe", model=model, max_grad_norm=0.1, **settings)
        return run_ranks(ranks_of(config), _step, config, starved)[0]

    if str(starved) not in _references:
        _references[str(starved)] = step(train_batch_size=8)
    rows = 8 // settings["data_parallel_shard_degree"] // settings["data_parallel_replicate_degree"]
    settings = {"train_batch_size": min(2, rows)} | settings
    expected, found = _references[str(starved)], step(**settings)
    assert_all_equal(found[0], expected[0])
    assert_all_close(found[1], expected[1], 1e-4)
    assert found[2] == pytest.approx(expected[2], rel=1e-4)
    # Where Muon iterates in bfloat16, the gradients' last bits show in its update.
    assert_all_close(found[3], expected[3], 0.046)
    assert found[4]["expert_load"] == expected[4]["expert_load"]
    assert found[4]["router_aux_loss"] == pytest.approx(expected[4]["router_aux_loss"], rel=1e-4)
    assert not np.array(found[4]["expert_load"])[:, starved].any()
    assert not found[1]["layers.0.moe.experts.up_proj.weight"][starved].any()


def _tokens_sent(world, config):
    """Returns how many tokens leave for each rank, and each token's experts, in the first block."""
    trainer, chosen = loaded_trainer(world, config), []
    router = trainer.model.layers[0].moe.router
    router.register_forward_hook(lambda _, __, output: chosen.append(output[1].chosen))
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        trainer.accumulate_gradients(next(trainer.batches()))
    dispatch = next(call for call in exchange.call_args_list if call.args[1].shape[1:] == (40,))
    return dispatch.args[3], chosen[0].flatten(0, 1).tolist()


def test_a_token_travels_once_to_each_rank_that_has_any_of_its_experts(tiny):
    for sent, chosen in run_ranks(2, _tokens_sent, tiny("qwen3_moe", **layout(shard=2, expert=2))):
        ranks = [{expert // 2 for expert in experts} for experts in chosen]
        assert sent == [sum(rank in each for each in ranks) for rank in (0, 1)]
        assert len(chosen) < sum(sent) < 2 * len(chosen)


def _step_with_a_gpus_kernels(world, config):
    with own_triton_kernels() as launched:
        return first_step_on(world, config)["gradients"], launched


def test_tritons_dispatch_and_grouped_matmul_give_the_step_of_one_process(tiny, on_the_cpu):
    skip_without_triton()
    small = {"seq_len": 24, "global_batch_size": 4, "train_batch_size": 2}
    config = tiny("qwen3_moe", **small, **layout(shard=2, expert=2), **HALVES)
    found, launched = run_ranks(2, _step_with_a_gpus_kernels, config)[0]
    assert launched == {"_copy_to_rows", "_sum_of_rows", "_grouped_matmul", "_grouped_gradient"}
    assert_all_close(found, first_step(tiny("qwen3_moe", **small))["gradients"], 1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_routers_logits_are_not_rounded_to_16_bits(dtype):
    torch.manual_seed(0)
    x, weight = (torch.randn(shape).to(dtype).requires_grad_() for shape in ((2, 9, 64), (8, 64)))
    found, exact = linear_into_float32(x, weight), x.double() @ weight.double().T
    assert relative_error(found, exact) < 1e-6
    grad = torch.randn(found.shape)
    ours, theirs = (torch.autograd.grad(y, (x, weight), grad.to(y)) for y in (found, exact))
    assert_all_close(dict(enumerate(ours)), dict(enumerate(theirs)), torch.finfo(dtype).eps)


def _same_batch_twice(world, config):
    trainer = loaded_trainer(world, config)
    batch = next(trainer.batches())
    trainer.accumulate_gradients(batch)
    trainer.objectives["routers"].end_step(torch.zeros((), device=world.device))
    trainer.model.zero_grad()
    trainer.accumulate_gradients(batch)
    return batch, whole(world, {name: p.grad for name, p in trainer.parameters.items()})


def test_the_auxiliary_loss_is_transformers_for_each_layer_without_padding(chatty, tmp_path):
    (model := hf_model("qwen3_moe")).config.router_aux_loss_coef = 0.7
    model.save_pretrained(tmp_path / "base")
    config = chatty(None, forced_load_path=tmp_path / "base", sft={"use_packed": False})
    ((batch, found),) = run_ranks(1, _same_batch_twice, config)
    ids, labels, real = map(
        torch.tensor, (batch["input_ids"], batch["labels"], batch["document_ids"] >= 0)
    )
    output = model(ids, output_router_logits=True)
    losses = [load_balancing_loss_func((each,), 6, 2, real) for each in output.router_logits]
    loss = F.cross_entropy(output.logits.flatten(0, 1), labels.flatten())
    (loss + 0.7 * sum(losses) / len(losses)).backward()
    assert_all_close(
        found, by_our_names(model, spec_of(config).model.architecture, lambda p: p.grad), 1e-4
    )


def test_import_then_export_changes_no_bit(tiny, tmp_path):
    (model := hf_model("qwen3_moe")).save_pretrained(tmp_path / "base")
    start = {"forced_load_path": tmp_path / "base", "export_dtype": "fp32", "train_num_steps": 0}
    run_job(config := tiny(None, **start, **layout(shard=4, expert=2)))
    export, ids = JobFolder.of(config).export, torch.arange(30)[None]
    assert_all_equal(*(load_file(x / "model.safetensors") for x in (export, tmp_path / "base")))
    assert relative_error(load_hf(export)(ids).logits, model(ids).logits) < 1e-6


def test_a_checkpoint_of_four_expert_ranks_resumes_on_one(tiny, toy, capsys):
    def config(name, steps, **settings):
        model = {"router_bias_rate": 0.02} | settings.pop("model", {})
        common = {
            "scheduler": "constant",
            "dataset": {"eval_dirs": [toy / "held-out"]},
            "eval_num_batches": 1,
        }
        return tiny(
            "qwen3_moe", job_name=name, train_num_steps=steps, model=model, **common, **settings
        )

    split = layout(shard=4, expert=4)
    unbroken = run_job(config("unbroken", 6, checkpoint_interval=3, **split))
    job = JobFolder.of(config("unbroken", 6))
    parts = ["model", "optimizer", "scheduler", "data"]
    start = {"forced_load_path": job.checkpoint(3), "forced_load_parts": parts}
    # A branch's first line has the validation of its starting weights.
    assert repeatable(run_job(config("same", 6, **start, **split))[1:]) == repeatable(unbroken[3:])
    alone = run_job(config("alone", 6, **start))[1:]
    assert column(alone, "loss") == pytest.approx(column(unbroken[3:], "loss"), rel=2e-4)
    assert alone[0]["expert_load"] == unbroken[3]["expert_load"]
    assert alone[-1]["eval/held-out/loss"] == pytest.approx(
        unbroken[-1]["eval/held-out/loss"], rel=2e-4
    )
    saved = [
        checkpoint_tensors(JobFolder.of(config(x, 6)).checkpoint(6)) for x in ("same", "unbroken")
    ]
    assert_all_equal(*saved)

    loads = np.array(column(unbroken, "expert_load"))
    bias = checkpoint_tensors(job.checkpoint(6))
    bias = np.stack([bias[f"model.layers.{n}.moe.router.bias"] for n in range(2)])
    assert bias == pytest.approx(0.02 * np.sign(1 - loads).sum(0), abs=1e-6)
    assert main(["export", str(job.root), str(job.root / "out")]) == 2
    assert "router bias cannot be exported" in capsys.readouterr().err
    run_job(config("unbroken", 7, model={"router_bias_rate": 0}))
    assert load_hf(job.export).config.num_experts == 4


def test_adamw_and_lora_span_both_meshes(tiny):
    adamw = [{"opt_class": "torch.optim.AdamW", "opt_cfg": {"lr": 0.01, "fused": True}}]
    for n, settings in enumerate([{}, {"lora": {}}]):
        common = settings | {"optimizer_groups": adamw, "train_num_steps": 3, "train_batch_size": 4}
        alone, split = (
            run_job(tiny("qwen3_moe", job_name=f"{n}-{len(x)}", **common, **x))
            for x in ({}, layout(shard=2, expert=2))
        )
        assert column(split, "grad_norm") == pytest.approx(column(alone, "grad_norm"), rel=1e-3)


def test_muon_takes_each_expert_as_a_matrix_of_its_own():
    torch.manual_seed(0)
    stack, gradient = (
        torch.randn(3, 12, 8),
        torch.randn(3, 12, 8) * torch.arange(1.0, 4)[:, None, None],
    )
    apart = [each.clone() for each in stack]
    for matrix, each in zip([stack, *apart], [gradient, *gradient], strict=True):
        matrix.grad = each
    Muon([stack]).step()
    Muon(apart).step()
    assert torch.equal(stack, torch.stack(apart))


@pytest.mark.parametrize("width", [8, 7], ids=["one kernel", "unaligned"])
@pytest.mark.parametrize("counts", [[3, 0, 5], [0, 0, 0]])
def test_grouped_products(width, counts):
    counts, x = torch.tensor(counts), torch.randn(sum(counts), width, requires_grad=True)
    stack, grad = torch.randn(3, 12, width, requires_grad=True), torch.randn(len(x), 12)
    ours = grouped_matmul(x, stack.mT, counts)
    plain = (stack.repeat_interleave(counts, 0) @ x[..., None])[..., 0]
    torch.testing.assert_close(
        *([y, *torch.autograd.grad(y, (x, stack), grad)] for y in (ours, plain))
    )


def test_flops_count_the_active_experts(tiny):
    model = spec_of(tiny("qwen3_moe")).model.build()
    block = 40 * (32 + 16 + 16 + 32) + 40 * 4 + 2 * 3 * 40 * 54 + 2 * 32 * 24.5
    assert flops_per_token(model, 48) == 6 * (2 * block + 305 * 40)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama3", layout(shard=2, expert=2), "this model is dense"),
        (
            "qwen3_moe",
            layout(shard=8, expert=8),
            r"divide model.n_experts \(4\). Use one of 1, 2, 4",
        ),
        ("qwen3_moe", layout(replicate=2, shard=2, expert=4), r"shard x context ranks \(2\)"),
        ("qwen3_moe", {"model": {"n_active_experts": 5}}, "from 1 to n_experts"),
        ("llama3", {"model": {"n_experts": 4}}, "does not apply to llama3"),
        ("qwen3_moe", {"lora": {}, "model": {"router_bias_rate": 0.1}}, "keeps the routers frozen"),
    ],
)
def test_what_cannot_work(tiny, family, settings, message):
    with pytest.raises(UserError, match=message):
        spec_of(tiny(family, **settings))
