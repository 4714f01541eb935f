"""`make bench-cuda`: modelled step times on H100s and counts of a step, beside torchtitan's.

No kernel is timed. Each trainer runs as rank 0 under the null GPU, and tests/cuda/timeline gives
its launches their costs. The host's time is left out of all but the last table, so that the figures
do not depend on this machine. torchtitan never pays for its host.
"""

import argparse
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from maester.config import load_config
from maester.data.toy import build_toy_corpus
from maester.models.registry import resolve_architecture
from tests.cuda import alone, inference
from tests.cuda.driver import Counts
from tests.cuda.jobs import BRIEF, UNSAVED, flags
from tests.cuda.test_recipes import settings_for, write_published_model
from tests.cuda.timeline.__main__ import changed_constants
from tests.cuda.timeline.constants import WITHOUT_HOST, Constants
from tests.cuda.timeline.report import report
from tests.cuda.timeline.step import Step
from tests.cuda.workloads import OTHERS, RECIPES, WORKLOADS

ROOT = alone.SCRIPT.parent
# torchtitan 0.5.0 needs a release of attn-gym that could not be installed.
TITAN = "torchtitan==0.4.0"
# Its attention is priced as the fastest kernel for an H100.
TITAN_CONSTANTS = WITHOUT_HOST | {"sdpa": "flash3", "varlen": "flash3"}


# Each column of the breakdown sums these kinds of time.
SHARES = {
    "Matmuls": ["matmul"],
    "Attention": ["attention"],
    "Memory-bound": ["memory_bound"],
    "Optimizer": ["optimizer"],
    "Communication": ["exposed_communication", "slowed_by_communication"],
    "Idle": ["idle_for_host"],
}
TIME_COLUMNS = ["Modelled step, s", "Modelled tokens/s", "Limit", *SHARES]
HOST_COLUMNS = ["Host's CPU time, s", "Modelled tokens/s with a host of half that speed"]
COUNT_COLUMNS = [
    *("Launches", "Matmul TFLOP", "Host waits", "NCCL calls", "Collectives, GiB", "Peak, GiB"),
]


