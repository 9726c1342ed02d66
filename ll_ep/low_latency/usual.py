"""Teaches the kernels' binding each eager call, so that it checks and makes later ones like it by itself.

Its `send` returns None if it has done nothing. The call then takes the longer way, which knows the errors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from ..comm.backend import BaseBackend
from ..comm.streams import MOMENTS, StreamOrder
from ..common.addresses import address_of
from ..common.torch_internals import empty_on_current_device
from ..native import _kernels
from .cuda import CudaBackend
from .cuda_calls import CudaCall, HandleViews, counter_place
from .pending import PendingCall, PendingCalls
from .plan import Plan, TensorLayout

Tensors = tuple[torch.Tensor | None, ...]
Types = tuple[torch.dtype | None, ...]
Place = tuple[int, int]


class Known(NamedTuple):
    send: Callable[..., Any]
    plan: Plan
    checked_types: Types


class CombineFields(NamedTuple):
    """What the binding reads."""

    context: _kernels.UsualContext
    kernels: _kernels.Plan
    calls: PendingCalls
    adopt: Callable[..., PendingCall]
    waited: Place
    slot: None = None


class DispatchFields(NamedTuple):
    context: _kernels.UsualContext
    kernels: _kernels.Plan
    calls: PendingCalls
    adopt: Callable[..., PendingCall]
    counts: Place
    waited: Place
    slot: int | None
    in_slot: tuple[int, int]  # The addresses of the values and scales.
    cap: int
    views: HandleViews
    handle_layout: tuple[Any, ...]
    layouts: tuple[tuple[Any, ...] | None, ...]  # torch's allocator takes no subclass of tuple.


class UsualCalls:
    """`known` is keyed by a call's options, which are all its arguments but the tensors of `checked`."""

    def __init__(
        self,
        backend: CudaBackend,
        known: dict[object, Known],
        dispatches: PendingCalls,
        combines: PendingCalls,
    ) -> None:
        self._backend, self._known, self._dispatches, self._combines = backend, known, dispatches, combines
        self._context: _kernels.UsualContext | None = None

    def learn_dispatch(
        self,
        backends: list[BaseBackend],
        options: object,
        plan: Plan,
        checked: Tensors,
        layouts: Sequence[TensorLayout | None],
        slot: int | None,
        stats: tuple[torch.Tensor | None, torch.Tensor | None],
    ) -> None:
        """`checked` has the values, scales, ids and weights, and `layouts` are those of the results."""
        if (context := self._context_if_new(backends, options, plan, checked, checked[3])) is None:
            return
        kernels, views = self._backend.kernels_for(plan)
        in_slot = (None, None) if slot is None else self._backend.rows_in_place(plan, slot)
        # The values, the scales, and token-major weights.
        spoiled = (0, 1, 3) if plan.shape.is_token_major else (0, 1)
        fields = DispatchFields(
            context,
            kernels,
            self._dispatches,
            partial(_adopt, self._backend.streams, spoiled, slot),
            counter_place(stats[0]),
            counter_place(stats[1]),
            slot,
            (address_of(in_slot[0]), address_of(in_slot[1])),
            plan.shape.cap,
            views,
            ((views.layout.nbytes,), (1,), torch.uint8),
            tuple(each and tuple(each) for each in layouts),
        )
        self._known[options] = Known(
            _kernels.new_usual_dispatch(fields, _plain(checked)).send, plan, _types(checked)
        )

    def learn_combine(
        self,
        backends: list[BaseBackend],
        options: object,
        plan: Plan,
        checked: Tensors,
        waited: torch.Tensor | None,
    ) -> None:
        """`checked` has the rows, ids, weights and sums."""
        kernels = self._backend.kernels_for(plan)[0]
        context = self._context_if_new(backends, options, plan, checked, checked[2])
        if context is None:
            return
        adopt = partial(_adopt, self._backend.streams, (0,), None)
        fields = CombineFields(context, kernels, self._combines, adopt, counter_place(waited))
        self._known[options] = Known(
            _kernels.new_usual_combine(fields, _plain(checked)).send, plan, _types(checked)
        )

    def _context_if_new(
        self,
        backends: list[BaseBackend],
        options: object,
        plan: Plan,
        checked: Tensors,
        weights: torch.Tensor | None,
    ) -> _kernels.UsualContext | None:
        backend = self._backend
        if backend.has_changed:
            self._start_over(backends)
        if self._context is None or (weights is not None and weights.dtype is not torch.float32):
            return None
        self._context.stream = backend.streams.handle
        known = self._known.get(options)
        return None if known and known[1:] == (plan, _types(checked)) else self._context

    def _start_over(self, backends: list[BaseBackend]) -> None:
        backend, reports = self._backend, [each.report_address for each in backends]
        if self._context is not None:
            self._context.is_retired = True
        self._known.clear()
        self._context, backend.has_changed = None, False
        if all(reports) and (memory := backend.unwatched_memory()) is not None:
            self._context = _kernels.UsualContext(
                backend, memory, reports, empty_on_current_device, backend.streams, MOMENTS
            )


def _adopt(
    streams: StreamOrder,
    spoiled: Sequence[int],
    slot: int | None,
    sent: _kernels.SentCall | None,
    stream: int,
    tensors: Tensors,
    memory: torch.Tensor | None,
    receipt: Any,
) -> PendingCall:
    """The PendingCall that a usual call's hook stands for. With no `sent`, it has been received."""
    call = CudaCall(sent, streams, stream, (memory, *tensors)) if sent else None
    pending = PendingCall(call, [tensors[index] for index in spoiled if sent], streams, 0, slot)
    pending.receipt = receipt or pending.receipt
    pending.receipt.is_received = not sent
    return pending


def _types(tensors: Tensors) -> Types:
    return tuple([None if tensor is None else tensor.dtype for tensor in tensors])


def _plain(tensors: Tensors) -> Tensors:
    """Stand-ins with the same type and shape, whatever class or strides the tensors have."""
    return tuple(
        None if each is None else torch.empty((), dtype=each.dtype, device="cpu").expand(each.shape)
        for each in tensors
    )
