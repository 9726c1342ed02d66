"""What both of normal mode's backends offer. Arguments have been checked."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..comm.backend import BaseBackend
from ..comm.settings import Settings
from ..comm.streams import StreamOrder
from ..common.errors import Cause
from ..common.shape import experts_of
from ..permutation import Permutation
from .layout import Nodes, Rings
from .wire import Wire


class Payload(NamedTuple):
    """A call's rows, before or after it."""

    values: torch.Tensor
    scales: torch.Tensor | None = None
    ids: torch.Tensor | None = None
    weights: torch.Tensor | None = None
    row_weights: torch.Tensor | None = None  # Only of rows that are grouped by expert.

    def with_fp32_weights(self) -> Payload:
        return self if self.weights is None else self._replace(weights=self.weights.float())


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


class Place(NamedTuple):
    """A handle holds none of its buffer's memory, so it serves any buffer that has the same of these."""

    group: object
    backend: str
    device: torch.device
    nodes: Nodes


@dataclass(eq=False)
class Origin:
    """What a handle knows of its backend, which may be closed by now. None once that has been reset."""

    backend: Backend | None


@dataclass(eq=False)
class NormalHandle:
    """What a combine, or another dispatch of the same routing, needs of a dispatch.

    It indexes and unpacks as DeepEP's tuple does. docs/deep-ep-programs.md says which entries it has.

    Attributes:
        num_tokens: The tokens that this rank sent.
        num_recv_tokens: Those that it received, or `num_worst_tokens`.
        permutation: From `dispatch_permute`: where each received token lies among the experts' rows.
    """

    num_tokens: int
    num_recv_tokens: int
    num_sms: int
    owner: Origin = field(repr=False)
    record: Any = field(repr=False)
    nodes: Nodes = field(repr=False)
    rank: int = field(repr=False)
    in_rank: torch.Tensor = field(repr=False)
    expert_counts: list[int] = field(default_factory=list, repr=False)
    permutation: Permutation | None = None

    def _as_tuple(self) -> tuple[torch.Tensor | None, ...]:
        rows_through = self.record.rows_through_each_source(self)
        if self.nodes.count > 1:
            return self.in_rank, *[None] * 5, rows_through, *[None] * 3
        by_receiver = rows_through.new_full((self.nodes.ranks, self.nodes.ranks), -1)
        by_receiver[:, self.rank] = rows_through
        return by_receiver, None, None, None, self.in_rank, None

    def __getitem__(self, index: int | slice) -> Any:
        return self._as_tuple()[index]

    def __iter__(self) -> Iterator[torch.Tensor | None]:
        return iter(self._as_tuple())

    def __len__(self) -> int:
        return len(self._as_tuple())

    def __bool__(self) -> bool:
        return True


class Backend(BaseBackend):
    """Once it is closed, its handles still serve other buffers."""

    nodes: Nodes
    group: object = None
    first_dispatch = 0  # Where its dispatches' numbers start, so that ranks tell two buffers' handles apart.

    def __init__(self, rank: int, settings: Settings, streams: StreamOrder | None) -> None:
        super().__init__(rank, settings, streams)
        self.identity = Origin(self)  # Of its handles.
        self.max_sms = settings.max_sms

    @property
    def place(self) -> Place:
        return Place(self.group, self.name, self.settings.device, self.nodes)

    @property
    def may_have_work(self) -> bool:
        """Whether a dispatch that has returned may still fail."""
        return False

    def place_unless_failed(self) -> Place | None:
        """None if a dispatch has failed, which leaves its handle half written."""
        if self.may_have_work:
            self.wait()
        return self.place if all(fault.cause == Cause.BAD_ID for fault in self.faults()) else None

    def new_handle(self, way: Routing, rows: int, rings: Rings, record: object) -> NormalHandle:
        sizes = len(way.in_rank), rows, rings.num_sms
        return NormalHandle(*sizes, self.identity, record, self.nodes, self.rank, way.in_rank)

    def counters_of(self, wire: Wire) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """Where a call adds its tokens by local expert, and its waits by peer."""
        counters = self.counters
        tokens = counters.tokens.get(wire.experts) if wire.is_fresh else None
        return tokens, counters.combine_wait_ns if wire.is_combine else counters.dispatch_wait_ns

    def expert_range(self, experts: int, rank: int) -> range:
        return experts_of(rank, self.nodes.ranks, experts)

    @abstractmethod
    def layout(self, ids: torch.Tensor, experts: int, num_sms: int) -> tuple[torch.Tensor, torch.Tensor]:
        """int32 tokens for each rank, then for each node, then for each expert; and is_token_in_rank."""

    @abstractmethod
    def dispatch(
        self, wire: Wire, rings: Rings, sent: Payload, way: Routing | NormalHandle, zeroed: bool
    ) -> tuple[Payload, NormalHandle]:
        """With `zeroed`, the spare rows of `num_worst_tokens` are zeros."""

    @abstractmethod
    def combine(
        self, wire: Wire, rings: Rings, sent: Payload, handle: NormalHandle, biases: tuple[torch.Tensor, ...]
    ) -> Payload: ...

    @abstractmethod
    def unpermute_combine(
        self, wire: Wire, rings: Rings, sent: Payload, handle: NormalHandle, biases: tuple[torch.Tensor, ...]
    ) -> Payload:
        """The weights do not travel: each token's rows are summed by them."""

    @abstractmethod
    def memory(self, remote: bool) -> torch.Tensor:
        """The bytes that `num_rdma_bytes` sized, or `num_nvl_bytes`."""

    def restart(self) -> None:
        self.identity.backend = None  # A dispatch that failed has left its handle half written.
        self.identity = Origin(self)
