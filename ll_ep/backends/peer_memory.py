"""Every rank's GPU memory, mapped side by side into one range of this process's addresses.

The memory comes from cuMemCreate and is shared as file descriptors. Each mapping keeps it alive, so a
rank can free its buffer, or die, while peers still write to it.
"""

from __future__ import annotations

import ctypes
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from cuda.bindings import driver

from ..layout import align
from ..rendezvous import Rendezvous

FILE_DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
NO_PEER_ACCESS = (
    driver.CUresult.CUDA_ERROR_INVALID_DEVICE,
    driver.CUresult.CUDA_ERROR_NOT_SUPPORTED,
    driver.CUresult.CUDA_ERROR_PEER_ACCESS_UNSUPPORTED,
)


class Unreachable(Exception):
    """Some rank cannot map another's memory. Every rank raises it."""


class DriverError(RuntimeError):
    def __init__(self, function: str, status: Any) -> None:
        super().__init__(f"{function} failed with {status.name}")
        self.status = status


def call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DriverError(function.__name__, status)
    return results[0] if results else None


class PeerMemory:
    """Zeroed memory of `nbytes` on each rank, rank r's at `base + r * nbytes`, and a page on the host."""

    def __init__(self, rendezvous: Rendezvous, device: int, least_bytes: int, host_bytes: int) -> None:
        self._rendezvous = rendezvous
        self._device = device
        self._owned = ExitStack()
        self._context: Any = None
        _require_one_node(rendezvous)
        try:
            with ExitStack() as setup:
                descriptor = rendezvous.together(lambda: self._allocate(least_bytes, host_bytes, setup))
                descriptors = _share(rendezvous, descriptor, setup)
                obstacle = rendezvous.together(lambda: self._map_peers(descriptors))
            if reason := next(filter(None, rendezvous.gather(obstacle)), ""):
                raise Unreachable(reason)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._context is not None:
            with self._current(), self._owned:
                call(driver.cuCtxSynchronize)
            self._context = None
            call(driver.cuDevicePrimaryCtxRelease, self._device)

    @contextmanager
    def _current(self) -> Iterator[None]:
        call(driver.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            call(driver.cuCtxPopCurrent)

    def _allocate(self, least_bytes: int, host_bytes: int, setup: ExitStack) -> int:
        """Allocate, map and zero this rank's memory. Returns a file descriptor for it."""
        call(driver.cuInit, 0)
        self._context = call(driver.cuDevicePrimaryCtxRetain, self._device)
        properties = driver.CUmemAllocationProp()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = FILE_DESCRIPTOR
        self._locate(properties.location)
        recommended = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        with self._current():
            page = call(driver.cuMemGetAllocationGranularity, properties, recommended)
            self.nbytes = align(least_bytes, page)
            span = self._rendezvous.ranks * self.nbytes
            self.base = int(call(driver.cuMemAddressReserve, span, page, 0, 0))
            self._owned.callback(call, driver.cuMemAddressFree, self.base, span)
            try:
                handle = call(driver.cuMemCreate, self.nbytes, properties, 0)
            except DriverError as error:
                raise RuntimeError(
                    f"cannot allocate {self.nbytes} bytes on GPU {self._device}: {error}"
                ) from None
            self.local = self._map(self._rendezvous.rank, handle)
            descriptor = int(call(driver.cuMemExportToShareableHandle, handle, FILE_DESCRIPTOR, 0))
            setup.callback(os.close, descriptor)
            call(driver.cuMemsetD8, self.local, 0, self.nbytes)
            call(driver.cuStreamSynchronize, 0)

            self.host = int(call(driver.cuMemHostAlloc, host_bytes, driver.CU_MEMHOSTALLOC_DEVICEMAP))
            self._owned.callback(call, driver.cuMemFreeHost, self.host)
            ctypes.memset(self.host, 0, host_bytes)
        return descriptor

    def _map_peers(self, descriptors: dict[int, int]) -> str:
        """What keeps this GPU from reaching a peer's, if anything."""
        with self._current():
            for peer, descriptor in descriptors.items():
                try:
                    self._map(peer, call(driver.cuMemImportFromShareableHandle, descriptor, FILE_DESCRIPTOR))
                except DriverError as error:
                    if error.status not in NO_PEER_ACCESS:
                        raise
                    return (
                        f"the GPU of rank {self._rendezvous.rank} cannot reach that of rank {peer} ({error})"
                    )
        return ""

    def _map(self, rank: int, handle: Any) -> int:
        self._owned.callback(call, driver.cuMemRelease, handle)
        address = self.base + rank * self.nbytes
        call(driver.cuMemMap, address, self.nbytes, 0, handle, 0)
        self._owned.callback(call, driver.cuMemUnmap, address, self.nbytes)
        access = driver.CUmemAccessDesc()
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        self._locate(access.location)
        call(driver.cuMemSetAccess, address, self.nbytes, [access], 1)
        return address

    def _locate(self, location: Any) -> None:
        location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        location.id = self._device


def node_identity() -> str:
    """Equal for processes that can pass each other file descriptors over an abstract socket."""
    return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")


def _require_one_node(rendezvous: Rendezvous) -> None:
    nodes = rendezvous.gather(node_identity())
    for rank, node in enumerate(nodes):
        if node != nodes[0]:
            raise Unreachable(
                f"rank 0 and rank {rank} are on different nodes, or in different network namespaces"
            )


def _share(rendezvous: Rendezvous, descriptor: int, setup: ExitStack) -> dict[int, int]:
    """Give this rank's descriptor to every peer, and return theirs by rank."""
    timeout_s = rendezvous.timeout.total_seconds()
    # Any local process can see the socket's name, so a sender proves itself with a secret.
    name, secret = f"\0ll_ep-{secrets.token_hex(16)}", secrets.token_hex(16)
    listener = setup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    listener.bind(name)
    listener.listen(rendezvous.ranks)
    listener.settimeout(timeout_s)
    names, proofs = zip(*rendezvous.gather((name, secret)), strict=True)
    senders = {proof.encode(): rank for rank, proof in enumerate(proofs) if rank != rendezvous.rank}

    def send() -> None:
        for peer in senders.values():
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
                connection.settimeout(timeout_s)
                connection.connect(names[peer])
                socket.send_fds(connection, [secret.encode()], [descriptor])

    def receive() -> dict[int, int]:
        received: dict[int, int] = {}
        while len(received) < len(senders):
            with listener.accept()[0] as connection:
                connection.settimeout(timeout_s)
                proof, descriptors, _, _ = socket.recv_fds(connection, len(secret), 1)
            for each in descriptors:
                setup.callback(os.close, each)
                if proof in senders:
                    received[senders[proof]] = each
        return received

    rendezvous.together(send)
    return rendezvous.together(receive)
