"""`maester preflight`"""

from maester.cli.ranks import run_on_ranks


def run(words: list[str]) -> int:
    about = "Test each rank's device, network and disk. Exits 1 if one is broken."
    work = "maester.cluster.preflight:run_preflight"
    return run_on_ranks("preflight", about, words, work, needs_config=False)
