"""The settings that `maester submit` and `maester sweep` hand to SLURM."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from maester.config.fields import Group, PathOrUrl, PathText

SLURM_TIME = re.compile(r"(\d+-)?\d+(:\d+){0,2}", re.ASCII)


class ClusterSettings(Group):
    """SLURM"""

    site: PathText = "cuda"
    """The cluster's profile: `cuda`, `rocm`, `lumi`, `local`, or a TOML file."""
    num_nodes: PositiveInt = 1
    """Nodes to ask for."""
    gpus_per_node: PositiveInt | None = None
    """GPUs, and so ranks, on each node. Unset, the site's number."""
    gpu: str | None = None
    """The kind of GPU, such as `H100`, for checking memory and precision ahead. It is not passed to
    SLURM. Unset, the site's kind."""
    network_gbit: Annotated[float, Field(gt=0, lt=1e9)] | None = None
    """The Gbit/s that each GPU gets between nodes. Preflight fails far below it, and `plan` ranks
    layouts by it. Unset, the site's figure."""
    time: Annotated[str, BeforeValidator(str)] | None = None
    """The time limit of each attempt, as SLURM writes it. Unset, what the run is estimated to need,
    up to the partition's limit."""
    partition: str | None = None
    """The SLURM partition. Unset, the site's partition."""
    account: str | None = None
    """The SLURM account to charge. Unset, the site's account."""
    container: PathOrUrl | None = None
    """An Apptainer or Singularity image to run in. Unset, the site's image, if it has one."""
    stop_margin_seconds: Annotated[int, Field(ge=1, le=65535)] | None = None
    """The job saves and requeues this long before its time limit. Unset, a fifth of the limit, up
    to 600."""
    max_retries: NonNegativeInt = 20
    """How many crashes since the last new checkpoint are followed by another attempt, and how many
    outages."""
    max_retries_without_progress: NonNegativeInt = 2
    """How many attempts in a row are retried after they crash or run out of time without a new
    checkpoint. Excluding a node starts this count anew."""
    max_excluded_nodes: NonNegativeInt = 8
    """How many nodes a submitted job may exclude for being corrupt, failing or slow."""
    mail_user: str | None = None
    """An address to which SLURM sends mail when the job begins, is requeued, fails or ends."""
    enable_preflight: bool | Literal["first"] = "first"
    """Begin each attempt with `maester preflight`, whose failure counts as a crash. `first` does so
    only until it has passed once."""

    @property
    def time_seconds(self) -> float:
        """Returns the time limit, which is infinite until `maester submit` has chosen one."""
        return slurm_seconds(self.time) if self.time else math.inf

    @property
    def stop_margin(self) -> int:
        return self.stop_margin_seconds or int(min(600, self.time_seconds / 5))

    @field_validator("enable_preflight", mode="wrap")
    @classmethod
    def _check_preflight(cls, value: Any, check: Any) -> Any:
        try:
            return check(value)
        except ValueError:
            raise ValueError(f'should be true, false or "first", but is {value!r}') from None

    @field_validator("mail_user")
    @classmethod
    def _check_address(cls, address: str | None) -> str | None:
        if address is not None and not re.fullmatch(r"\w[\w@%.,+=-]*", address):
            raise ValueError(f'should be an address such as "me@example.org", but is {address!r}')
        return address

    @field_validator("time")
    @classmethod
    def _check_time(cls, time: str | None) -> str | None:
        if time is not None and not (SLURM_TIME.fullmatch(time) and slurm_seconds(time) >= 60):
            raise ValueError('should be a minute or more, as "HH:MM:SS" or "DAYS-HH:MM:SS"')
        return time

    @model_validator(mode="after")
    def _check_margin(self) -> Self:
        if self.stop_margin >= self.time_seconds:
            raise ValueError("stop_margin_seconds should be less than time")
        return self


def slurm_seconds(time: str) -> int:
    """Converts a SLURM time to seconds. Without days, "5" and "5:30" begin with the minutes."""
    days, _, clock = time.rpartition("-")
    numbers = [int(each) for each in clock.split(":")]
    units = (3600, 60, 1) if days or len(numbers) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(n * unit for n, unit in zip(numbers, units, strict=False))
