"""A model, not a measurement: one rank's traffic, memory and latency from 8 to 256 ranks.

python -m benchmarks.cost_model
"""

from __future__ import annotations

from dataclasses import replace
from math import comb

from ll_ep.common.formats import Format
from ll_ep.common.shape import Shape
from ll_ep.low_latency.layout import ROUTING_BYTES_PER_CHOICE, BufferLayout, Stages, WireLayout

TOKENS, HIDDEN, EXPERTS, TOPK, RANKS_PER_NODE = 128, 7168, 256, 8, 8
# Assumed.
NIC_BYTES_PER_US, NVLINK_BYTES_PER_US = 45_000, 160_000
NETWORK_LATENCY_US, NVLINK_LATENCY_US, EXTRA_KERNEL_US = 5, 2, 2
# Send and receive at 8 ranks, from docs/performance.md.
KERNELS_US = {"dispatch": 14.1, "combine": 21.3}
EXTRA_KERNELS = 2  # A put and a wait.
NVLINK_SPEEDUP = 5  # As in bundle_choice.h.
# Published by DeepEP, for H800 with a 400 Gb/s NIC each.
DEEP_EP_US = {8: (77, 114), 16: (118, 195), 32: (155, 273), 64: (173, 314), 256: (194, 360)}


def rows_for(experts: int) -> float:
    """The tokens that choose any of that many."""
    return TOKENS * (1 - comb(EXPERTS - experts, TOPK) / comb(EXPERTS, TOPK))


def bytes_to_one_node(shape: Shape, to_one_peer: float) -> float:
    """Of a bundle."""
    row_bytes, experts = WireLayout.of(shape).row_bytes, shape.local_experts(0)
    routing = to_one_peer - rows_for(experts) * row_bytes
    return rows_for(RANKS_PER_NODE * experts) * row_bytes + RANKS_PER_NODE * routing


def bytes_to_one_peer(shape: Shape) -> dict[str, float]:
    wire = WireLayout.of(shape)
    entries = TOKENS * TOPK / shape.ranks
    return {
        "dispatch": rows_for(shape.local_experts(0)) * wire.row_bytes
        + wire.entries_offset
        + entries * ROUTING_BYTES_PER_CHOICE,
        "combine": entries * WireLayout.of(replace(shape, format=Format.BF16)).row_bytes,
    }


def row(ranks: int) -> list[str]:
    shape = Shape.checked(TOKENS, HIDDEN, ranks, EXPERTS, TOPK, Format.FP8)
    remote = ranks - RANKS_PER_NODE
    layout = replace(BufferLayout.holding(shape), networked=remote > 0)
    megabytes, messages, latencies = [], [], []
    for kind, size in bytes_to_one_peer(shape).items():
        on_node = NVLINK_LATENCY_US + (RANKS_PER_NODE - 1) * size / NVLINK_BYTES_PER_US
        latency, sent, puts = on_node, 0.0, 0
        if remote:
            stages = Stages.of(layout, [rank - rank % RANKS_PER_NODE for rank in range(ranks)], 0)
            sent, puts = remote * size, 2 * remote
            extra: float = NETWORK_LATENCY_US + EXTRA_KERNELS * EXTRA_KERNEL_US
            bundles = stages.remote_nodes * bytes_to_one_node(shape, size)
            if kind == "dispatch" and sent * (1 - 1 / NVLINK_SPEEDUP) - bundles >= stages.least_saved_bytes:
                extra += stages.remote_nodes * (on_node - NVLINK_LATENCY_US) + NVLINK_LATENCY_US
                sent, puts = bundles, stages.remote_nodes
            latency = max(latency, extra + sent / NIC_BYTES_PER_US)
        megabytes.append(f"{sent / 1e6:.1f}")
        messages.append(f"{puts + remote // RANKS_PER_NODE}")  # With a credit for each node.
        latencies.append(f"{KERNELS_US[kind] + latency:.0f}")
    memory = [f"{replace(layout, shrink=True).nbytes / 2**20:,.0f}"]
    published = [str(us) for us in DEEP_EP_US.get(ranks, ())]
    return [" / ".join(cell) for cell in ([str(ranks)], megabytes, messages, memory, latencies, published)]


def main() -> None:
    heads = [
        "Ranks",
        "Network MB",
        "Messages",
        "MiB when shrinking",
        "Modelled µs",
        "DeepEP's published µs",
    ]
    for cells in [heads, ["---"] * len(heads), *(row(2**power) for power in range(3, 9))]:
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
