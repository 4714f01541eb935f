import copy
import math

import pytest
import torch
import transformers

from maester.config.settings import ModelSettings
from maester.errors import UserError
from maester.models.hf_format import architecture_from_hf, architecture_to_hf
from maester.models.initialization import initial_weights
from maester.models.layers.parameters import ParameterSpec
from maester.models.registry import FAMILIES, differences, resolve_architecture
from maester.models.spec import parameter_shapes

# Of Gemma and Qwen3.5, the text model's.
PUBLISHED = {
    ("gemma3", "270M"): 268_098_176,
    ("gemma3", "1B"): 999_885_952,
    ("gemma3", "4B"): 3_880_263_168,
    ("gemma3", "12B"): 11_766_034_176,
    ("gemma3", "27B"): 27_009_346_304,
    ("llama3", "1B"): 1_235_814_400,
    ("llama3", "3B"): 3_212_749_824,
    ("llama3", "8B"): 8_030_261_248,
    ("llama3", "70B"): 70_553_706_496,
    ("llama3", "405B"): 405_853_388_800,
    ("llama2", "7B"): 6_738_415_616,
    ("llama2", "13B"): 13_015_864_320,
    ("llama2", "70B"): 68_976_648_192,
    ("smollm2", "135M"): 134_515_008,
    ("qwen3", "0.6B"): 596_049_920,
    ("qwen3", "8B"): 8_190_735_360,
    ("qwen3_moe", "30B-A3B"): 30_532_122_624,
    ("qwen3", "1.7B"): 1_720_574_976,
    ("qwen3", "4B"): 4_022_468_096,
    ("qwen3", "14B"): 14_768_307_200,
    ("qwen3", "32B"): 32_762_123_264,
    ("qwen3_moe", "235B-A22B"): 235_093_634_560,
    ("qwen3_5", "0.8B"): 752_393_024,
    ("qwen3_5", "2B"): 1_881_825_088,
    ("qwen3_5", "4B"): 4_205_751_296,
    ("qwen3_5", "9B"): 8_953_803_264,
    ("qwen3_5", "27B"): 26_895_998_464,
    ("qwen3_5_moe", "35B-A3B"): 34_660_610_688,
    ("qwen3_5_moe", "122B-A10B"): 122_111_526_912,
    ("qwen3_5_moe", "397B-A17B"): 396_346_350_336,
    ("qwen3_next", "80B-A3B"): 79_674_391_296,
    ("qwen2", "0.5B"): 494_032_768,
    ("qwen2", "1.5B"): 1_543_714_304,
    ("qwen2", "3B"): 3_085_938_688,
    ("qwen2", "7B"): 7_615_616_512,
    ("qwen2", "14B"): 14_770_033_664,
    ("qwen2", "32B"): 32_763_876_352,
    ("qwen2", "72B"): 72_706_203_648,
    ("mistral", "7B-v0.1"): 7_241_732_096,
    ("mistral", "7B"): 7_248_023_552,
    ("mistral", "12B"): 12_247_782_400,
    ("mistral", "24B"): 23_572_403_200,
    ("olmo2", "1B"): 1_484_916_736,
    ("olmo2", "7B"): 7_298_617_344,
    ("olmo2", "13B"): 13_716_198_400,
    ("olmo2", "32B"): 32_234_279_936,
    ("olmo3", "7B"): 7_298_011_136,
    ("olmo3", "32B"): 32_233_522_176,
    ("deepseek_v3", "16B-A3B"): 15_960_108_544,
    ("deepseek_v3", "671B"): 671_026_404_352,
    ("glm4_moe", "106B-A12B"): 106_852_245_504,
    ("glm4_moe", "355B-A32B"): 352_797_814_784,
    ("gpt_oss", "20B"): 20_914_757_184,
    ("gpt_oss", "120B"): 116_829_156_672,
    ("gemma4", "E2B"): 4_628_569_344,
    ("gemma4", "E4B"): 7_463_013_376,
    ("gemma4", "26B-A4B"): 25_233_141_760,
    ("gemma4", "31B"): 30_697_345_280,
}


def architecture(model_name, flavor="debugmodel", **settings):
    return resolve_architecture(
        ModelSettings(model_name=model_name, flavor=flavor, **settings), 300
    )


def test_every_flavor_has_a_published_count():
    flavors = {(name, flavor) for name in FAMILIES for flavor in FAMILIES[name].flavors}
    assert flavors == PUBLISHED.keys() | {(name, "debugmodel") for name in FAMILIES}


@pytest.mark.parametrize(("model_name", "flavor"), PUBLISHED)
def test_parameter_count_here_and_in_transformers(model_name, flavor):
    model = architecture(model_name, flavor)
    assert sum(map(math.prod, parameter_shapes(model).values())) == PUBLISHED[model_name, flavor]
    config = transformers.AutoConfig.for_model(**architecture_to_hf(model))
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(config)
    assert theirs.num_parameters() == PUBLISHED[model_name, flavor]
    assert not differences(architecture_from_hf(config.to_dict()), model)


