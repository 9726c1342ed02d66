"""Normal mode in torch operations, over gloo or NCCL. It runs anywhere, and waits on the host."""

from __future__ import annotations

import time
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from ..comm.exchange import Arrival, Exchange, Header, refuse_capture
from ..comm.rendezvous import Rendezvous
from ..comm.settings import Settings
from ..comm.streams import StreamOrder
from ..common.errors import Cause, Fault, Phase
from ..permutation import Permutation, permute, unpermute
from .base import Backend, Grouping, NormalHandle, Payload, Routing
from .faults import error_for
from .layout import Nodes, Rings
from .wire import Wire


class Record(NamedTuple):
    dispatch: int
    tokens: torch.Tensor  # Of the rows that were sent, which are sorted by rank.
    rows_by_rank: list[int]
    rows_by_source: list[int]
    has_bad_id: torch.Tensor  # [tokens]

    def rows_through_each_source(self, handle: NormalHandle) -> torch.Tensor:
        return self.tokens.new_tensor(self.rows_by_source).cumsum(0, dtype=torch.int32)


class DistributedBackend(Backend):
    name = "torch"

    def __init__(self, rendezvous: Rendezvous, settings: Settings, streams: StreamOrder | None) -> None:
        super().__init__(rendezvous.rank, settings, streams)
        size = settings.links.ranks_per_node or rendezvous.ranks
        self.nodes = Nodes.of([rank // size for rank in range(rendezvous.ranks)])
        self._exchange = Exchange(rendezvous, settings.device, settings.timeout_s)
        self._calls = 0
        self._own_faults: list[Fault] = []

    def layout(self, ids: torch.Tensor, experts: int, num_sms: int) -> tuple[torch.Tensor, torch.Tensor]:
        self._enter()
        nodes, ids = self.nodes, ids.long()
        valid = (ids >= 0) & (ids < experts)
        self._find_bad_ids(ids, experts)
        stops = ids.new_tensor([self.expert_range(experts, rank).stop for rank in range(nodes.ranks)])
        in_rank = ids.new_zeros(len(ids), nodes.ranks, dtype=torch.bool)
        in_rank[valid.nonzero()[:, 0], torch.bucketize(ids[valid], stops, right=True)] = True
        in_node = in_rank.view(len(ids), nodes.count, nodes.node_ranks).any(2)
        return torch.cat(
            [in_rank.sum(0), in_node.sum(0), ids[valid].bincount(minlength=experts)]
        ).int(), in_rank

    def dispatch(
        self, wire: Wire, rings: Rings, sent: Payload, way: Routing | NormalHandle, zeroed: bool
    ) -> tuple[Payload, NormalHandle]:
        self._enter()
        if isinstance(way, NormalHandle):
            record, handle = way.record, way
            header = self._header(Phase.DISPATCH_RECEIVE, wire, rings, record.dispatch)
            arrival = self._swap(wire, header, _pack(sent)[record.tokens], record.rows_by_rank)
            return _with_rows(_unpack(arrival.rows, sent), handle.num_recv_tokens), handle

        header = self._header(Phase.DISPATCH_RECEIVE, wire, rings, 0)
        tokens, rows_by_rank = way.in_rank.T.nonzero()[:, 1], way.in_rank.sum(0).tolist()
        if sent.ids is None:  # Then any token may be the one whose id its layout found to be bad.
            has_bad_id = way.in_rank.new_full((len(sent.values),), bool(self._own_faults))
        else:
            has_bad_id = self._find_bad_ids(sent.ids, wire.experts)
        arrival = self._swap(wire, header, _pack(sent)[tokens], rows_by_rank)
        shares = [self.expert_range(wire.experts, rank) for rank in range(self.nodes.ranks)]
        ours = shares[self.rank]
        counts = self._swap(
            wire, header, way.tokens_per_expert[:, None].contiguous(), [*map(len, shares)]
        ).rows
        rows = way.worst_rows or len(arrival.rows)
        self._require(Cause.NO_ROOM, rows, len(arrival.rows))
        received = _with_rows(_localise(_unpack(arrival.rows, sent), ours), rows)
        record = Record(
            self.first_dispatch + self._calls, tokens, rows_by_rank, arrival.rows_by_source, has_bad_id
        )
        handle = self.new_handle(way, rows, rings, record)
        handle.expert_counts = counts.view(len(shares), len(ours)).sum(0).tolist()
        if way.grouping is not None:
            received = self._group(received, handle, len(ours), way.grouping)
        if (counted := self.counters_of(wire)[0]) is not None:
            counted += counted.new_tensor(handle.expert_counts)
        return received, handle

    def combine(
        self, wire: Wire, rings: Rings, sent: Payload, handle: NormalHandle, biases: tuple[torch.Tensor, ...]
    ) -> Payload:
        self._enter()
        record = handle.record
        header = self._header(Phase.COMBINE_RECEIVE, wire, rings, record.dispatch)
        arrival = self._swap(wire, header, _pack(sent)[: sum(record.rows_by_source)], record.rows_by_source)
        returned = _unpack(arrival.rows, sent)

        def add_up(rows: torch.Tensor, *more: torch.Tensor) -> torch.Tensor:
            sums = rows.new_zeros(handle.num_tokens, rows.shape[1], dtype=torch.float32)
            for tokens, terms in zip(
                *(each.split(record.rows_by_rank) for each in (record.tokens, rows)), strict=True
            ):
                sums[tokens] += terms
            for terms in more:
                sums += terms
            return sums.masked_fill_(record.has_bad_id[:, None], torch.nan).to(rows.dtype)

        weights = None if returned.weights is None else add_up(returned.weights)
        return Payload(add_up(returned.values, *biases), weights=weights)

    def unpermute_combine(
        self, wire: Wire, rings: Rings, sent: Payload, handle: NormalHandle, biases: tuple[torch.Tensor, ...]
    ) -> Payload:
        assert handle.permutation is not None
        self._enter()
        sums = unpermute(sent.values, handle.permutation, sent.weights)
        return self.combine(wire, rings, Payload(sums), handle, biases)

    def memory(self, remote: bool) -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self.settings.device)

    def faults(self) -> list[Fault]:
        return [_as_ours(fault) for fault in self._exchange.faults] + self._own_faults

    def wait(self) -> None:
        self._exchange.wait()
        if self.streams:
            torch.cuda.synchronize(self.settings.device)

    def restart(self) -> None:
        super().restart()
        self._exchange.restart()
        self._calls, self._own_faults = 0, []

    def close(self) -> None:
        self._exchange.close()

    def _enter(self) -> None:
        if self.streams:
            refuse_capture(self.settings.device)
            self.streams.enter()

    def _find_bad_ids(self, ids: torch.Tensor, experts: int) -> torch.Tensor:
        """Reports the first, and returns whether each token has one."""
        is_bad = (ids < -1) | (ids >= experts)
        for token, k in [] if self._own_faults else is_bad.nonzero()[:1].tolist():
            fault = Fault(Cause.BAD_ID, Phase.DISPATCH_SEND, 0, self.rank, token, int(ids[token, k]))
            self._own_faults.append(fault)
        return is_bad.any(1)

    def _header(self, phase: Phase, wire: Wire, rings: Rings, dispatch: int) -> Header:
        """This backend has no rings, but a program that passes here must also pass on the kernels."""
        return Header(phase, self._calls + 1, wire.signature, dispatch, rings.signature)

    def _swap(self, wire: Wire, header: Header, rows: torch.Tensor, rows_by_peer: list[int]) -> Arrival:
        arriving = self._exchange.start(header, rows, rows_by_peer)
        self._calls = header.call  # Only now, so that a call that raises before it sends leaves no gap.
        start_ns, arrival = time.monotonic_ns(), self._exchange.result(arriving)
        if arrival is None:
            raise error_for(self.faults(), self.rank, self.settings.timeout_s)
        if self.streams:
            self.streams.protect(arrival.rows)
        arrival.add_waits(self.counters_of(wire)[1], start_ns)
        return arrival

    def _require(self, cause: Cause, room: int, needed: int) -> None:
        if needed > room:
            self._own_faults.append(
                Fault(cause, Phase.DISPATCH_RECEIVE, self._calls, self.rank, room, needed)
            )
            raise error_for(self.faults(), self.rank, self.settings.timeout_s)

    def _group(self, received: Payload, handle: NormalHandle, experts: int, grouping: Grouping) -> Payload:
        assert received.ids is not None
        alignment, num_rows = grouping
        permutation = Permutation(received.ids, experts, alignment=alignment, backend="torch")
        if num_rows is not None:
            self._require(Cause.NO_EXPERT_ROOM, num_rows, permutation.num_rows)
            permutation.num_rows = num_rows
        handle.permutation, handle.expert_counts = permutation, permutation.counts.tolist()
        if received.scales is None:
            values, row_weights = permute(received.values, permutation, received.weights)
            return received._replace(values=values, row_weights=row_weights)
        (values, scales), row_weights = permute(
            (received.values, received.scales), permutation, received.weights
        )
        return received._replace(values=values, scales=scales, row_weights=row_weights)


def _as_ours(fault: Fault) -> Fault:
    """In this mode a header's detail is the rings."""
    return fault._replace(cause=Cause.OTHER_RINGS) if fault.cause == Cause.OTHER_SCALE else fault


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _pack(payload: Payload) -> torch.Tensor:
    """A row of bytes for each token. Ids are int64, since ranks may differ in their type."""
    parts = payload._replace(ids=None if payload.ids is None else payload.ids.long())
    return torch.cat([_as_bytes(part) for part in parts if part is not None], 1)


def _unpack(rows: torch.Tensor, like: Payload) -> Payload:
    parts, start = {}, 0
    for name, part in like._asdict().items():
        if part is not None:
            dtype = torch.int64 if name == "ids" else part.dtype
            end = start + part.shape[1] * dtype.itemsize
            parts[name], start = _as_bytes(rows[:, start:end]).view(dtype), end
    if like.ids is not None:
        parts["ids"] = parts["ids"].clamp(-1, torch.iinfo(torch.int32).max).to(like.ids.dtype)
    return Payload(**parts)


def _localise(payload: Payload, experts: range) -> Payload:
    if payload.ids is None:
        return payload
    foreign = (payload.ids < experts.start) | (payload.ids >= experts.stop)
    weights = None if payload.weights is None else payload.weights.masked_fill(foreign, 0)
    return payload._replace(ids=(payload.ids - experts.start).masked_fill(foreign, -1), weights=weights)


def _with_rows(payload: Payload, rows: int) -> Payload:
    """Padded with zeros, and ids of -1."""
    if rows == len(payload.values):
        return payload
    below = (0, 0, 0, rows - len(payload.values))
    parts = {
        name: pad(part, below, value=-1)
        if name == "ids"
        else pad(part.view(torch.uint8), below).view(part.dtype)
        for name, part in payload._asdict().items()
        if part is not None
    }
    return Payload(**parts)
