"""Dispatch and combine in torch operations, over gloo or NCCL. It runs anywhere, and waits on the host."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import torch

from ..comm.exchange import Arrival, Exchange, Header, refuse_capture
from ..comm.rendezvous import Rendezvous
from ..comm.settings import Settings
from ..comm.streams import StreamOrder
from ..common.errors import Cause, Fault, Phase, error_for
from . import formats, packing
from .base import Backend, Compact, Tokens
from .compact_unpacking import unpack_compact
from .packing import TorchRouting
from .plan import Plan
from .shrinking import ShrinkingExchange
from .signals import Signals

MEMORY_BYTES = 1024
SIGNAL_POLL_S = 0.0001


class TorchCall(NamedTuple):
    backend: DistributedBackend
    arriving: Future[Arrival | None]
    waited_ns: torch.Tensor | None
    deliver: Callable[[Arrival], None]

    @torch.inference_mode()  # So that, like a kernel, it can write to any tensor.
    def receive(self) -> None:
        self.deliver(self.backend.await_arrival(self.arriving, self.waited_ns))


class DistributedBackend(Backend):
    name = "torch"
    restarts = 0

    def __init__(self, rendezvous: Rendezvous, settings: Settings, streams: StreamOrder | None) -> None:
        super().__init__(rendezvous.rank, settings, streams)
        self._shrinking = ShrinkingExchange(rendezvous, settings.timeout_s) if settings.shrink else None
        self._exchange = self._shrinking or Exchange(rendezvous, settings.device, settings.timeout_s)
        self._memory: torch.Tensor | None = None
        # Counted once they have been sent, so that a call that raises before that leaves no gap.
        self._dispatch_calls = self._combine_calls = 0
        self._own_faults: list[Fault] = []
        self._restarting = threading.Lock()  # Engines look for faults from a thread of their own.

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
    ) -> tuple[TorchRouting, TorchCall]:
        routing = self._route(plan, ids, weights)
        counts.zero_()
        arriving = self._send(routing, *packing.pack(routing, x, global_scale), global_scale, deferred)
        deliver = partial(packing.unpack, routing, self.rank, values, scales, counts, cumulative_counts)
        return routing, TorchCall(self, arriving, waited_ns, deliver)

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
    ) -> tuple[TorchRouting, TorchCall]:
        routing = self._route(plan, sent.ids, None)
        received.ids.fill_(plan.shape.absent_id)
        received.weights.zero_()
        arriving = self._send(
            routing, *packing.pack_tokens(routing, sent, global_scale), global_scale, deferred
        )
        deliver = partial(packing.unpack_tokens, routing, self.rank, received, cumulative_counts)
        return routing, TorchCall(self, arriving, waited_ns, deliver)

    def dispatch_compact(
        self,
        plan: Plan,
        sent: Tokens,
        received: Compact,
        cumulative_counts: torch.Tensor | None,
        waited_ns: torch.Tensor | None,
        deferred: bool,
    ) -> tuple[TorchRouting, TorchCall]:
        routing = self._route(plan, sent.ids, None)
        received.kept_ids.copy_(sent.ids)
        arriving = self._send(routing, *packing.pack_tokens(routing, sent, None), None, deferred)
        deliver = partial(unpack_compact, routing, self.rank, received, cumulative_counts)
        return routing, TorchCall(self, arriving, waited_ns, deliver)

    def combine(
        self,
        plan: Plan,
        routing: TorchRouting,
        x: torch.Tensor,
        choices: tuple[torch.Tensor, torch.Tensor] | None,
        out: torch.Tensor,
        waited_ns: torch.Tensor | None,
        deferred: bool,
        spoils_out: bool,
        signals: Signals | None = None,
        sms: int | None = None,
        biases: Sequence[torch.Tensor] = (),
    ) -> TorchCall:
        self._enter(beside=signals is not None)
        call = self._combine_calls + 1
        if spoils_out:
            out.fill_(torch.nan)
        if signals is not None:
            self._await_signals(signals, routing, call)
        header = Header(Phase.COMBINE_RECEIVE, call, plan.shape.signature, routing.call)
        rows = formats.encode_for_combine(packing.rows_to_return(routing, x), plan.shape.format)
        arriving = self._start(header, rows, routing.rows_by_source, deferred)
        self._combine_calls = call
        return TorchCall(
            self, arriving, waited_ns, partial(self._sum, plan, routing, call, choices, biases, out)
        )

    def _sum(
        self,
        plan: Plan,
        routing: TorchRouting,
        call: int,
        choices: tuple[torch.Tensor, torch.Tensor] | None,
        biases: Sequence[torch.Tensor],
        out: torch.Tensor,
        returned: Arrival,
    ) -> None:
        lacks_a_row = (routing.ids == packing.BAD_ID).any(1)
        if choices and plan.shape.is_weighted:
            differs = packing.differs_from_dispatch(routing, *choices)
            self._note_bad_id(Phase.COMBINE_RECEIVE, call, choices[0], differs, Cause.OTHER_CHOICES)
            choices, lacks_a_row = None, lacks_a_row | differs.any(1)
        ids, weights = choices or (routing.sent_to, torch.ones_like(routing.sent_to, dtype=torch.float32))
        decoded = formats.decode_for_combine(returned.rows, plan.shape.format, plan.shape.hidden)
        matches = (ids[:, :, None] == routing.sent_to[:, None, :]) & (ids[:, :, None] != -1)
        is_bad = ~matches.any(2) & (ids != -1)
        self._note_bad_id(Phase.COMBINE_RECEIVE, call, ids, is_bad)
        sums = packing.weighted_sum(
            routing, returned._replace(rows=decoded), matches, weights.float(), biases
        )
        out.copy_(sums.masked_fill_((is_bad.any(1) if choices else lacks_a_row)[:, None], torch.nan))

    def faults(self) -> list[Fault]:
        self._restart_if_zeroed()
        return self._exchange.faults + self._own_faults

    def masked_ranks(self) -> list[int]:
        return (
            [rank for rank, masked in enumerate(self._shrinking.masks()) if masked] if self._shrinking else []
        )

    def set_masks(self, peers: range, masked: bool) -> None:
        assert self._shrinking is not None
        self._restart_if_zeroed()
        self._shrinking.set_masks(peers, masked)

    @torch.inference_mode()
    def read_masks(self, out: torch.Tensor) -> None:
        assert self._shrinking is not None
        self._restart_if_zeroed()
        out.copy_(out.new_tensor(self._shrinking.masks()))

    @torch.inference_mode(False)
    def memory(self) -> torch.Tensor:
        """This backend keeps no payload, so these few bytes serve only to be zeroed."""
        self.wait()
        if self._memory is None:
            self._memory = torch.ones(MEMORY_BYTES, dtype=torch.uint8, device=self.settings.device)
        return self._memory

    def restart(self) -> None:
        self._exchange.restart()
        self._dispatch_calls = self._combine_calls = 0
        self.restarts += 1
        self._own_faults = []
        if self._memory is not None:
            self._memory.fill_(1)

    def wait(self) -> None:
        self._exchange.wait()
        if self.streams:
            torch.cuda.synchronize(self.settings.device)

    def close(self) -> None:
        self._exchange.close()

    def _restart_if_zeroed(self) -> None:
        if self._memory is not None:
            with self._restarting:
                if not self._memory.any():
                    self.restart()

    def _await_signals(self, signals: Signals, routing: TorchRouting, call: int) -> None:
        needed = (routing.experts * signals.per_expert + routing.rows // signals.block_rows).unique()
        counters = signals.counters.view(-1).view(torch.int32)
        deadline = time.monotonic() + self.settings.timeout_s
        while len(needed := needed[counters[needed] < signals.threshold]):
            if time.monotonic() > deadline:
                fault = Fault(
                    Cause.NO_SIGNAL, Phase.COMBINE_SEND, call, self.rank, int(needed[0]), signals.threshold
                )
                self._own_faults.append(fault)
                raise error_for([fault], self.rank, self.settings.timeout_s)
            time.sleep(SIGNAL_POLL_S)

    def _enter(self, beside: bool = False) -> None:
        if self.streams:
            refuse_capture(self.settings.device)
            (self.streams.enter_beside if beside else self.streams.enter)()

    def _route(self, plan: Plan, ids: torch.Tensor, weights: torch.Tensor | None) -> TorchRouting:
        self._enter()
        call = self._dispatch_calls + 1
        is_bad = (ids < -1) | (ids >= plan.shape.experts)
        self._note_bad_id(Phase.DISPATCH_SEND, call, ids, is_bad)
        return packing.route(plan, call, ids.long().masked_fill(is_bad, packing.BAD_ID), weights)

    def _send(
        self,
        routing: TorchRouting,
        rows: torch.Tensor,
        rows_by_peer: list[int],
        global_scale: torch.Tensor | None,
        deferred: bool,
    ) -> Future[Arrival | None]:
        scale_bits = formats.bits_of_global_scale(global_scale)
        header = Header(
            Phase.DISPATCH_RECEIVE, routing.call, routing.plan.shape.signature, routing.call, scale_bits
        )
        arriving = self._start(header, rows, rows_by_peer, deferred)
        self._dispatch_calls = routing.call
        return arriving

    def _start(
        self, header: Header, rows: torch.Tensor, rows_by_peer: list[int], deferred: bool
    ) -> Future[Arrival | None]:
        """The program runs on until a hook, so those rows must keep off NCCL."""
        return self._exchange.start(header, rows.cpu() if deferred else rows, rows_by_peer)

    def _note_bad_id(
        self, phase: Phase, call: int, ids: torch.Tensor, is_bad: torch.Tensor, cause: Cause = Cause.BAD_ID
    ) -> None:
        places = is_bad.nonzero()
        if len(places) and not self._own_faults:
            token, k = places[0].tolist()
            self._own_faults.append(Fault(cause, phase, call, self.rank, token, int(ids[token, k])))

    def await_arrival(self, arriving: Future[Arrival | None], waited_ns: torch.Tensor | None) -> Arrival:
        self._enter()
        start_ns = time.monotonic_ns()
        arrival = self._exchange.result(arriving)
        if arrival is None:
            if faults := self.faults():
                raise error_for(faults, self.rank, self.settings.timeout_s)
            raise RuntimeError("this call failed before the buffer was zeroed: make it again")
        if self.streams:
            arrival = arrival._replace(rows=arrival.rows.to(self.settings.device))
            self.streams.protect(arrival.rows)
        arrival.add_waits(waited_ns, start_ns)
        return arrival
