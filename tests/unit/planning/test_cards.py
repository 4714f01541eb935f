from types import SimpleNamespace

import pytest
import torch

from maester.errors import UserError
from maester.hardware.cards import Card, card_named, recognize
from maester.hardware.detection import card_of


@pytest.mark.parametrize(
    ("reported", "card"),
    [
        ("NVIDIA A100-SXM-64GB", Card("A100-64GB", 63.4, 358, has_float8=False)),
        ("NVIDIA A40", Card("A40", 44.3, 149.7, has_float8=False)),
        ("NVIDIA L40S", Card("L40S", 44.4, 362)),
        ("NVIDIA H100", Card("H100-64GB", 63.0, 989)),
        ("NVIDIA B300 SXM6 AC", Card("B300", 267.7, 2250)),
        ("NVIDIA GB300", Card("GB300", 276.5, 2500)),
        ("AMD Instinct MI210", Card("MI210", 64, 181, has_float8=False)),
        ("AMD Instinct MI300A", Card("MI300A", 128, 980.6)),
        ("AMD Instinct MI325X", Card("MI325X", 256, 1307)),
        ("AMD Instinct MI325 OAM", Card("MI325X", 256, 1307)),
        ("AMD Instinct MI355X", Card("MI355X", 288, 2517)),
        ("AMD Instinct MI355 OAM", Card("MI355X", 288, 2517)),
    ],
)
def test_figures_by_the_drivers_name_and_by_ours(reported, card):
    assert recognize(reported) == card_named(reported) == card
    assert card_named(card.name) == card_named(card.name.lower()) == card


@pytest.mark.parametrize(
    ("name", "memory_gib", "teraflops"),
    [
        ("H100", 79.2, 989),
        ("H100-80GB", 79.2, 989),
        ("NVIDIA H100 80GB HBM3", 79.2, 989),
        ("NVIDIA H100 PCIe", 79.2, 756),
        ("NVIDIA H100 NVL", 93.1, 835),
        ("H100 NVL 94GB", 93.1, 835),
        ("H100-94GB", 93.1, 989),
        ("H100 SXM5 94GB", 93.1, 989),
        ("A100", 79.2, 312),
    ],
)
def test_variants_are_told_apart(name, memory_gib, teraflops):
    card = card_named(name)
    assert (card.memory_gib, card.teraflops) == (memory_gib, teraflops)


def test_a_bare_h100_keeps_its_own_memory(monkeypatch):
    answers = SimpleNamespace(total_memory=93 * 2**30, major=9, minor=0)
    module = SimpleNamespace(
        get_device_name=lambda _: "NVIDIA H100", get_device_properties=lambda _: answers
    )
    monkeypatch.setattr(torch, "get_device_module", lambda _: module)
    monkeypatch.setattr(torch.version, "hip", None)
    assert card_of(torch.device("cuda", 0)) == Card("NVIDIA H100", 93, 989)


@pytest.mark.parametrize(
    "name",
    [
        "NVIDIA RTX A4000",
        "NVIDIA RTX A400",
        "NVIDIA A40-12Q",
        "NVIDIA L4",
        "NVIDIA L40",
        "NVIDIA L40S-24Q",
        "NVIDIA H100-20C",
        "NVIDIA H100 MIG 1g.12gb",
        "NVIDIA B300 SXM6 AC MIG 1g.34gb",
        "AMD Instinct MI250",
        "AMD Instinct MI300",
        "AMD Instinct MI308X",
        "AMD Instinct MI350X",
    ],
)
def test_a_similar_card_or_a_slice_is_unknown(name):
    assert recognize(name) is None
    with pytest.raises(UserError, match="is unknown"):
        card_named(name)
