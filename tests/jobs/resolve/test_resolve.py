"""What is refused, or turned off, before anything is built."""

import re

import pytest

from maester.errors import UserError
from maester.job.folder import JobFolder
from tests.support.jobs import contents, layout, run_job, spec_of


@pytest.mark.parametrize(
    ("settings", "ranks", "message"),
    [
        (
            layout(shard=4),
            2,
            "multiply to 4, as data_parallel_shard_degree (4), but the number of ranks is 2",
        ),
        (
            {"tensor_parallel_degree": 4},
            6,
            "Start a multiple of 4 ranks, or use degrees whose product is one of 1, 2, 3, 6",
        ),
        (layout(tensor=8), 8, "does not divide n_heads (4). Use one of 1, 2, 4."),
        (layout(tensor=2) | {"model": {"n_heads": 6, "n_kv_heads": 3}}, 2, "Use one of 1, 3, 6."),
        (
            layout(tensor=4) | {"seq_len": 50},
            4,
            "multiple of 4, or use the degrees 1 and 1, or 1 and 2.",
        ),
        (layout(context=4) | {"seq_len": 52}, 4, "multiple of 8, or use the degrees"),
        ({"train_batch_size": 3}, 2, "Set train_batch_size to one of 1, 2, 4."),
        ({}, 3, "run on one of 1, 2, 4, 8 data-parallel ranks"),
        ({"gradient_accumulation_steps": 3}, 1, "Set only one of them"),
        ({"dataset": {"num_lanes": 6}}, 4, "Use one of 1, 2, 3, 6 ranks"),
        ({"model": {"vocab_size": 299}}, 1, "has 300 tokens, and the model's vocabulary only 299"),
        ({"mixed_precision_reduce": "fp16"}, 1, "loss scaling"),
        ({"optimizer_groups": [{"opt_class": "torch.optim.Adafactor"}]}, 2, "sharded weights"),
        (
            {"optimizer_groups": [{"opt_class": "torch.optim.SGD", "opt_cfg": {"fused": True}}]},
            2,
            "fused SGD cannot update sharded weights",
        ),
        ({"compile": True, "compile_backend": "inductr"}, 1, "Did you mean 'inductor'?"),
        ({"per_op_sac_force_recompute_mm_shapes_by_fqns": ["wq"]}, 1, "no linear layer has 'wq'"),
        ({"norm_type": "layernorm", "model_weights_only": True}, 1, "cannot be exported"),
        (
            {"forced_load_path": "/nowhere/at/all"},
            1,
            "forced_load_path: /nowhere/at/all does not exist",
        ),
    ],
)
def test_refusals(tiny, tmp_path, settings, ranks, message):
    with pytest.raises(UserError, match=re.escape(message)):
        spec_of(tiny(**settings), ranks)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("enable_compiled_autograd", layout(shard=2), "wrong gradients under FSDP2"),
        ("enable_compiled_autograd", {"ac_mode": "full"}, "whole blocks"),
        ("enable_async_tensor_parallel", layout(tensor=2), "NVIDIA"),
        ("enable_memory_snapshot", {}, "GPU"),
    ],
)
def test_a_speed_setting_that_cannot_apply_gives_one_warning(tiny, name, settings, reason):
    spec = spec_of(tiny(compile=True, **{name: True}, **settings))
    (warning,) = spec.warnings
    assert name in warning and reason in warning
    assert getattr(spec.config, name)
    if name == "enable_memory_snapshot":
        run_job(config := tiny(**{name: True}, profile_freq=1))
        assert not JobFolder.of(config).snapshot(1, 0).parent.exists()
    else:
        assert not getattr(spec.step, name)


def test_without_a_cxx_compiler_a_job_warns_and_runs_eagerly(tiny, monkeypatch, on_the_cpu):
    monkeypatch.setenv("CXX", "no-such-compiler")
    config = tiny(compile=True)
    assert len(run_job(config)) == 6
    assert JobFolder.of(config).log(0).read_text().count("no C++ compiler") == 1


def test_a_restart_that_would_be_another_run_is_refused(tiny, toy):
    run_job(tiny())
    job = JobFolder.of(tiny())
    before = contents(job.root)
    for settings, message in [
        ({"model": {"n_layers": 3}}, "n_layers is 3 here and 2 there"),
        ({"model": {"norm_eps": 0.1}}, "norm_eps"),
        ({"family": "gemma3"}, "model_name is gemma3 here and llama3 there"),
        ({"seed": 1}, "seed is 1, but was 42"),
        ({"dataset": {"num_lanes": 16}}, "num_lanes is 16, but was 8"),
        ({"dataset": {"bos_token": -1}}, "bos_token"),
        ({"dataset": {"drop_tokens": "7,8"}}, "drop_tokens"),
        ({"optimizer_groups": [{"opt_class": "torch.optim.AdamW"}]}, "has its state for Muon"),
        ({"train_num_steps": 3}, "has reached step 6"),
        ({"checkpoint_folder": "other"}, "has its checkpoints in"),
    ]:
        with pytest.raises(UserError, match=message):
            spec_of(tiny(**settings))
    with pytest.raises(UserError, match="seed is 1"):
        run_job(tiny(seed=1))
    assert contents(job.root) == before

    more = {"data_dirs": [toy / "numbers", toy / "animals"], "dataset_weights": [0, 1]}
    allowed = tiny(
        dataset=more, norm_type="rmsnorm", seq_len=64, global_batch_size=4, train_num_steps=8
    )
    assert run_job(allowed)[-1]["tokens"] == 6 * 8 * 48 + 2 * 4 * 64
