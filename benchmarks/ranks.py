"""Ranks that all live in this process."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch.distributed as dist

Made = TypeVar("Made")


def on_local_ranks(ranks: int, make: Callable[[dist.ProcessGroup], Made]) -> list[Made]:
    """Each is made on a thread of its own, since it waits for the others."""
    store = dist.HashStore()
    with ThreadPoolExecutor(ranks) as threads:
        return list(threads.map(lambda rank: make(dist.ProcessGroup(store, rank, ranks)), range(ranks)))
