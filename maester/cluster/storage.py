"""What a submitted job needs if its data or its mirror is reached over the network."""

from maester.config import Config
from maester.config.stages import stage_configs
from maester.urls import HUB, is_url


def source_urls(config: Config) -> list[str]:
    tables = [stage.dataset for stage in stage_configs(config)]
    return [name for each in tables for name in (*each.data_dirs, *each.eval_dirs) if is_url(name)]


def reads_the_hub(config: Config) -> bool:
    return any(url.startswith(HUB) for url in source_urls(config))


def network_warnings(config: Config) -> list[str]:
    """Says what to do if compute nodes cannot reach what the login node has just reached."""
    advice = [
        (url, "copy the data to a shared disk, as `maester data tokenize` does")
        for url in source_urls(config)[:1]
    ]
    if config.enable_checkpoint and is_url(mirror := config.checkpoint_mirror or ""):
        advice.append((mirror, "give a folder on a disk that is not purged as checkpoint_mirror"))
    return [
        f"This node can reach {url}, and the compute nodes must too. If they have no network, set "
        f"HTTPS_PROXY in the site's [environment], or {otherwise}."
        for url, otherwise in advice
    ]
