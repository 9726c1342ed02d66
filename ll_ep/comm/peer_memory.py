"""Every rank's GPU memory, mapped side by side into one range of this process's addresses.

The memory comes from cuMemCreate and is shared as file descriptors, or between machines as fabric
handles. Each mapping keeps it alive, so a rank can free its buffer, or die, while peers still write to it.
"""

from __future__ import annotations

import ctypes
import os
from contextlib import ExitStack
from typing import Any

from cuda.bindings import driver

from ..common.addresses import align
from ..common.errors import Unreachable
from .descriptors import share_descriptors
from .driver import DriverError, call
from .region import TOPOLOGY_BYTES, Region
from .rendezvous import Rendezvous

FILE_DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
FABRIC = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_FABRIC
NO_PEER_ACCESS = (
    driver.CUresult.CUDA_ERROR_INVALID_DEVICE,
    driver.CUresult.CUDA_ERROR_NOT_SUPPORTED,
    driver.CUresult.CUDA_ERROR_PEER_ACCESS_UNSUPPORTED,
)


class Unshareable(Unreachable):
    """A GPU's memory cannot be shared in that way at all, whoever its peers are."""


class PeerMemory(Region):
    def __init__(self, rendezvous: Rendezvous, device: int, least_bytes: int, fabric: bool = False) -> None:
        super().__init__(rendezvous.rank, device)
        self._rendezvous = rendezvous
        self._sharing = FABRIC if fabric else FILE_DESCRIPTOR
        self.nodes = [0] * rendezvous.ranks
        try:
            with ExitStack() as setup:
                obstacle = rendezvous.together(lambda: self._allocate(TOPOLOGY_BYTES + least_bytes, setup))
                self._require(obstacle, Unshareable)
                if fabric:
                    handles: dict[int, Any] = {
                        rank: (ctypes.c_ubyte * driver.CU_IPC_HANDLE_SIZE)(*handle)
                        for rank, handle in enumerate(rendezvous.gather(self._exported))
                        if rank != rendezvous.rank
                    }
                    shared = {rank: ctypes.addressof(handle) for rank, handle in handles.items()}
                else:
                    shared = share_descriptors(rendezvous, self._exported, setup)
                self._require(rendezvous.together(lambda: self._map_peers(shared)))
            self._start(rendezvous)
        except BaseException:
            self.close()
            raise

    def _require(self, obstacle: str, error: type[Unreachable] = Unreachable) -> None:
        if reason := next(filter(None, self._rendezvous.gather(obstacle)), ""):
            raise error(reason)

    def _is_obstacle(self, error: DriverError) -> bool:
        # A fabric that is absent or split shows as many different errors.
        if self._sharing == FABRIC:
            return bool(error.status != driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY)
        return error.status in NO_PEER_ACCESS

    def _allocate(self, least_bytes: int, setup: ExitStack) -> str:
        """Allocate, map and export this rank's memory. Returns any obstacle to sharing it."""
        rank, ranks = self._rendezvous.rank, self._rendezvous.ranks
        properties = driver.CUmemAllocationProp()
        properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.requestedHandleTypes = self._sharing
        self._locate(properties.location)
        recommended = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        with self.current():
            try:
                page = call(driver.cuMemGetAllocationGranularity, properties, recommended)
                self.nbytes = align(least_bytes, page)
                self._base = int(call(driver.cuMemAddressReserve, ranks * self.nbytes, page, 0, 0))
                self._owned.callback(call, driver.cuMemAddressFree, self._base, ranks * self.nbytes)
                handle = call(driver.cuMemCreate, self.nbytes, properties, 0)
                self._map(rank, handle)
                exported = call(driver.cuMemExportToShareableHandle, handle, self._sharing, 0)
            except DriverError as error:
                if self._is_obstacle(error):
                    return f"the GPU of rank {rank} cannot share its memory ({error})"
                raise RuntimeError(
                    f"cannot allocate {least_bytes} bytes on GPU {self._device}: {error}"
                ) from None
        self.same_node = [self._base + peer * self.nbytes + TOPOLOGY_BYTES for peer in range(ranks)]
        self.local = self._base + rank * self.nbytes + TOPOLOGY_BYTES
        if self._sharing == FABRIC:
            self._exported: Any = list(ctypes.string_at(exported.getPtr(), driver.CU_IPC_HANDLE_SIZE))
        else:
            self._exported = int(exported)
            setup.callback(os.close, self._exported)
        return ""

    def _map_peers(self, shared: dict[int, int]) -> str:
        """What keeps this GPU from reaching a peer's, if anything."""
        with self.current():
            for peer, exported in shared.items():
                try:
                    self._map(peer, call(driver.cuMemImportFromShareableHandle, exported, self._sharing))
                except DriverError as error:
                    if not self._is_obstacle(error):
                        raise
                    return (
                        f"the GPU of rank {self._rendezvous.rank} cannot reach that of rank {peer} ({error})"
                    )
        return ""

    def _map(self, rank: int, handle: Any) -> None:
        self._owned.callback(call, driver.cuMemRelease, handle)
        address = self._base + rank * self.nbytes
        call(driver.cuMemMap, address, self.nbytes, 0, handle, 0)
        self._owned.callback(call, driver.cuMemUnmap, address, self.nbytes)
        access = driver.CUmemAccessDesc()
        access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        self._locate(access.location)
        call(driver.cuMemSetAccess, address, self.nbytes, [access], 1)

    def _locate(self, location: Any) -> None:
        location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        location.id = self._device
