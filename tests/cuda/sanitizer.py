"""Extends torch's stream sanitizer to the accesses that it does not see.

torch's own (TORCH_CUDA_SANITIZER=1) books every operator on the current stream, a collective too.
It does not look inside DTensors and custom operators, takes a view at an offset for another tensor,
and ignores the host's memory. This one keeps its record of events and its test for a race, and
reports these accesses to it as well.
"""

import sys
import traceback
from contextlib import ExitStack
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch.cuda import _sanitizer
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import set_checkpoint_early_stop

from tests.cuda import driver
from tests.support.live import before_call

# These namespaces' operators only call others, which may run on several streams.
_COMPOSITE = ("maester", "_c10d_functional", "c10d_functional")
# c10d's schemas do not say which arguments are written.
_COLLECTIVE_INPUTS = ("input", "inputs", "input_tensor", "input_tensors", "input_list")
_until_the_end = ExitStack()


class _Access(NamedTuple):
    operator: object
    read: list
    written: list


class _Copy(NamedTuple):
    """A copy between the card and the host's memory, which the host has not waited for."""

    stream: int
    number: int
    writes_to_host: bool


def _tensors(value):
    return [each for each in tree_leaves(value) if type(each) in (torch.Tensor, torch.nn.Parameter)]


def _access_of(operator, args, kwargs, results):
    """Sorts an operator's tensors by its schema. A view and a factory's model are not read."""
    schema, read, written = operator._schema, [], []
    is_factory = _sanitizer.FACTORY_FUNCTION_REGEX.match(operator._opname)
    for argument, value in _sanitizer.zip_arguments(schema, args, kwargs):
        if argument.alias_info and argument.alias_info.is_write:
            written += _tensors(value)
        elif not argument.alias_info and not is_factory:
            read += _tensors(value)
    if not any(each.alias_info for each in schema.returns) and "empty" not in operator._opname:
        inputs = {each.untyped_storage() for each in read}
        written += [each for each in _tensors(results) if each.untyped_storage() not in inputs]
    return _Access(operator, read, written)


def _access_of_collective(operator, args, kwargs):
    read, written = [], []
    for argument, value in _sanitizer.zip_arguments(operator._schema, args, kwargs):
        is_input = operator._opname == "send" or argument.name in _COLLECTIVE_INPUTS
        (read if is_input else written).extend(_tensors(value))
    return _Access(operator, read, written)


def _addresses(tensors):
    """The sanitizer learns of allocations by these addresses, so all views count as their base."""
    return {each.untyped_storage().data_ptr() for each in tensors if each.is_cuda and each.numel()}


class Sanitizer(_sanitizer.CUDASanitizerDispatchMode):
    """Prints each race to standard error, in a paragraph that begins with "Race"."""

    def __init__(self):
        self._collectives = []
        self._copies = WeakKeyDictionary()
        # This callback comes before torch's own, so that the event covers the collective.
        torch.cuda._gpu_trace.register_callback_for_event_record(self._book_collectives)
        super().__init__()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if DTensor in types or AsyncCollectiveTensor in types:
            return NotImplemented  # The subclass comes back with its local tensors.
        if operator.namespace in _COMPOSITE:
            with self:
                on_card = torch.DispatchKeySet(torch.DispatchKey.CUDA)
                return operator.redispatch(on_card, *args, **kwargs)
        if operator.namespace == "c10d":
            access = _access_of_collective(operator, args, kwargs)
            if _addresses(access.read + access.written):
                self._collectives.append(access)
            return operator(*args, **kwargs)
        results = operator(*args, **kwargs)
        if operator is not torch.ops.aten.record_stream.default:
            access = _access_of(operator, args, kwargs, results)
            if _addresses(access.read + access.written):
                self._book_on_card(access, torch.cuda.current_stream().cuda_stream)
                if kwargs.get("non_blocking") or (operator._opname == "copy_" and any(args[2:])):
                    self._note_copy(access)
            else:
                self._check_on_host(access)
        return results

    def _book_collectives(self, event, stream):
        """Books collectives on the stream on which the stand-in saw NCCL being called.

        A process group records an event after each call, and a batch of sends makes only one.
        """
        if not self._collectives:
            return
        if streams := [call.stream for call in driver.take_trace() if call.communicator]:
            for access in self._collectives:
                self._book_on_card(access, streams[-1])
            self._collectives.clear()

    def _book_on_card(self, access, stream):
        read, written = _addresses(access.read), _addresses(access.written)
        names = {address: [] for address in read | written}
        handler, schema = self.event_handler, access.operator._schema
        for race in handler._handle_kernel_launch(
            stream, read - written, written, set(), schema, names
        ):
            print(f"Race on the card:\n{race}", file=sys.stderr)

    def _note_copy(self, access):
        stream, number = torch.cuda.current_stream().cuda_stream, self.event_handler.seq_num
        for tensors, is_written in ((access.read, False), (access.written, True)):
            for tensor in (each for each in tensors if each.is_cpu):
                self._copies[tensor.untyped_storage()] = _Copy(stream, number, is_written)

    def _is_under_way(self, copy):
        return self.event_handler.syncs.host_sync_state.get(copy.stream, 0) < copy.number

    def _check_on_host(self, access):
        for tensors, is_written in ((access.read, False), (access.written, True)):
            for copy in filter(None, (self._copies.get(x.untyped_storage()) for x in tensors)):
                if self._is_under_way(copy) and (is_written or copy.writes_to_host):
                    _report_on_host(f"{access.operator} uses memory that a copy is still using")

    def check_before_thread(self):
        """A thread can read memory without an operator, so it is taken to read all copies."""
        if any(x.writes_to_host and self._is_under_way(x) for x in self._copies.values()):
            _report_on_host("a thread starts while a copy to the host is under way")


def _report_on_host(message):
    print(f"Race on the host: {message}.\n{''.join(traceback.format_stack())}", file=sys.stderr)


def enable():
    """Watches this thread and autograd's for the rest of the process."""
    sanitizer = Sanitizer()
    before_call("threading:Thread.start", 0, sanitizer.check_before_thread)
    _until_the_end.enter_context(sanitizer)
    # The sanitizer's callbacks on freed memory swallow the exception that ends a recomputation
    # early, if it passes through an autograd function.
    _until_the_end.enter_context(set_checkpoint_early_stop(False))
