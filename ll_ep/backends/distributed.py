"""Dispatch and combine in torch operations, over gloo or NCCL. It runs anywhere, and waits on the host."""

from __future__ import annotations

import itertools
import time
from concurrent.futures import Future
from dataclasses import dataclass, field

import torch
from torch.nn.functional import pad

from ..errors import Cause, Fault, Phase, error_for
from ..plan import Plan
from ..rendezvous import Rendezvous
from ..shape import MAX_TOPK, Format
from . import fp8
from .base import Backend, Receive, Settings
from .exchange import Arrival, Exchange, Header


@dataclass
class TorchRouting:
    plan: Plan
    call: int
    sent_to: torch.Tensor  # [tokens, top-k]: the expert whose row comes back at this place, or -1.
    homes: torch.Tensor  # That expert's rank, or -1.
    source_tokens: torch.Tensor
    source_ranges: torch.Tensor
    # Set on receipt: each delivery's expert and row, ordered by source, token and k.
    experts: torch.Tensor = field(init=False)
    rows: torch.Tensor = field(init=False)
    rows_by_source: list[int] = field(init=False)

    def sources(self) -> torch.Tensor:
        return self.source_tokens

    def ranges(self) -> torch.Tensor:
        return self.source_ranges


class DistributedBackend(Backend):
    """A token travels once to each of its ranks, as int32 words: values, scales, its index and its experts.

    Hooks run in inference mode, so that, like a kernel, they can write to any tensor.
    """

    name = "torch"

    def __init__(self, rendezvous: Rendezvous, settings: Settings) -> None:
        super().__init__(rendezvous.rank, settings)
        self._exchange = Exchange(rendezvous, settings.device, settings.timeout_s)
        self._dispatch_calls, self._combine_calls = itertools.count(1), itertools.count(1)
        self._bad_ids: list[Fault] = []

    def dispatch(
        self,
        plan: Plan,
        x: torch.Tensor,
        ids: torch.Tensor,
        values: torch.Tensor,
        scales: torch.Tensor | None,
        counts: torch.Tensor,
        cumulative_counts: torch.Tensor | None,
        waited_ns: torch.Tensor | None,
    ) -> tuple[TorchRouting, Receive]:
        self._enter()
        routing = self._route(plan, ids.long())
        rows, rows_by_peer = _pack(routing, x.detach())
        header = Header(Phase.DISPATCH_RECEIVE, routing.call, plan.shape.signature, routing.call)
        arriving = self._exchange.start(header, rows, rows_by_peer)

        @torch.inference_mode()
        def receive() -> None:
            counts.copy_(_unpack(routing, self._await(arriving, waited_ns), self.rank, values, scales))
            if cumulative_counts is not None:
                cumulative_counts.add_(counts)

        return routing, receive

    def combine(
        self,
        routing: TorchRouting,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        out: torch.Tensor,
        waited_ns: torch.Tensor | None,
    ) -> Receive:
        self._enter()
        call = next(self._combine_calls)
        header = Header(Phase.COMBINE_RECEIVE, call, routing.plan.shape.signature, routing.call)
        rows = x.detach()[routing.experts, routing.rows].contiguous()
        arriving = self._exchange.start(header, rows, routing.rows_by_source)

        @torch.inference_mode()
        def receive() -> None:
            returned = self._await(arriving, waited_ns).rows
            matches = (ids[:, :, None] == routing.sent_to[:, None, :]) & (ids[:, :, None] != -1)
            self._note_bad_id(Phase.COMBINE_RECEIVE, call, ids, ~matches.any(2))
            out.copy_(_weighted_sum(routing, returned, matches, weights))

        return receive

    def faults(self) -> list[Fault]:
        return self._exchange.faults + self._bad_ids

    def wait(self) -> None:
        self._exchange.wait()
        if self.streams:
            torch.cuda.synchronize(self.settings.device)

    def close(self) -> None:
        self._exchange.close()

    def _enter(self) -> None:
        if self.streams:
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError("the torch backend waits on the host, so no CUDA graph can capture it")
            self.streams.enter()

    def _route(self, plan: Plan, ids: torch.Tensor) -> TorchRouting:
        shape, call = plan.shape, next(self._dispatch_calls)
        valid = (ids >= 0) & (ids < shape.experts)
        self._note_bad_id(Phase.DISPATCH_SEND, call, ids, ~valid)
        repeated = (ids[:, :, None] == ids[:, None, :]).tril(-1).any(2)
        sent_to = ids.where(valid & ~repeated, -1).contiguous()
        firsts = ids.new_tensor([shape.first_expert(rank) for rank in range(shape.ranks)])
        return TorchRouting(
            plan,
            call,
            sent_to,
            homes=torch.bucketize(sent_to, firsts, right=True) - 1,
            source_tokens=ids.new_empty(plan.rows_size[:2], dtype=torch.int32),
            source_ranges=ids.new_empty(plan.local_experts, shape.ranks),
        )

    def _note_bad_id(self, phase: Phase, call: int, ids: torch.Tensor, skipped: torch.Tensor) -> None:
        places = (skipped & (ids != -1)).nonzero()
        if len(places) and not self._bad_ids:
            token, k = places[0].tolist()
            self._bad_ids.append(Fault(Cause.BAD_ID, phase, call, self.rank, token, int(ids[token, k])))

    def _await(self, arriving: Future[Arrival | None], waited_ns: torch.Tensor | None) -> Arrival:
        self._enter()
        start_ns = time.monotonic_ns()
        arrival = arriving.result()
        if arrival is None:
            raise error_for(self.faults(), self.rank, self.settings.timeout_s)
        if self.streams:
            self.streams.protect(arrival.rows)
        if waited_ns is not None:
            waited_ns.add_(waited_ns.new_tensor([max(ns - start_ns, 0) for ns in arrival.heard_at_ns]))
        return arrival


