"""torchtitan under FSDP2, with its chunked loss. It reads and tokenizes JSON Lines as it goes."""

import sys
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule

from benchmarks.job import ADAMW, MAX_GRAD_NORM, Job
from benchmarks.timed import ON_GPU


def train(job: Job) -> None:
    if not ON_GPU:
        _pass_the_cpu_off_as_a_gpu()
    if not hasattr(dist, "set_timeout"):
        vars(dist)["set_timeout"] = lambda *_, **__: None
    from torchtitan.components.optimizer import default_adamw
    from torchtitan.models.llama3.config_registry import llama3_debugmodel

    config = llama3_debugmodel()
    config.model_spec = replace(config.model_spec, model=_model(job, config.model_spec.model))
    config.loss.loss_fn.global_vocab_size = job.hf_config["vocab_size"]
    config.dump_folder = str(job.path("torchtitan"))
    config.hf_assets_path = str(job.path("../toy/tokenizer"))
    config.dataloader.dataset_path = str(job.path("text"))
    config.optimizer = default_adamw(**ADAMW)
    config.training = replace(
        config.training,
        local_batch_size=job.sequences_per_rank,
        seq_len=job.seq_len,
        steps=job.all_steps,
        max_norm=MAX_GRAD_NORM,
        mixed_precision_param=job.precision,
        disable_cuda_graphs=not ON_GPU,
    )
    config.activation_checkpoint, config.compile.enable, config.metrics.log_freq = None, True, 10
    config.comm.train_timeout_seconds = config.comm.init_timeout_seconds = 1800
    config.parallelism.spmd_backend = "partial_dtensor"  # Its default needs a newer torch.
    trainer = config.build()
    for module in trainer.model_parts[0].modules():
        if isinstance(module, FSDPModule) and not ON_GPU:  # gloo has no scaled sum.
            module.set_force_sum_reduction_for_comms(True)
    trainer.train()
    trainer.close()


def _model(job: Job, like: Any) -> Any:
    from torchtitan.models import llama3
    from torchtitan.models.common.attention import ScaledDotProductAttention

    given = job.hf_config
    dim, vocab = given["hidden_size"], given["vocab_size"]
    layers = llama3._build_llama3_layers(
        n_layers=given["num_hidden_layers"],
        dim=dim,
        n_heads=given["num_attention_heads"],
        n_kv_heads=given["num_key_value_heads"],
        hidden_dim=given["intermediate_size"],
        rope=replace(like.layers[0].attention.rope, dim=given["head_dim"], max_seq_len=job.seq_len),
        attn_backend="flex",
    )
    for layer in [] if job.document_masking else layers:
        layer.attention.inner_attention = ScaledDotProductAttention.Config()
    return replace(
        like,
        dim=dim,
        vocab_size=vocab,
        tok_embeddings=replace(like.tok_embeddings, num_embeddings=vocab, embedding_dim=dim),
        norm=replace(like.norm, normalized_shape=dim),
        lm_head=replace(like.lm_head, in_features=dim, out_features=vocab),
        layers=layers,
    )


def _pass_the_cpu_off_as_a_gpu() -> None:
    sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = mock.MagicMock()
    answers = {
        "device_count.return_value": 1,
        "current_device.return_value": 0,
        "get_device_name.return_value": "CPU",
        "get_device_properties.return_value": SimpleNamespace(total_memory=2**40),
        "memory_stats.return_value": {},
    }
    with mock.patch.multiple(
        torch._utils,
        _get_available_device_type=lambda: "cpu",
        _get_device_module=lambda _: mock.MagicMock(**answers),
    ):
        from torchtitan.tools import utils
    utils.get_local_device = lambda: torch.device("cpu")
