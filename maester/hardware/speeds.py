"""How fast a card's memory and links are, by its vendor's figures, for estimates of time."""

from typing import NamedTuple

from maester.hardware.cards import Card, recognize


class Speeds(NamedTuple):
    memory: float
    """The card reads or writes this many GB/s of its own memory."""
    link: float
    """It sends this many GB/s to the other cards of its node."""
    reached_share: float = 0.68
    """A large matmul reaches this share of its peak FLOP/s."""


_PCIE3, _PCIE4, _PCIE5 = 16, 32, 64
# These two shares are fitted to published runs, which on AMD's cards are far below their peaks.
_OF_MI200, _OF_MI300 = 0.36, 0.28
_UNKNOWN = Speeds(1000, 200)
_SPEEDS = {
    "V100": Speeds(900, 150),
    "V100-PCIe": Speeds(900, _PCIE3),
    "T4": Speeds(320, _PCIE3),
    "A100": Speeds(2039, 300),
    "A100-40GB": Speeds(1555, 300),
    "A100-64GB": Speeds(1640, 300),
    "A40": Speeds(696, _PCIE4),
    "L40S": Speeds(864, _PCIE4),
    "H100": Speeds(3350, 450),
    "H100-PCIe": Speeds(2000, _PCIE5),
    "H100-NVL": Speeds(3900, _PCIE5),
    "H100-64GB": Speeds(1600, 450),
    "H100-94GB": Speeds(2400, 450),
    "H200": Speeds(4800, 450),
    "H200-NVL": Speeds(4800, _PCIE5),
    "GH200": Speeds(4000, 450),
    "GH200-144GB": Speeds(4900, 450),
    **dict.fromkeys(["B200", "GB200", "B300", "GB300"], Speeds(8000, 900)),
    "RTX-3090": Speeds(936, _PCIE4),
    "RTX-4090": Speeds(1008, _PCIE4),
    "RTX-5060-Ti": Speeds(448, _PCIE4),
    "MI210": Speeds(1638, _PCIE4, _OF_MI200),
    "MI250X": Speeds(1638, 150, _OF_MI200),
    "MI300A": Speeds(5300, 384, _OF_MI300),
    "MI300X": Speeds(5300, 448, _OF_MI300),
    "MI325X": Speeds(6000, 448, _OF_MI300),
    "MI355X": Speeds(8000, 538, _OF_MI300),
}


def speeds_of(card: Card) -> Speeds:
    """Takes a card by the table's name or the driver's. V100-16GB counts as a V100."""
    name = card.name if " " not in card.name else (recognize(card.name) or card).name
    return _SPEEDS.get(name) or _SPEEDS.get(name.rpartition("-")[0], _UNKNOWN)
