"""FP8 and MXFP4 files, with transformers' and torchao's decoders as the judges."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from maester.errors import UserError
from maester.hf.quantized import plain_tensors
from maester.job.folder import JobFolder
from tests.support.compare import assert_all_equal
from tests.support.jobs import layout, run_job, spec_of
from tests.support.oracle import hf_model

FP8 = {"quant_method": "fp8", "weight_block_size": [16, 16]}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}


def fp8(*shape):
    return torch.randn(shape).to(torch.float8_e4m3fn)


def in_tiles(values, scales):
    """DeepSeek's last tile may reach over the edge, which transformers decodes only if padded."""
    rows, columns = values.shape
    padded = torch.zeros(16 * scales.size(0), 16 * scales.size(1))
    padded[:rows, :columns] = values.float()
    return Fp8Dequantize(None)._dequantize_one(padded, scales, torch.float32)[:rows, :columns]


def cases():
    """Yields a quantization_config, the stored tensors, and the plain tensor's name and value."""
    torch.manual_seed(0)
    decode = Fp8Dequantize(None)._dequantize_one
    values, scales = fp8(36, 40), torch.rand(3, 3)  # 3 divides 36, and yet a tile has 16 rows.
    plain = in_tiles(values, scales)
    static = {"a.activation_scale": torch.ones(())}
    yield FP8, {"a.weight": values, "a.weight_scale_inv": scales} | static, "a.weight", plain
    groups = {"config_groups": {"g": {"weights": {"block_structure": [16, 16]}}}}
    yield COMPRESSED | groups, {"a.weight": values, "a.weight_scale": scales}, "a.weight", plain
    for scales in torch.rand(()), torch.rand(1), torch.rand(36, 1).bfloat16():
        tensors = {"a.weight": values, "a.weight_scale": scales, "a.input_scale": torch.ones(1)}
        yield COMPRESSED, tensors, "a.weight", values.float() * scales.float()
    values, scales = fp8(3, 32, 48), torch.rand(3, 2, 3)
    yield FP8, {"up": values, "up_scale_inv": scales}, "up", decode(values, scales)

    for kind, name in (
        (torch.float8_e4m3fn, "a.weight"),
        (torch.float4_e2m1fn_x2, "a.weight_packed"),
    ):
        mx = MXTensor.to_mx(torch.randn(10, 96) * torch.rand(10, 1) * 99, kind)
        tensors = {name: mx.qdata, "a.weight_scale": mx.scale.view(torch.uint8).view(10, 3)}
        yield {"quant_method": "mxfp4"}, tensors, "a.weight", mx.dequantize(torch.float32)
    tensors = {"a.weight": mx.qdata.view(torch.int8), "a.scale": mx.scale.view(10, 3)}
    yield FP8, tensors, "a.weight", mx.dequantize(torch.float32)

    blocks = torch.randint(256, (3, 10, 2, 16), dtype=torch.uint8)
    scales = torch.randint(110, 130, (3, 10, 2), dtype=torch.uint8)
    plain = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    yield {"quant_method": "mxfp4"}, {"up_blocks": blocks, "up_scales": scales}, "up", plain


def test_any_part_of_each_format_is_decoded_exactly(tmp_path):
    draw = random.Random(0)
    for table, tensors, name, expected in cases():
        save_file(tensors, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": table}))
        found = plain_tensors(tmp_path)
        assert list(found) == [name]
        assert found[name].shape == expected.shape
        assert torch.equal(found[name].read(), expected)
        for _ in range(20):
            part = tuple(slice(*sorted(draw.sample(range(n + 1), 2))) for n in expected.shape)
            assert torch.equal(found[name].read(part), expected[part])


@pytest.fixture
def quantized(tmp_path):
    """Saves a DeepSeek in FP8 with a block for one more token, and returns its plain weights."""
    hf_model("deepseek_v3").bfloat16().save_pretrained(folder := tmp_path / "in")
    plain = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    plain["model.layers.3.mlp.up_proj.weight"] = torch.ones(20, 48)
    weights = dict(plain)
    for key in [key for key in plain if key.endswith("proj.weight")]:
        scales = torch.rand([-(-size // 16) for size in plain[key].shape]) / 9
        weights |= {key: fp8(*plain[key].shape), f"{key}_scale_inv": scales}
        plain[key] = in_tiles(weights[key], scales).bfloat16()
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": FP8}))
    return plain


def test_an_fp8_model_is_exported_as_a_plain_one(tiny, tmp_path, quantized):
    config = tiny(None, forced_load_path=tmp_path / "in", train_num_steps=0, **layout(shard=2))
    run_job(config)
    export = JobFolder.of(config).export
    assert_all_equal(load_file(export / "model.safetensors"), quantized)
    assert "quantization_config" not in json.loads((export / "config.json").read_text())


NAME = "model.layers.0.mlp.up_proj.weight"
NVFP4 = {NAME: torch.zeros(80, 24, dtype=torch.uint8), f"{NAME}_scale_inv": fp8(80, 3)}


@pytest.mark.parametrize(
    ("table", "tensors", "message"),
    [
        ({"quant_method": "gptq"}, {}, "quantized as 'gptq'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, {}, "quantized as 'NVFP4'"),
        (COMPRESSED | {"transform_config": {"a": 1}}, {}, "rotated"),
        ("fp8", {}, "no table"),
        (None, NVFP4, "neither FP8 nor MXFP4"),
        (FP8, {f"{NAME}_scale_inv": torch.ones(7, 7)}, "neither FP8 nor MXFP4"),
        (FP8, {f"{NAME}_scale_inv": None}, "has no scales"),
        (FP8, {f"{NAME}_zero_point": torch.ones(1)}, "no place for"),
    ],
)
def test_what_cannot_be_decoded_is_refused(tiny, tmp_path, quantized, table, tensors, message):
    folder = tmp_path / "in"
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": table}))
    weights = load_file(folder / "model.safetensors") | tensors
    kept = {key: x.clone() for key, x in weights.items() if x is not None}
    save_file(kept, folder / "model.safetensors")
    with pytest.raises(UserError, match=message):
        spec_of(tiny(None, forced_load_path=folder))
