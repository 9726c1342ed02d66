"""What the low-latency calls of both layouts share: the backend, the plans and the pending calls."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from ..comm.backend import choose_backend
from ..comm.context import Context
from ..common import checks, nvtx
from ..common.errors import error_for
from ..common.formats import Format, RowOrder
from ..common.shape import Compaction, GivenTypes, Shape
from ..common.torch_internals import never_traced
from .base import Backend
from .distributed import DistributedBackend
from .handle import Handle, TokenHandle
from .pending import PendingCall, PendingCalls
from .plan import Plan

if TYPE_CHECKING:
    from .usual import Known, UsualCalls

Hook = Callable[[], None]
Rows = tuple[torch.Tensor, torch.Tensor] | torch.Tensor
AnyHandle = TypeVar("AnyHandle", Handle, TokenHandle)


class LowLatencyEngine:
    def __init__(self, context: Context, is_wanted: bool) -> None:
        self.context = context
        self.rank, self.ranks, self.device = context.rank, context.ranks, context.device
        self.backend = _open_backend(context) if is_wanted else None
        if self.backend:
            context.add(self.backend, error_for)
        self.dispatches = PendingCalls("dispatch", context.streams)
        self.combines = PendingCalls("combine", context.streams)
        self.known: dict[object, Known] = {}
        # The hooks of usual calls would have no NVTX range.
        is_fast = self.backend and self.backend.name == "cuda" and not nvtx.ENABLED
        self.usual = (
            _usual_calls(self.backend, self.known, self.dispatches, self.combines) if is_fast else None
        )
        # The last dispatch into each named slot that has not been combined, eagerly and in a capture.
        self.slot_holders: dict[tuple[int, bool], object] = {}
        self._identity = object()
        self._plans: dict[tuple[Any, ...], Plan] = {}
        self.restarts = 0

    def required_backend(self) -> Backend:
        """The backend, or an error that says why there is none."""
        if (backend := self.backend) is None:
            self.context.check_not_destroyed()
            raise RuntimeError("this buffer has normal mode only: create it with low_latency_mode=True")
        return backend

    def checked_backend(self, mid_trip: bool = False) -> Backend:
        """The backend, unless either mode has reported a fault. This does not wait."""
        self.context.raise_pending_fault(mid_trip)
        return self.required_backend()

    def start_call(self, mid_trip: bool = False) -> tuple[Backend, int]:
        """The checked backend, and the number of the capture that this call is part of, or 0."""
        backend = self.checked_backend(mid_trip)
        if backend.restarts != self.restarts:
            self.restarts = backend.restarts
            self.abandon_pending_calls()
        return backend, backend.note_use()

    def abandon_pending_calls(self) -> None:
        self.dispatches.abandon()
        self.combines.abandon()

    def plan(
        self,
        cap: int,
        hidden: int,
        experts: int,
        topk: int,
        wire_format: Format,
        order: RowOrder = RowOrder.EXPERT_MAJOR,
        scale_words: int = 0,
        given_types: GivenTypes = None,
        is_weighted: bool = False,
        is_in_place: bool = False,
        absent_id: int = -1,
        compaction: Compaction | None = None,
    ) -> Plan:
        rest = topk, wire_format, order, scale_words, given_types, is_weighted, is_in_place, absent_id
        key = (cap, hidden, experts, rest, compaction)
        if (plan := self._plans.get(key)) is None:
            shape = Shape.checked(cap, hidden, self.ranks, experts, *rest, compaction)
            self._plans[key] = plan = self._new_plan(shape)
        return plan

    def combine_plan(self, dispatched: Plan, wire_format: Format, hidden: int = 0) -> Plan:
        """A `hidden` below the dispatch's fits wherever that does."""
        if (plan := dispatched.combines.get((wire_format, hidden))) is None:
            shape = replace(dispatched.shape, format=wire_format, given_scale_words=0, given_types=None)
            shape = replace(shape, hidden=hidden or shape.hidden)
            dispatched.combines[wire_format, hidden] = plan = self._new_plan(shape)
        return plan

    def _new_plan(self, shape: Shape) -> Plan:
        settings = self.required_backend().settings
        return Plan(shape, self.rank, self.device, settings.nbytes, settings.shrink, self._identity)

    def dispatch_stats(
        self, plan: Plan, counts: torch.Tensor | None, waited: torch.Tensor | None
    ) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """The caller's tensors, or else those of the buffer's Statistics."""
        if counts is None:
            counts = self.context.counters.tokens.get(plan.shape.experts)
        else:
            name, size = "cumulative_local_expert_recv_stats", (plan.local_experts,)
            checks.check_output(name, counts, torch.int32, self.device, size, "one count per local expert")
        if waited is None:
            return counts, self.context.counters.dispatch_wait_ns
        name = "dispatch_wait_recv_cost_stats"
        return counts, checks.wait_stats_row(name, waited, self.rank, self.ranks, self.device)

    def combine_stats(self, waited: torch.Tensor | None) -> torch.Tensor | None:
        if waited is None:
            return self.context.counters.combine_wait_ns
        name = "combine_wait_recv_cost_stats"
        return checks.wait_stats_row(name, waited, self.rank, self.ranks, self.device)

    def check_handle(self, handle: object, kind: type[AnyHandle]) -> AnyHandle:
        if not isinstance(handle, kind) or handle.plan.owner is not self._identity:
            maker = "low_latency_dispatch" if kind is Handle else "dispatch_tokens"
            raise ValueError(f"handle is not from this buffer's {maker}: pass the one that it returned")
        if handle.restarts not in (None, self.restarts):
            raise ValueError(
                "handle is from before reset(), or before the buffer was zeroed or a peer unmasked: "
                "pass a new one"
            )
        return handle

    def restarts_of(self, capture: int) -> int | None:
        """For a handle. In a graph, each replay dispatches anew."""
        return None if capture else self.restarts

    def free_combine_slot(self, handle: Handle | TokenHandle, capture: int) -> None:
        if handle.receipt is not None and not handle.receipt.is_received:
            raise RuntimeError("this handle's dispatch has not been received: call its hook first")
        self.combines.free_next_slot(capture)

    def hook_of(self, pending: PendingCall | None) -> Hook | None:
        return None if pending is None else partial(self.hook, pending)

    @never_traced
    @nvtx.marked
    def hook(self, pending: PendingCall) -> None:
        try:
            self.start_call(mid_trip=True)
            pending.receive()
        except BaseException:
            pending.abandon()
            raise


def _open_backend(context: Context) -> Backend:
    arguments = context.rendezvous, context.settings, context.streams

    def open_cuda() -> Backend:
        # Imported late, so that a machine with no GPU needs neither the kernels nor cuda-python.
        from .cuda import CudaBackend

        return CudaBackend(*arguments)

    return choose_backend(*arguments[:2], "", open_cuda, partial(DistributedBackend, *arguments))


def _usual_calls(*parts: Any) -> UsualCalls:
    from .usual import UsualCalls

    return UsualCalls(*parts)
