"""An all-to-all of rows over torch.distributed that runs in the background and names who is silent."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from ..common.errors import Cause, Fault
from ..common.exiting import exits_by_exception
from ..common.torch_internals import gloo_options, nccl_options
from .connections import cut_connections
from .rendezvous import LOOPBACK, Rendezvous
from .streams import is_capturing_on

LEAST_WAIT_S = 0.002  # gloo reads a wait of zero milliseconds as one with no limit.
BLOCKED_NS = 1_000_000  # A shorter wait found its message there already.
NCCL_POLL_S = 0.0001
STORE_POLL_S = 0.01

Result = TypeVar("Result")

_open_exchanges: weakref.WeakSet[OrderedCalls] = weakref.WeakSet()
_retired_communicators: SimpleQueue[Any] = SimpleQueue()


class Header(NamedTuple):
    phase: int
    call: int
    signature: int
    dispatch: int
    detail: int = 0  # The bits of a global scale, or normal mode's rings.


class Arrival(NamedTuple):
    rows: torch.Tensor
    rows_by_source: list[int]
    heard_at_ns: list[int]

    def add_waits(self, waited_ns: torch.Tensor | None, start_ns: int) -> None:
        if waited_ns is not None:
            waited_ns.add_(waited_ns.new_tensor([max(ns - start_ns, 0) for ns in self.heard_at_ns]))


def refuse_capture(device: torch.device) -> None:
    if is_capturing_on(device):
        raise RuntimeError("the torch backend waits on the host, so no CUDA graph can capture it")


class OrderedCalls(ABC):
    """Has communicators of its own, so that its traffic cannot interleave with the caller's.

    One thread does the calls in order, so a peer needs only our send, and never our hook.
    """

    def __init__(self, rendezvous: Rendezvous, timeout_s: float) -> None:
        self.faults: list[Fault] = []
        self._rank, self._ranks = rendezvous.rank, rendezvous.ranks
        self._peers = [peer for peer in range(self._ranks) if peer != self._rank]
        self._timeout_s, self._setup_timeout = timeout_s, rendezvous.timeout
        self._store = rendezvous.store()
        self._is_on_one_machine = rendezvous.is_on_one_machine()
        self._is_interrupted = False
        self._gloo: Any = rendezvous.together(lambda: self._new_gloo("gloo"))
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="ll_ep")
        self._idle = self._worker.submit(lambda: None)
        _open_exchanges.add(self)

    def start(self, header: Header, rows: torch.Tensor, rows_by_peer: list[int]) -> Future[Arrival | None]:
        """Send `rows`, which are sorted by peer. The result is None after a fault."""
        if rows.is_cuda:
            torch.cuda.current_stream(rows.device).synchronize()
        arriving = self._worker.submit(self._run_unless_failed, header, rows, rows_by_peer)
        self._idle = self._worker.submit(lambda: None)  # Keeping `arriving` would keep its rows.
        return arriving

    def result(self, future: Future[Result]) -> Result:
        try:
            return future.result()
        except (KeyboardInterrupt, SystemExit):
            self.interrupt()
            raise

    def wait(self) -> None:
        self.result(self._idle)

    def interrupt(self) -> None:
        """End the call that is waiting for a peer, if any, since Python would wait for its thread at exit."""
        if not self._idle.done():
            self._is_interrupted = True
            self._wake()

    def restart(self) -> None:
        """Forget the faults. Every live rank does so before any of them calls again."""
        self.wait()
        self.faults, self._is_interrupted = [], False

    def close(self) -> None:
        self._worker.shutdown(wait=False)
        self._idle.add_done_callback(lambda _: self._disconnect())

    @abstractmethod
    def _run(self, header: Header, rows: torch.Tensor, rows_by_peer: list[int]) -> Arrival | None: ...

    @abstractmethod
    def _wake(self) -> None:
        """Make _run() see that it has been interrupted."""

    def _run_unless_failed(
        self, header: Header, rows: torch.Tensor, rows_by_peer: list[int]
    ) -> Arrival | None:
        if self.faults:
            return None
        try:
            if not self._is_interrupted:
                return self._run(header, rows, rows_by_peer)
            self.faults.append(Fault(Cause.INTERRUPTED, header.phase, header.call, self._rank))
        except Exception as error:
            # Peers' rows may be left unread, and gloo aborts the process if a later call meets them.
            text = f"{type(error).__name__}: {error}"
            self.faults.append(Fault(Cause.ABORTED, header.phase, header.call, self._rank, error=text))
            self._wake()
        return None

    def _new_gloo(self, name: str) -> Any:
        store, gloo = dist.PrefixStore(name, self._store), dist.ProcessGroupGloo
        if not self._is_on_one_machine or "GLOO_SOCKET_IFNAME" in os.environ:
            return gloo(store, self._rank, self._ranks, self._setup_timeout)
        return gloo(store, self._rank, self._ranks, gloo_options(self._setup_timeout, LOOPBACK))

    def _disconnect(self) -> None:
        self._gloo = None

    def _report(self, header: Header, silent: set[int], headers: dict[int, Header]) -> bool:
        cause = Cause.INTERRUPTED if self._is_interrupted else Cause.SILENCE
        found = [Fault(cause, header.phase, header.call, peer) for peer in sorted(silent)]
        for peer, other in headers.items():
            if peer not in silent and other != header:
                found.append(_disagreement(header, other, peer))
        self.faults.extend(found)
        return bool(found)


class Exchange(OrderedCalls):
    """Headers always go over gloo, peer by peer. Rows follow over NCCL if all ranks' are on a GPU.

    A caller that passes rows on a GPU must wait for them at once. NCCL's guide, under "Thread Safety",
    forbids two threads to use communicators of one device together, and the program may use its own.
    """

    def __init__(self, rendezvous: Rendezvous, device: torch.device, timeout_s: float) -> None:
        super().__init__(rendezvous, timeout_s)
        self._device, self._creator = device, threading.current_thread()
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._nccl = self._new_nccl("nccl")

    def restart(self) -> None:
        super().restart()
        self._disconnect()  # A timeout on any rank has closed its connections. The next call makes new ones.

    def _new_nccl(self, name: str) -> Any:
        if self._stream is None:
            return None
        _abort_retired_communicators()
        # Its watchdog ends the process, so ours must be first.
        options = nccl_options(2 * self._setup_timeout)
        return dist.ProcessGroupNCCL(dist.PrefixStore(name, self._store), self._rank, self._ranks, options)

    def _disconnect(self) -> None:
        if self._nccl is not None:
            _retired_communicators.put(self._nccl)
        self._gloo = self._nccl = None
        # A buffer can be collected at any moment, and NCCL's clean-up would break a capture.
        if (
            self._device.type == "cuda"
            and threading.current_thread() is self._creator
            and not is_capturing_on(self._device)
        ):
            _abort_retired_communicators()

    def _wake(self) -> None:
        if (gloo := self._gloo) is not None:
            cut_connections(gloo, self._peers)

    def _reconnect(self) -> set[int]:
        """The peers that did not come."""
        attempt = self._store.compare_set("attempt", "", "1").decode()
        self._store.set(f"came/{attempt}/{self._rank}", "")
        deadline, absent = time.monotonic() + self._setup_timeout.total_seconds(), set(self._peers)
        try:
            # Nothing could interrupt gloo's own wait.
            while absent := {peer for peer in absent if not self._store.check([f"came/{attempt}/{peer}"])}:
                if self._is_interrupted or time.monotonic() > deadline:
                    return absent
                time.sleep(STORE_POLL_S)
            self._gloo = self._new_gloo(f"gloo/{attempt}")
        except RuntimeError:
            return set(self._peers)
        finally:
            self._store.compare_set("attempt", attempt, str(int(attempt) + 1))
        self._nccl = self._new_nccl(f"nccl/{attempt}")
        return set()

    def _run(self, header: Header, rows: torch.Tensor, rows_by_peer: list[int]) -> Arrival | None:
        if self._gloo is None and self._report(header, self._reconnect(), {}):
            return None
        ours = torch.tensor([[*header, rows.is_cuda, count] for count in rows_by_peer], device="cpu")
        theirs = ours.clone()
        silent, heard_at_ns = self._swap(ours.unbind(), theirs.unbind())
        headers = {peer: Header(*fields) for peer, fields in enumerate(theirs[:, :-2].tolist())}
        if self._report(header, silent, headers):
            return None

        rows_by_source = theirs[:, -1].tolist()
        move = self._move_over_nccl if theirs[:, -2].all() else self._move_over_gloo
        received, silent = move(rows, rows_by_peer, rows_by_source)
        if self._report(header, silent, {}):
            return None
        # A rank that leaves resets its connections, and drops what they still hold. So none returns
        # before its peers have their rows. Losing one of these receipts that way does no harm.
        self._swap(ours.unbind(), theirs.unbind())
        return Arrival(received, rows_by_source, heard_at_ns)

    def _swap(
        self, outgoing: Sequence[torch.Tensor], incoming: Sequence[torch.Tensor]
    ) -> tuple[set[int], list[int]]:
        """The peers that failed or stayed silent, and when each that kept us waiting was heard."""
        deadline = time.monotonic() + self._timeout_s
        silent: set[int] = set()
        works = []
        for post, tensors in ((self._gloo.recv, incoming), (self._gloo.send, outgoing)):
            for peer in self._peers:
                try:
                    if tensors[peer].numel():
                        works.append((peer, post([tensors[peer]], peer, 0)))
                except RuntimeError:
                    silent.add(peer)
        heard_at_ns = [0] * self._ranks
        for peer, work in works:
            start_ns = time.monotonic_ns()
            try:
                work.wait(timedelta(seconds=max(deadline - time.monotonic(), LEAST_WAIT_S)))
            except RuntimeError:
                silent.add(peer)
            if (now_ns := time.monotonic_ns()) - start_ns > BLOCKED_NS:
                heard_at_ns[peer] = now_ns
        return silent, heard_at_ns

    def _move_over_gloo(
        self, rows: torch.Tensor, rows_by_peer: list[int], rows_by_source: list[int]
    ) -> tuple[torch.Tensor, set[int]]:
        rows = rows.cpu()
        received = rows.new_empty(sum(rows_by_source), rows.shape[1])
        outgoing, incoming = rows.split(rows_by_peer), received.split(rows_by_source)
        incoming[self._rank].copy_(outgoing[self._rank])
        return received, self._swap(outgoing, incoming)[0]

    def _move_over_nccl(
        self, rows: torch.Tensor, rows_by_peer: list[int], rows_by_source: list[int]
    ) -> tuple[torch.Tensor, set[int]]:
        with torch.cuda.device(rows.device), torch.cuda.stream(self._stream):
            received = rows.new_empty(sum(rows_by_source), rows.shape[1])
            work = self._nccl.alltoall_base(
                received, rows, rows_by_source, rows_by_peer, dist.AllToAllOptions()
            )
            deadline = time.monotonic() + self._timeout_s
            while not work.is_completed():
                if self._is_interrupted or time.monotonic() > deadline:
                    self._nccl.abort()
                    # NCCL does not say whom it is waiting for.
                    return received, {
                        peer for peer in self._peers if rows_by_peer[peer] or rows_by_source[peer]
                    }
                time.sleep(NCCL_POLL_S)
            work.wait()
        return received, set()


def _abort_retired_communicators() -> None:
    with contextlib.suppress(Empty):
        while True:
            _retired_communicators.get_nowait().abort()  # Unlike shutdown(), this needs no peer.


def _disagreement(ours: Header, theirs: Header, peer: int) -> Fault:
    if ours.phase != theirs.phase:
        return Fault(Cause.OTHER_KIND, ours.phase, ours.call, peer)
    if ours.signature != theirs.signature:
        return Fault(Cause.OTHER_SHAPE, ours.phase, ours.call, peer, ours.signature, theirs.signature)
    if ours.dispatch == theirs.dispatch and ours.detail != theirs.detail:
        return Fault(Cause.OTHER_SCALE, ours.phase, ours.call, peer, ours.detail, theirs.detail)
    return Fault(Cause.OTHER_HANDLE, ours.phase, ours.call, peer, ours.dispatch, theirs.dispatch)


def _interrupt_at_exit() -> None:
    if exits_by_exception():
        for exchange in list(_open_exchanges):
            exchange.interrupt()


# Unlike atexit's, these run before Python joins the executors' threads.
threading._register_atexit(_interrupt_at_exit)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_open_exchanges.clear)
