"""Hosts on one machine: network namespaces on a bridge, each with its own name and mounts.

All of them lie in a user namespace of the test's own, from which nothing else can be reached.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

MAESTER = [sys.executable, "-m", "maester"]
PORT = 29500
_HOLD = ["sh", "-c", "echo ready && exec cat"]


class Network:
    """Host n is called `noden`, and has the address 10.9.0.(n + 1)."""

    def __init__(self, count, folder):
        self._folder, self._processes = Path(folder), []
        try:
            hub = self._hold(["unshare", "--user", "--map-root-user", "--net"])
            at_the_hub = ["nsenter", f"--target={hub}", "--user", "--preserve-credentials", "--net"]
            _shell(at_the_hub, "ip link add br0 type bridge && ip link set br0 up")
            apart = [*at_the_hub, "unshare", "--net", "--mount", "--uts"]
            self._hosts = [self._hold(apart) for _ in range(count)]
            for number, pid in enumerate(self._hosts):
                cable = f"ip link add v{number} type veth peer name eth0 netns {pid}"
                _shell(at_the_hub, f"{cable} && ip link set v{number} master br0 up")
                self.shell(number, f"ip address add 10.9.0.{number + 1}/24 dev eth0")
                self.shell(
                    number, f"ip link set eth0 up && ip link set lo up && hostname node{number}"
                )
                self.set_names(number, {f"node{n}": f"10.9.0.{n + 1}" for n in range(count)})
        except (OSError, subprocess.CalledProcessError) as error:
            self.close()
            pytest.skip(f"Network namespaces cannot be made here: {error}")

    def shell(self, host, line):
        _shell(self._on(host), line)

    def mount(self, host, source, target):
        """Makes that host see `source` in the place of `target`."""
        self.shell(host, shlex.join(["mount", "--bind", str(source), str(target)]))

    def set_names(self, host, addresses):
        file = self._folder / f"hosts-of-node{host}"
        lines = (f"{x} {name}\n" for name, x in ({"localhost": "127.0.0.1"} | addresses).items())
        file.write_text("".join(lines))
        self.mount(host, file, "/etc/hosts")

    def start(self, host, command, **variables):
        """Returns the process, whose `log` is the file with its output."""
        log = self._folder / f"output-{len(self._processes)}"
        own = {k: v for k, v in os.environ.items() if not k.endswith("_SOCKET_IFNAME")}
        own |= {"CUDA_VISIBLE_DEVICES": "", **{k: str(v) for k, v in variables.items()}}
        with log.open("w") as output:
            words = [*self._on(host), *map(str, command)]
            process = subprocess.Popen(words, env=own, stdout=output, stderr=output)
        process.log = log
        self._processes.append(process)
        return process

    def start_rank(self, host, rank, *words, ranks=2):
        place = {"RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": 1}
        return self.start(host, [*MAESTER, *words], MASTER_ADDR="node0", MASTER_PORT=PORT, **place)

    def close(self):
        for process in reversed(self._processes):
            process.kill()
            process.wait()

    def _on(self, host):
        spaces = ["--user", "--preserve-credentials", "--net", "--mount", "--uts"]
        return ["nsenter", f"--target={self._hosts[host]}", *spaces, f"--wd={Path.cwd()}"]

    def _hold(self, prefix):
        process = subprocess.Popen([*prefix, *_HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._processes.append(process)
        if not process.stdout.readline():
            raise OSError(f"{prefix[0]} has failed")
        return process.pid


def _shell(prefix, line):
    subprocess.run([*prefix, "sh", "-c", line], check=True)


def ended(*processes):
    """Returns their exit statuses, and all of their output."""
    statuses = [each.wait(120) for each in processes]
    return statuses, "".join(each.log.read_text() for each in processes)
