"""Puts buffers whose ranks share this process on simulated nodes, and runs the NICs between them."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from cuda.bindings import driver

from ll_ep.comm.driver import call
from ll_ep.comm.nvshmem.compiler import SOURCES
from ll_ep.comm.nvshmem.world import MAX_SHARED_BYTES
from ll_ep.comm.region import Region, SizeFor
from ll_ep.comm.rendezvous import Rendezvous
from ll_ep.comm.settings import Settings
from ll_ep.common.addresses import LINE_BYTES, align
from ll_ep.native._comm import STRIDE_BYTES, TOPOLOGY_BYTES

from .kernels import NIC_SOURCE, QUEUE_BYTES, simulated_cubin

NIC_THREADS = 1024


class Link(NamedTuple):
    """One rank's NIC. Its fields end `Network` in queue.cuh."""

    bytes_per_us: int = 50_000
    latency_ns: int = 5000
    message_ns: int = 100  # The least that a message holds the wire for.
    most_delay_ns: int = 0  # By which a read or a signal may be late besides, which reorders them.
    seed: int = 0


class SimulatedNetwork:
    """A NetworkLink for all ranks. Each NIC takes an SM, and each rank may allocate `heap_bytes` in all."""

    def __init__(self, ranks: int, node_size: int, heap_bytes: int, link: Link) -> None:
        self.pes, self.node_size = list(range(ranks)), node_size
        self.part_bytes = align(QUEUE_BYTES + heap_bytes, STRIDE_BYTES)
        self._arena = torch.zeros(ranks * self.part_bytes, dtype=torch.uint8, device="cuda")
        self._is_stopping = torch.empty(1, dtype=torch.int64, device="cuda").fill_(1)
        self._used = [QUEUE_BYTES] * ranks
        fields = self._arena.data_ptr(), self.part_bytes, self._is_stopping.data_ptr(), *link
        self._fields = (ctypes.c_uint64 * len(fields))(*fields)
        self._context = call(driver.cuCtxGetCurrent)
        self._modules: dict[Path, Any] = {}
        self._lock = threading.Lock()
        self._stream = torch.cuda.Stream(priority=-1)
        (self._nics,) = self._kernels(NIC_SOURCE, ["simulated_nics"], 0)
        torch.cuda.synchronize()

    def joining(self) -> AbstractContextManager[object]:
        """Buffers that get their memory meanwhile lie on this network."""

        def open_memory(rendezvous: Rendezvous, settings: Settings, size_for: SizeFor, _: str) -> Region:
            return SimulatedRegion(self, rendezvous, settings, size_for)

        return patch("ll_ep.comm.runtime.open_memory", open_memory)

    @contextmanager
    def running(self, streams: Sequence[torch.cuda.Stream]) -> Iterator[None]:
        """The NICs run until the work that is queued meanwhile on these streams has landed.

        Nothing may wait for the whole GPU inside, as `check()`, a capture, and a kernel's first launch do.
        """
        self._is_stopping.fill_(0)
        torch.cuda.synchronize()
        arguments = (ctypes.c_void_p * 1)(ctypes.addressof(self._fields))
        grid = len(self.pes), 1, 1, NIC_THREADS, 1, 1
        call(
            driver.cuLaunchKernel,
            self._nics,
            *grid,
            0,
            self._stream.cuda_stream,
            ctypes.addressof(arguments),
            0,
        )
        try:
            yield
        finally:
            for stream in streams:
                stream.synchronize()
            self._is_stopping.fill_(1)
            torch.cuda.synchronize()

    def allocate(self, rank: int, nbytes: int) -> int:
        """Every rank allocates alike."""
        start = self._used[rank]
        self._used[rank] += align(nbytes, LINE_BYTES)
        if self._used[rank] > self.part_bytes:
            raise RuntimeError(f"the simulated heap has no room for {nbytes} more bytes: raise heap_bytes")
        return self._arena.data_ptr() + rank * self.part_bytes + start

    def load(self, source: str, names: list[str], max_shared_bytes: int = 0) -> list[int]:
        with self._lock:
            call(driver.cuCtxSetCurrent, self._context)
            kernels = self._kernels(SOURCES / source, names, max_shared_bytes)
            self._tell_of_the_link(SOURCES / source)
        return [int(kernel) for kernel in kernels]

    def change_link(self, link: Link) -> None:
        """While the NICs are not running."""
        self._fields[-len(link) :] = list(link)
        for source in self._modules.keys() - {NIC_SOURCE}:
            self._tell_of_the_link(source)

    def drain(self) -> None:
        """The end of running() has waited for all puts."""

    def _tell_of_the_link(self, source: Path) -> None:
        _, place, nbytes = driver.cuModuleGetGlobal(self._modules[source], b"simulated_network")
        if nbytes != ctypes.sizeof(self._fields):
            raise RuntimeError("Link and queue.cuh's Network have other fields: make them alike")
        call(driver.cuMemcpyHtoD, place, ctypes.addressof(self._fields), nbytes)

    def _kernels(self, source: Path, names: list[str], max_shared_bytes: int) -> list[Any]:
        if source not in self._modules:
            cubin = simulated_cubin(source, torch.cuda.get_device_capability()[0])
            self._modules[source] = call(driver.cuModuleLoadData, cubin)
        kernels = [call(driver.cuModuleGetFunction, self._modules[source], name.encode()) for name in names]
        for kernel in kernels:
            call(driver.cuFuncLoad, kernel)
            call(driver.cuFuncSetAttribute, kernel, MAX_SHARED_BYTES, max_shared_bytes)
        return kernels


class SimulatedRegion(Region):
    def __init__(
        self, network: SimulatedNetwork, rendezvous: Rendezvous, settings: Settings, size_for: SizeFor
    ) -> None:
        super().__init__(rank := rendezvous.rank, settings.device.index)
        self.network = network
        self.nodes = [peer - peer % network.node_size for peer in network.pes]
        is_same_node = [node == self.nodes[rank] for node in self.nodes]
        self.nbytes = TOPOLOGY_BYTES + size_for(is_same_node)
        self.local = network.allocate(rank, self.nbytes) + TOPOLOGY_BYTES
        self.same_node = [
            self.local + (peer - rank) * network.part_bytes if is_near else None
            for peer, is_near in enumerate(is_same_node)
        ]
        self._start(rendezvous)
