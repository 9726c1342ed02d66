"""An all-to-all of rows over torch.distributed that runs in the background and names who is silent."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..errors import Cause, Fault, Phase
from ..rendezvous import Rendezvous

LEAST_WAIT_S = 0.002  # gloo reads a wait of zero milliseconds as one with no limit.
BLOCKED_NS = 1_000_000  # A shorter wait found its message there already.
NCCL_POLL_S = 0.0001


class Header(NamedTuple):
    phase: int
    call: int
    signature: int
    dispatch: int


class Arrival(NamedTuple):
    rows: torch.Tensor
    rows_by_source: list[int]
    heard_at_ns: list[int]


def refuse_capture() -> None:
    if torch.cuda.is_current_stream_capturing():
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
        self._gloo: Any = rendezvous.together(lambda: self._new_gloo("gloo"))
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="ll_ep")
        self._idle = self._worker.submit(lambda: None)

    def start(self, header: Header, rows: torch.Tensor, rows_by_peer: list[int]) -> Future[Arrival | None]:
        """Send `rows`, which are sorted by peer. The result is None after a fault."""
        if rows.is_cuda:
            torch.cuda.current_stream(rows.device).synchronize()
        arriving = self._worker.submit(lambda: None if self.faults else self._run(header, rows, rows_by_peer))
        self._idle = self._worker.submit(lambda: None)  # Keeping `arriving` would keep its rows.
        return arriving

    def wait(self) -> None:
        self._idle.result()

    def restart(self) -> None:
        """Forget the faults. Every live rank does so before any of them calls again."""
        self.wait()
        self.faults = []

    def close(self) -> None:
        self._worker.shutdown(wait=False)
        self._idle.add_done_callback(lambda _: self._disconnect())

    @abstractmethod
    def _run(self, header: Header, rows: torch.Tensor, rows_by_peer: list[int]) -> Arrival | None: ...

    def _new_gloo(self, name: str) -> Any:
        store = dist.PrefixStore(name, self._store)
        return dist.ProcessGroupGloo(store, self._rank, self._ranks, self._setup_timeout)

    def _disconnect(self) -> None:
        self._gloo = None

    def _report(self, header: Header, silent: set[int], headers: dict[int, Header]) -> bool:
        found = [Fault(Cause.SILENCE, header.phase, header.call, peer) for peer in sorted(silent)]
        for peer, other in headers.items():
            if peer not in silent and other != header:
                found.append(_disagreement(header, other, peer))
        self.faults.extend(found)
        return bool(found)


class Exchange(OrderedCalls):
    """Headers always go over gloo, peer by peer. Rows follow over gloo, or over NCCL from a GPU."""

    def __init__(self, rendezvous: Rendezvous, device: torch.device, timeout_s: float) -> None:
        super().__init__(rendezvous, timeout_s)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._nccl = self._new_nccl("nccl")

    def restart(self) -> None:
        super().restart()
        self._disconnect()  # A timeout on any rank has closed its connections. The next call makes new ones.

    def _new_nccl(self, name: str) -> Any:
        if self._stream is None:
            return None
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = 2 * self._setup_timeout  # Its watchdog ends the process, so ours must be first.
        return dist.ProcessGroupNCCL(dist.PrefixStore(name, self._store), self._rank, self._ranks, options)

    def _disconnect(self) -> None:
        if self._nccl is not None:
            self._nccl.abort()  # It is idle, and unlike shutdown() this needs no peer.
        self._gloo = self._nccl = None

    def _reconnect(self) -> set[int]:
        """The peers that did not come."""
        attempt = self._store.compare_set("attempt", "", "1").decode()
        self._store.set(f"came/{attempt}/{self._rank}", "")
        try:
            self._gloo = self._new_gloo(f"gloo/{attempt}")
        except RuntimeError:
            absent = {peer for peer in self._peers if not self._store.check([f"came/{attempt}/{peer}"])}
            return absent or set(self._peers)
        finally:
            self._store.compare_set("attempt", attempt, str(int(attempt) + 1))
        self._nccl = self._new_nccl(f"nccl/{attempt}")
        return set()

    def _run(self, header: Header, rows: torch.Tensor, rows_by_peer: list[int]) -> Arrival | None:
        if self._gloo is None and self._report(header, self._reconnect(), {}):
            return None
        ours = torch.tensor([[*header, count] for count in rows_by_peer])
        theirs = ours.clone()
        silent, heard_at_ns = self._swap(ours.unbind(), theirs.unbind())
        headers = {peer: Header(*fields) for peer, fields in enumerate(theirs[:, :-1].tolist())}
        if self._report(header, silent, headers):
            return None

        rows_by_source = theirs[:, -1].tolist()
        move = self._move_over_nccl if rows.is_cuda else self._move_over_gloo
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
                if time.monotonic() > deadline:
                    self._nccl.abort()
                    # NCCL does not say whom it is waiting for.
                    return received, {
                        peer for peer in self._peers if rows_by_peer[peer] or rows_by_source[peer]
                    }
                time.sleep(NCCL_POLL_S)
            work.wait()
        return received, set()


def _disagreement(ours: Header, theirs: Header, peer: int) -> Fault:
    if ours.phase != theirs.phase:
        return Fault(Cause.OTHER_KIND, ours.phase, ours.call, peer)
    if ours.signature != theirs.signature:
        return Fault(Cause.OTHER_SHAPE, ours.phase, ours.call, peer, ours.signature, theirs.signature)
    return Fault(Cause.OTHER_HANDLE, Phase.COMBINE_RECEIVE, ours.call, peer, ours.dispatch, theirs.dispatch)