def record(python, ranks, command, path):
    """Saves a script's step in `path`. Returns false if the script runs out of memory."""
    timeline = [python, "-m", "tests.cuda.timeline", "--save", path, str(ranks)]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(path.parent / "hub")}
    # Maester chooses this itself, and torchtitan's launcher sets it.
    environment["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
    done = subprocess.run(
        [*timeline, *command], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    if done.returncode and "out of memory" not in done.stderr:
        sys.exit(done.stderr[-6000:])
    return not done.returncode


def config_of(workload):
    return load_config(workload.recipe, dict(workload.settings))


def maesters_command(name, corpus):
    workload = WORKLOADS[name]
    config, folder = config_of(workload), corpus.parent / name
    folder.mkdir()
    if workload.inference:
        weights = write_published_model(config, corpus, folder / "published")
        return [inference.__file__, workload.inference, weights]
    settings = dict(workload.settings) | BRIEF | UNSAVED | settings_for(config, 0, corpus, folder)
    settings |= {"train_num_steps": 5, "global_batch_size": workload.global_batch}
    if config.distillation:  # The workload names the teacher's flavor.
        named = config.changed(flavor=config.distillation.teacher, forced_load_path="teacher")
        settings["distillation.teacher"] = write_published_model(named, corpus, folder / "teacher")
    return [alone.__file__, workload.recipe, *flags(settings | {"dump_dir": folder})]


def maesters_step(name, corpus, recordings, overrides):
    path = recordings / f"{name}-maester.json"
    if not path.exists():
        command = [*maesters_command(name, corpus), *overrides]
        if not record(sys.executable, WORKLOADS[name].ranks, command, path):
            sys.exit(f"{name} runs out of memory.")
    return Step.load(path)


def titans_steps(recipe, corpus, recordings):
    """Yields each of torchtitan's options that fits, with its step."""
    config, workload = load_config(recipe), WORKLOADS[recipe]
    sizes = {"seq-len": config.seq_len, "global-batch": workload.global_batch}
    sizes["expert-ranks"] = config.expert_parallel_degree
    for options in workload.titan_options:
        path = recordings / f"{recipe}-torchtitan-{'-'.join(map(str, options))}.json"
        command = [ROOT / "tests/cuda/titan.py", recipe, corpus, *flags(sizes | options._asdict())]
        if path.exists() or record(titans_python(), workload.ranks, command, path):
            yield options, Step.load(path)
        else:
            print(f"torchtitan's {recipe} does not fit with {options}.", file=sys.stderr)


def titans_python():
    """Returns the Python of an environment that has torchtitan, and takes torch from this one."""
    folder = ROOT / ".venv-peers/torchtitan-cuda"
    python, stamp = folder / "bin/python", folder / ".installed"
    if not stamp.exists() or stamp.read_text() != TITAN:
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        (packages,) = folder.glob("lib/*/site-packages")
        (packages / "shared.pth").write_text(sysconfig.get_path("purelib"))
        command = [python, "-m", "pip", "install", "-qq", "--no-warn-conflicts", TITAN]
        subprocess.run(command, check=True)
        stamp.write_text(TITAN)
    return python


def unseen_masks(config):
    """Returns the constants that describe FlexAttention's mask, which a recording cannot see."""
    if config.context_parallel_degree > 1:
        return {"flex_context_ranks": config.context_parallel_degree}
    window = resolve_architecture(config, 1).sliding_window  # Only windows take FlexAttention.
    return {"flex_window": window} if window else {}


def results(recipe, corpus, recordings, options):
    """Yields each trainer's name and its modelled figures."""
    workload = WORKLOADS[recipe]
    config = config_of(workload)
    tokens = workload.global_batch * config.seq_len / workload.ranks
    tokens = inference.TOKENS.get(workload.inference, tokens)
    if options.only != "torchtitan":
        step = maesters_step(recipe, corpus, recordings, options.settings)
        masks = unseen_masks(config)
        figures = report(step, Constants(**WITHOUT_HOST | masks | options.set), tokens)
        slow_host = report(step, Constants(**masks | options.set | {"host": 2}), tokens)
        yield (
            "Maester",
            figures | {"host": (step.cpu_seconds, slow_host["modelled_tokens_per_second"])},
        )
    if options.only != "maester" and workload.titan_options:
        constants = Constants(**options.set | TITAN_CONSTANTS)
        found = [
            (f"torchtitan ({chosen})", report(step, constants, tokens))
            for chosen, step in titans_steps(recipe, corpus, recordings)
        ]
        if not found:
            sys.exit(f"None of torchtitan's settings for {recipe} fits.")
        yield min(found, key=lambda each: each[1]["modelled_step_seconds"])


def time_cells(figures):
    seconds, by_kind = figures["modelled_step_seconds"], figures["seconds_by_kind"]
    speeds = figures["modelled_tokens_per_second"], figures["limit_tokens_per_second"]
    shares = (sum(by_kind.get(kind, 0) for kind in kinds) / seconds for kinds in SHARES.values())
    return [f"{seconds:.3f}", *(f"{x:,.0f}" for x in speeds), *(f"{x:.0%}" for x in shares)]


def count_cells(figures):
    counts = Counts(**figures["counts"])
    work = counts.launches, counts.matmul_flops / 1e12, counts.host_waits, counts.collectives
    cells = [f"{each:,.0f}" for each in (*work, counts.collective_bytes / 2**30)]
    return [*cells, f"{figures['peak_gib']:.1f}"]


def host_cells(figures):
    seconds, speed = figures["host"]
    return [f"{seconds:.2f}", f"{speed:,.0f}"]


def print_table(rows, columns, cells):
    lines = [["Recipe", "Trainer", *columns], ["---"] * (2 + len(columns))]
    lines += [[recipe, trainer, *cells(figures)] for recipe, trainer, figures in rows]
    print("", *(f"| {' | '.join(line)} |" for line in lines), sep="\n")


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipes", nargs="+", choices=WORKLOADS, default=list(RECIPES))
    parser.add_argument("--others", action="store_true", help="take all families and kinds of job")
    parser.add_argument("--only", choices=["maester", "torchtitan"])
    parser.add_argument("--set", type=changed_constants, default={}, help="constants, as JSON")
    parser.add_argument(
        "--recordings", type=Path, help="keep the steps in this folder, and reuse those it has"
    )
    parser.add_argument(
        "--settings", nargs=argparse.REMAINDER, default=[], help="further flags for train.py"
    )
    options = parser.parse_args(words)
    with tempfile.TemporaryDirectory() as folder:
        build_toy_corpus(corpus := Path(folder, "toy"))
        (recordings := (options.recordings or Path(folder)).resolve()).mkdir(exist_ok=True)
        rows = [
            (recipe, *result)
            for recipe in (OTHERS if options.others else options.recipes)
            for result in results(recipe, corpus, recordings, options)
        ]
    print_table(rows, TIME_COLUMNS, time_cells)
    print_table(rows, COUNT_COLUMNS, count_cells)
    print_table([row for row in rows if "host" in row[2]], HOST_COLUMNS, host_cells)


if __name__ == "__main__":
    main()
