"""`train.py` on XLA's CPU plug-in, against the CPU itself."""

import os
import runpy
import shutil
import socket
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from maester.job.folder import JobFolder
from maester.training.trainer import Trainer
from tests.support.compare import assert_all_close, assert_all_equal
from tests.support.jobs import checkpoint_tensors, column, metrics_of
from tests.support.live import write_config
from tests.support.ranks import run_alone, run_together

SCRIPT = Path(__file__).parents[2] / "train.py"
ADAMW = [{"opt_class": "torch.optim.AdamW", "opt_cfg": {"lr": 0.003, "fused": True}}]


def _refuse_other_hosts(event, arguments):
    """Before any such request is made."""
    if event == "socket.getaddrinfo" or (
        event == "socket.connect" and arguments[0].family == socket.AF_INET
    ):
        host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0]
        assert host in (None, "127.0.0.1", "localhost"), f"{host} is not this machine"


def _train(path, environment=()):
    """Its status, its device, the first step's gradients, and the compilations after each step."""
    os.environ.update(environment)
    sys.addaudithook(_refuse_other_hosts)
    found, accumulate, step = (
        {"compiled": []},
        Trainer.accumulate_gradients,
        Trainer.update,
    )

    def accumulating(trainer, *args):
        loss, named = accumulate(trainer, *args), trainer.parameters.items()
        if trainer.step == 1:
            found["gradients"] = {k: p.grad.cpu().clone() for k, p in named if p.requires_grad}
        found["device"] = loss.device.type
        return loss

    def stepping(*args):
        result = step(*args)
        if found["device"] == "xla":
            from torch_xla.debug import metrics

            found["compiled"].append(metrics.metric_data("CompileTime")[0])
            found["on the host"] = {x for x in metrics.counter_names() if x.startswith("aten::")}
        return result

    Trainer.accumulate_gradients, Trainer.update = accumulating, stepping
    sys.argv = [str(SCRIPT), str(path)]
    with pytest.raises(SystemExit) as end:
        runpy.run_path(str(SCRIPT), run_name="__main__")
    return found | {"status": end.value.code}


def train(config, folder):
    found = run_alone(_train, write_config(config, folder))
    assert found["status"] == 0 and found["device"] == config.device.replace("auto", "xla")
    assert "Warning" not in JobFolder.of(config).log(0).read_text()
    return found


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama3", {"qk_clip_threshold": 100}),
        ("gemma3", {"loss_chunk_tokens": 40}),
        ("qwen3_moe", {"optimizer_groups": ADAMW}),
    ],
    ids=["llama3", "gemma3", "qwen3_moe"],
)
def test_the_gradients_are_the_cpus_and_the_step_compiles_once(tiny, tmp_path, family, settings):
    settings |= {"document_masking": True, "train_batch_size": 2, "global_batch_size": 6}
    expected = train(on_cpu := tiny(family, job_name="cpu", device="cpu", **settings), tmp_path)
    found = train(config := tiny(family, compile=None, **settings), tmp_path)
    assert_all_close(found["gradients"], expected["gradients"], 1e-4)
    assert len({*found["compiled"][1:]}) == 1, found["compiled"]
    assert found["on the host"] <= {"aten::_local_scalar_dense"}
    losses = [column(metrics_of(each), "loss") for each in (config, on_cpu)]
    assert losses[0] == pytest.approx(losses[1], rel=2e-3)


def test_it_saves_resumes_and_exports_and_the_cpu_goes_on_from_it(tiny, toy, tmp_path):
    def make(name, **settings):
        data = {"eval_dirs": [toy / "held-out"]}
        shared = {"optimizer_groups": ADAMW, "checkpoint_interval": 2, "train_num_steps": 4}
        shared |= {"eval_num_batches": 1, "evaluation": {"prompts": ["a"], "max_new_tokens": 2}}
        return tiny("gemma3", data, job_name=name, train_batch_size=4, **shared, **settings)

    train(unbroken := make("unbroken"), tmp_path)
    job, expected = JobFolder.of(unbroken), metrics_of(unbroken)
    tensors = checkpoint_tensors(job.checkpoint(4))
    table = load_file(job.export / "model.safetensors")["model.embed_tokens.weight"]
    assert torch.equal(table, tensors["model.tok_embeddings.weight"].bfloat16())
    for device in ("xla", "cpu"):
        own = JobFolder.of(config := make(device, device=device))
        shutil.copytree(job.checkpoint(2), own.checkpoint(2))
        train(config, tmp_path)
        found, lines = checkpoint_tensors(own.checkpoint(4)), metrics_of(config)
        assert (
            column(lines, "step") == [3, 4] and own.samples.read_text() == job.samples.read_text()
        )
        for name in ("loss", "eval/held-out/loss"):
            assert lines[-1][name] == pytest.approx(expected[-1][name], rel=1e-5)
        assert_all_equal(found, tensors) if device == "xla" else assert_all_close(
            found, tensors, 1e-4
        )


def test_adapters_on_conversations_train_in_bfloat16_with_static_shapes(chatty, tmp_path):
    settings = {"lora": {}, "mixed_precision_param": "bf16", "loss_chunk_tokens": 8, "seq_len": 96}
    settings |= {"global_batch_size": 2, "optimizer_groups": ADAMW, "sft": {"overlong": "truncate"}}
    runs = [chatty(job_name=x, device=x, **settings) for x in ("xla", "cpu")]
    found, _ = (run_alone(_train, write_config(each, tmp_path)) for each in runs)
    assert found["status"] == 0 and len({*found["compiled"][1:]}) == 1
    ours, theirs = (column(metrics_of(each), "loss") for each in runs)
    assert ours == pytest.approx(theirs, rel=2**-8)


def test_steps_that_log_compile_nothing_new_and_compiling_is_no_hang(tiny, tmp_path):
    settings = {"log_freq": 4, "train_num_steps": 11, "log_layer_norms": True}
    found = train(tiny(train_timeout_seconds=2, model={"n_layers": 4}, **settings), tmp_path)
    assert len({*found["compiled"][1:]}) == 1, found["compiled"]


def test_a_setting_that_cannot_work_is_refused(tiny, tmp_path):
    path = write_config(config := tiny(ac_mode="full"), tmp_path)
    assert run_alone(_train, path)["status"] == 2 and not JobFolder.of(config).root.exists()


def test_several_ranks_are_refused(tiny, tmp_path):
    path, place = write_config(tiny(), tmp_path), {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    calls = [(_train, path, place | {"RANK": str(rank)}) for rank in range(2)]
    assert column(run_together(calls, dict(os.environ)), "status") == [2, 2]
