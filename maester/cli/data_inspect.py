"""`maester data inspect`"""

from maester.cli.arguments import CONFIG_HELP, Parser, load_with_plugins, warn_once
from maester.config.stages import blaming, spans_of
from maester.errors import printable


def run(words: list[str]) -> int:
    about = "Check each source, and say what it holds and how often the run will read it."
    parser = Parser("data inspect", about, takes_settings=True)
    parser.add_argument("config", metavar="CONFIG", help=CONFIG_HELP)
    arguments, overrides = parser.parse_with_overrides(words)
    config = load_with_plugins(arguments.config, overrides)

    from maester.data.dataset import Position
    from maester.resolve.replay import batch_of_stage, view_data
    from maester.resolve.run import last_step

    warn = warn_once()
    saved = None
    for span in spans_of(config, batch_of_stage):
        with blaming(config, span.number):
            view = view_data(span.config, span.number, saved)
            steps = span.steps if config.stages else last_step(view.step, view.data, view.start, {})
            for warning in view.warnings:
                warn(warning)
            tokens = steps * view.step.global_batch * view.step.seq_len
            if saved:
                print()
            subject = f"{span}. It" if config.stages else "The run"
            print(f"{subject} takes {tokens:,} tokens in {steps:,} steps.")
            for line in view.data.inspect(tokens, warn):
                print(printable(line))
        saved = view.data.save(Position())
    return 0
