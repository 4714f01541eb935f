"""LitGPT's pretraining loop, on tokens that are ready in memory. On CPUs it refuses FSDP."""

from typing import Any
from unittest import mock

import lightning
import torch
from lightning.fabric.strategies import FSDPStrategy
from litgpt import Config, pretrain
from litgpt.args import EvalArgs, TrainArgs
from litgpt.model import Block
from torch.utils.data import DataLoader

from benchmarks.job import ADAMW, MAX_GRAD_NORM, Job
from benchmarks.timed import ON_GPU


def train(job: Job) -> None:
    sharding = FSDPStrategy(auto_wrap_policy={Block}) if ON_GPU else "ddp"
    fabric = lightning.Fabric(
        accelerator="cuda" if ON_GPU else "cpu",
        devices=job.ranks,
        strategy=sharding if job.ranks > 1 else "auto",
        precision="bf16-mixed" if job.precision == "bfloat16" else "32-true",
    )
    fabric.launch()
    rows: Any = torch.tensor([[*x["input_ids"], x["labels"][-1]] for x in job.samples()])
    loader = DataLoader(rows, job.sequences_per_rank)
    sequences = job.sequences_per_rank * job.ranks
    arguments = TrainArgs(
        global_batch_size=sequences,
        micro_batch_size=job.sequences_per_rank,
        max_tokens=job.all_steps * sequences * job.seq_len,
        max_norm=MAX_GRAD_NORM,
        lr_warmup_steps=1,
        log_interval=10,
        tie_embeddings=job.hf_config["tie_word_embeddings"],
    )
    compiler = torch.compile if job.hf_config["model_type"] == "llama" else _compile_parts
    with (
        mock.patch.object(torch, "compile", compiler),
        mock.patch.multiple(
            pretrain,
            get_dataloaders=lambda *_: (loader, loader),
            # Left to itself, it fuses AdamW only on GPUs.
            instantiate_torch_optimizer=lambda _, x, **__: torch.optim.AdamW(
                x, **ADAMW, fused=True
            ),
            validate=mock.DEFAULT,
            save_checkpoint=mock.DEFAULT,
        ),
    ):
        unused = ("initial_checkpoint_dir", "resume", "data", "tokenizer_dir", "tokenizer")
        pretrain.main(
            fabric,
            job.ranks,
            seed=0,
            config=_model(job),
            out_dir=job.path("litgpt"),
            train=arguments,
            eval=EvalArgs(final_validation=False),
            optimizer="AdamW",
            **dict.fromkeys(unused),
        )


def _compile_parts(model: Any, compiler: Any = torch.compile) -> Any:
    """Its attention fills a window's mask row by row in Python. The compiler unrolls that loop,
    and at 4,096 rows has not finished after 15 minutes. So it gets only the rest of a block."""
    for name, part in model.named_modules():
        if name.endswith(".mlp") or type(part).__name__ == "RMSNorm":
            part.forward = compiler(part.forward)
    return model


def _model(job: Job) -> Config:
    """Its smallest published model of the family, in the job's sizes."""
    given = job.hf_config
    names = {
        "n_layer": "num_hidden_layers",
        "n_embd": "hidden_size",
        "n_head": "num_attention_heads",
        "n_query_groups": "num_key_value_heads",
        "head_size": "head_dim",
        "intermediate_size": "intermediate_size",
        "vocab_size": "vocab_size",
        "padded_vocab_size": "vocab_size",
    }
    sizes = {theirs: given[ours] for theirs, ours in names.items()} | {"block_size": job.seq_len}
    if given["model_type"] == "llama":
        return Config.from_name("Llama-3.2-1B", **sizes)
    windowed = [int(kind == "sliding_attention") for kind in given["layer_types"]]
    return Config.from_name(
        "Gemma-3-1b-it",
        **sizes,
        sliding_window_size=given["sliding_window"],
        sliding_window_indices=windowed,
        rope_indices=windowed,
    )
