"""The public class: its creation and its end. Each family of calls has a module of its own."""

from __future__ import annotations

import weakref

import torch
import torch.distributed as dist

from .backends import open_backend
from .backends.base import Links, Settings
from .low_latency import LowLatencyCalls
from .recovery import RecoveryCalls
from .rendezvous import Communicator, Rendezvous
from .shape import MAX_RANKS, within

__all__ = ["Buffer"]


class Buffer(LowLatencyCalls, RecoveryCalls):
    """Expert-parallel dispatch and combine among the ranks of a group. See docs/api.md.

    Every rank of the group creates it, and then makes the same calls in the same order.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        comm: Communicator | None = None,
        *,
        use_fabric: bool = False,
        enable_shrink: bool = False,
        device: torch.device | str | int | None = None,
        backend: str | None = None,
        timeout_s: float = 300.0,
        max_sms: int | None = None,
        ranks_per_node: int | None = None,
    ) -> None:
        """
        Args:
            group: The ranks. Its own backend does not matter. `comm`, from mpi4py, can stand in for it.
            num_nvl_bytes: Sizes normal mode's memory in DeepEP. None is allocated here.
            num_rdma_bytes: From `get_low_latency_rdma_size_hint`.
            num_qps_per_rank: Queue pairs to each rank of another node, with NVSHMEM's IBGDA transport.
            allow_nvlink_for_low_latency_mode: If false, reach even this node's ranks over the network.
            allow_mnnvl: Use NVLink between nodes that have it. `use_fabric` means the same.
            explicitly_destroy: Keep the memory until `destroy()`, even if this object is collected.
            enable_shrink: Mask a silent peer and go on without it, instead of raising.
            device: By default the current CUDA device, or the CPU where there is none.
            backend: "cuda" or "torch". By default it follows from the device and the topology.
            timeout_s: The longest wait for a peer, after which `PeerTimeout` is raised.
            max_sms: The most SMs that one kernel occupies. By default, all.
            ranks_per_node: Take each run of this many ranks for a node, even within one machine.
        """
        if not low_latency_mode:
            raise NotImplementedError("ll_ep does not offer low_latency_mode=False: pass the opposite value")
        links = Links.checked(
            ranks_per_node, num_qps_per_rank, allow_nvlink_for_low_latency_mode, allow_mnnvl or use_fabric
        )
        settings = Settings.checked(num_rdma_bytes, device, backend, timeout_s, max_sms, enable_shrink, links)
        rendezvous = Rendezvous(group, comm, timeout_s)
        within("the number of ranks", rendezvous.ranks, 1, MAX_RANKS, "use a buffer per subgroup")
        opened = open_backend(rendezvous, settings)

        super().__init__(rendezvous, settings.device, opened)
        self.group = comm if group is None else group
        self.num_nvl_bytes = num_nvl_bytes
        self.num_rdma_bytes = opened.settings.nbytes
        self.low_latency_mode = low_latency_mode
        self.explicitly_destroy = explicitly_destroy
        self.backend = opened.name
        if not explicitly_destroy:
            # At exit the process frees it all, with no need to wait for anything.
            weakref.finalize(self, opened.close).atexit = False

    @property
    def nbytes(self) -> int:
        """All the device memory that the buffer holds."""
        return 0 if self._backend is None else self._backend.nbytes

    def destroy(self) -> None:
        """Wait for the queued work and free the memory. It needs no peer, and may be repeated."""
        backend, self._backend = self._backend, None
        if backend is not None:
            backend.wait()
            backend.close()

    def check(self, *, wait: bool = True) -> None:
        """Raise what the device reported, after waiting for the queued work unless `wait` is false."""
        if wait:
            self._open_backend().wait()
        self._sound_backend()
