"""The job that every trainer in the benchmark gets."""

from typing import Any

from maester.models.family import sizes

MODELS: dict[str, dict[str, Any]] = {
    "llama3": sizes(576, 6, 9, 3, 1536) | {"vocab_size": 49_152},
    "qwen3_moe": sizes(512, 4, 8, 4, 256)
    | {"vocab_size": 8192, "n_experts": 32, "n_active_experts": 4, "router_aux_loss_coef": 0.001},
}
SEQ_LEN = 1024
SEQUENCES_PER_RANK = 2
STEPS = 12
FIRST_TIMED_STEP = 6
MAX_GRAD_NORM = 1.0
ADAMW: dict[str, Any] = {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.0}

# glibc would otherwise map and unmap every large tensor, which nearly halves any trainer's speed.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "17179869184"}
