"""The job that every trainer in the benchmark gets."""

from typing import Any

from maester.models.family import sizes


def _experts(count: int, active: int) -> dict[str, Any]:
    own = {"n_experts": count, "n_active_experts": active, "router_aux_loss_coef": 0.001}
    return {"model_name": "qwen3_moe", **own}


MODELS: dict[str, dict[str, Any]] = {
    "llama": sizes(576, 6, 9, 3, 1536) | {"model_name": "llama3", "vocab_size": 49_152},
    "moe": sizes(512, 4, 8, 4, 256) | _experts(32, 4) | {"vocab_size": 8192},
    "debug-moe": sizes(128, 4, 4, 2, 192) | _experts(8, 2) | {"vocab_size": 2048},
}
SEQ_LEN = 1024
SEQUENCES_PER_RANK = 2
STEPS = 12
FIRST_TIMED_STEP = 6
MAX_GRAD_NORM = 1.0
ADAMW: dict[str, Any] = {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.0}

# glibc would otherwise map and unmap every large tensor, which nearly halves any trainer's speed.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "17179869184"}
