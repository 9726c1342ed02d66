"""V2's callers name a number of SMs for each call, and no rings. These are the rings that then fit."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from itertools import product

from ..normal.config import Config, default_config
from ..normal.layout import Nodes

BYTES_PER_VALUE = 2  # Of a combine, whatever the dispatch has sent.
HALVINGS = 6


def bytes_needed(config: Config, hidden: int, ranks: int, ranks_per_node: int | None) -> tuple[int, int]:
    """Within a node, and between nodes."""
    sizes = BYTES_PER_VALUE * hidden, ranks
    return (
        config.get_nvl_buffer_size_hint(*sizes, ranks_per_node=ranks_per_node),
        config.get_rdma_buffer_size_hint(*sizes, ranks_per_node=ranks_per_node),
    )


@lru_cache(maxsize=256)
def fitting_config(num_sms: int, hidden: int, nodes: Nodes, nbytes: int) -> Config:
    """With shorter rings if need be, and then with fewer SMs."""
    usual = default_config(num_sms, nodes.ranks)
    for sms, halvings in product(range(num_sms, 0, -1), range(HALVINGS)):
        config = replace(
            usual,
            num_sms=sms,
            num_max_nvl_chunked_recv_tokens=usual.num_max_nvl_chunked_recv_tokens >> halvings,
            num_max_rdma_chunked_recv_tokens=usual.num_max_rdma_chunked_recv_tokens >> halvings,
        )
        if max(bytes_needed(config, hidden, nodes.ranks, nodes.node_ranks)) <= nbytes:
            return config
    raise ValueError(f"num_bytes is {nbytes}, which holds no rows of hidden {hidden}: pass the size hint")
