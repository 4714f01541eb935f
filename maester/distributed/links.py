"""Authenticated messages between two ranks' hosts, over a gloo group of their own."""

import hmac
import struct
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

_FRAME_BYTES = 1024
"""A message begins with one frame, which holds all of a short one such as a vote."""
_HEADER = struct.Struct("<Q32s32s")
"""The message's length, the signature of that length, and the signature of the message."""
_ROOM = _FRAME_BYTES - _HEADER.size
_FOR_EVER = timedelta(seconds=10**9)
_FAREWELL, _NEVER_SENT, _FIRST_CHANNEL = range(3)
_UNWIND_SECONDS = 2


class Link:
    """Carries any number of channels, each of which one thread may use at a time.

    A signature covers the sender, the channel and the message's number, so a message can neither
    be forged nor replayed without the job's secret.
    """

    def __init__(self, group: Any, rank: int, peer: int, secret: bytes):
        self._group, self._rank, self._peer, self._secret = group, rank, peer, secret
        self._peer_in_group = 1 - group.rank()
        self._counts = Counter[tuple[int, int]]()
        self._waiting, self._idle = 0, threading.Condition()
        self._ended = threading.Event()
        threading.Thread(target=self._await_farewell, name=f"rank {peer}", daemon=True).start()

    @property
    def has_ended(self) -> bool:
        """Whether the peer has left or died. Any thread may ask."""
        return self._ended.is_set()

    @property
    def is_awaited(self) -> bool:
        """Whether a thread waits for the peer, besides the one that awaits its farewell."""
        return self._waiting > (0 if self.has_ended else 1)

    def send(self, message: bytes, channel: int) -> None:
        label = self._next_label(self._rank, self._peer, channel, len(message))
        header = _HEADER.pack(len(message), self._signature(label), self._signature(label, message))
        frame = (header + message[:_ROOM]).ljust(_FRAME_BYTES, b"\0")
        for part in filter(None, (frame, message[_ROOM:])):
            self._transfer(self._group.send, bytearray(part), _FIRST_CHANNEL + channel)

    def receive(self, channel: int) -> bytes:
        self._transfer(self._group.recv, frame := bytearray(_FRAME_BYTES), _FIRST_CHANNEL + channel)
        length, of_length, of_message = _HEADER.unpack_from(frame)
        label = self._next_label(self._peer, self._rank, channel, length)
        self._verify(of_length, label)
        if rest := bytearray(max(0, length - _ROOM)):
            self._transfer(self._group.recv, rest, _FIRST_CHANNEL + channel)
        message = bytes(frame[_HEADER.size : _HEADER.size + length] + rest)
        self._verify(of_message, label, message)
        return message

    def say_farewell(self) -> None:
        with suppress(RuntimeError):
            self._transfer(self._group.send, bytearray(1), _FAREWELL)

    def await_end(self) -> None:
        """Gloo resets a socket that it closes, which could cost the peer the last message."""
        self._ended.wait()

    def abort(self) -> None:
        """Fails all waits. A thread that left gloo while Python shuts down would abort it."""
        if self._waiting:
            with suppress(RuntimeError):  # A timeout is the only way to close a gloo group.
                unanswered = self._group.recv([torch.zeros(1)], self._peer_in_group, _NEVER_SENT)
                unanswered.wait(timedelta(milliseconds=1))
        with self._idle:
            self._idle.wait_for(lambda: not self._waiting, _UNWIND_SECONDS)

    def _await_farewell(self) -> None:
        with suppress(RuntimeError):
            self._transfer(self._group.recv, bytearray(1), _FAREWELL)
        self._ended.set()

    def _transfer(self, start: Any, buffer: bytearray, tag: int) -> None:
        tensor: Tensor = torch.frombuffer(buffer, dtype=torch.uint8)
        with self._counted_as_waiting():
            try:
                start([tensor], self._peer_in_group, tag).wait(_FOR_EVER)
            except RuntimeError:
                raise RuntimeError(f"Rank {self._peer} has ended, or cannot be reached.") from None

    @contextmanager
    def _counted_as_waiting(self) -> Iterator[None]:
        with self._idle:
            self._waiting += 1
        try:
            yield
        finally:
            with self._idle:
                self._waiting -= 1
                self._idle.notify_all()

    def _next_label(self, sender: int, receiver: int, channel: int, length: int) -> bytes:
        self._counts[sender, channel] += 1
        return struct.pack("<5Q", sender, receiver, channel, self._counts[sender, channel], length)

    def _signature(self, label: bytes, message: bytes = b"") -> bytes:
        return hmac.digest(self._secret, label + message, "sha256")

    def _verify(self, signature: bytes, label: bytes, message: bytes = b"") -> None:
        if not hmac.compare_digest(signature, self._signature(label, message)):
            raise RuntimeError(f"A message from rank {self._peer} is not signed by this job.")
