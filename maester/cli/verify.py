"""`maester verify`"""

from pathlib import Path

from maester.cli.arguments import Parser, checkpoints_at


def run(words: list[str]) -> int:
    parser = Parser("verify", "Check checkpoints against their checksums. Exits 1 on damage.")
    parser.add_argument(
        "source", type=Path, metavar="JOB_OR_CHECKPOINT", help="of a job, all of them"
    )
    checkpoints = checkpoints_at(parser.parse_args(words).source, damaged_too=True)

    from maester.checkpoint.manifest import find_damage

    status = 0
    for checkpoint in checkpoints:
        damage = find_damage(checkpoint)
        print(f"{checkpoint}: {'DAMAGED' if damage else 'whole'}", *damage, sep="\n  ", flush=True)
        status |= bool(damage)
    return status
