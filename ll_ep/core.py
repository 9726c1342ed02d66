"""What each family of a buffer's calls builds on."""

from __future__ import annotations

from typing import Any

import torch

from .backends.base import Backend
from .errors import Cause, error_for
from .flights import Flights
from .plan import Plan
from .rendezvous import Rendezvous


class BufferCore:
    def __init__(self, rendezvous: Rendezvous, device: torch.device, backend: Backend | None) -> None:
        self.rank = rendezvous.rank
        self.group_size = rendezvous.ranks
        self.device = device
        self._rendezvous = rendezvous
        self._backend = backend
        self._identity = object()
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self._dispatches = Flights("dispatch")
        self._combines = Flights("combine")
        self._has_raised = False

    def _open_backend(self) -> Backend:
        if self._backend is None:
            raise RuntimeError("this buffer has been destroyed: create a new one")
        return self._backend

    def _sound_backend(self, mid_trip: bool = False) -> Backend:
        """The backend, unless it has reported a fault. This does not wait."""
        backend = self._open_backend()
        if faults := backend.faults():
            # A skipped id leaves the ranks in step, so the round trip that it is part of may finish.
            harmless = mid_trip and all(fault.cause == Cause.BAD_ID for fault in faults)
            if self._has_raised or not harmless:
                self._has_raised = True
                raise error_for(faults, self.rank, backend.settings.timeout_s)
        return backend
