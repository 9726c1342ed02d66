"""The process's one NVSHMEM world. It lasts until exit, since ending it would need every rank."""

from __future__ import annotations

import logging
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from cuda.bindings import driver

from ...common.errors import Unreachable
from ...common.exiting import skip_native_exit_handlers
from ...native._comm import STRIDE_BYTES
from ..driver import call
from ..region import Region
from ..rendezvous import Rendezvous
from ..settings import Links
from . import library
from .compiler import cubin_of
from .footprint import HEAP_STEP_BYTES, MOST_QUEUE_PAIRS, TEAMS
from .nics import ENABLE_IBGDA, obstacle_to_ibgda

logger = logging.getLogger("ll_ep")

Value = TypeVar("Value")

PROBE_BYTES = ALIGNMENT = 128
WHERE_THE_CAUSE_IS = (
    "NVSHMEM prints the cause on the rank where it failed, and more with NVSHMEM_DEBUG=INFO. "
    "To do without it, pass backend='torch', which is far slower"
)
MAX_SHARED_BYTES = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


@dataclass
class World:
    process: str = field(default_factory=secrets.token_hex)
    unique_id: str = ""  # Stays empty if another library started NVSHMEM.
    device: int | None = None  # Set once ll_ep counts as a user.
    is_stuck: bool = False
    probe: int = 0
    # Sizes by address. The order of allocation is the same on every PE.
    blocks: dict[int, int] = field(default_factory=dict)
    released: set[int] = field(default_factory=set)
    modules: dict[str, Any] = field(default_factory=dict)


_worlds: dict[int, World] = {}


