"""`maester plan`"""

import json
from typing import Any

from maester.cli.arguments import CONFIG_HELP, Parser, load_with_plugins, positive
from maester.cluster.site import load_site
from maester.config import Config
from maester.errors import UserError, printable, warn
from maester.job.folder import SCRIPT_FILE, JobFolder


def run(words: list[str]) -> int:
    about = (
        "Estimate a job's memory, traffic and time, here or on --gpu NAME, and suggest a layout."
    )
    parser = Parser("plan", about, takes_settings=True)
    parser.add_argument("config", metavar="CONFIG", help=CONFIG_HELP)
    parser.add_argument(
        "--gpus", type=positive, metavar="N", help="default: the config's, or this machine's"
    )
    parser.add_argument(
        "--mfu",
        type=float,
        help="assume this for the GPU hours; default: the job's own speed, or an estimate",
    )
    parser.add_argument(
        "--network",
        type=float,
        metavar="GBIT",
        help="Gbit/s that a GPU gets between nodes; default: network_gbit, or 320",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    arguments, overrides = parser.parse_with_overrides(words)
    if arguments.mfu is not None and not 0 < arguments.mfu <= 1:
        raise UserError(f"--mfu should be a fraction, such as 0.4, but is {arguments.mfu:g}.")
    if arguments.network is not None and not 0 < arguments.network < 1e9:
        raise UserError(f"--network should be Gbit/s, such as 100, but is {arguments.network:g}.")
    config = load_with_plugins(arguments.config, overrides)
    if _is_for_a_cluster(config):
        config = _with_the_sites_defaults(config)

    from maester.resolve.plan import plan_report
    from maester.torch_compat import untested_version_warnings

    found = plan_report(config, arguments.gpus, arguments.mfu, arguments.network)
    for warning in untested_version_warnings() + found["warnings"]:
        warn(warning)
    if arguments.json:
        print(json.dumps(found, indent=2))
    else:
        print(printable("\n".join(_job_lines(found))))
    return 0


def _is_for_a_cluster(config: Config) -> bool:
    was_submitted = (JobFolder.of(config).root / SCRIPT_FILE).exists()
    return config.site != "cuda" or config.num_nodes > 1 or was_submitted


def _with_the_sites_defaults(config: Config) -> Config:
    site = load_site(config.site)
    config = config.changed(
        gpu=config.gpu or site.gpu,
        gpus_per_node=config.gpus_per_node or site.gpus_per_node,
        network_gbit=config.network_gbit or site.network_gbit,
        container=config.container or site.container,
    )
    if site.has_gpus and not config.gpu:
        warn("The site names no gpu, so this is for the device here. Give --gpu.")
    return config


def _job_lines(found: dict[str, Any]) -> list[str]:
    if "stages" not in found:
        return _stage_lines(found, "run")
    lines = []
    for each in found["stages"]:
        heading = f"Stage {each['stage']}: steps {each['first_step']:,} to {each['last_step']:,}"
        lines += [heading, "=" * len(heading), *_stage_lines(each, "stage"), ""]
    hours = f", and {found['gpu_hours']:,.1f} GPU hours" if found["gpu_hours"] else ""
    verdict = "All fit" if found["fits"] else "NOT ALL FIT"
    disk = f"Their checkpoints and the export take up to {found['disk_gib']:,.1f} GiB of disk."
    return [*lines, disk, f"The stages take {found['tokens']:,} tokens{hours}. {verdict}."]


def _pipeline_lines(found: dict[str, Any]) -> list[str]:
    rows = (
        f"  {rank:>4}{' + '.join(map(str, x['blocks'])):>9}{x['microbatches_in_flight']:>24g}"
        f"{x['activations_gib']:>20,.2f}{x['peak_memory_gib']:>17,.2f}"
        for rank, x in enumerate(found["ranks"])
    )
    return [
        f"\nThe pipeline's bubble is {found['bubble']:.1%} of a step, with {found['schedule']}:",
        "  rank   blocks  microbatches in flight  GiB of activations  GiB at the peak",
        *rows,
    ]


def _stage_lines(found: dict[str, Any], what: str) -> list[str]:
    """Describes the plan of one stage. `what` is "stage", or "run" for a job without stages."""
    from maester.planning.advice import as_toml
    from maester.planning.summary import format_duration

    verdict = "It fits" if found["fits"] else "It DOES NOT FIT"
    if found["host_has_room"]:
        room = f"the {found['capacity_gib']:,.1f} GiB that tensors can have"
    else:
        room = "the host's ram_limit_gb"
    sent = ", ".join(f"{name} {size:,.2f}" for name, size in found["traffic_gib"].items() if size)
    lines = [
        f"{found['parameters']:,} parameters, and {found['trained_parameters']:,} to train",
        f"{found['ranks']} x {found['device']} as {found['layout']}",
        f"In a step, a rank takes {found['gradient_accumulation_steps']} microbatch(es) of "
        f"{found['train_batch_size']} sequence(s)",
        *found["automatic"],
        *(_pipeline_lines(found["pipeline"]) if found["pipeline"] else []),
        "\nGiB a rank, each kind at its largest:",
        *(f"  {kind:<12}{size:>10,.2f}" for kind, size in found["memory_gib"].items()),
        f"  {'at the peak':<12}{found['peak_memory_gib']:>10,.2f}",
        f"  {'for NCCL':<12}{found['nccl_gib']:>10,.2f}  (its buffers, beside the tensors)",
        f"  {'on the host':<12}{found['host_gib']:>10,.2f}  (offload, and a checkpoint's copy)",
        f"{verdict} in {room}.\n",
        f"GiB that a rank sends in a step: {sent or 'none'}",
    ]
    if rate := found["gpu_hours_per_billion_tokens"]:
        lines.append(f"Speed: {found['speed']}")
        lines.append(f"GPU hours: {rate:,.1f} for a billion tokens")
    else:
        lines.append("GPU hours need 16-bit precision and a card whose peak is known.")
    if hours := found["gpu_hours"]:
        lines[-1] += (
            f", and {hours:,.1f} for the {what}, which takes {hours / found['ranks']:,.1f} h"
        )
    lines.append(f"GiB of disk: {found['checkpoint_gib']:,.1f} for a checkpoint")
    if disk := found.get("disk_gib"):
        lines[-1] += f", and up to {disk:,.1f} for the run"
    if seconds := found["crash_seconds"]:
        lines.append(f"A crash costs up to {format_duration(seconds)} of work.")
    if not found["recommended"]:
        return [*lines, "\nNo layout of these ranks fits. Use more, a shorter seq_len, or [lora]."]
    owner = "config" if what == "run" else what
    heading = (
        f"\n# Recommended, at {found['recommended_peak_memory_gib']:,.2f} GiB a rank and "
        f"{found['recommended_host_gib']:,.2f} on the host. These replace the {owner}'s own lines:"
    )
    return [*lines, heading, *as_toml(found["recommended"])]
