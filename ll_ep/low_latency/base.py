"""What every backend offers. Its arguments have been checked."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

from ..comm.backend import BaseBackend
from .plan import Plan
from .signals import Signals


class SentCall(Protocol):
    """A backend's record of a call between its send and its receive."""

    def receive(self) -> None: ...


class Tokens(NamedTuple):
    """The rows of a token-major dispatch, before or after it."""

    values: torch.Tensor
    scales: torch.Tensor | None
    ids: torch.Tensor
    weights: torch.Tensor


class Compact(NamedTuple):
    """What a compact dispatch fills. It can receive ranks * cap tokens, and the spare ones' ints are -1."""

    values: torch.Tensor
    scales: torch.Tensor | None
    ids: torch.Tensor | None  # [received tokens, top-k] local ones, unless the rows are expanded.
    weights: torch.Tensor  # Of that shape, or one for each expanded row.
    choice_rows: torch.Tensor  # int32 [received tokens, top-k]. Each local choice's row.
    # DeepEP's fields. See compact_fields.py.
    metadata: torch.Tensor
    rank_ends: torch.Tensor
    expert_ends: torch.Tensor
    counts: torch.Tensor
    kept_ids: torch.Tensor  # A copy of those that were sent.


class Routing(Protocol):
    """A backend's record of one dispatch."""

    def sources(self) -> torch.Tensor:
        """[local experts, ranks * cap] int32: each received row's token on its source rank."""

    def ranges(self) -> torch.Tensor:
        """[local experts, ranks] int64: a source's first row in the high half, its rows in the low."""


class Backend(BaseBackend):
    can_hold_rows = False  # Whether callers can read rows where they land.

    @property
    @abstractmethod
    def restarts(self) -> int:
        """Grows whenever earlier calls lose their meaning, as in a reset, as far as faults() has seen."""

    def note_use(self) -> int:
        """A call follows on the current stream. Returns the number of its capture, or 0 if there is none."""
        return 0

    def empty(self, size: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(size, strides, dtype=dtype, device=self.settings.device)

    def rows_in_place(self, plan: Plan, slot: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Where the values and scales of a dispatch into this slot land."""
        raise NotImplementedError

    @abstractmethod
    def dispatch(
        self,
        plan: Plan,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor | None,
        global_scale: torch.Tensor | None,
        values: torch.Tensor,
        scales: torch.Tensor | None,
        counts: torch.Tensor,
        cumulative_counts: torch.Tensor | None,
        waited_ns: torch.Tensor | None,
        deferred: bool,
    ) -> tuple[Routing, SentCall]:
        """Send now. Its receive fills `values` and the tensors after it.

        If that is `deferred`, the counts are zero until then. Otherwise, here and below, the caller receives
        at once, so the send may do it.
        """

    @abstractmethod
    def dispatch_tokens(
        self,
        plan: Plan,
        sent: Tokens,
        global_scale: torch.Tensor | None,
        slot: int | None,
        received: Tokens,
        cumulative_counts: torch.Tensor | None,
        waited_ns: torch.Tensor | None,
        deferred: bool,
    ) -> tuple[Routing, SentCall]:
        """Send now. Its receive fills `received`, and adds to the tensors after it.

        `slot` is None unless the plan is in place.
        """

    @abstractmethod
    def dispatch_compact(
        self,
        plan: Plan,
        sent: Tokens,
        received: Compact,
        cumulative_counts: torch.Tensor | None,
        waited_ns: torch.Tensor | None,
        deferred: bool,
    ) -> tuple[Routing, SentCall]:
        """The same for a plan that is compact."""

    @abstractmethod
    def combine(
        self,
        plan: Plan,
        routing: Any,
        x: torch.Tensor,
        choices: tuple[torch.Tensor, torch.Tensor] | None,
        out: torch.Tensor,
        waited_ns: torch.Tensor | None,
        deferred: bool,
        spoils_out: bool,
        signals: Signals | None = None,
        sms: int | None = None,
        biases: Sequence[torch.Tensor] = (),
    ) -> SentCall:
        """Send now. Its receive fills `out` and `waited_ns`.

        `choices` are the ids and weights. Token-major rows have none, and come as one expert's. With
        `spoils_out`, `out` is dense, and NaN until it is filled. Token-major sums start from the `biases`.
        """

    @abstractmethod
    def masked_ranks(self) -> list[int]:
        """It does not wait, and any thread may call it."""

    @abstractmethod
    def set_masks(self, peers: range, masked: bool) -> None:
        """For the calls that follow."""

    @abstractmethod
    def read_masks(self, out: torch.Tensor) -> None:
        """As they stand after the queued work."""

    @abstractmethod
    def memory(self) -> torch.Tensor:
        """The bytes whose zeroing restarts the protocol and clears the masks."""
