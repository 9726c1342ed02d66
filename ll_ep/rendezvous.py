"""How ranks meet while a buffer is being set up."""

from __future__ import annotations

import contextlib
import json
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol, TypeVar

import torch.distributed as dist

from .errors import PeerTimeout

# Ranks start further apart than they run, so a short timeout_s does not apply to set-up in full.
MIN_SETUP_TIMEOUT_S = 10.0

Value = TypeVar("Value")


class Communicator(Protocol):
    """The part of `mpi4py.MPI.Comm` that is used."""

    def Get_rank(self) -> int: ...
    def Get_size(self) -> int: ...
    def allgather(self, value: Any, /) -> list[Any]: ...


class Rendezvous:
    """Gathers small values from all ranks. For a process group it uses the store, not a collective:
    that works for any of torch's backends, and tells who is missing."""

    def __init__(self, group: dist.ProcessGroup | None, comm: Communicator | None, timeout_s: float) -> None:
        self.timeout = timedelta(seconds=max(timeout_s, MIN_SETUP_TIMEOUT_S))
        self._comm = comm if group is None else None
        self._rounds = 0
        if isinstance(group, dist.ProcessGroup):
            self.rank, self.ranks = group.rank(), group.size()
            shared = group.get_group_store()
            buffer_number = shared.add(f"ll_ep/buffers/{self.rank}", 1)
            self._store: dist.Store = dist.PrefixStore(f"ll_ep/{buffer_number}", shared)
        elif self._comm is not None:
            self.rank, self.ranks = self._comm.Get_rank(), self._comm.Get_size()
        else:
            raise ValueError(f"group is {group!r}: pass a process group that this rank is in, or comm=")

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, which must survive JSON."""
        if self._comm is not None:
            return self._comm.allgather(value)
        self._rounds += 1
        keys = [f"{self._rounds}/{rank}" for rank in range(self.ranks)]
        self._store.set(keys[self.rank], json.dumps(value))
        # Each kind of store raises its own type of error when time runs out.
        with contextlib.suppress(RuntimeError):
            self._store.wait(keys, self.timeout)
        if missing := [rank for rank, key in enumerate(keys) if not self._store.check([key])]:
            seconds = self.timeout.total_seconds()
            raise PeerTimeout(
                f"rank {self.rank} waited {seconds:g} s in set-up for ranks {missing}: "
                "every rank of the group must create, or reset, the buffer",
                missing,
            )
        return [json.loads(self._store.get(key)) for key in keys]

    def together(self, step: Callable[[], Value]) -> Value:
        """Run a step on every rank. If it fails on one, all raise, and none is left waiting."""
        try:
            result = step()
        except Exception as error:
            self.gather(f"{type(error).__name__}: {error}")
            raise
        for rank, failure in enumerate(self.gather("")):
            if failure:
                raise RuntimeError(f"set-up failed on rank {rank} with {failure}")
        return result

    def store(self) -> dist.Store:
        """A store of this buffer's own."""
        if self._comm is None:
            return self._store
        host = socket.gethostname()
        server = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False) if self.rank == 0 else None
        host, port = self.gather((host, server.port if server else 0))[0]
        return server or dist.TCPStore(host, port, timeout=self.timeout)
