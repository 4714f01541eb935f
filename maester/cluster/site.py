"""What differs between clusters, as a small TOML file."""

import re
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError, field_validator

from maester.config.explaining import problem
from maester.config.fields import Group, PathOrUrl, PathText
from maester.config.reading import MOST_DEPTH, read_toml
from maester.errors import UserError, suggest
from maester.slurm import asked_gib_per_rank

_PACKAGE = Path(__file__).parents[1]
FOLDER = _PACKAGE / "sites" if (_PACKAGE / "sites").is_dir() else _PACKAGE.parent / "slurm"
"""This holds the packaged sites. A wheel has it inside the package, and a checkout beside it."""

_SECRET = re.compile(
    r"\b((?:\w+_)?(?:TOKEN|KEY|SECRET|PASSWORD))=[\"']?\w|://[^/:@\s]+:[^$/@\s]+@", re.IGNORECASE
)


class Site(Group):
    """Describes a cluster. docs/slurm.md explains the fields."""

    gpus_per_node: PositiveInt
    cpus_per_gpu: PositiveInt = 4
    gpu: str | None = None
    has_gpus: bool = True
    partition: str | None = None
    account: str | None = None
    container: PathOrUrl | None = None
    required: list[Literal["partition", "account", "container"]] = Field(default=[])
    container_arguments: list[str] = Field(default=["exec"])
    bind_paths: bool = True
    python: PathText | None = None
    network_gbit: PositiveFloat | None = None
    network_interfaces: list[str] = Field(default=[])
    sbatch: list[str] = Field(default=[])
    srun: list[str] = Field(default=[])
    whole_node_sbatch: list[str] = Field(default=[])
    whole_node_srun: list[str] = Field(default=[])
    setup: list[str] = Field(default=[])
    environment: dict[str, str | int] = Field(default={})

    def sbatch_for(self, gpus_per_node: int) -> list[str]:
        is_whole_node = gpus_per_node == self.gpus_per_node
        return [*self.sbatch, *(self.whole_node_sbatch if is_whole_node else [])]

    def host_gib_per_rank(self, gpus_per_node: int) -> float | None:
        """Returns what a job asks of SLURM for each GPU, if that is known."""
        options = self.sbatch_for(gpus_per_node) if self.has_gpus else []
        return asked_gib_per_rank(options, gpus_per_node, self.cpus_per_gpu)

    @field_validator("sbatch", "whole_node_sbatch")
    @classmethod
    def _check_options(cls, options: list[str]) -> list[str]:
        if not all(re.fullmatch(r"-[^\r\n]+", option) for option in options):
            raise ValueError('should be options of one line each, such as "--qos=long"')
        return options

    @field_validator("network_interfaces")
    @classmethod
    def _check_interfaces(cls, names: list[str]) -> list[str]:
        are_names = all(re.fullmatch(r"[\w.:-]+", name, re.ASCII) for name in names)
        if not are_names or ("auto" in names and len(names) > 1):
            raise ValueError('should be "auto", or a list of names such as ["ib0"]')
        return names

    @field_validator("environment")
    @classmethod
    def _check_names(cls, variables: dict[str, Any]) -> dict[str, Any]:
        for name in variables:
            if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
                raise ValueError(f"{name!r} is no name for a variable")
        return variables

    @field_validator("*")
    @classmethod
    def _check_for_secrets(cls, value: Any) -> Any:
        if isinstance(value, dict):
            lines = [f"{name}={each}" for name, each in value.items()]
        else:
            lines = value if isinstance(value, list) else [str(value)]
        if found := _SECRET.search("\n".join(lines)):
            raise ValueError(
                f"{found[1] or 'a password'} would be written into the job folder. Export it "
                "before you submit: the job inherits it"
            )
        return value


def site_names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.toml"))


def locate_site(name: str, base: Path = Path()) -> Path:
    if name in site_names():
        return FOLDER / f"{name}.toml"
    if not (base / name).is_file():
        raise UserError(f"site: {base / name} is not a file, or one of {', '.join(site_names())}.")
    return (base / name).resolve()


def load_site(name: str) -> Site:
    path = locate_site(name)
    try:
        return Site(**_read(path, ()))
    except ValidationError as error:
        first = error.errors()[0]
        key = str(first["loc"][0])
        if first["type"] == "extra_forbidden":
            raise UserError(
                f"{path}: unknown key {key!r}.{suggest(key, Site.model_fields)}"
            ) from None
        raise UserError(f"{path}: {key}: {problem(first)}") from None


def _read(path: Path, extended_by: tuple[Path, ...]) -> dict[str, Any]:
    """Reads a site's file on top of the site that it extends.

    Its `setup` and `environment` add to those of that site, and its other keys replace.
    """
    if path in extended_by:
        raise UserError(f"{path} extends itself.")
    if len(extended_by) > MOST_DEPTH:
        raise UserError(f"{extended_by[0]} extends more than {MOST_DEPTH} sites. Join some.")
    own = read_toml(path)
    for key, pattern in (("python", r"[^/~$].*/.*"), ("container", r"(?!.*://)[^/~$].*")):
        if re.fullmatch(pattern, str(own.get(key, ""))):  # It is relative to the file.
            own[key] = str(path.parent / str(own[key]))
    if "extends" not in own:
        return own
    base = _read(locate_site(str(own.pop("extends")), path.parent), (*extended_by, path))
    if isinstance(own.get("setup"), list):
        own["setup"] = [*base.get("setup", []), *own["setup"]]
    if isinstance(own.get("environment"), dict):
        own["environment"] = base.get("environment", {}) | own["environment"]
    return base | own
