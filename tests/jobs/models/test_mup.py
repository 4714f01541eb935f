"""muP in the trainer and in exports."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from maester.cli import main
from maester.errors import UserError
from maester.job.folder import JobFolder
from tests.support.compare import assert_all_close, relative_error
from tests.support.jobs import (
    checkpoint_tensors,
    column,
    first_step,
    fresh_decoder,
    layout,
    loaded_trainer,
    repeatable,
    run_job,
    spec_of,
)
from tests.support.marks import slow
from tests.support.oracle import hf_model, load_hf
from tests.support.ranks import run_ranks

MUP = {"enable_mup": True, "base_model_width": 40, "model_width": 160}
ADAMW = {"opt_class": "torch.optim.AdamW", "opt_cfg": {"lr": 0.01}}


def weights(config, step):
    found = checkpoint_tensors(JobFolder.of(config).checkpoint(step))
    return {name[6:]: value for name, value in found.items() if name.startswith("model.")}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama3", {}),
        ("llama3", {"model": {"tie_embeddings": True}}),
        ("llama3", {"model_name": "qwen3"}),
        ("gemma3", {}),
        ("qwen3_moe", {}),
    ],
)
def test_an_export_gives_the_models_logits(tiny, family, settings):
    factors = {"mup_input_alpha": 3, "mup_output_alpha": 1.7, "base_head_dim": 2}
    config = tiny(
        family,
        **MUP,
        **factors,
        **settings,
        train_num_steps=2,
        train_batch_size=8,
        export_dtype="fp32",
    )
    run_job(config)
    ours, ids = fresh_decoder(spec_of(config).model.architecture), torch.arange(40)[None]
    ours.load_state_dict(weights(config, 2))
    assert (
        relative_error(load_hf(JobFolder.of(config).export)(ids).logits, ours(ids, ids, F.linear))
        < 1e-5
    )


def test_the_base_width_changes_nothing_and_logging_neither(tiny):
    settings = {"train_num_steps": 3, "train_batch_size": 8, "model_weights_only": False}
    logging = {"mup_log_coord_check": True, **MUP, "model_width": 40}
    plain, alone = (
        run_job(tiny("gemma3", job_name="a", **settings)),
        run_job(tiny("gemma3", **logging, **settings)),
    )
    assert repeatable(alone) == repeatable(plain)
    settings["optimizer_groups"] = [ADAMW]  # Muon in bfloat16 turns a last bit into 1e-3.
    whole = run_job(tiny("gemma3", job_name="c", **logging, **settings))
    settings |= {
        "compile": True,
        "compile_backend": "eager",
        "train_batch_size": 2,
        **layout(shard=2, tensor=2),
    }
    split = run_job(tiny("gemma3", job_name="b", **logging, **settings))
    for kind in ("embedding", "attention", "feed_forward", "residual", "logits"):
        assert column(split, f"coord/{kind}") == pytest.approx(
            column(whole, f"coord/{kind}"), rel=1e-5
        )


def test_a_step_is_torchs_with_the_matrices_rate_divided(tiny):
    group = ADAMW | {"opt_cfg": {"lr": 0.01, "weight_decay": 5.0, "eps": 1e-6}}
    config = tiny(
        **MUP, optimizer_groups=[group], scheduler="constant", train_num_steps=1, max_grad_norm=0
    )
    start = first_step(config)
    assert run_job(config)[0]["lr"] == 0.01
    assert start["weights"]["layers.0.attention.q_proj.weight"].shape == (16 * 8, 160)
    assert start["weights"]["layers.0.feed_forward.up_proj.weight"].std() == pytest.approx(
        0.01, rel=0.02
    )
    for name, weight in start["weights"].items():
        weight.grad, ratio = start["gradients"][name], 4 if name.endswith("proj.weight") else 1
        torch.optim.AdamW([weight], 0.01 / ratio, eps=1e-6, weight_decay=5.0 * ratio).step()
    assert_all_close(weights(config, 1), start["weights"], 1e-5)


def _router_and_experts(world, config):
    """The mean sizes of their results, after the steps."""
    trainer, sizes = loaded_trainer(world, config), []
    batches, moe = trainer.batches(), trainer.model.blocks[0].moe
    for _ in range(4):
        trainer.train_step(next(batches))
    moe.router.gate.register_forward_hook(lambda _, __, x: sizes.append(x.abs().mean().item()))
    moe.register_forward_hook(lambda _, __, x: sizes.append(x[0].abs().mean().item()))
    # An update keeps its effect only on the tokens that it was trained on.
    ids = torch.from_numpy(next(batches)["input_ids"][:1]).to(world.device)
    trainer.model(ids, torch.arange(48, device=world.device)[None])
    return np.array(sizes)


@pytest.mark.parametrize("groups", [None, slow([ADAMW])], ids=["default", "AdamW"])
def test_a_routers_logits_and_the_experts_results_keep_their_size_too(tiny, groups):
    def sizes(width, base):
        settings = MUP | {"model_width": width, "base_model_width": base, "scheduler": "constant"}
        config = tiny("qwen3_moe", **settings, optimizer_groups=groups, train_batch_size=8)
        return run_ranks(1, _router_and_experts, config)[0]

    narrow = sizes(40, 40)
    with_mup, without = sizes(640, 40) / narrow, sizes(640, 640) / narrow
    assert (abs(np.log2(with_mup)) < 1).all() and (without > 2.5).all(), (with_mup, without)


@pytest.mark.parametrize("groups", [None, [ADAMW]], ids=["default", "AdamW"])
def test_activations_keep_their_size_only_with_mup(tiny, groups):
    def residual(width, base):
        settings = MUP | {
            "model_width": width,
            "base_model_width": base,
            "job_name": f"{width}-{base}",
        }
        settings |= {
            "train_num_steps": 4,
            "train_batch_size": 8,
            "enable_checkpoint": False,
            "model_weights_only": False,
        }
        return run_job(tiny(**settings, optimizer_groups=groups, mup_log_coord_check=True))[-1][
            "coord/residual"
        ]

    narrow = residual(40, 40)
    assert 0.5 < residual(320, 40) / narrow < 2 < residual(320, 320) / narrow


def test_a_checkpoint_brings_its_mup_along_and_nothing_else_gets_any(tiny, tmp_path, capsys):
    config = tiny("gemma3", **MUP, mup_output_alpha=0.1, train_num_steps=0)
    assert "Export it in float32" in " ".join(spec_of(config).warnings)
    run_job(config)
    root = JobFolder.of(config).root
    assert main(["export", str(root), str(tmp_path / "out")]) == 2
    assert "norm.weight must be multiplied by 0.05" in capsys.readouterr().err
    assert (
        spec_of(tiny(None, job_name="b", forced_load_path=root)).model.architecture
        == spec_of(config).model.architecture
    )
    hf_model("llama3").save_pretrained(tmp_path / "plain")
    for message, changed in {
        "another architecture: mup is": tiny("gemma3", **MUP),
        "is not that of .*: mup is": tiny(
            None, job_name="c", forced_load_path=tmp_path / "plain", **MUP | {"model_width": 48}
        ),
        "no rule for torch.optim.Adadelta": tiny(
            job_name="e", **MUP, optimizer_groups=[{"opt_class": "torch.optim.Adadelta"}]
        ),
    }.items():
        with pytest.raises(UserError, match=message):
            spec_of(changed)
