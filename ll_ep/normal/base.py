"""What both of normal mode's backends offer. Arguments have been checked."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch

from ..backends.base import Settings
from ..errors import Fault
from ..permutation import Permutation
from ..streams import StreamOrder
from .layout import Nodes, Rings
from .wire import Wire


class Cargo(NamedTuple):
    """A call's rows, before or after it."""

    values: torch.Tensor
    scales: torch.Tensor | None = None
    ids: torch.Tensor | None = None
    weights: torch.Tensor | None = None
    row_weights: torch.Tensor | None = None  # Only of rows that are grouped by expert.


class Grouping(NamedTuple):
    """How a dispatch groups its rows by expert."""

    alignment: int
    num_rows: int | None


class Routing(NamedTuple):
    """Where the tokens of a dispatch go, if it has no handle."""

    in_rank: torch.Tensor
    tokens_per_expert: torch.Tensor
    worst_rows: int  # Zero if the host is to wait for the number.
    grouping: Grouping | None = None


@dataclass(eq=False)
class NormalHandle:
    """What a combine, or another dispatch of the same routing, needs of a dispatch.

    Attributes:
        num_tokens: The tokens that this rank sent.
        num_recv_tokens: Those that it received, or `num_worst_tokens`.
        permutation: From `dispatch_permute`: where each received token lies among the experts' rows.
    """

    num_tokens: int
    num_recv_tokens: int
    num_sms: int
    owner: object = field(repr=False)
    record: Any = field(repr=False)
    expert_counts: list[int] = field(default_factory=list, repr=False)
    permutation: Permutation | None = None


class Transport(ABC):
    name: ClassVar[str]
    nodes: Nodes

    def __init__(self, rank: int, settings: Settings, streams: StreamOrder | None) -> None:
        self.rank = rank
        self.settings = settings
        self.streams = streams
        self.identity = object()  # Of its handles.
        self.nbytes = 0
        self.max_sms = settings.max_sms

    def expert_range(self, experts: int, rank: int) -> range:
        share, fuller_ranks = divmod(experts, self.nodes.ranks)
        return range(rank * share + min(rank, fuller_ranks), (rank + 1) * share + min(rank + 1, fuller_ranks))

    @abstractmethod
    def layout(self, ids: torch.Tensor, experts: int, num_sms: int) -> tuple[torch.Tensor, torch.Tensor]:
        """int32 tokens for each rank, then for each node, then for each expert; and is_token_in_rank."""

    @abstractmethod
    def dispatch(
        self, wire: Wire, rings: Rings, sent: Cargo, way: Routing | NormalHandle, zeroed: bool
    ) -> tuple[Cargo, NormalHandle]:
        """With `zeroed`, the spare rows of `num_worst_tokens` are zeros."""

    @abstractmethod
    def combine(
        self, wire: Wire, rings: Rings, sent: Cargo, handle: NormalHandle, biases: tuple[torch.Tensor, ...]
    ) -> Cargo: ...

    @abstractmethod
    def unpermute_combine(
        self, wire: Wire, rings: Rings, sent: Cargo, handle: NormalHandle, biases: tuple[torch.Tensor, ...]
    ) -> Cargo:
        """The weights do not travel: each token's rows are summed by them."""

    @abstractmethod
    def memory(self, far: bool) -> torch.Tensor:
        """The bytes that `num_rdma_bytes` sized, or `num_nvl_bytes`."""

    @abstractmethod
    def faults(self) -> list[Fault]:
        """All that has been reported so far. It does not wait."""

    @abstractmethod
    def wait(self) -> None:
        """Wait for the queued work."""

    def settle(self) -> None:
        """Wait also until what it has sent has landed."""
        self.wait()

    def restart(self) -> None:
        """Return to the state of a new buffer. Every rank has settled."""
        self.identity = object()  # A dispatch that failed has left its handle half written.

    @abstractmethod
    def close(self) -> None:
        """Free everything. It may be repeated."""
