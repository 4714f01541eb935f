"""The arithmetic that a token needs, as MFU counts it."""

from maester.config.architecture import Architecture


def flops_per_token(model: Architecture, seq_len: int, frozen: bool = False) -> float:
    """Matrix products of forward and backward, without recomputation or idle experts.

    Attention counts only the keys that a query sees under the causal mask and the window. It
    ignores document masking, which depends on the data. `frozen` weights, as under LoRA, need no
    product for their gradient.
    """
    heads = model.n_heads * model.head_dim
    feed_forward = 3 * model.ffn_dim * (model.n_active_experts or 1) + model.n_experts
    block = model.dim * (2 * heads + 2 * model.n_kv_heads * model.head_dim + feed_forward)
    weights = model.n_layers * block + model.vocab_size * model.dim
    keys = sum(_mean_keys(seq_len, model.window(layer)) for layer in range(model.n_layers))
    return (4 if frozen else 6) * weights + 12 * heads * keys


def _mean_keys(seq_len: int, window: int) -> float:
    reach = min(window or seq_len, seq_len)
    return (reach * (reach + 1) / 2 + (seq_len - reach) * reach) / seq_len
