"""The calls of one kind that have been sent and not yet received."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from .layout import SLOTS


class Flight:
    """A call whose hook has been handed out."""

    __slots__ = ("receive",)

    def __init__(self, receive: Callable[[], None]) -> None:
        self.receive: Callable[[], None] | None = receive

    @property
    def pending(self) -> bool:
        return self.receive is not None

    def land(self) -> None:
        if self.receive is not None:
            self.receive()
            self.receive = None


class Flights:
    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._slots: deque[Flight | None] = deque([None] * SLOTS, maxlen=SLOTS)

    def free_next_slot(self) -> None:
        older, newer = self._slots
        if older is None or not older.pending:
            return
        if newer is not None and newer.pending:
            raise RuntimeError(
                f"two {self._kind} calls are pending, which is the limit: call one of their hooks first"
            )
        # The newer call was received first. Peers sent the older one before it, so this cannot wait.
        older.land()

    def abandon(self) -> None:
        """Their hooks then do nothing."""
        for flight in self._slots:
            if flight is not None:
                flight.receive = None

    def start(self, receive: Callable[[], None], deferred: bool) -> Flight | None:
        flight = Flight(receive) if deferred else None
        self._slots.append(flight)
        if not deferred:
            receive()
        return flight
