"""Every recipe at its real size, as rank 0 of the fewest H100s that it says it is for.

The main jobs also keep their whole batch, and a data worker reads it from text files.
"""

import json
import math
import re
import shutil
import sysconfig
from pathlib import Path
from unittest import mock

import pytest
import torch
from tokenizers import Tokenizer

from maester.cli import main
from maester.config import load_config
from maester.config.loading import recipes
from maester.config.settings import ModelSettings
from maester.hf.files import INDEX_FILE, in_shards
from maester.hf.layout import Naming
from maester.models.hf_format import architecture_to_hf
from maester.models.layers.base import parameter_specs
from maester.models.registry import resolve_architecture
from maester.models.spec import ModelSpec
from maester.speech.sizes import encoder_width, layout_of
from tests.cuda.ahead_of_time import AMD, assert_all_fit
from tests.cuda.jobs import flags, on_text
from tests.support.live import before_call
from tests.support.marks import slow
from tests.support.speech import prepared_records, write_records

RANKS = {
    "demo": 2,
    "gemma3_1b": 8,
    "gemma3_1b_cosine": 8,
    "gemma3_4b": 32,
    "gemma3_4b_sft": 8,
    "gemma3_12b": 128,
    "gemma3_27b": 256,
    "gpt_oss_20b_sft": 8,
    "llama3_8b": 8,
    "llama3_8b_qlora": 1,
    "llama3_70b": 64,
    "qwen3_30b_a3b": 16,
    "qwen3_5_9b_sft": 8,
    "qwen3_5_35b_a3b": 16,
    "smollm2_135m": 1,
    "smollm2_135m_dpo": 1,
    "smollm2_135m_sft": 1,
    "speech_small": 1,
    "speech_stage1": 8,
    "speech_stage2": 8,
}
LIKE_OTHERS = ("gemma3_1b_cosine", "gemma3_4b", "gemma3_12b", "smollm2_135m", "speech_stage1")
LIKE_OTHERS += ("qwen3_5_9b_sft", "qwen3_5_35b_a3b", "gpt_oss_20b_sft")
MAIN_JOBS = (("llama3_8b", 64), ("gemma3_1b", 8))
# A step's launches, matmul TFLOP, and GiB of collectives.
CEILINGS = {("llama3_8b", 64): (12_200, 3000, 265), ("qwen3_30b_a3b", 64): (21_200, 150, 130)}
CASES = [*(slow(*x) if x[0] in LIKE_OTHERS else x for x in RANKS.items()), *CEILINGS]
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_published_model(config, corpus, folder):
    """With the sizes of the recipe's starting weights. They are zeros, and take no disk space."""
    named = {"model_name": config.model_name, "flavor": config.flavor}
    if "SmolLM2" in config.forced_load_path:
        named = {"model_name": "smollm2", "flavor": "135M"}
    elif config.speech:
        named = {"model_name": "llama3", "flavor": "3B"}
    model = resolve_architecture(ModelSettings(**named), 0)
    shutil.copytree(corpus / "tokenizer", folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<start_of_turn>", "<end_of_turn>", "<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    if config.sft and config.lora:  # It starts from an instruct model.
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        stop = {"eos_token_id": tokenizer.token_to_id("<|im_end|>")}
        (folder / "generation_config.json").write_text(json.dumps(stop))
    (folder / "config.json").write_text(json.dumps(architecture_to_hf(model)))
    groups = Naming().groups(parameter_specs(ModelSpec(model).build()))
    shapes = {key: group.shape for group in groups for key in group.keys}
    sizes = {key: 2 * math.prod(shape) for key, shape in shapes.items()}
    files = {}
    for number, keys in enumerate(in_shards(sizes, 4 * 10**9)):  # A host may map no larger ones.
        files |= dict.fromkeys(keys, name := f"model-{number}.safetensors")
        index, end = {}, 0
        for key in keys:
            place = [end, end := end + sizes[key]]
            index[key] = {"dtype": "BF16", "shape": shapes[key], "data_offsets": place}
        header = json.dumps(index).encode().ljust(2**17)
        with (folder / name).open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(file.tell() + end)
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": files}))
    return folder


def write_text_files(folder):
    folder.mkdir()
    for module in Path(sysconfig.get_path("stdlib")).glob("*.py"):
        shutil.copy(module, folder / f"{module.stem}.txt")
    return folder


def write_longest_answers(config, folder):
    places = len(layout_of(config.speech).order)
    record = prepared_records(1, width=encoder_width(config.speech))[0]
    record["answer_codes"] = [0] * ((config.seq_len - 4) // places * places)
    return write_records(folder / "spoken.parquet", [record])


def settings_for(config, ranks, corpus, folder):
    settings = on_text(corpus) | {"dataset.eval_dirs": [], "eval_num_batches": None}
    settings["checkpoint_interval"] = 1000
    if config.forced_load_path:
        published = write_published_model(config, corpus, folder / "published")
        settings |= dict.fromkeys(["forced_load_path", "tokenizer_name"], published)
    if config.sft:
        # The plan is for sequences whose tokens all have labels.
        settings |= {"dataset.data_dirs": [corpus / "orders.jsonl"], "sft.mask_strategy": "all"}
        settings["dataset.num_data_workers"] = 1  # The default, which conversations do not use.
    if config.objective == "dpo":
        settings["dataset.data_dirs"] = [corpus / "preferences.jsonl"]
    if speech := config.speech:
        settings |= {"dataset.data_dirs": [write_longest_answers(config, folder)]}
        settings |= {"dataset.num_data_workers": 1, "dataset.eos_token": None}
        settings |= {"speech.initial_text_ratio": 0, "speech.no_decay": not speech.dynamic_decay}
    if config.train_batch_size == "auto":
        return settings
    if (config.job_name, ranks) in MAIN_JOBS:
        settings["dataset.data_dirs"] = [write_text_files(folder / "text")]
        settings |= {"dataset.text_documents": "paragraph", "dataset.num_data_workers": 1}
    else:  # Further microbatches would repeat the second.
        two = 2 * config.microbatch_size * ranks // config.tensor_parallel_degree
        settings["global_batch_size"] = min(two, config.global_batch_size)
    return settings | {"dataset.dataset_weights": None}


def test_no_recipe_is_left_out():
    assert {*RANKS, "llama3_8b_staged", "llama3_405b", "llama3_8b_ladder"} == recipes().keys()


def test_each_recipe_runs_on_the_fewest_gpus_that_it_names():
    tested = RANKS | {"llama3_8b_staged": 64, "llama3_405b": 512}
    for recipe, path in recipes().items():
        named = re.search(r"(?:for|on) (\d+)(?: to [\d,]+)? GPUs", path.read_text().splitlines()[0])
        assert not named or tested[recipe] == int(named[1]), recipe


@pytest.mark.parametrize(("recipe", "ranks"), CASES)
def test_it_trains_as_planned_and_compiles_for_amd(train, corpus, tmp_path, capsys, recipe, ranks):
    config = load_config(recipe)
    settings = settings_for(config, ranks, corpus, tmp_path)
    outcome = train(recipe, settings, ranks)
    # The toy tokenizer is not Qwen's own.
    outcome.output = outcome.output.replace("Warning: transformers 5 opens", "")
    host_waits = 0
    if config.expert_parallel_degree > 1:
        # An expert layer reads how many rows will arrive in each forward pass of two microbatches.
        blocks, repeated = re.search(r"(\d+) blocks: (\d+) with full", outcome.output).groups()
        host_waits = 2 * (int(blocks) + int(repeated))
    outcome.assert_clean(host_waits=host_waits)

    assert main(["plan", recipe, "--gpu=H100", f"--gpus={ranks}", "--json", *flags(settings)]) == 0
    plan = json.loads(capsys.readouterr().out)
    print(f"{recipe}: planned {plan['peak_memory_gib']:.2f} GiB, took {outcome.peak_gib:.2f}")
    print(f"NCCL: planned {plan['nccl_gib']:.2f} GiB, took {outcome.nccl_gib:.2f}")
    print(outcome.steps[1])
    if (recipe, ranks) in CEILINGS:
        outcome.assert_within(*CEILINGS[recipe, ranks])
    if config.compile:  # There packed documents take FlexAttention, which has tests of its own.
        assert_all_fit(outcome.kernels, AMD)
    assert plan["fits"] and outcome.nccl_gib <= plan["nccl_gib"]
    assert outcome.nccl_gib_after_model == 0
    # The plan has cuBLAS's two workspaces of 32 MiB, which torch 2.16 frees after each product.
    assert 0.9 * outcome.peak_gib < plan["peak_memory_gib"] < 1.1 * outcome.peak_gib + 64 / 1024


@pytest.mark.parametrize("blocks", [2, slow(32)])
def test_each_stage_trains_as_planned_and_frees_the_card_for_the_next(
    train, corpus, tmp_path, capsys, blocks
):
    """Rank 0 is alone, so its checkpoints hold only its own parts."""
    recipe, text = "llama3_8b_staged", on_text(corpus)
    settings = {"model": {"n_layers": blocks}, "global_batch_size": 128, "train_num_steps": 9}
    settings |= {"warmup_steps": 1, "cooldown_steps": 6, "log_freq": 100, "log_layer_norms": True}
    settings |= {"enable_checkpoint": True, "checkpoint_async": False}
    for table, first in {"": 1, "stages.0.": 4, "stages.1.": 7}.items():
        settings |= {f"{table}from_step": first} if table else {}
        settings |= {f"{table}dataset.data_dirs": text["dataset.data_dirs"]}
        settings |= {f"{table}dataset.dataset_weights": [first]}
    settings["stages.1.global_batch_size"] = 32
    outcome = train(recipe, settings, 64, setup=_load_nothing_and_weigh_the_stages)
    for step in (1, 4, 7):
        outcome.assert_clean(step=step)
    assert "Stage 2: steps 7 to 9" in outcome.output and "context 4" in outcome.output

    assert main(["plan", recipe, "--gpu=H100", "--gpus=64", "--json", *flags(text | settings)]) == 0
    stages = json.loads(capsys.readouterr().out)["stages"]
    planned = [each["peak_memory_gib"] for each in stages]
    assert outcome.nccl_gib <= stages[-1]["nccl_gib"] and outcome.nccl_gib > stages[0]["nccl_gib"]
    _, *weighed = (map(float, x) for x in re.findall(r"Weighed: (\S+) (\S+)", outcome.output))
    peaks, held = zip(*weighed, strict=True)
    assert max(held) < 0.1
    assert planned == pytest.approx([*peaks, outcome.peak_gib], rel=0.1)


def _load_nothing_and_weigh_the_stages():
    def weigh():
        peak, held = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
        print(f"Weighed: {peak / 2**30} {held / 2**30}", flush=True)
        torch.cuda.reset_peak_memory_stats()

    before_call("maester.training.startup:run_stage", 0, weigh)
    mock.patch("maester.checkpoint.tensors.StoredTensors._fill", lambda *_: None).start()
