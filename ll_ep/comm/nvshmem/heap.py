"""A region in NVSHMEM's symmetric heap, for ranks on several nodes. Same-node ranks map each other's part."""

from __future__ import annotations

from ..region import TOPOLOGY_BYTES, Region, SizeFor
from ..rendezvous import Rendezvous
from ..settings import Settings
from .world import Network


class HeapMemory(Region):
    def __init__(self, rendezvous: Rendezvous, settings: Settings, node_size: int, size_for: SizeFor) -> None:
        super().__init__(rendezvous.rank, settings.device.index)
        rank, ranks = rendezvous.rank, range(rendezvous.ranks)
        try:
            self.network = network = Network(rendezvous, self, settings.device.index, settings.links)
            mapped = [
                peer for peer in ranks if peer // node_size == rank // node_size and network.is_mapped(peer)
            ]
            self.nodes = nodes_of(rendezvous.gather(mapped))
            is_same_node = [node == self.nodes[rank] for node in self.nodes]
            self.nbytes = TOPOLOGY_BYTES + max(rendezvous.gather(size_for(is_same_node)))
            block = network.allocate(self.nbytes)
            self._owned.callback(network.release, block)
            self.local = block + TOPOLOGY_BYTES
            self.same_node = [
                network.address_on(peer, self.local) if is_same_node[peer] else None for peer in ranks
            ]
            self.library_bytes = network.taken_bytes
            self._start(rendezvous)
        except BaseException:
            self.close()
            raise


def nodes_of(mapped: list[list[int]]) -> list[int]:
    """Each rank's node, named by its first rank. In a node, all ranks map each other."""
    nodes: list[list[int]] = []
    for rank, peers in enumerate(mapped):
        fits = (node for node in nodes if all(peer in peers and rank in mapped[peer] for peer in node))
        if (node := next(fits, None)) is None:
            nodes.append(node := [])
        node.append(rank)
    first_of = {rank: node[0] for node in nodes for rank in node}
    return [first_of[rank] for rank in range(len(mapped))]
