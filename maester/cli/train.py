"""`maester train`, which is also what `train.py` runs on every rank."""

from maester.cli.ranks import RankMain, rank_parser, run_on_ranks


def run(words: list[str]) -> int:
    parser = rank_parser("train", "Train a job, or resume it from its newest checkpoint.")
    return run_on_ranks(parser, words, _import_main)


def _import_main() -> RankMain:
    from maester.training.startup import run_job

    return run_job
