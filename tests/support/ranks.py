"""Runs a function as the ranks of a job.

Ranks are forked from a server that has imported torch once, so they start in a fraction of a second
and share no state between tests. They use NCCL where there are enough GPUs, and else gloo.
"""

import gc
import multiprocessing
import os
import pickle
import traceback
from contextlib import contextmanager
from multiprocessing.connection import wait

import torch

from maester.distributed.world import join
from maester.hardware.device import gpu_count
from maester.launcher import Launch, reserved_port

_TIMEOUT_SECONDS = 600
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["tests.support.preloaded"])


class RankFailed(Exception):
    pass


def environment_of(count):
    environment = dict(os.environ)
    if gpu_count() < count:
        environment |= {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    return environment


@contextmanager
def meeting_place():
    """Yields the environment variables by which ranks find each other."""
    with reserved_port() as port:
        yield {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}


def run_ranks(count, function, *args, **kwargs):
    """Returns the results of `function(world, *args, **kwargs)` on each of `count` ranks."""
    calls = [(_as_rank, Launch(r, count, r), function, args, kwargs) for r in range(count)]
    return run_together(calls, environment_of(count))


def run_alone(function, *args):
    """Returns the result of `function(*args)` in a fresh process that has joined no group."""
    return run_processes([(function, *args)], dict(os.environ))[0]


def run_together(calls, environment):
    """Runs the calls as `run_processes` does, with an address at which they can form a group."""
    with meeting_place() as place:
        return run_processes(calls, environment | place)


def run_processes(calls, environment):
    """Returns the result of each `(function, *args)`, from processes that run side by side."""
    processes, waiting, results = [], {}, {}
    try:
        for number, call in enumerate(calls):
            receiver, sender = context.Pipe(duplex=False)
            processes.append(context.Process(target=_child, args=(sender, environment, *call)))
            processes[-1].start()
            sender.close()
            waiting[receiver] = number
        while waiting:
            ready = wait(waiting, _TIMEOUT_SECONDS)
            if not ready:
                raise RankFailed(f"Ranks {sorted(waiting.values())} hang.")
            for receiver in ready:
                number = waiting.pop(receiver)
                try:
                    result, error, trace = pickle.loads(receiver.recv_bytes())
                except EOFError:
                    raise RankFailed(f"Rank {number} died.") from None
                if error:
                    raise error from RankFailed(f"On rank {number}:\n{trace}")
                results[number] = result
        return [results[number] for number in range(len(calls))]
    finally:
        for process in processes:
            process.kill()
            process.join()


def move_into(environment):
    """Gives a forked process the test's environment, in place of the fork server's."""
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    gc.freeze()  # Else its first collection copies all the memory that it shares with the server.


def _child(sender, environment, function, *args):
    move_into(environment)
    try:
        outcome = function(*args), None, None
    except BaseException as error:
        portable = type(error).__module__ in ("builtins", "maester.errors")
        outcome = None, error if portable else RankFailed(repr(error)), traceback.format_exc()
    sender.send_bytes(pickle.dumps(outcome))


def _as_rank(launch, function, args, kwargs):
    with join(launch, _TIMEOUT_SECONDS) as world:
        result = function(world, *args, **kwargs)
        world.barrier()
    return result
