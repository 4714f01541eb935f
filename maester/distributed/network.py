"""The addresses by which a job's ranks reach each other, and the store at which they first meet."""

import ipaddress
import os
import socket
import sys
import time
from contextlib import suppress
from datetime import timedelta

import psutil
import torch.distributed as dist

from maester.errors import UserError, first_line
from maester.launcher import Launch, node_name

LOOPBACK = "127.0.0.1"
_RETRY_SECONDS = 0.1


def launcher_has_the_store() -> bool:
    """torchrun's store outlives the ranks, and so still has the keys of their earlier starts."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def open_store(launch: Launch, timeout: timedelta) -> dist.Store:
    """Connects to the store at `MASTER_PORT`, which rank 0 serves unless the launcher does."""
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if launch.is_one_node and not launcher_has_the_store():
        host = LOOPBACK
    if launch.rank or launcher_has_the_store():
        _await_server(host, port, timeout)
        return dist.TCPStore(host, port, timeout=timeout, wait_for_workers=False)
    try:
        # Left to itself, the store listens on every address.
        own = socket.create_server((host, port)).detach() if launch.is_one_node else None
        return dist.TCPStore(
            host, port, None, True, timeout, wait_for_workers=False, master_listen_fd=own
        )
    except (OSError, dist.DistError) as error:
        raise UserError(
            f"Rank 0 cannot listen on port {port} of {node_name()}, which another job may be using "
            f"({first_line(error)}). Set another MASTER_PORT."
        ) from None


def _await_server(host: str, port: int, timeout: timedelta) -> None:
    """The store's own client would wait for twice its timeout, and could not be interrupted."""
    deadline = time.monotonic() + timeout.total_seconds()
    while (left := deadline - time.monotonic()) > 0:
        with suppress(OSError), socket.create_connection((host, port), left):
            return
        time.sleep(_RETRY_SECONDS)
    advice = "Check that it has started, or raise init_timeout_seconds."
    if (address := address_of(host)) is None or is_loopback(address):
        advice = (
            f"Here that name stands for {address or 'no address'}. If rank 0 is on another host, "
            "set MASTER_ADDR to its address."
        )
    raise UserError(f"{node_name()} cannot reach rank 0 at {host}, port {port}. {advice}")


def address_of(host: str) -> str | None:
    """Resolves a name on this host. An IPv4 address comes first."""
    with suppress(OSError):
        return str(min(socket.getaddrinfo(host, None, type=socket.SOCK_DGRAM))[4][0])
    return None


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def own_address(master: str) -> str:
    """Returns the address of this host on the network that leads to the `master` address."""
    family = socket.AF_INET6 if ":" in master else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((master, 1))  # This sends nothing, but chooses the route.
        return probe.getsockname()[0]


def choose_interfaces(address: str) -> None:
    """Tells gloo and NCCL where to listen, unless the user has or their own choice is sound.

    Gloo goes by the host's name, which Debian maps to loopback and a container may not resolve.
    """
    if is_loopback(address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    elif is_loopback(address_of(socket.gethostname()) or LOOPBACK):
        for name, entries in psutil.net_if_addrs().items():
            if any(each.address == address for each in entries):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
