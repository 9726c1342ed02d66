"""Normal mode on the CUDA kernels. The host waits only to learn how many rows a dispatch brings."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate

import torch
from cuda.bindings import driver
from torch.nn.functional import pad

from ..comm.backend import Counters
from ..comm.driver import call as call_driver
from ..comm.region import Region
from ..comm.rendezvous import Rendezvous
from ..comm.runtime import DeviceRuntime
from ..comm.settings import Settings
from ..comm.streams import StreamOrder
from ..comm.waiting import wait_for_streams
from ..common.addresses import (
    LINE_BYTES,
    VECTOR_BYTES,
    WORD_BYTES,
    address_of,
    align,
    densified,
    has_vector_rows,
    strided,
)
from ..common.errors import Cause, Fault
from ..common.shape import MAX_EXPERTS
from ..common.torch_internals import uninitialised
from ..native import _normal_kernels as kernels
from ..permutation import Permutation
from ..permutation.base import RowArrays
from .base import Backend, NormalHandle, Payload, Routing
from .faults import error_for
from .layout import CHANNELS_PER_SM, Nodes, Rings
from .wire import Wire

NETWORK_SOURCE = "normal/kernels.nvshmem.cu"
NETWORK_KERNELS = ["meet_across_nodes", "dispatch_across_nodes", "combine_across_nodes"]
EPOCH_WORDS = 2
MOST_SHARED_BYTES = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
STATIC_SHARED_BYTES = 1024  # Left for a kernel's own variables, and NVSHMEM's.


@dataclass
class Record:
    """The memory of the kernels' Handle."""

    words: torch.Tensor
    # The addresses of the epoch, masks, counts sent, starts and tokens with a bad id.
    places: tuple[int, int, int, int, int]
    has_spare_rows: bool
    forwarded_masks: torch.Tensor | None = None

    def rows_through_each_source(self, handle: NormalHandle) -> torch.Tensor:
        starts = self.words[(self.places[3] - self.words.data_ptr()) // WORD_BYTES :]
        channels = handle.num_sms * CHANNELS_PER_SM
        return starts[channels::channels][: handle.nodes.ranks].clone()


class CudaBackend(Backend):
    name = "cuda"
    streams: StreamOrder

    def __init__(
        self, rendezvous: Rendezvous, settings: Settings, streams: StreamOrder | None, remote_bytes: int
    ) -> None:
        super().__init__(rendezvous.rank, settings, streams)
        self._device, self.max_sms = settings.device, settings.usable_sms
        # That is at least a line, which holds the state even if every call will be refused for its size.
        self._remote_offset = remote_offset = align(settings.nbytes, LINE_BYTES)
        self.runtime = runtime = DeviceRuntime(
            rendezvous,
            settings,
            self.streams,
            lambda same_node: remote_offset + (0 if all(same_node) else remote_bytes),
            NETWORK_SOURCE,
            self._open_endpoint,
        )
        self.nbytes = runtime.region.nbytes + runtime.region.library_bytes
        self.reason = runtime.region.description
        self.report_address = runtime.region.report.address
        self._used_bytes = remote_offset + (remote_bytes if self.nodes.count > 1 else 0)

    @property
    def may_have_work(self) -> bool:
        return not self.runtime.lifetime.is_freed

    def _open_endpoint(self, region: Region) -> kernels.Endpoint:
        self.nodes = Nodes.of(region.nodes)
        with torch.inference_mode(False):
            self._summary = torch.zeros(
                kernels.SUMMARY_TOTALS + MAX_EXPERTS, dtype=torch.int32, device="cpu", pin_memory=True
            )
        network = region.network if self.nodes.count > 1 else None
        shared_bytes = (
            call_driver(driver.cuDeviceGetAttribute, MOST_SHARED_BYTES, self._device.index)
            - STATIC_SHARED_BYTES
        )
        return kernels.Endpoint(
            region,
            self.settings.timeout_ns,
            self.nodes,
            self._remote_offset,
            self._device.index,
            CHANNELS_PER_SM,
            shared_bytes,
            network.load(NETWORK_SOURCE, NETWORK_KERNELS, shared_bytes) if network else [],
        )

    def layout(self, ids: torch.Tensor, experts: int, num_sms: int) -> tuple[torch.Tensor, torch.Tensor]:
        stream, ids = self._enter(), ids.contiguous()
        counts = ids.new_zeros(self.nodes.columns + experts, dtype=torch.int32)
        in_rank = ids.new_empty(len(ids), self.nodes.ranks, dtype=torch.bool)
        self.runtime.endpoint.layout(
            stream, num_sms, experts, _ids(ids), len(ids), ids.shape[1], counts.data_ptr(), in_rank.data_ptr()
        )
        return counts, in_rank

    def dispatch(
        self, wire: Wire, rings: Rings, sent: Payload, way: Routing | NormalHandle, zeroed: bool
    ) -> tuple[Payload, NormalHandle]:
        call = self._new_call(wire, rings)
        tokens = len(sent.values)
        sides = torch.empty(tokens, wire.side_bytes, dtype=torch.uint8, device=self._device)
        dense = Payload(_vector_rows(sent.values), *map(densified, sent[1:4]))
        call.set_inputs(strided(dense.values), strided(sides), address_of(dense.weights))
        call.set_choices(address_of(dense.scales), _ids(dense.ids))
        if isinstance(way, NormalHandle):
            handle = way
            self._use(call, handle)
            call.meet()
            grouped = None
        else:
            # `pack` writes while `meet` still reads these, so their memory must not be handed out again.
            handle, _in_use = self._new_handle(call, wire, rings, dense, way)
            grouped = handle.permutation

        rows = handle.num_recv_tokens
        # `pack` does not wait for the kernel before it, so that must not be one that fills these.
        ids, weights = (
            None
            if like is None
            else uninitialised(self._device, (rows, wire.topk), (wire.topk, 1), like.dtype)
            for like in (sent.ids, sent.weights)
        )
        call.pack(rows, _ids(ids), address_of(weights))
        value_rows = rows if grouped is None else grouped.num_rows
        room = torch.zeros if zeroed and handle.record.has_spare_rows and grouped is None else torch.empty
        values = room(
            value_rows, wire.value_bytes // wire.dtype.itemsize, dtype=wire.dtype, device=self._device
        )
        scales = None if sent.scales is None else sent.scales.new_empty(value_rows, sent.scales.shape[1])
        row_weights = None if grouped is None or weights is None else weights.new_empty(value_rows)
        if grouped is not None:
            grouped._permuter(rings.num_sms).clear_padding(
                RowArrays(values, scales, row_weights), clear_unused=True
            )
        call.dispatch(strided(values), address_of(scales), address_of(row_weights))
        call.spoil_if_failed(_spans(values, scales, ids, weights, row_weights))
        return Payload(values[:, : wire.hidden].contiguous(), scales, ids, weights, row_weights), handle

    def combine(
        self, wire: Wire, rings: Rings, sent: Payload, handle: NormalHandle, biases: tuple[torch.Tensor, ...]
    ) -> Payload:
        call = self._new_call(wire, rings)
        self._use(call, handle)
        values, side_words = _vector_rows(sent.values), wire.side_bytes // WORD_BYTES
        sides = None if sent.weights is None else _vector_rows(pad(sent.weights, (0, side_words - wire.topk)))
        call.set_inputs(strided(values), strided(sides), 0)
        side_sums = None if sides is None else sides.new_empty(handle.num_tokens, side_words)
        sums = self._sum(call, wire, handle, biases, side_sums)
        return Payload(sums, weights=None if side_sums is None else side_sums[:, : wire.topk].contiguous())

    def unpermute_combine(
        self, wire: Wire, rings: Rings, sent: Payload, handle: NormalHandle, biases: tuple[torch.Tensor, ...]
    ) -> Payload:
        assert handle.permutation is not None
        call = self._new_call(wire, rings)
        self._use(call, handle)
        self.streams.protect(handle.permutation.rows)
        values, weights = _vector_rows(sent.values), densified(sent.weights)
        call.set_inputs(strided(values), strided(None), address_of(weights))
        call.set_expert_rows(handle.permutation.rows.data_ptr(), handle.permutation.topk)
        return Payload(self._sum(call, wire, handle, biases, None))

    def count_in(self, counters: Counters) -> None:
        super().count_in(counters)
        self.runtime.lifetime.keep(counters)

    def memory(self, remote: bool) -> torch.Tensor:
        self.runtime.lifetime.note_use()
        whole = self.runtime.lifetime.tensor(self._used_bytes, keeps_alive=True)
        return whole[self._remote_offset :] if remote else whole[: self.settings.nbytes]

    def faults(self) -> list[Fault]:
        return self.runtime.faults()

    def wait(self) -> None:
        self.runtime.wait()

    def settle(self) -> None:
        self.runtime.settle()

    def restart(self) -> None:
        super().restart()
        self.runtime.restart(self._used_bytes)

    def close(self) -> None:
        self.runtime.lifetime.end()

    def _enter(self) -> int:
        self.runtime.lifetime.note_use()
        return self.streams.enter()

    def _new_call(self, wire: Wire, rings: Rings) -> kernels.Call:
        call = self.runtime.endpoint.call(self._enter(), wire, rings, self.first_dispatch)
        call.set_counters(*map(address_of, self.counters_of(wire)))
        return call

    def _use(self, call: kernels.Call, handle: NormalHandle) -> None:
        record: Record = handle.record
        self.streams.protect(record.words, record.forwarded_masks)
        call.set_handle(handle.num_tokens, *record.places, address_of(record.forwarded_masks))

    def _new_handle(
        self, call: kernels.Call, wire: Wire, rings: Rings, sent: Payload, way: Routing
    ) -> tuple[NormalHandle, object]:
        """Route the tokens and swap counts with the peers. Also returns the tensors made for that."""
        nodes, tokens, grouping = self.nodes, len(sent.values), way.grouping
        experts, cells = len(self.expert_range(wire.experts, self.rank)), nodes.columns * rings.channels
        sizes = (
            EPOCH_WORDS,
            tokens * nodes.mask_words,
            cells,
            cells + 1,
            tokens,
            nodes.ranks * experts if grouping else 0,
        )
        *starts, end = accumulate(sizes, initial=0)
        words = self._new_words(end)
        epoch, masks, counts_sent, row_starts, has_bad_id, expert_starts = (
            words.data_ptr() + WORD_BYTES * start for start in starts
        )
        record = Record(words, (epoch, masks, counts_sent, row_starts, has_bad_id), way.worst_rows > 0)
        handle = self.new_handle(way, way.worst_rows, rings, record)
        self._use(call, handle)
        in_rank, per_expert = way.in_rank.contiguous(), way.tokens_per_expert.contiguous()
        scan = None
        if grouping is not None:
            assert sent.ids is not None
            every_row = Permutation.worst_rows(tokens, wire.topk, wire.experts)
            scan = Permutation(sent.ids, wire.experts, num_rows=every_row, num_sms=rings.num_sms)
            per_expert = scan.counts
            # Zeroed, so that a timeout leaves no offset that would lead a kernel astray.
            counts, offsets = words.new_zeros(2 * experts + 1).split([experts, experts + 1])
            call.set_grouping(
                scan.rows.data_ptr(),
                scan.offsets.data_ptr(),
                counts.data_ptr(),
                offsets.data_ptr(),
                expert_starts,
                grouping.alignment,
            )

        forwarded = way.worst_rows * nodes.node_ranks if nodes.count > 1 else 0
        expert_rows = (grouping and grouping.num_rows) or 0
        summary = 0 if way.worst_rows else self._summary.data_ptr()
        call.set_routing(
            in_rank.data_ptr(), per_expert.data_ptr(), summary, way.worst_rows, forwarded, expert_rows
        )
        call.route()
        call.meet()
        if summary:
            totals, handle.expert_counts = self._await_summary(experts)
            handle.num_recv_tokens, forwarded, expert_rows = totals
        if nodes.count > 1:
            record.forwarded_masks = self._new_words(forwarded * nodes.mask_words)
            self._use(call, handle)
        if grouping is not None:
            rows = words.new_full((handle.num_recv_tokens, wire.topk), -1)
            handle.permutation = Permutation._filled(rows, counts, offsets, grouping.alignment, expert_rows)
            call.set_expert_rows(rows.data_ptr(), wire.topk)
        return handle, (in_rank, per_expert, scan)

    def _await_summary(self, experts: int) -> tuple[list[int], list[int]]:
        wait_for_streams(self.streams.last_stream)
        if any(fault.cause != Cause.BAD_ID for fault in self.faults()):
            raise error_for(self.faults(), self.rank, self.settings.timeout_s)
        summary = self._summary[: kernels.SUMMARY_TOTALS + experts].tolist()
        return summary[: kernels.SUMMARY_TOTALS], summary[kernels.SUMMARY_TOTALS :]

    def _new_words(self, count: int) -> torch.Tensor:
        return torch.empty(count, dtype=torch.int32, device=self._device)

    def _sum(
        self,
        call: kernels.Call,
        wire: Wire,
        handle: NormalHandle,
        biases: tuple[torch.Tensor, ...],
        side_sums: torch.Tensor | None,
    ) -> torch.Tensor:
        sums = torch.empty(handle.num_tokens, wire.hidden, dtype=wire.dtype, device=self._device)
        addends = [_vector_rows(bias) for bias in biases]
        call.meet()
        call.combine(strided(sums), strided(side_sums), [*map(strided, addends)], wire.dtype is torch.float16)
        call.spoil_if_failed(_spans(sums, side_sums))
        return sums


def _vector_rows(rows: torch.Tensor) -> torch.Tensor:
    """`rows`, copied only if they are not dense runs of whole, aligned vectors."""
    row_bytes = rows.shape[1] * rows.itemsize
    if has_vector_rows(rows) and row_bytes % VECTOR_BYTES == 0:
        return rows
    copy = rows.new_empty(len(rows), align(row_bytes, VECTOR_BYTES) // rows.itemsize)
    copy[:, : rows.shape[1]] = rows
    return copy


def _spans(*results: torch.Tensor | None) -> list[tuple[int, int]]:
    return [(result.data_ptr(), result.nbytes) for result in results if result is not None]


def _ids(ids: torch.Tensor | None) -> tuple[int, bool]:
    return address_of(ids), ids is not None and ids.dtype is torch.int64
