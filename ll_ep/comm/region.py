"""GPU memory of one size on every rank, which the ranks' kernels write to each other."""

from __future__ import annotations

import ctypes
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

from cuda.bindings import driver

from ..common.addresses import WORD_BYTES
from ..common.errors import Unreachable
from ..native._comm import TOPOLOGY_BYTES, store_word_at_each, topology_of
from .driver import call
from .host_pages import new_report
from .rendezvous import Rendezvous

# The bytes that a rank needs, given which ranks are on its node.
SizeFor = Callable[[list[bool]], int]


class NetworkLink(Protocol):
    """How kernels reach the ranks of other nodes. `pes` has each rank's number in the network's library."""

    pes: list[int]

    def load(self, source: str, names: list[str], max_shared_bytes: int = 0) -> list[int]:
        """The `extern "C"` kernels of a file in csrc, ready to be launched or captured."""

    def drain(self) -> None:
        """Wait until this rank's puts have landed."""


class Region:
    """Zeroed memory at `local`, and a `report` for its kernels to write.

    `same_node` has the address here of each rank's `local`, or None for a remote rank, which only
    `network` reaches. `nodes` has, for each rank, the first rank that is on its node. The kernels' table of
    all this lies just before `local`.
    """

    local: int
    same_node: list[int | None]
    nodes: list[int]
    nbytes: int
    library_bytes = 0  # What the network's library took for itself, if this region started it.
    network: NetworkLink | None = None

    def __init__(self, rank: int, device: int) -> None:
        self.rank, self._device = rank, device
        self._owned = ExitStack()
        self._context: Any = None

    @property
    def remote_peers(self) -> list[int]:
        return [rank for rank, address in enumerate(self.same_node) if address is None]

    @property
    def description(self) -> str:
        if not self.remote_peers:
            return "every rank can map the memory of every other"
        return f"peer memory within each of {len(set(self.nodes))} nodes, and NVSHMEM between them"

    def zero(self, nbytes: int) -> None:
        with self.current():
            call(driver.cuMemsetD8, self.local, 0, nbytes)
            call(driver.cuStreamSynchronize, 0)
            self.report.clear()

    def close(self) -> None:
        """No kernel of this rank may still use it. See lifetime.py."""
        if self._context is not None:
            with self.current():
                self._owned.close()
            self._context = None
            call(driver.cuDevicePrimaryCtxRelease, self._device)

    @contextmanager
    def current(self) -> Iterator[None]:
        if self._context is None:
            call(driver.cuInit, 0)
            self._context = call(driver.cuDevicePrimaryCtxRetain, self._device)
        call(driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            call(driver.cuCtxPopCurrent)

    def _start(self, rendezvous: Rendezvous) -> None:
        """The last step of set-up, once the memory is in place. Collective."""
        self._check_peers_stores(rendezvous)
        rendezvous.together(self._write_topology_and_zero)

    def _check_peers_stores(self, rendezvous: Rendezvous) -> None:
        """Over PCIe, stores to a mapped peer can vanish: see "IOMMU on Linux" in CUDA's programming guide."""
        patterns = rendezvous.gather(secrets.randbits(31) | 1)
        found = (ctypes.c_uint32 * len(patterns))()

        def store() -> None:
            place = WORD_BYTES * self.rank - TOPOLOGY_BYTES
            with self.current():
                places = [base + place for base in self.same_node if base is not None]
                store_word_at_each(self._device, places, patterns[self.rank])
                call(driver.cuStreamSynchronize, 0)

        def unheard() -> list[int]:
            with self.current():
                call(
                    driver.cuMemcpyDtoH,
                    ctypes.addressof(found),
                    self.local - TOPOLOGY_BYTES,
                    ctypes.sizeof(found),
                )
            peers = [peer for peer, base in enumerate(self.same_node) if base is not None]
            return [peer for peer in peers if found[peer] != patterns[peer]]

        rendezvous.together(store)
        for rank, peers in enumerate(rendezvous.gather(rendezvous.together(unheard))):
            if peers:
                raise Unreachable(
                    f"what the GPU of rank {peers[0]} writes to that of rank {rank} does not arrive, "
                    "as when an IOMMU or PCIe's ACS is turned on"
                )

    def _write_topology_and_zero(self) -> None:
        topology = topology_of(self.local, self.same_node, self.network.pes if self.network else [])
        with self.current():
            self.report = new_report(self.rank)
            call(driver.cuMemcpyHtoD, self.local - TOPOLOGY_BYTES, topology, TOPOLOGY_BYTES)
        self.zero(self.nbytes - TOPOLOGY_BYTES)
