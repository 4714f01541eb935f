"""`maester preflight`"""

from maester.cli.ranks import RankMain, rank_parser, run_on_ranks


def run(words: list[str]) -> int:
    about = (
        "Test each rank's device, network and disk, and prove the job's step. Exits 1 on a fault."
    )
    return run_on_ranks(rank_parser("preflight", about, needs_config=False), words, _import_main)


def _import_main() -> RankMain:
    from maester.cluster.preflight import run_preflight

    return run_preflight
