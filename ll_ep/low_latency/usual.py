"""Eager calls that are like an earlier one, which the kernels' binding checks and makes by itself.

Each returns None if it has done nothing, and the call then takes the longer way, which knows the errors.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..comm.backend import BaseBackend
from ..comm.streams import MOMENTS
from ..common.addresses import address_of
from ..common.torch_internals import empty_on_current_device
from ..native import _kernels
from .cuda import CudaBackend
from .cuda_calls import ANY_SLOT, CudaCall, CudaRouting, counter_place
from .plan import Plan, TensorLayout

Tensors = tuple[torch.Tensor | None, ...]


class KnownDispatch(NamedTuple):
    kernels: _kernels.UsualDispatch
    plan: Plan
    handles: _kernels.HandleLayout
    checked_types: tuple[torch.dtype | None, ...]


class UsualCalls:
    """A call's `options` are all its arguments that are not tensors."""

    def __init__(self, backend: CudaBackend) -> None:
        self._backend, self._streams = backend, backend.streams
        self._context: _kernels.UsualContext | None = None
        self._stream = 0
        self._dispatches: dict[object, KnownDispatch] = {}
        self._combines: dict[object, tuple[_kernels.UsualCombine, tuple[torch.dtype | None, ...]]] = {}

    def dispatch(
        self, options: object, values: Any, scales: Any, ids: Any, weights: Any, deferred: bool
    ) -> tuple[CudaRouting, CudaCall, Any] | None:
        """The last of these has the handle's memory, and then the results."""
        stream, known = self._stream, self._dispatches.get(options)
        if known is None or self._backend.has_changed or stream != self._streams.handle:
            return None
        kernels, plan, handles, _ = known
        if (made := kernels.send(stream, values, scales, ids, weights, deferred)) is None:
            return None
        self._streams.entered = next(MOMENTS)
        sent, tokens, has_flags, tensors = made
        routing = CudaRouting(plan, handles, tensors[0], stream, tokens, has_flags)
        return routing, CudaCall(sent, self._streams, stream, tensors), tensors

    def combine(
        self, options: object, routing: Any, rows: Any, ids: Any, weights: Any, out: Any, deferred: bool
    ) -> tuple[CudaCall, torch.Tensor] | None:
        stream, known = self._stream, self._combines.get(options)
        if known is None or self._backend.has_changed or routing.has_combined:
            return None
        if not stream == self._streams.handle == routing.stream:
            return None
        memory = routing.memory
        made = known[0].send(
            stream, memory, routing.tokens, routing.has_flags, rows, ids, weights, out, deferred
        )
        if made is None:
            return None
        self._streams.entered, routing.has_combined = next(MOMENTS), True
        sent, sums = made
        return CudaCall(sent, self._streams, stream, (memory, ids, weights, sums)), sums

    def receive(self, call: Any) -> bool:
        stream = self._stream
        if self._backend.has_changed or call.copies_before or call.copies_after:
            return False
        if self._context is None or not stream == self._streams.handle == call.stream:
            return False
        self._streams.entered = next(MOMENTS)
        return self._context.receive(call.sent, stream)

    def learn_dispatch(
        self,
        backends: list[BaseBackend],
        options: object,
        plan: Plan,
        checked: Tensors,
        results: list[TensorLayout | None],
        slot: int | None,
        stats: tuple[torch.Tensor | None, torch.Tensor | None],
    ) -> None:
        """Follows an eager call. `checked` has its values, scales, ids and weights."""
        if (context := self._renewed(backends, checked[3])) is None:
            return
        known, types = self._dispatches.get(options), _types(checked)
        if known is not None and known.plan is plan and known.checked_types == types:
            return
        kernels, handles = self._backend.kernels_for(plan)
        in_slot = (None, None) if slot is None else self._backend.rows_in_place(plan, slot)
        usual = _kernels.UsualDispatch(
            context,
            kernels,
            _plain(checked),
            # torch's allocator takes its arguments from no subclass of tuple.
            (((handles.nbytes,), (1,), torch.uint8), *(each and tuple(each) for each in results)),
            plan.shape.cap,
            ANY_SLOT if slot is None else slot,
            (address_of(in_slot[0]), address_of(in_slot[1])),
            *map(counter_place, stats),
        )
        self._dispatches[options] = KnownDispatch(usual, plan, handles, types)

    def learn_combine(
        self,
        backends: list[BaseBackend],
        options: object,
        plan: Plan,
        checked: Tensors,
        waited: torch.Tensor | None,
    ) -> None:
        """The same with the rows, ids, weights and sums."""
        kernels, types = self._backend.kernels_for(plan)[0], _types(checked)
        if kernels.remote_rows_bytes or (context := self._renewed(backends, checked[2])) is None:
            return
        if options not in self._combines or self._combines[options][1] != types:
            usual = _kernels.UsualCombine(context, kernels, _plain(checked), counter_place(waited))
            self._combines[options] = usual, types

    def _renewed(
        self, backends: list[BaseBackend], weights: torch.Tensor | None
    ) -> _kernels.UsualContext | None:
        backend = self._backend
        if backend.has_changed:
            self._context, self._dispatches, self._combines = None, {}, {}
            reports = [each.report_address for each in backends]
            if all(reports) and (memory := backend.unwatched_memory()) is not None:
                self._context = _kernels.UsualContext(memory, reports, empty_on_current_device)
            backend.has_changed = False
        self._stream = self._streams.handle
        return self._context if weights is None or weights.dtype is torch.float32 else None


def _types(tensors: Tensors) -> tuple[torch.dtype | None, ...]:
    return tuple([None if tensor is None else tensor.dtype for tensor in tensors])


def _plain(tensors: Tensors) -> Tensors:
    """Stand-ins with the same type and shape, whatever class or strides the tensors have."""
    return tuple(
        None if each is None else torch.empty((), dtype=each.dtype, device="cpu").expand(each.shape)
        for each in tensors
    )
