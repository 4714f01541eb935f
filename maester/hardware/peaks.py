"""Peak dense 16-bit FLOP/s of the cards that we know, from their vendors' figures."""

import re

# The first pattern that is found in the device's name counts.
_TERAFLOPS = {
    r"\bA100\b": 312.0,
    r"\bH100\b.*\bPCIe\b": 756.0,
    r"\bH[12]00\b.*\bNVL\b": 835.0,
    r"\bH100\b.*\b(HBM3|SXM5?)\b": 989.0,
    r"\bG?H200\b": 989.0,
    r"\bGB200\b": 2500.0,
    r"\bB200\b": 2250.0,
    r"\bMI250X\b": 191.5,  # One of the card's two dies, which is what a rank has.
    r"\bMI300X\b": 1307.0,
}


def peak_flops(device_name: str) -> float | None:
    """None for an unknown card, or a slice of one: no MFU is better than a wrong one."""
    if "MIG" not in device_name:
        for pattern, teraflops in _TERAFLOPS.items():
            if re.search(pattern, device_name):
                return teraflops * 1e12
    return None