def test_a_debug_model_takes_the_tokenizers_vocabulary():
    assert architecture("gemma3").vocab_size == 300


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_name": "llama"}, "llama3, llama2"),
        ({"flavor": "9B"}, "1B, 3B, 8B, 70B"),
        ({"model": {"n_kv_heads": 3}}, "must divide n_heads"),
        ({"model": {"dim": 130}}, "set model.head_dim"),
        ({"model": {"sliding_window": 4}}, "does not apply to llama3"),
        ({"flavor": "custom"}, "model.dim: is required"),
    ],
)
def test_impossible_models(settings, message):
    with pytest.raises(UserError, match=message):
        architecture(**{"model_name": "llama3"} | settings)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "phi3"}, "model_type is 'phi3'"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"layer_types": ["sliding_attention"] * 4}, "layer_types"),
        ({"per_layer_config": {"1": {"intermediate_size": 8}}}, "per_layer_config"),
        ({"rope_scaling": "yarn"}, "wrong type"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "relu"}, "hidden_act"),
        ({"rope_scaling": {"rope_type": "longrope", "factor": 2}}, "rope_type"),
    ],
)
def test_a_foreign_feature_is_refused_and_not_ignored(change, message):
    with pytest.raises(UserError, match=message):
        architecture_from_hf(architecture_to_hf(architecture("llama3")) | change)


@pytest.mark.parametrize(
    ("rope", "ignored"),
    [
        ({"rope_type": "yarn", "factor": 2}, {"attn_factor": 0.9, "low_freq_factor": 2}),
        ({"rope_type": "linear", "factor": 2}, {"original_max_position_embeddings": 64}),
        ({"rope_type": "default"}, {"factor": 2, "mrope_section": [4, 6, 6]}),
    ],
    ids=str,
)
def test_a_key_of_rope_that_transformers_ignores_is_ignored(rope, ignored):
    plain = architecture_to_hf(architecture("llama3"))
    configs = [plain | {"rope_scaling": each} for each in (rope, rope | ignored)]
    rotary = transformers.models.llama.modeling_llama.LlamaRotaryEmbedding
    theirs = [rotary(transformers.LlamaConfig(**copy.deepcopy(each))) for each in configs]
    assert torch.equal(*(x(torch.zeros(1), torch.arange(99)[None])[1] for x in theirs))
    assert architecture_from_hf(configs[0]) == architecture_from_hf(configs[1])


@pytest.mark.parametrize(
    ("model_name", "change"),
    [
        ("mistral", {"layer_types": ["full_attention"] * 4}),
        ("qwen2", {"layer_types": ["sliding_attention", "full_attention"] * 2}),
        ("olmo3", {"rope_parameters": {"sliding_attention": {"rope_type": "linear"}}}),
        ("deepseek_v3", {"scoring_func": "softmax"}),
        ("deepseek_v3", {"topk_method": "greedy"}),
        ("deepseek_v3", {"moe_layer_freq": 2}),
        ("gemma4", {"use_bidirectional_attention": "all"}),
        ("gemma4", {"per_layer_config": {"0": {"head_dim": 8}}}),
        ("gemma4", {"vocab_size_per_layer_input": 100}),
    ],
    ids=str,
)
def test_so_is_a_key_of_one_family(model_name, change):
    with pytest.raises(UserError, match=next(iter(change))):
        architecture_from_hf(architecture_to_hf(architecture(model_name)) | change)


@pytest.mark.parametrize("model_name", sorted(FAMILIES.keys() - {"qwen3_moe", "gemma3"}))
def test_keys_that_a_config_leaves_out_mean_what_they_do_in_transformers(model_name):
    kept = ["model_type", "intermediate_size", "num_hidden_layers", "vocab_size"]
    given = {key: architecture_to_hf(architecture(model_name))[key] for key in kept}
    given |= {"hidden_size": 1024}
    given |= {"num_attention_heads": 128 if model_name == "deepseek_v3" else 32}
    filled = transformers.AutoConfig.for_model(**given).to_dict()
    assert not differences(architecture_from_hf(given), architecture_from_hf(filled))


def test_initial_weights_depend_on_seed_and_name_but_not_on_the_part():
    spec = ParameterSpec((3000, 70), "lm_head", std=0.02)

    def draw(seed=1, name="output.weight", part=(slice(0, 3000), slice(0, 70))):
        return initial_weights(seed, name, spec, part)

    whole, part = draw(), (slice(901, 2010), slice(35, 70))
    assert torch.equal(draw(part=part), whole[part])
    assert len(whole.unique(dim=0)) == 3000
    assert whole.std().item() == pytest.approx(0.02, rel=0.01)
    assert not torch.equal(draw(seed=2), whole)
    assert not torch.equal(draw(name="tok_embeddings.weight"), whole)
