"""What the backends of both modes have, and the choice of one, which is alike on every rank."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import ClassVar, TypeVar

import torch

from ..common.errors import Fault, Unreachable
from .rendezvous import Rendezvous
from .settings import Settings, require_kernels
from .streams import StreamOrder

Chosen = TypeVar("Chosen", bound="BaseBackend")


@dataclass(frozen=True, slots=True)
class Counters:
    """Where a buffer's calls count, unless they are given tensors of their own."""

    tokens: dict[int, torch.Tensor] = field(default_factory=dict)  # By the call's num_experts.
    dispatch_wait_ns: torch.Tensor | None = None
    combine_wait_ns: torch.Tensor | None = None
    others: tuple[torch.Tensor, ...] = ()  # That callers may pass to a call in a graph.


class BaseBackend(ABC):
    name: ClassVar[str]
    nbytes = 0
    reason = ""  # Why it can be used.
    report_address = 0  # Where its kernels report faults, if that is how it learns of all of them.
    has_changed = True  # Since a call last relied on the state of its buffer. See low_latency/usual.py.

    def __init__(self, rank: int, settings: Settings, streams: StreamOrder | None) -> None:
        self.rank, self.settings, self.streams = rank, settings, streams
        self.counters = Counters()

    def count_in(self, counters: Counters) -> None:
        self.counters, self.has_changed = counters, True

    @abstractmethod
    def faults(self) -> list[Fault]:
        """All that has been reported so far. It does not wait, and any thread may call it."""

    @abstractmethod
    def wait(self) -> None:
        """Wait for the queued work."""

    def settle(self) -> None:
        """Wait also until what it has sent has landed."""
        self.wait()

    @abstractmethod
    def restart(self) -> None:
        """Return to the state after set-up. Every live rank has settled."""

    @abstractmethod
    def close(self) -> None:
        """Free everything, with no wait and no help from a peer. It may be repeated."""


def choose_backend(
    rendezvous: Rendezvous,
    settings: Settings,
    mode: str,
    open_cuda: Callable[[], Chosen],
    open_torch: Callable[[], Chosen],
) -> Chosen:
    """`settings` are the agreed ones. `mode` follows the backend's name in the log."""
    level, reason = logging.INFO, "it was asked for" if settings.backend else "the device is the CPU"
    if settings.backend != "torch" and settings.device.type == "cuda":
        rendezvous.together(lambda: require_kernels("_kernels"))
        try:
            backend = open_cuda()
        except Unreachable as obstacle:
            if settings.backend == "cuda":
                raise RuntimeError(
                    f"backend='cuda' needs peer memory or NVSHMEM, but {obstacle}. Leave backend out"
                ) from None
            level, reason = (
                logging.WARNING,
                f"{obstacle}. It is far slower, and cannot be captured in a graph",
            )
        else:
            _log_once(level, f"ll_ep uses the cuda backend{mode}: {backend.reason}")
            return backend
    _log_once(level, f"ll_ep uses the torch backend{mode}: {reason}")
    return open_torch()


@cache
def _log_once(level: int, message: str) -> None:
    logging.getLogger("ll_ep").log(level, "%s", message)
