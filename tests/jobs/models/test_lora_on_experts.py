"""LoRA and QLoRA on experts, against transformers with the adapters as a change of its weights."""

import shutil

import pytest
import torch
import torch.nn.functional as F
from torchao.quantization import to_nf4

from maester.job.folder import JobFolder
from maester.kernels.nf4 import dequantize_stack, quantize_stack
from tests.support.compare import assert_all_close, assert_all_equal, relative_error
from tests.support.jobs import checkpoint_tensors, first_step, layout, run_job, spec_of
from tests.support.oracle import by_our_names, hf_model, load_hf

ADAMW = [{"opt_class": "torch.optim.AdamW", "opt_cfg": {"lr": 0.01}}]
TRACED = {"compile": True, "compile_backend": "aot_eager"}
with_bytes = pytest.mark.skipif(torch.__version__ < "2.13", reason="FSDP2 cannot shard bytes.")


def _nonzero(name, shape, part):
    generator = torch.Generator().manual_seed(sum(name.encode()))
    return 0.1 * torch.randn(shape, generator=generator)[part]


@pytest.mark.parametrize(
    ("family", "in_4bit", "settings"),
    [
        ("deepseek_v3", False, layout(shard=2, tensor=2, expert=2)),
        ("gemma4_moe", False, layout(tensor=2)),
        pytest.param("glm4_moe", True, layout(shard=4, expert=2), marks=with_bytes),
        ("glm4_moe", True, TRACED | {"ac_mode": "selective"}),
    ],
)
def test_each_adapters_gradient(tiny, tmp_path, family, in_4bit, settings):
    hf_model(family).save_pretrained(tmp_path / "base")
    lora = {"r": 4, "alpha": 12, "target_modules": ["experts"], "load_in_4bit": in_4bit}
    own = {"forced_load_path": tmp_path / "base", "lora": lora, "optimizer_groups": ADAMW}
    own |= {"global_batch_size": 4}
    run_job(plain := tiny(None, job_name="plain", train_num_steps=0, export_dtype="fp32", **own))
    found = first_step(config := tiny(None, **own, **settings), adjust=_nonzero)

    theirs, architecture = load_hf(JobFolder.of(plain).export), spec_of(config).model.architecture
    stacks = {x.removesuffix(".lora_A.weight") for x in found["gradients"] if ".lora_A." in x}
    pairs = {x: [found["weights"][f"{x}.lora_{y}.weight"] for y in "AB"] for x in stacks}
    with torch.no_grad():
        weights = by_our_names(theirs, architecture)
        for name, (a, b) in pairs.items():
            weights[f"{name}.weight"] += 3 * b @ a
    ids, labels = (torch.tensor(found["samples"][x]).long() for x in ("input_ids", "labels"))
    F.cross_entropy(theirs(ids).logits.flatten(0, 1), labels.flatten()).backward()
    of_weights, expected = by_our_names(theirs, architecture, lambda x: x.grad), {}
    for name, (a, b) in pairs.items():
        grad = 3 * of_weights[f"{name}.weight"]
        expected |= {f"{name}.lora_A.weight": b.mT @ grad, f"{name}.lora_B.weight": grad @ a.mT}
    assert len(pairs) >= 6
    assert_all_close(found["gradients"], expected, 1e-4)


def test_each_matrix_of_a_stack_is_quantized_as_torchao_does_it():
    stack = torch.randn(3, 128, 256, generator=torch.Generator().manual_seed(0))
    stack *= torch.tensor([0.01, 1, 100])[:, None, None]
    found = dequantize_stack(quantize_stack(stack), 128, 256, torch.float32)
    for ours, matrix in zip(found, stack, strict=True):
        assert relative_error(ours, to_nf4(matrix).get_original_weight()) < 1e-6


@with_bytes
def test_it_resumes_on_another_layout_and_merges(tiny):
    lora = {"r": 4, "target_modules": ["experts.up_proj", "q_proj"], "load_in_4bit": True}
    settings = {
        "lora": lora,
        "checkpoint_interval": 1,
        "train_num_steps": 2,
        "export_dtype": "fp32",
    }
    run_job(config := tiny("qwen3_moe", **settings, **layout(shard=2, expert=2)))
    saved = checkpoint_tensors((job := JobFolder.of(config)).checkpoint(2))
    shutil.rmtree(job.checkpoint(2))
    run_job(config.changed(**layout()))
    again = checkpoint_tensors(job.checkpoint(2))
    assert_all_equal(
        *({k: v for k, v in x.items() if v.dtype == torch.uint8} for x in (saved, again))
    )
    name = "model.layers.0.moe.experts.up_proj"
    change = 8 * again[f"{name}.lora_B.weight"] @ again[f"{name}.lora_A.weight"]
    base = dequantize_stack(again[f"{name}.weight"], 54, 40, torch.float32)
    merged = load_hf(job.export).model.layers[0].mlp.experts.gate_up_proj[:, 54:]
    assert relative_error(merged - base, change) < 1e-3


def test_a_stack_that_nf4_pads_is_exported(tiny, tmp_path):
    (theirs := hf_model("gemma4_moe")).save_pretrained(tmp_path / "base")
    start = {"forced_load_path": tmp_path / "base", "lora": {"load_in_4bit": True}}
    run_job(config := tiny(None, **start, train_num_steps=0, export_dtype="fp32"))
    ours = load_hf(JobFolder.of(config).export)
    found, plain = (x.model.layers[0].experts.down_proj.detach() for x in (ours, theirs))
    stored = quantize_stack(plain)
    assert torch.equal(found, dequantize_stack(stored, *plain.shape[1:], plain.dtype))


def test_a_warning_names_what_the_default_targets_leave_out(tiny, tmp_path):
    def warnings(family, **lora):
        hf_model(family).save_pretrained(tmp_path / family)
        return " ".join(spec_of(tiny(None, forced_load_path=tmp_path / family, lora=lora)).warnings)

    found = warnings("deepseek_v3")
    assert "kv_b_proj" not in found and "add 'experts'" in found
    config = tiny(None, forced_load_path=tmp_path / "deepseek_v3", lora={})
    assert {"kv_b_proj", "o_proj", "up_proj"} <= {*spec_of(config).config.lora.target_modules}
    assert "no adapters" not in warnings("deepseek_v3", target_modules=["experts", "kv_b_proj"])
    assert "no adapters" not in warnings("llama3")
