"""What a submitted job's Python does first, before it imports any library."""

import fcntl
import os
import site
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path

PEERS = "PEERS_OF_MAESTER"
"""`slurm.sh` sets this variable to the addresses of the job's first two nodes, if the ranks are to
find their network interface by themselves."""
_GET_ADDRESS = 0x8915  # Linux's SIOCGIFADDR.


def prepare() -> None:
    if {"APPTAINER_CONTAINER", "SINGULARITY_CONTAINER"} & os.environ.keys():
        _prefer_the_virtual_environment()
    if "SLURM_STEP_NUM_TASKS" in os.environ:
        choose_interface()


def _prefer_the_virtual_environment() -> None:
    """Moves a virtual environment's packages ahead of a container image's on the search path.

    LUMI's images have their packages on PYTHONPATH, which Python searches before a virtual
    environment. Other folders on PYTHONPATH stay first.
    """
    if sys.prefix == sys.base_prefix:
        return
    own = [each for each in site.getsitepackages([sys.prefix]) if each in sys.path]

    def reordered(paths: list[str]) -> list[str]:
        others = [each for each in paths if each not in own]
        packages = (n for n, each in enumerate(others) if Path(each).name.endswith("-packages"))
        first = next(packages, None)
        return paths if first is None else [*others[:first], *own, *others[first:]]

    sys.path[:] = reordered(sys.path)
    if inherited := os.environ.get("PYTHONPATH"):  # Child processes need the same order.
        os.environ["PYTHONPATH"] = os.pathsep.join(reordered(inherited.split(os.pathsep)))


def choose_interface() -> None:
    """Points Gloo and NCCL at the network interface by which this node reaches the others.

    Left alone, Gloo would go by the host's name, which is often on loopback, and NCCL by the first
    interface, which may be a bridge.
    """
    routes = map(interface_to, os.environ.get(PEERS, "").split())
    if chosen := next((name for name in routes if name not in (None, "lo")), None):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", chosen)
        if not any(name.startswith("ib") for _, name in socket.if_nameindex()):
            # NCCL itself prefers InfiniBand. Without the sign it takes the name for a prefix.
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={chosen}")


def interface_to(host: str) -> str | None:
    """Returns the interface through which the kernel routes IPv4 to the host. Nothing is sent."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        own = socket.inet_aton(probe.getsockname()[0])
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # It has no address.
                answer = fcntl.ioctl(probe, _GET_ADDRESS, struct.pack("40s", name.encode()))
                if answer[20:24] == own:
                    return name
    return None