def _pack(routing: TorchRouting, x: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
    shape = routing.plan.shape
    x = x.clone(memory_format=torch.contiguous_format)
    parts = [x] if shape.format is Format.BF16 else list(fp8.encode(x, shape.format))
    parts.append(torch.arange(len(x), dtype=torch.int32, device=x.device)[:, None])
    # Ranks may differ in top-k, so every row has room for the most.
    parts.append(pad(routing.sent_to, (0, MAX_TOPK - shape.topk), value=-1).to(torch.int16))
    words = torch.cat([part.contiguous().view(torch.int32) for part in parts], dim=1)
    wanted = torch.zeros(shape.ranks + 1, len(x), dtype=torch.bool, device=x.device)
    wanted = wanted.scatter_(0, routing.homes.T + 1, True)[1:]
    return words[wanted.nonzero()[:, 1]], wanted.sum(1).tolist()


def _unpack(
    routing: TorchRouting, arrival: Arrival, rank: int, values: torch.Tensor, scales: torch.Tensor | None
) -> torch.Tensor:
    """Give each arrived row to its experts here. Returns their counts."""
    plan, shape = routing.plan, routing.plan.shape
    widths = [shape.value_bytes // 4, shape.scale_words, 1, MAX_TOPK // 2]
    row_values, row_scales, row_tokens, row_ids = arrival.rows.split(widths, dim=1)
    local_ids = row_ids.contiguous().view(torch.int16).long() - shape.first_expert(rank)
    is_local = (local_ids >= 0) & (local_ids < plan.local_experts)
    arrived, experts = is_local.nonzero()[:, 0], local_ids[is_local]
    sources = torch.repeat_interleave(experts.new_tensor(arrival.rows_by_source))[arrived]

    cells = plan.local_experts * shape.ranks
    by_source = torch.bincount(experts * shape.ranks + sources, minlength=cells).view(
        plan.local_experts, shape.ranks
    )
    counts = by_source.sum(1)
    rows = experts.argsort(stable=True).argsort() - (counts.cumsum(0) - counts)[experts]

    values.view(torch.int32)[experts, rows] = row_values[arrived]
    if scales is not None:
        scales.view(torch.int32)[experts, rows] = row_scales[arrived]
    routing.source_tokens[experts, rows] = row_tokens[arrived, 0]
    routing.source_ranges.copy_((by_source.cumsum(1) - by_source) << 32 | by_source)
    routing.experts, routing.rows, routing.rows_by_source = experts, rows, by_source.sum(0).tolist()
    return counts


def _weighted_sum(
    routing: TorchRouting, returned: torch.Tensor, matches: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """`returned` is ordered by rank, token and k. `matches[t, k, j]` says that choice k was sent at j."""
    homes = routing.homes
    row_of = homes.flatten().argsort(stable=True).argsort().view_as(homes) - (homes < 0).sum()
    sums = weights.new_zeros(len(homes), returned.shape[1])
    for k in range(homes.shape[1]):
        tokens, sent_at = matches[:, k].nonzero(as_tuple=True)
        sums[tokens] += returned[row_of[tokens, sent_at]].float() * weights[tokens, k, None]
    return sums