class Network:
    """A group's NetworkLink. The group must have the same processes as the world, in any order."""

    def __init__(self, rendezvous: Rendezvous, region: Region, device: int, links: Links) -> None:
        self._rendezvous, self._region, self._device = rendezvous, region, device
        self._world = world = _worlds.setdefault(os.getpid(), World())
        rendezvous.together(self._check_usable)
        if len(set(rendezvous.gather(world.process))) < rendezvous.ranks:
            raise Unreachable("ranks on different nodes share a process, but NVSHMEM needs one for each")
        self.taken_bytes = 0
        if not any(rendezvous.gather(library.is_initialised())):
            free, _ = torch.cuda.mem_get_info(device)
            self._start(links)
            self.taken_bytes = max(free - torch.cuda.mem_get_info(device)[0], 0)
        self.pes = self._find_pes()
        rendezvous.together(self._join)
        if not world.probe:
            world.probe = self._collectively(lambda: library.allocate(PROBE_BYTES, ALIGNMENT))

    def is_mapped(self, rank: int) -> bool:
        address = self.address_on(rank, self._world.probe)
        return address is not None and (address - self._world.probe) % STRIDE_BYTES == 0

    def address_on(self, rank: int, ours: int) -> int | None:
        return library.bindings().ptr(ours, self.pes[rank]) or None

    def allocate(self, nbytes: int) -> int:
        """Collective. Freeing is too, so that is done here, for the blocks that all ranks have released."""
        world = self._world
        releases = self._rendezvous.gather([block in world.released for block in world.blocks])
        unused = [block for block, *flags in zip(world.blocks, *releases, strict=True) if all(flags)]
        if not any(world.blocks[block] >= nbytes for block in unused):
            self._rendezvous.together(lambda: self._check_room(nbytes))

        def replace_unused() -> int:
            for block in unused:
                library.free(block)
                del world.blocks[block]
                world.released.remove(block)
            block = library.allocate(nbytes, ALIGNMENT)
            world.blocks[block] = nbytes
            return block

        return self._collectively(replace_unused)

    def release(self, block: int) -> None:
        self._world.released.add(block)

    def load(self, source: str, names: list[str], max_shared_bytes: int = 0) -> list[int]:
        modules = self._world.modules
        with self._region.current():
            if source not in modules:
                module = call(driver.cuModuleLoadData, cubin_for(source, self._device))
                if status := library.bindings().cumodule_init(int(module)):
                    raise RuntimeError(f"nvshmemx_cumodule_init failed with status {status}")
                modules[source] = module
            kernels = [call(driver.cuModuleGetFunction, modules[source], name.encode()) for name in names]
            for kernel in kernels:
                call(driver.cuFuncLoad, kernel)  # As preload() in csrc/common/launch.h.
                call(driver.cuFuncSetAttribute, kernel, MAX_SHARED_BYTES, max_shared_bytes)
        return [int(kernel) for kernel in kernels]

    def drain(self) -> None:
        with self._region.current():
            library.bindings().quiet_on_stream(0)
            call(driver.cuStreamSynchronize, 0)

    def _check_usable(self) -> None:
        if self._world.is_stuck:
            raise RuntimeError(
                "an earlier set-up failed inside NVSHMEM, which cannot recover: restart the process"
            )
        if self._world.device not in (None, self._device):
            raise RuntimeError(f"NVSHMEM runs on GPU {self._world.device} in this process: use that device")

    def _check_room(self, nbytes: int) -> None:
        """NVSHMEM may end the process if the GPU is full."""
        free, _ = torch.cuda.mem_get_info(self._device)
        if nbytes + HEAP_STEP_BYTES > free:
            raise RuntimeError(f"cannot allocate {nbytes} bytes on GPU {self._device}, which has {free} free")

    def _start(self, links: Links) -> None:
        rendezvous = self._rendezvous
        obstacle = next(filter(None, rendezvous.gather(obstacle_to_ibgda(library.version()))), "")
        if obstacle and ENABLE_IBGDA not in os.environ:
            logger.warning(
                "ll_ep does without IBGDA, and is slower for it: %s. Install a later one", obstacle
            )
        with _environment(links, rendezvous.is_on_one_machine(), has_ibgda=not obstacle):
            # Every rank makes one, since that reports an unusable interface, on which initialise() crashes.
            unique_id = rendezvous.gather(self._collectively(library.new_unique_id))[0]
            self._collectively(lambda: library.initialise(unique_id, rendezvous.rank, rendezvous.ranks))
        self._world.unique_id, self._world.device = unique_id, self._device

    def _find_pes(self) -> list[int]:
        calls, ranks = library.bindings(), self._rendezvous.ranks
        ours = (calls.my_pe(), calls.n_pes()) if library.is_initialised() else (-1, 0)
        pes, sizes, ids = zip(*self._rendezvous.gather((*ours, self._world.unique_id)), strict=True)
        if sorted(pes) != list(range(ranks)) or set(sizes) != {ranks} or len(set(ids)) > 1:
            raise Unreachable(
                f"the group spans nodes, and NVSHMEM, which a process starts once, already serves another "
                f"group, of {max(sizes)} ranks"
            )
        return list(pes)

    def _join(self) -> None:
        """Count as a user, so that the library that started NVSHMEM cannot end it under a buffer."""
        if self._world.device is None:
            with self._region.current():
                library.initialise("", self._rendezvous.rank, self._rendezvous.ranks)
            self._world.device = self._device

    def _collectively(self, step: Callable[[], Value]) -> Value:
        def on_our_gpu() -> Value:
            with self._region.current():
                return step()

        self._world.is_stuck = True
        try:
            result = self._rendezvous.together_in_native_code(on_our_gpu)
        except RuntimeError as error:
            error.add_note(WHERE_THE_CAUSE_IS)
            raise
        else:
            self._world.is_stuck = False
            return result
        finally:
            if self._world.is_stuck:
                # A thread may be left in NVSHMEM's bootstrap, which its exit handler would unload.
                skip_native_exit_handlers()


def cubin_for(source: str, device: int) -> bytes:
    return cubin_of(source, torch.cuda.get_device_capability(device)[0])


@contextmanager
def _environment(links: Links, is_on_one_machine: bool, has_ibgda: bool) -> Iterator[None]:
    """NVSHMEM takes its settings from the environment as it starts. The user's own come first."""
    wanted: dict[str, object] = {
        ENABLE_IBGDA: int(has_ibgda),
        "NVSHMEM_IBGDA_NUM_RC_PER_PE": min(links.queue_pairs, MOST_QUEUE_PAIRS),
        "NVSHMEM_MAX_TEAMS": TEAMS,
        "NVSHMEM_DISABLE_P2P": int(not links.nvlink),
        "NVSHMEM_DISABLE_MNNVL": int(not links.fabric),
        "NVSHMEM_CUMEM_GRANULARITY": HEAP_STEP_BYTES,
        # Only NVSHMEM's collectives use these, which cost memory and are known to fail at start-up.
        "NVSHMEM_DISABLE_NCCL": 1,
        "NVSHMEM_DISABLE_NVLS": 1,
    }
    if is_on_one_machine:
        wanted["NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME"] = "lo"
    added = {name: str(value) for name, value in wanted.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
