"""A plug-in that breaks the nodes which the variable FAULTS names, from some step on.

FAULTS='{"node2": {"fault": "slow", "from_step": 5, "seconds": 0.05}}'

| Fault | A rank on that node |
|---|---|
| slow | sleeps `seconds` in each block's forward pass, and so between the collectives |
| slow_data, stuck_data | sleeps `seconds`, or for ever, before each batch |
| flip | flips a low bit in each matmul's result |
| nan, nan_once, spike_once | gets a loss that is NaN, always or once, or once a huge gradient |
| weight_once | has one bit of a weight flipped |
| hang, freeze, crash | sleeps for ever, stops with all its threads, or is killed |

A fault with `to_step` ends after that step. The job must not be compiled.
"""

import json
import math
import os
import signal
import time
import warnings

import torch

from maester.data.feed import Feed
from maester.launcher import node_name
from maester.models.layers.block import Block
from maester.parallel.model import ParallelModel
from maester.parallel.shards import local
from maester.training.trainer import Trainer

_FOR_EVER = 10**6
_step = 0
_has_happened = False


def _own_fault():
    return json.loads(os.environ.get("FAULTS", "{}")).get(node_name(), {})


def _has(name):
    global _has_happened
    fault = _own_fault()
    is_due = fault.get("from_step", 1) <= _step <= fault.get("to_step", math.inf)
    if fault.get("fault") != name or not is_due or _has_happened:
        return False
    _has_happened = name.endswith("_once")
    return True


def _around(owner, name):
    """Makes the decorated function run in place of that method, which it gets first."""
    method = getattr(owner, name)
    return lambda wrapper: setattr(owner, name, lambda *args, **kw: wrapper(method, *args, **kw))


@_around(Trainer, "accumulate_gradients")
def _(accumulate, trainer, *args):
    global _step
    _step = trainer.step
    if _has("weight_once"):
        local(trainer.parameters["norm.weight"]).detach().view(torch.int32)[0] ^= 1
    return accumulate(trainer, *args)


@_around(Block, "forward")
def _(forward, *args):
    if _has("slow"):
        time.sleep(_own_fault().get("seconds", 0.05))
    if _has("hang"):
        time.sleep(_FOR_EVER)
    if _has("freeze") or _has("crash"):
        os.kill(os.getpid(), signal.SIGSTOP if _has("freeze") else signal.SIGKILL)
    return forward(*args)


def _late(batch):
    if _has("slow_data"):
        time.sleep(_own_fault().get("seconds", 0.05))
    if _has("stuck_data"):
        time.sleep(_FOR_EVER)
    return batch


@_around(Feed, "__init__")
def _(make, feed, batches, *args):
    make(feed, map(_late, batches), *args)


@_around(ParallelModel, "cross_entropy")
def _(cross_entropy, *args, **options):
    loss = cross_entropy(*args, **options)
    if _has("nan") or _has("nan_once"):
        return loss * math.nan
    return loss * 1e4 if _has("spike_once") else loss


def _flipping(keys, *args):
    result = _matmul.call_boxed(keys, *args)
    if _has("flip") and result.numel():
        result.view(torch.uint8)[0, result.itemsize - 2] ^= 1  # In float32, one part in 128.
    return result


if _own_fault().get("fault") == "flip":
    _matmul = torch.library.get_kernel("aten::mm", "CPU")
    _kernels = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # It warns of the override.
        _kernels.impl("mm", _flipping, "CPU", with_keyset=True)
