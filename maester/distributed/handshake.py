"""The handshake by which each rank shows that it belongs to this job, and sees its folder.

Anyone who reaches the store can read and write it, so it only ever holds JSON, and no secret.

1. Rank 0 writes a secret to a file in the job's folder that only the user can read. It puts an
   offer into the store, which names the job and that file.
2. Each rank checks that the offer is of its own job, reads the file, and answers with a proof.
3. Rank 0 checks the proofs, gives its verdict, and removes the file.

A launcher's store outlives the ranks, so each start is a round with keys of its own.
"""

import hashlib
import hmac
import json
import os
import secrets
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from maester.distributed.network import LOOPBACK, address_of, is_loopback
from maester.divisors import listed
from maester.errors import SharedError, UserError
from maester.files import nearest_existing
from maester.job.folder import JobFolder
from maester.launcher import Launch, node_name

Message = dict[str, Any]

_FILE_PREFIX = ".maester-secret-"
_SUPERSEDED = json.dumps({"is_superseded": True})
_FILE_PATIENCE_SECONDS = 2
"""A network file system may take a moment to show a new file."""
_LAST_WORDS_SECONDS = 1
"""For the others to read a refusal, before the store ends with rank 0."""


@dataclass(frozen=True)
class Purpose:
    """What a rank has been started for."""

    job: str | None = None
    """The command and the job's folder. A rank that cannot read the config does not know them."""
    command_line: str = ""
    """A digest of its arguments, by which such a rank is recognized."""
    folders: Sequence[Path] = ()
    """All ranks must see these. They need not exist yet."""

    @classmethod
    def of(cls, command_line: list[str], job: JobFolder | None) -> "Purpose":
        digest = hashlib.sha256(repr(command_line).encode()).hexdigest()
        if job is None:
            return cls(None, digest, [Path.cwd()])
        return cls(f"{command_line[0]} {job.root}", digest, [job.root, job.checkpoints])


@dataclass(frozen=True)
class Admission:
    store: dist.Store
    """Has only the keys of this start of this job."""
    secret: bytes
    master: str
    """Rank 0's address as the other hosts know it, or loopback if there are none."""


def shake_hands(
    store: dist.Store, launch: Launch, purpose: Purpose, is_reused: bool, is_chosen: bool = False
) -> Admission:
    """All ranks call this together. If one does not belong, or lacks a folder, it is a `UserError`.

    `is_reused` says that the store may have earlier rounds, and `is_chosen` that the caller
    vouches for the ranks.
    """
    rounds = dist.PrefixStore("handshake", store)
    if launch.rank == 0:
        secret, verdict = _lead(rounds, launch, purpose)
    else:
        secret, verdict = _follow(rounds, launch, None if is_chosen else purpose, is_reused)
    own = dist.PrefixStore(_proof(secret, "keys"), store)
    return Admission(own, secret, verdict["master"])


def _lead(store: dist.Store, launch: Launch, purpose: Purpose) -> tuple[bytes, Message]:
    number, secret = store.add("rounds", 1), secrets.token_bytes(32)
    store.compare_set(f"{number - 1}/verdict", "", _SUPERSEDED)
    # Ranks on one machine see the same folders, unless SLURM has given each a container.
    is_alike = launch.is_one_node and "SLURM_STEP_NUM_TASKS" not in os.environ
    with _secret_files(secret, [] if is_alike else purpose.folders) as files:
        offer = {"job": purpose.job, "command_line": purpose.command_line, "ranks": launch.size}
        store.set(f"{number}/offer", json.dumps(offer | {"files": files}))
        verdict = _judge(store, number, launch, secret)
    store.set(f"{number}/verdict", json.dumps(verdict))
    if refusal := verdict.get("refusal"):
        time.sleep(_LAST_WORDS_SECONDS)
        raise SharedError(refusal)
    return secret, verdict


def _judge(store: dist.Store, number: int, launch: Launch, secret: bytes) -> Message:
    keys = {rank: f"{number}/answer/{rank}" for rank in range(1, launch.size)}
    with suppress(dist.DistError):
        store.wait([*keys.values()])
        answers = dict(zip(keys, map(json.loads, store.multi_get([*keys.values()])), strict=True))
        for rank, answer in answers.items():
            if not hmac.compare_digest(answer.get("proof", ""), _proof(secret, rank)):
                return {
                    "refusal": f"Rank {rank} on {answer['host']} does not see what {node_name()} "
                    f"writes to {answer.get('folder')}. All nodes must share the job's folder and "
                    "its checkpoints: set dump_dir to a shared file system."
                }
        # Rank 0 may know its own name as a loopback address, which is of no use to other hosts.
        known = (_master_address(launch), *(each["master"] for each in answers.values()))
        return {"master": next((each for each in known if not is_loopback(each)), LOOPBACK)}
    missing = [rank for rank, key in keys.items() if not store.check([key])]
    return {
        "refusal": f"The rank(s) {listed(missing[:20])} did not join within init_timeout_seconds. "
        "See their output, and check their config, MASTER_ADDR and MASTER_PORT."
    }


