"""The cards that we know, from their vendors' figures."""

import re
from typing import NamedTuple

from maester.errors import UserError


class Card(NamedTuple):
    name: str
    memory_gib: float
    teraflops: float | None
    """This is the dense peak, in 16 bits with float32 sums."""
    has_bfloat16: bool = True
    has_float8: bool = True


# The first pattern that is found in a device's name counts.
_CARDS = {
    r"\bV100-SXM.*16GB": Card("V100-16GB", 15.8, 125, has_bfloat16=False, has_float8=False),
    r"\bV100-SXM": Card("V100", 31.7, 125, has_bfloat16=False, has_float8=False),
    r"\bV100-PCIE-32GB": Card("V100-PCIe", 31.7, 112, has_bfloat16=False, has_float8=False),
    r"\bV100-PCIE-16GB": Card("V100-PCIe-16GB", 15.8, 112, has_bfloat16=False, has_float8=False),
    r"\bT4$": Card("T4", 14.6, 65, has_bfloat16=False, has_float8=False),
    r"\bA100\b.*40GB": Card("A100-40GB", 39.4, 312, has_float8=False),
    # Leonardo's has 124 SMs where the others have 108, and this is their peak in that ratio.
    r"\bA100\b.*64GB": Card("A100-64GB", 63.4, 358, has_float8=False),
    r"\bA100\b.*80GB": Card("A100", 79.2, 312, has_float8=False),
    # What follows the name of these two marks a virtual GPU, such as A40-12Q.
    r"\bA40$": Card("A40", 44.3, 149.7, has_float8=False),
    r"\bL40S$": Card("L40S", 44.4, 362),
    r"\bH100\b.*\bPCIe\b": Card("H100-PCIe", 79.2, 756),
    r"\bH100\b.*\bNVL\b": Card("H100-NVL", 93.1, 835),
    # The SXM cards of 64 and 94 GB both report a bare "NVIDIA H100". It gets the smaller memory.
    r"^NVIDIA H100$|\bH100\b.*64GB": Card("H100-64GB", 63.0, 989),
    r"\bH100\b.*94GB": Card("H100-94GB", 93.1, 989),
    r"\bH100\b.*\b(HBM3|SXM5?)\b": Card("H100", 79.2, 989),
    r"\bH200\b.*\bNVL\b": Card("H200-NVL", 139.8, 835),
    r"\bH200\b": Card("H200", 139.8, 989),
    r"\bGH200\b.*144G": Card("GH200-144GB", 142.5, 989),
    r"\bGH200\b": Card("GH200", 94.5, 989),
    r"\bB200\b": Card("B200", 178.3, 2250),
    r"\bGB200\b": Card("GB200", 184.0, 2500),
    r"\bB300\b": Card("B300", 267.7, 2250),
    r"\bGB300\b": Card("GB300", 276.5, 2500),
    r"\bRTX 3090$": Card("RTX-3090", 23.6, 71, has_float8=False),
    r"\bRTX 4090$": Card("RTX-4090", 23.5, 165),
    r"\bRTX 5060 Ti$": Card("RTX-5060-Ti", 15.5, 47.4),
    r"\bMI210\b": Card("MI210", 64.0, 181, has_float8=False),
    # This is one of the card's two dies, which is what a rank has.
    r"\bMI250X\b": Card("MI250X", 64.0, 191.5, has_float8=False),
    # Its CPU cores share this memory.
    r"\bMI300A\b": Card("MI300A", 128.0, 980.6),
    r"\bMI300X\b": Card("MI300X", 192.0, 1307),
    # The firmware's names for these two lack the X.
    r"\bMI325(X| OAM)\b": Card("MI325X", 256.0, 1307),
    r"\bMI355(X| OAM)\b": Card("MI355X", 288.0, 2517),
    r"^TPU v4$": Card("TPU-v4", 32.0, 275, has_float8=False),
    r"^TPU v5(e| lite)$": Card("TPU-v5e", 16.0, 197, has_float8=False),
    r"^TPU v5p?$": Card("TPU-v5p", 95.0, 459, has_float8=False),
    r"^TPU v6(e| lite)$": Card("TPU-v6e", 32.0, 918, has_float8=False),
    # This is one of the chip's two devices, which is what a rank has.
    r"^TPU( v7|7x)$": Card("TPU-v7", 96.0, 1153.5, has_float8=False),
}
LARGEST = max(_CARDS.values(), key=lambda card: card.memory_gib)


def recognize(device_name: str) -> Card | None:
    """Returns the card that a driver's name stands for, or None if it is unknown or a MIG slice."""
    if "MIG" in device_name:
        return None
    return next((card for pattern, card in _CARDS.items() if re.search(pattern, device_name)), None)


def peak_flops(device_name: str) -> float | None:
    card = recognize(device_name)
    return card.teraflops * 1e12 if card and card.teraflops else None


def card_named(name: str) -> Card:
    """Finds a card by its name in the table or its driver's. A100 has 80 GB, and H100 is SXM."""

    def normalized(text: str) -> str:
        return re.sub(r"[\W_]|rtx|sxm$|80gb$", "", text.lower())

    same = (card for card in _CARDS.values() if normalized(card.name) == normalized(name))
    card = next(same, None) or recognize(name)
    if card is None:
        known = ", ".join(sorted(each.name for each in _CARDS.values()))
        raise UserError(f"gpu: {name!r} is unknown. Use one of {known}.")
    return card


def is_tpu(card: Card) -> bool:
    return card.name.startswith("TPU")


def has_mxfp8(card: Card) -> bool:
    """Returns whether torchao multiplies in MXFP8 on this card, as on Blackwell's for servers."""
    return bool(re.search(r"\bG?B[23]00\b", card.name))
