"""`maester data tokenize`"""

from contextlib import closing
from pathlib import Path

from maester.cli.arguments import (
    CONFIG_HELP,
    Parser,
    load_with_plugins,
    positive,
    refuse_inside_the_data,
)
from maester.cli.sources import folders_in, print_new_settings, with_all_sources
from maester.launcher import usable_cores


def run(words: list[str]) -> int:
    about = "Write each source as Megatron .bin and .idx files. Run it again to go on after a stop."
    parser = Parser("data tokenize", about, takes_settings=True)
    parser.add_argument("config", metavar="CONFIG", help=CONFIG_HELP)
    parser.add_argument("out", type=Path, metavar="OUT", help="gets a folder for each source")
    parser.add_argument("--workers", type=positive, metavar="N", help="default: the cores")
    arguments, overrides = parser.parse_with_overrides(words)
    given = load_with_plugins(arguments.config, overrides)
    config = with_all_sources(given)
    out = arguments.out.resolve()
    refuse_inside_the_data(out, config.dataset)

    from maester.data.text.checks import open_sources
    from maester.data.text.pretokenize import Tokenization, begun_sources
    from maester.monitor.console import Console
    from maester.resolve.data import require_text
    from maester.resolve.start import newest_start
    from maester.resolve.tokenizer import find_model

    require_text(config)
    targets = folders_in(out, config)
    folders = [folder for _, folder in targets]
    start = newest_start(config)
    _, tokenizer, architecture = find_model(config, start)
    rules = tokenizer.rules(config.dataset.pinned(), architecture.vocab_size)
    trained = open_sources("data_dirs", rules, tokenizer, 1, begun_sources(folders))
    sources = [*trained, *open_sources("eval_dirs", rules, tokenizer, 1)]
    jobs = [
        Tokenization(source, rules, tokenizer, folder)
        for source, folder in zip(sources, folders, strict=True)
    ]

    total = sum(len(job.parts) for job in jobs)
    done = total - sum(len(job.missing()) for job in jobs)
    with closing(Console(None, on_screen=True)) as console:
        for warning in [*tokenizer.warnings, *(x for source in sources for x in source.warnings)]:
            console.warn(warning)
        console.say(f"{done} of {total} parts are done already")
        console.show_progress(done, total)
        for job in jobs:
            for counts in job.run(arguments.workers or usable_cores()):
                done += 1
                console.show_progress(done, total)
                console.say(
                    f"{done}/{total} {job.folder.name}: {counts.documents:,} documents, "
                    f"{counts.tokens:,} tokens, {counts.skipped:,} records skipped"
                )
    print_new_settings(given, targets)
    return 0
