"""The speeds that the model assumes, with their sources. None of them was measured here."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Constants:
    """The defaults describe H100s of 700 W, in seconds, bytes/s and FLOP/s."""

    # These three follow the H100 tables of ai-dynamo/aiconfigurator.
    bfloat16: float = 720e12
    float8: float = 1200e12
    matmul_ramp: float = 100
    """A matmul costs as much as if its inner dimension were this much longer."""
    # These two are estimates.
    tf32: float = 360e12
    float32: float = 50e12
    grouped: float = 600e12
    """It lies between the 524 of pytorch/ao#2490 and the 705 of pytorch/pytorch#156203."""
    triton_matmul: float = 540e12
    """Maester's own matmuls, which are not tuned, are estimated at three quarters of cuBLAS."""
    delta_rule: float = 38e12
    delta_rule_backward: float = 25e12
    """QwenLM/FlashQLA times fla-core's at 0.47 and 1.44 ms for 8,192 tokens of 32 heads on an H200.

    Those times are stretched here by the ratio of the two cards' memory speeds.
    """

    # The rates of attention are for the forward and the backward pass. The next five follow the
    # figures of the FlashAttention-3 paper, arXiv 2407.08608.
    cudnn: tuple[float, float] = (560e12, 530e12)
    flash2: tuple[float, float] = (355e12, 330e12)
    flash3: tuple[float, float] = (640e12, 570e12)
    attention_ramp: float = 300
    """Attention costs as much as if each query saw this many more keys."""
    narrow_heads: float = 0.8
    """Heads that are narrower than 128 reach this share of those rates."""
    triton: tuple[float, float] = (425e12, 330e12)
    """These are FlexAttention's in pytorch/pytorch#137036, scaled from heads of 64."""

    clock: float = 1
    """It scales all the rates above, as a lower power limit does."""

    # These two follow aiconfigurator's h100_sxm.yaml.
    hbm: float = 0.8 * 3.35e12
    kernel_floor: float = 3e-6
    """Every kernel takes this long besides its work."""

    # These two follow aiconfigurator's table for NCCL, and the hops follow NCCL's tuning.cc.
    nvlink: float = 340e9
    latency: float = 10e-6
    nvlink_hop: float = 3.4e-6
    network_hop: float = 14e-6
    # These two are for one GPU, and follow network/README.md in stas00/ml-engineering.
    network: float = 45e9
    pcie: float = 55e9
    beside_nccl: float = 0.75
    """A kernel keeps this share of its speed beside a collective that fills NVLink.

    pytorch/pytorch#179937 finds such matmuls 30 to 40% slower.
    """

    host: float = 1
    """It scales the CPU time that the recording took."""
    launch: float = 4e-6
    """A real driver is estimated to add this to the host's time for each launch."""
    queue: int = 1024
    """The host is estimated to run at most this many operations ahead of a stream."""

    # The stand-in cannot see which attention kernel a card would take, nor what a mask hides.
    sdpa: str = "cudnn"
    """torch prefers cuDNN on an H100."""
    varlen: str = "flash2"
    flex: str = "triton"
    document: float = math.inf
    """Packed documents have this length, or else that of the sequence."""
    flex_window: float = math.inf
    """FlexAttention has this sliding window, or else is causal."""
    flex_context_ranks: int = 1
    """FlexAttention's keys are those of this many ranks."""


WITHOUT_HOST = {"host": 0, "launch": 0}
