"""Checks a V2 call, and hands it to the engine that suits its cap."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch

from ..comm.streams import EventOverlap
from ..common import checks
from ..common.shape import MAX_TOPK, experts_of, within
from ..low_latency.engine import LowLatencyEngine
from ..normal import arguments
from ..normal.arguments import Bias, Rows
from ..normal.config import Config
from ..normal.engine import NormalEngine, Timing
from ..normal.layout import MAX_SMS
from . import combining, decode, dispatching
from .configs import fitting_config
from .handle import DecodeWay, EPHandle, NormalWay, checked_handle
from .layout import Combined, Dispatched, Layout, OptionalTensor

Results = TypeVar("Results", bound=tuple[Any, ...])

MOST_BIASES = 2


class When(NamedTuple):
    """When a call's steps run."""

    timing: Timing
    is_deferred: bool  # Only the event is returned, and waiting for it gives the results.
    before_epilogue: EventOverlap | None = None


class Engines:
    def __init__(self, low_latency: LowLatencyEngine, normal: NormalEngine) -> None:
        self._low_latency, self._normal, self._device = low_latency, normal, normal.device
        self.nodes = normal.start_call().nodes

    def dispatch(
        self,
        x: Rows,
        topk_idx: OptionalTensor,
        topk_weights: OptionalTensor,
        stats: OptionalTensor,
        layout: Layout,
        num_sms: int,
        when: When,
        given: EPHandle | None,
        copies_ids: bool,
    ) -> Any:
        normal, ids = self._normal, topk_idx if given is None else given._way.ids
        if ids is None or (given is not None and topk_idx is not None):
            raise ValueError("a dispatch takes its routing from topk_idx or from a handle: pass one of them")
        sent = arguments.payload_of(x, ids, topk_weights, self._device)
        within("top-k", ids.shape[1], 1, MAX_TOPK - MOST_BIASES, "split the columns of topk_idx over calls")
        checks.check_cap(len(ids), layout.cap)
        if stats is not None:
            size = (len(experts_of(normal.rank, normal.ranks, layout.experts)),)
            name = "cumulative_local_expert_recv_stats"
            checks.check_output(name, stats, torch.int32, self._device, size, "one count per local expert")
        inputs, num_sms = (*sent, stats, given), given.num_sms if given else _checked_sms(num_sms)

        if given is None:
            is_decode = decode.takes(self._low_latency, x, ids.shape[1], layout)
        else:
            is_decode = isinstance(given._way, DecodeWay)
        if is_decode:
            rest = layout, num_sms, given, copies_ids
            return self._run_decode(
                lambda deferred: decode.dispatch(
                    self._low_latency, x, ids, topk_weights, stats, *rest, deferred
                ),
                when,
                inputs,
            )
        config = self.config(num_sms, sent.values.shape[1])

        def work() -> Dispatched:
            handle, weights = given, topk_weights
            if handle is None:
                handle, weights = dispatching.route(
                    normal, ids.clone() if copies_ids else ids, weights, layout, config
                )
                if stats is not None:
                    stats.add_(handle.num_unaligned_recv_tokens_per_expert)
            way = handle._way
            assert isinstance(way, NormalWay)
            if given is not None and weights is not None:
                weights = dispatching.send_weights(normal, weights, way, config)
            rows = dispatching.send_rows(normal, x, way, config)
            _wait_for(when.before_epilogue)
            return *dispatching.lay_out(rows, weights, way, layout), handle

        return self._run(work, when, inputs, mid_trip=given is not None)

    def combine(
        self, x: torch.Tensor, handle: EPHandle, weights: OptionalTensor, bias: Bias, num_sms: int, when: When
    ) -> Any:
        arguments.check_rows(x, checks.TOKEN_ROW_TYPES, self._device)
        way = checked_handle(handle)._way
        arguments.check_row_count(x, way.weights_size[0], "as the dispatch returned")
        if weights is not None:
            size, meaning = way.weights_size, "as the dispatch returned them"
            checks.check_tensor("topk_weights", weights, checks.WEIGHT_TYPES, self._device, size, meaning)
        biases = arguments.biases_of(bias, x, len(way.ids))
        inputs, num_sms = (x, weights, *biases, handle), _checked_sms(num_sms or handle.num_sms)
        if isinstance(way, DecodeWay):
            return self._run_decode(
                lambda deferred: decode.combine(self._low_latency, x, weights, biases, way, deferred),
                when,
                inputs,
            )
        arguments.check_handle(way.routing, self._normal.start_call(mid_trip=True))
        config, spare = self.config(num_sms, x.shape[1]), len(biases) * len(way.ids)

        def work() -> Combined:
            returned = combining.send_back(self._normal, x, weights, way, spare, config)
            _wait_for(when.before_epilogue)
            return combining.add_up(*returned, way.expected, biases)

        return self._run(work, when, inputs, mid_trip=True)

    def config(self, num_sms: int, hidden: int) -> Config:
        return fitting_config(num_sms, hidden, self.nodes, self._normal.num_nvl_bytes)

    def _run_decode(
        self, send: Callable[[bool], Callable[[], Results]], when: When, inputs: Iterable[object]
    ) -> Any:
        """A deferred call sends now, on the current stream, and its event is the receive hook."""
        if when.is_deferred:
            _wait_for(when.timing.checked().previous_event)
            with torch.no_grad():
                finish = send(True)
            (event := EventOverlap()).register_hook_after_wait(
                partial(_finish_after, when.before_epilogue, finish)
            )
            return event
        before = when.before_epilogue
        return self._run(lambda: _finish_after(before, send(before is not None)), when, inputs, mid_trip=True)

    def _run(self, work: Callable[[], Results], when: When, inputs: Iterable[object], mid_trip: bool) -> Any:
        def with_tensors() -> tuple[Results, Iterable[torch.Tensor]]:
            return (results := work()), self._tensors_in(results)

        backend = self._normal.start_call(mid_trip)
        results, event = self._normal.run(backend, when.timing, self._tensors_in(inputs), with_tensors)
        if not when.is_deferred:
            return *results, event
        event.register_hook_after_wait(lambda: results)
        return event

    def _tensors_in(self, parts: Iterable[object]) -> Iterable[torch.Tensor]:
        """Lazy, since only a call on another stream needs them."""
        for part in parts:
            if isinstance(part, torch.Tensor) and part.device == self._device:
                yield part
            elif isinstance(part, EPHandle | tuple):
                yield from self._tensors_in(part._parts() if isinstance(part, EPHandle) else part)


@torch.no_grad()
def _finish_after(event: EventOverlap | None, finish: Callable[[], Results]) -> Results:
    _wait_for(event)
    return finish()


def _checked_sms(num_sms: int) -> int:
    return within("num_sms", num_sms, 1, MAX_SMS, "or pass 0")


def _wait_for(event: EventOverlap | None) -> None:
    EventOverlap(event).current_stream_wait()
