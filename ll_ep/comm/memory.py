"""Chooses the kind of memory from the topology, alike on every rank."""

from __future__ import annotations

import logging
from dataclasses import replace

from ..common.errors import Unreachable
from .lifetime import free_unused_regions
from .nvshmem.heap import HeapMemory
from .nvshmem.installation import what_is_missing
from .nvshmem.nics import has_network
from .nvshmem.world import cubin_for
from .peer_memory import PeerMemory, Unshareable
from .region import Region, SizeFor
from .rendezvous import Rendezvous, machine_identity
from .settings import Settings

logger = logging.getLogger("ll_ep")

# Compiling, and connecting every pair of ranks, may take longer than a short timeout_s.
NVSHMEM_SETUP_S = 300.0


def open_memory(rendezvous: Rendezvous, settings: Settings, size_for: SizeFor, network_source: str) -> Region:
    """`network_source` is the file in csrc that the caller will load if some rank is remote."""
    links, device, ranks = settings.links, settings.device.index, rendezvous.ranks
    free_unused_regions()
    machines = rendezvous.gather(machine_identity())
    elsewhere = [rank for rank, machine in enumerate(machines) if machine != machines[0]]
    node_size = (links.ranks_per_node or ranks) if links.nvlink else 1
    if node_size >= ranks and (links.fabric or not elsewhere):
        try:
            return PeerMemory(rendezvous, device, size_for([True] * ranks), fabric=bool(elsewhere))
        except Unreachable as reason:
            if not elsewhere:
                raise
            logger.info("ll_ep finds no NVLink among all the nodes: %s", reason)
            # The driver would refuse NVSHMEM too. Where a fabric is only split, NVSHMEM can use its parts.
            if isinstance(reason, Unshareable):
                settings = replace(settings, links=replace(links, fabric=False))

    with rendezvous.waiting_at_least(NVSHMEM_SETUP_S):
        ours = _obstacle_to_nvshmem(network_source, device, needs_nic=bool(elsewhere) or not links.nvlink)
        for rank, obstacle in enumerate(rendezvous.gather(ours)):
            if obstacle:
                apart = elsewhere[0] if elsewhere else node_size
                raise Unreachable(
                    f"rank 0 and rank {apart} are on different nodes, "
                    f"and rank {rank} cannot use NVSHMEM: {obstacle}"
                )
        return HeapMemory(rendezvous, settings, node_size, size_for)


def _obstacle_to_nvshmem(source: str, device: int, needs_nic: bool) -> str:
    """All that can be known before NVSHMEM starts, since a failed start cannot be undone."""
    if missing := what_is_missing():
        return missing
    if needs_nic and not has_network():
        return "it has no RDMA device"
    try:
        cubin_for(source, device)
    except RuntimeError as error:
        return str(error)
    return ""
