"""Where ranks that are streams of one GPU lie: on one node, or on several with a hostile NIC between them."""

from contextlib import nullcontext


class OneNode:
    def joining(self):
        return nullcontext()

    def running(self, streams):
        return nullcontext()


def hostile_nodes(ranks, node_size, heap_bytes, seed):
    if not node_size:
        return OneNode()
    from benchmarks.simulated_nic.network import Link, SimulatedNetwork

    return SimulatedNetwork(ranks, node_size, heap_bytes + (1 << 20), Link(most_delay_ns=100_000, seed=seed))
