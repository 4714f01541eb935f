"""`maester hardware`"""

import json

from maester.cli.arguments import Parser
from maester.launcher import usable_cores


def run(words: list[str]) -> int:
    parser = Parser("hardware", "Say which devices this machine has, and what they can do.")
    parser.add_argument("--json", action="store_true", help="print a JSON list")
    arguments = parser.parse_args(words)

    from maester.hardware.detection import detect

    found = detect(usable_cores())
    if arguments.json:
        rows = [vars(each) | (each.card._asdict() if each.card else {}) for each in found]
        print(json.dumps([{k: v for k, v in row.items() if k != "card"} for row in rows], indent=2))
        return 0
    for kind, count, card, remark in (vars(each).values() for each in found):
        facts = [
            f"{count} core(s)" if kind == "CPU" else f"{count} x {card.name if card else kind}"
        ]
        if card:
            facts += [
                f"{card.memory_gib:,.1f} GiB",
                f"{'' if card.has_bfloat16 else 'no '}bfloat16",
                f"{'' if card.has_float8 else 'no '}float8",
                f"peak {card.teraflops:,g} TFLOP/s" if card.teraflops else "peak unknown",
            ]
        print(f"{kind:<6}{', '.join(facts)}{remark and f': {remark}'}")
    return 0
