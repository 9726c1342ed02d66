"""What the engines of one buffer share: its group, its settings, its faults and its end."""

from __future__ import annotations

import weakref
from collections.abc import Callable

from ..common.errors import Cause, Fault
from .backend import BaseBackend, Counters
from .rendezvous import Rendezvous
from .settings import Settings
from .streams import StreamOrder

ErrorFor = Callable[[list[Fault], int, float], BaseException]


class Context:
    """The buffer's memory lives as long as this does, so a hook or a gradient can outlive the buffer."""

    def __init__(
        self, group: object, rendezvous: Rendezvous, settings: Settings, explicitly_destroy: bool
    ) -> None:
        self.group = group
        self.rendezvous = rendezvous
        self.settings = settings
        self.rank, self.ranks, self.device = rendezvous.rank, rendezvous.ranks, settings.device
        # Both modes' calls keep one order.
        self.streams = StreamOrder(self.device) if self.device.type == "cuda" else None
        self.counters = Counters()
        self.has_raised = False
        self.is_destroyed = False
        self._explicitly_destroy = explicitly_destroy
        # Replaced and never changed, since another thread may be reading it.
        self._backends: dict[BaseBackend, ErrorFor] = {}

    @property
    def backends(self) -> list[BaseBackend]:
        return list(self._backends)

    def add(self, backend: BaseBackend, error_for: ErrorFor) -> None:
        """`error_for` words its faults."""
        self._replace({**self._backends, backend: error_for})
        backend.count_in(self.counters)
        if not self._explicitly_destroy:
            # At exit the process frees it all, with no need to wait for anything.
            weakref.finalize(self, backend.close).atexit = False

    def count_in(self, counters: Counters) -> None:
        self.counters = counters
        for backend in self._backends:
            backend.count_in(counters)

    def remove(self, backend: BaseBackend) -> None:
        self._replace({kept: words for kept, words in self._backends.items() if kept is not backend})

    def _replace(self, backends: dict[BaseBackend, ErrorFor]) -> None:
        for backend in self._backends:
            backend.has_changed = True
        self._backends = backends

    def destroy(self) -> list[BaseBackend]:
        """Refuse later calls. Returns the backends, for the caller to close."""
        backends, self.is_destroyed = self.backends, True
        self._replace({})
        return backends

    def check_not_destroyed(self) -> None:
        if self.is_destroyed:
            raise RuntimeError("this buffer has been destroyed: create a new one")

    def faults(self) -> list[Fault]:
        return [fault for backend in self._backends for fault in backend.faults()]

    def raise_pending_fault(self, mid_trip: bool = False) -> None:
        """Raise what either mode has reported. This does not wait.

        A skipped id leaves the ranks in step, so its round trip may finish. After one error, all calls raise.
        """
        for backend, error_for in reversed(self._backends.items()):
            if faults := backend.faults():
                if not (mid_trip and all(fault.cause == Cause.BAD_ID for fault in faults)):
                    self.has_raised = True
                if self.has_raised:
                    raise error_for(faults, self.rank, self.settings.timeout_s)