def _follow(
    store: dist.Store, launch: Launch, purpose: Purpose | None, is_reused: bool
) -> tuple[bytes, Message]:
    number = max(1, store.add("rounds", 0))
    if is_reused and store.check([f"{number}/verdict"]):  # That round was over before this start.
        number += 1
    while True:
        offer = _awaited(store, f"{number}/offer")
        if purpose and not _is_for(offer, purpose, launch):
            raise UserError(
                f"Port {os.environ['MASTER_PORT']} of {os.environ['MASTER_ADDR']} belongs to "
                f"another job: `{offer['job']}` on {offer['ranks']} ranks, and this is "
                f"`{purpose.job}` on {launch.size}. Give each job its own MASTER_PORT, and all of "
                "a job's ranks the same job_name, dump_dir and working folder."
            )
        key = f"{number}/answer/{launch.rank}"
        if not store.check([key]):
            secret, answer = _answer(offer, launch)
            if store.compare_set(key, "", answer).decode() == answer:
                verdict = _awaited(store, f"{number}/verdict")
                if refusal := verdict.get("refusal"):
                    raise SharedError(refusal)
                if secret and not verdict.get("is_superseded"):
                    return secret, verdict
        if not is_reused:
            raise UserError(f"The job at MASTER_PORT has a rank {launch.rank} already.")
        number += 1


def _is_for(offer: Message, purpose: Purpose, launch: Launch) -> bool:
    if offer["ranks"] != launch.size:
        return False
    if offer["job"] and purpose.job:
        return offer["job"] == purpose.job
    return offer["command_line"] == purpose.command_line


def _answer(offer: Message, launch: Launch) -> tuple[bytes | None, str]:
    """Returns the secret if all of the offer's files have it, and what to tell rank 0."""
    answer = {"host": node_name(), "master": _master_address(launch), "nonce": secrets.token_hex(8)}
    found = {path: _read_secret(Path(path)) for path in offer["files"]}
    for path in (each for each in found if found[each] is None):
        return None, json.dumps(answer | {"folder": str(Path(path).parent)})
    secret = next(iter(found.values()))
    assert secret
    return secret, json.dumps(answer | {"proof": _proof(secret, launch.rank)})


def _awaited(store: dist.Store, key: str) -> Message:
    try:
        # Rank 0 names the missing ranks at its own timeout, so this one must come later.
        patience = store.timeout + timedelta(seconds=_LAST_WORDS_SECONDS)  # type: ignore[attr-defined]
        store.wait([key], patience)
        return json.loads(store.get(key))
    except dist.DistError:
        raise UserError(
            f"Rank 0 did not answer {node_name()} within init_timeout_seconds. See its output, "
            "and check that no other job has its MASTER_PORT."
        ) from None


def _master_address(launch: Launch) -> str:
    return (not launch.is_one_node and address_of(os.environ["MASTER_ADDR"])) or LOOPBACK


def _proof(secret: bytes, subject: int | str) -> str:
    return hmac.digest(secret, f"handshake {subject}".encode(), "sha256").hex()


@contextmanager
def _secret_files(secret: bytes, folders: Sequence[Path]) -> Iterator[list[str]]:
    """Writes one in each folder. A command that may only read those takes one of the user's."""
    with ExitStack() as cleanup:

        def written_to(places: Sequence[Path]) -> Iterator[str]:
            for place in dict.fromkeys(places):
                with suppress(OSError):
                    descriptor, path = tempfile.mkstemp(prefix=_FILE_PREFIX, dir=place)
                    cleanup.callback(Path(path).unlink, missing_ok=True)
                    with os.fdopen(descriptor, "wb") as file:
                        file.write(secret)
                    yield path

        shared = [*written_to([nearest_existing(each).resolve() for each in folders])]
        others = [Path.home()] if folders else []
        yield shared or [next(written_to([*others, Path(tempfile.gettempdir())]))]


def _read_secret(path: Path) -> bytes | None:
    """The offer may be forged, so a file counts only if it is the user's own and has our name."""
    deadline = time.monotonic() + _FILE_PATIENCE_SECONDS
    while path.name.startswith(_FILE_PREFIX) and time.monotonic() < deadline:
        with suppress(OSError):
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with os.fdopen(os.open(path, flags), "rb") as file:
                status, secret = os.fstat(file.fileno()), file.read(32)
            if secret and status.st_uid in _own_user_ids(path.parent):
                return secret
        time.sleep(0.1)
    return None


def _own_user_ids(folder: Path) -> Iterator[int]:
    """A network file system may show the user's files under another id."""
    yield os.geteuid()
    with tempfile.NamedTemporaryFile(prefix=_FILE_PREFIX, dir=folder) as own:
        yield os.fstat(own.fileno()).st_uid
