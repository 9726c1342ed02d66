"""The calls of one kind that have been sent and not yet received.

A call belongs to its hook. Once that is collected, as when a step raises, the call counts no more, and the
send that needs its slot drops it.
"""

from __future__ import annotations

import gc
import weakref
from collections import deque
from collections.abc import Sequence

import torch

from ..comm.streams import StreamOrder
from .base import SentCall
from .layout import SLOTS

Results = Sequence[torch.Tensor | None]

SIGNED_TYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32}
NAN_BITS = -1  # In every type of rows and scales that has a NaN.


def bits_of(result: torch.Tensor) -> torch.Tensor:
    return result.view(SIGNED_TYPES[result.itemsize])


class Receipt:
    """All that a handle may know of its dispatch's PendingCall, which it must not keep alive."""

    is_received = False


class PendingCall:
    """A call whose hook has been handed out."""

    __slots__ = ("__weakref__", "_results", "_sent", "_streams", "capture", "receipt", "slot")

    def __init__(
        self,
        sent: SentCall | None,
        results: Results,
        streams: StreamOrder | None,
        capture: int,
        slot: int | None,
    ) -> None:
        self._sent = sent
        self._results, self._streams = results, streams
        self.capture, self.slot = capture, slot
        self.receipt = Receipt()

    @property
    def is_pending(self) -> bool:
        return self._sent is not None

    def receive(self) -> None:
        if self._sent is not None:
            self._sent.receive()
            self._sent, self._results, self.receipt.is_received = None, (), True
        elif not self.receipt.is_received:
            raise RuntimeError(
                "this hook's call was dropped, by a reset or by an earlier error, so its results are NaN: "
                "make the call again"
            )
        elif self._streams:
            self._streams.enter()  # It was received early, perhaps on another stream.

    def abandon(self) -> None:
        """If it is pending, its results become NaN, and its hook raises."""
        results = [result for result in self._results if result is not None]
        self._sent, self._results = None, ()
        if results and self._streams:
            self._streams.enter()
            self._streams.protect(*results)
        with torch.inference_mode():
            for result in results:
                bits_of(result).fill_(NAN_BITS)


class PendingCalls:
    """`capture` is the number of the graph capture that a call is part of, or 0.

    The kernels' UsualQueue also reads `alternates` and `eager`, and adds hooks that act as a PendingCall.
    """

    def __init__(self, kind: str, streams: StreamOrder | None) -> None:
        self._kind, self._streams = kind, streams
        self.alternates = True  # Until a call names its slot.
        # Capturing a call does not make it, so it takes no slot from the eager ones.
        self.eager, self._captured = (
            deque[weakref.ref[PendingCall] | None]([None] * SLOTS, maxlen=SLOTS) for _ in range(2)
        )

    def free_next_slot(self, capture: int, slot: int | None = None) -> None:
        """`slot` is the one that the next call names, if the kernels are to take that one."""
        calls = self._captured if capture else self.eager
        if calls[0] is not None and _if_pending(calls[0]) and _if_pending(calls[1]):
            gc.collect()  # An exception's traceback can hold a failed step's hook in a cycle.
            if _if_pending(calls[0]) and _if_pending(calls[1]):
                raise RuntimeError(
                    f"two {self._kind} calls are pending, which is the limit: call one of their hooks first"
                )
        self.alternates &= slot is None
        # Otherwise only the device knows which slot a call takes, unless that call names it.
        for earlier in (calls[0],) if self.alternates else calls:
            # Its slot may be needed, so it is received now, unless that would be in another graph.
            if (pending := _if_pending(earlier)) and pending.capture == capture:
                is_beside = earlier is calls[1] and {slot, pending.slot} == {0, 1}
                if not is_beside:
                    pending.receive()

    def abandon(self) -> None:
        for slot in (*self.eager, *self._captured):
            if (pending := _if_pending(slot)) is not None:
                pending.abandon()

    def start(
        self, sent: SentCall, results: Results, deferred: bool, capture: int, slot: int | None = None
    ) -> PendingCall | None:
        slots = self._captured if capture else self.eager
        if not deferred:
            slots.append(None)
            sent.receive()
            return None
        pending = PendingCall(sent, results, self._streams, capture, slot)
        slots.append(weakref.ref(pending))
        return pending


def _if_pending(slot: weakref.ref[PendingCall] | None) -> PendingCall | None:
    pending = None if slot is None else slot()
    return pending if pending is not None and pending.is_pending else None
