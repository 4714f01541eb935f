"""Runs one of torchtitan's own recipes on toy text, as a script for the timeline to record."""

import argparse
import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

import torch

RECIPES = {
    "llama3_8b": "torchtitan_recipes.models.llama3:llama3_8b",
    "qwen3_30b_a3b": "torchtitan_recipes.tests.models.qwen3:qwen3_30b_a3b",
}
CHECKPOINTING = {
    "none": None,
    "selective": "torchtitan.distributed.activation_remat:DefaultActivationRematConfig",
    "full": "torchtitan.distributed.activation_remat:FullActivationRematConfig",
}
ACTIVE_EXPERTS = 8


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=RECIPES)
    parser.add_argument("corpus", type=Path, help="the toy corpus, which also takes the output")
    for name in ("--seq-len", "--global-batch", "--microbatch", "--expert-ranks"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--checkpointing", choices=CHECKPOINTING, required=True)
    parser.add_argument("--reshard", choices=["default", "never"], required=True)
    parser.add_argument("--reduce", choices=["each", "once"], required=True)
    return parser.parse_args()


def toy_dataset(folder):
    (path := folder / "data.json").write_text(
        "\n".join(json.dumps({"text": f"Line {n}. " * 500}) for n in range(4096))
    )
    dataset = resolve_name("torchtitan.components.data.text_datasets:DATASETS")["c4_test"]
    source = replace(dataset.source, load_dataset_kwargs={"data_files": str(path)})
    return replace(dataset, source=source)


def configure(options):
    config = resolve_name(RECIPES[options.recipe])(options.seq_len)
    (folder := options.corpus / "titan").mkdir(exist_ok=True)
    config.dump_folder, config.hf_assets_path = str(folder), str(options.corpus / "tokenizer")
    config.dataloader.dataset = replace(config.dataloader.dataset, dataset=toy_dataset(folder))
    config.training = replace(
        config.training,
        num_tokens_per_microbatch_per_dp_rank=options.microbatch * options.seq_len,
        num_tokens_per_train_step=options.global_batch * options.seq_len,
        disable_cuda_graphs=True,  # A graph would hide its launches from the recording.
    )
    policy = CHECKPOINTING[options.checkpointing]
    config.activation_remat = policy and resolve_name(policy)()
    config.parallelism.fsdp_reshard_after_forward = options.reshard
    config.parallelism.fsdp_defer_gradient_reduction = options.reduce == "once"
    if options.expert_ranks > 1:  # The model's own settings say how its experts are split.
        config.parallelism.expert_parallel_degree = options.expert_ranks
        build = resolve_name("torchtitan.models.qwen3:build_model_config")
        config.model = build("30B-A3B", seq_len=options.seq_len, parallelism=config.parallelism)
    config.metrics.enable_tensorboard = config.profiler.enable_profiling = False
    return config


def route_evenly(options):
    """Makes the host read that all expert ranks send it equal shares."""
    rows = options.microbatch * options.seq_len * ACTIVE_EXPERTS // options.expert_ranks
    if options.expert_ranks > 1:
        os.environ["NULL_GPU_LIST_LENGTH"] = str(options.expert_ranks)
        os.environ["NULL_GPU_LIST_EVEN"] = os.environ["NULL_GPU_LIST_ODD"] = str(rows)


if __name__ == "__main__":
    options = parse()
    route_evenly(options)
    torch.cuda.reset_peak_memory_stats = lambda *_: None  # torchtitan does so whenever it logs.
    # These recipes need no torchao, and the prototypes of its 0.18 fail to load with Triton 3.9.
    sys.modules["torchao"] = None
    # FlashAttention 3 is not installed, and cuDNN has no stand-in. So torch's own kernel runs, and
    # the benchmark prices it as FlashAttention 3.
    torch.backends.cuda.enable_cudnn_sdp(False)
    mock.patch("torchtitan.tools.utils.get_cuda_flash_attention_impl", return_value=None).start()
    configure(options).build().train()
