"""How ranks meet while a buffer is being set up."""

from __future__ import annotations

import contextlib
import copy
import json
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from datetime import timedelta
from typing import Any, Protocol, TypeVar

import torch.distributed as dist

from .errors import PeerTimeout

# Ranks start further apart than they run, so a short timeout_s does not apply to set-up in full.
MIN_SETUP_TIMEOUT_S = 10.0
FAILURE_POLL_S = 0.2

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

    def branch(self, name: str) -> Rendezvous:
        """One of the same ranks whose rounds count apart, so that a timeout in one spares the other."""
        branch = copy.copy(self)
        branch._rounds = 0
        if self._comm is None:
            branch._store = dist.PrefixStore(name, self._store)
        return branch

    @contextlib.contextmanager
    def waiting_at_least(self, seconds: float) -> Iterator[None]:
        usual, self.timeout = self.timeout, max(self.timeout, timedelta(seconds=seconds))
        try:
            yield
        finally:
            self.timeout = usual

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
        if not self._store.check(keys) and (
            missing := [rank for rank, key in enumerate(keys) if not self._store.check([key])]
        ):
            seconds = self.timeout.total_seconds()
            raise PeerTimeout(
                f"rank {self.rank} waited {seconds:g} s in set-up for ranks {missing}: "
                "every rank of the group must create, or reset, the buffer",
                missing,
            )
        self._store.delete_key(f"{self._rounds - 1}/{self.rank}")  # Every rank has read it by now.
        return [json.loads(value) for value in self._store.multi_get(keys)]

    def together(self, step: Callable[[], Value]) -> Value:
        """Run a step on every rank. If it fails on one, all raise, and none is left waiting."""
        try:
            result = step()
        except Exception as error:
            self.gather(f"{type(error).__name__}: {error}")
            raise
        for rank, failure in enumerate(self.gather("")):
            if failure:
                raise RuntimeError(_failure_of(rank, failure))
        return result

    def together_in_native_code(self, step: Callable[[], Value]) -> Value:
        """As together(), for another library's collective, which waits for ever if it fails on a peer.

        It runs in a thread, which is left behind in that case.
        """
        outcome: Future[Value] = Future()
        failure_key = f"{self._rounds}/failure"
        # Early enough that a rank that is waiting for our outcome still hears it.
        seconds = 0.9 * self.timeout.total_seconds()

        def run() -> None:
            try:
                outcome.set_result(step())
            except Exception as error:
                outcome.set_exception(error)

        def watch() -> Value:
            deadline = time.monotonic() + seconds
            threading.Thread(target=run, daemon=True).start()
            while not wait([outcome], FAILURE_POLL_S).done:
                if self._comm is None and self._store.check([failure_key]):
                    raise RuntimeError(self._store.get(failure_key).decode())
                if time.monotonic() > deadline:
                    raise PeerTimeout(
                        f"rank {self.rank} waited {seconds:g} s in set-up for a collective step"
                    )
            if (error := outcome.exception()) and self._comm is None:
                self._store.set(failure_key, _failure_of(self.rank, f"{type(error).__name__}: {error}"))
            return outcome.result()

        return self.together(watch)

    def store(self) -> dist.Store:
        """A store of this buffer's own."""
        if self._comm is None:
            return self._store
        host = socket.gethostname()
        server = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False) if self.rank == 0 else None
        host, port = self.gather((host, server.port if server else 0))[0]
        return server or dist.TCPStore(host, port, timeout=self.timeout)


def _failure_of(rank: int, failure: str) -> str:
    return f"set-up failed on rank {rank} with {failure}"
