"""Ranks that all live in this process."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

import ll_ep


def local_buffers(ranks: int, make: Callable[[dist.ProcessGroup], ll_ep.Buffer]) -> list[ll_ep.Buffer]:
    """Each is made on a thread of its own, since it waits for the others."""
    store = dist.HashStore()
    with ThreadPoolExecutor(ranks) as threads:
        return list(threads.map(lambda rank: make(dist.ProcessGroup(store, rank, ranks)), range(ranks)))
