"""`maester hardware`"""

import json
from typing import TYPE_CHECKING, Any

from maester.cli.arguments import Parser
from maester.launcher import usable_cores

if TYPE_CHECKING:
    from maester.hardware.detection import DeviceGroup


def run(words: list[str]) -> int:
    parser = Parser("hardware", "Say which devices this machine has, and what they can do.")
    parser.add_argument("--json", action="store_true", help="print a JSON list")
    arguments = parser.parse_args(words)

    from maester.hardware.detection import detect

    found = detect(usable_cores())
    if arguments.json:
        print(json.dumps([_as_json(devices) for devices in found], indent=2))
    else:
        for devices in found:
            print(_as_line(devices))
    return 0


def _as_json(devices: "DeviceGroup") -> dict[str, Any]:
    card = devices.card._asdict() if devices.card else {}
    return {"kind": devices.kind, "count": devices.count, "remark": devices.remark, **card}


def _as_line(devices: "DeviceGroup") -> str:
    card = devices.card
    if devices.kind == "CPU":
        facts = [f"{devices.count} core(s)"]
    else:
        facts = [f"{devices.count} x {card.name if card else devices.kind}"]
    if card:
        facts += [
            f"{card.memory_gib:,.1f} GiB",
            "bfloat16" if card.has_bfloat16 else "no bfloat16",
            "float8" if card.has_float8 else "no float8",
            f"peak {card.teraflops:,g} TFLOP/s" if card.teraflops else "peak unknown",
        ]
    remark = f": {devices.remark}" if devices.remark else ""
    return f"{devices.kind:<6}{', '.join(facts)}{remark}"
