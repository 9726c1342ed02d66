"""The CUDA kernels. No dispatch or combine waits for the GPU."""

from __future__ import annotations

import math
import threading
import time
import weakref
from collections.abc import Sequence

import torch

from ..comm.backend import Counters
from ..comm.reading import copy_to_host
from ..comm.region import Region
from ..comm.rendezvous import Rendezvous
from ..comm.runtime import DeviceRuntime
from ..comm.settings import Settings
from ..comm.streams import StreamOrder
from ..common.addresses import VECTOR_BYTES, MaybeTensor, address_of, densified, is_dense, vector_rows
from ..common.errors import Cause, Fault, log_mask
from ..common.torch_internals import uninitialised, write_count
from ..native import _kernels
from .base import Backend, Compact, Tokens
from .cuda_calls import Copy, CudaCall, HandleViews, counter_place
from .layout import KINDS, BufferLayout, ScalesLayout, Stages, WireLayout
from .plan import Plan, TensorLayout
from .signals import DEFAULT_SMS, MAX_COUNT, Signals

NETWORK_SOURCE = "internode_ll/network.nvshmem.cu"
NETWORK_KERNELS = [
    "ll_ep_network_wait_kernel",
    "ll_ep_put_dispatch",
    "ll_ep_put_bundles",
    "ll_ep_put_combine",
]
MASK_POLL_S = 0.2
ANY_SLOT = -1


class CudaBackend(Backend):
    name = "cuda"
    streams: StreamOrder

    def __init__(self, rendezvous: Rendezvous, settings: Settings, streams: StreamOrder | None) -> None:
        super().__init__(rendezvous.rank, settings, streams)
        self._plans: dict[Plan, tuple[_kernels.Plan, HandleViews]] = {}
        self._logged: set[Fault] = set()
        self._once_masked: set[int] = set()
        self._resets = self._capture = 0
        self._view: torch.Tensor | None = None
        self._rows_in_place: dict[tuple[Plan, int], tuple[torch.Tensor, torch.Tensor | None]] = {}
        self._captured_routings: weakref.WeakSet[_kernels.Routing] = weakref.WeakSet()
        self._layout = BufferLayout.within(settings.nbytes, rendezvous.ranks)
        self.runtime = runtime = DeviceRuntime(
            rendezvous,
            settings,
            self.streams,
            lambda same_node: self._layout.for_kernels(settings.shrink, not all(same_node)).nbytes,
            NETWORK_SOURCE,
            self._open_endpoint,
        )
        self.nbytes = runtime.region.nbytes + runtime.region.library_bytes
        self.reason = runtime.region.description
        self.report_address = runtime.region.report.address
        self._control_words = runtime.lifetime.tensor(self._layout.cells_offset, keeps_alive=False)
        # A masked peer may write at any later time, and a remote one's rows arrive packed.
        self.can_hold_rows = not settings.shrink and not self._layout.networked
        if settings.shrink:
            threading.Thread(target=self._log_masks, name="ll_ep_masks", daemon=True).start()

    def _open_endpoint(self, region: Region) -> _kernels.Endpoint:
        settings = self.settings
        self._layout = layout = self._layout.for_kernels(settings.shrink, bool(region.remote_peers))
        endpoint = _kernels.Endpoint(
            region, settings.timeout_ns, layout, settings.device.index, settings.usable_sms
        )
        if region.network is not None and region.remote_peers:
            kernels = region.network.load(NETWORK_SOURCE, NETWORK_KERNELS, _kernels.MOST_PUT_SHARED_BYTES)
            stages = Stages.of(layout, region.nodes, region.rank)
            endpoint.connect(layout, stages, kernels, settings.sums_within_nodes)
        return endpoint

    def kernels_for(self, plan: Plan) -> tuple[_kernels.Plan, HandleViews]:
        if (known := self._plans.get(plan)) is None:
            shape = plan.shape
            kernels = _kernels.Plan(
                self.runtime.endpoint, shape, WireLayout.of(shape), ScalesLayout.of(shape)
            )
            self._plans[plan] = known = kernels, HandleViews(plan, kernels.handles)
        return known

    def empty(self, size: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return uninitialised(self.settings.device, size, strides, dtype)

    @property
    def restarts(self) -> int:
        # torch counts the writes to a tensor and its views, and so a program's zeroing of the buffer.
        return self._resets if self._view is None else self._resets + write_count(self._view)

    def note_use(self) -> int:
        self._capture = self.runtime.lifetime.note_use()
        return self._capture

    def count_in(self, counters: Counters) -> None:
        super().count_in(counters)
        self.runtime.lifetime.keep(counters)

    def rows_in_place(self, plan: Plan, slot: int) -> tuple[torch.Tensor, torch.Tensor | None]:
        if (rows := self._rows_in_place.get((plan, slot))) is None:
            offsets = self.kernels_for(plan)[0].rows_in_place(slot)
            rows = (
                self._placed(offsets[0], plan.values),
                plan.scales and self._placed(offsets[1], plan.scales),
            )
            self._rows_in_place[plan, slot] = rows
        # Each call's are objects of their own, which a caller may reshape in place.
        return rows[0].detach(), None if rows[1] is None else rows[1].detach()

    @torch.inference_mode(False)
    def _placed(self, offset: int, layout: TensorLayout) -> torch.Tensor:
        nbytes = math.prod(layout.size) * layout.dtype.itemsize
        return (
            self.runtime.lifetime.tensor(nbytes, offset, keeps_alive=True)
            .view(layout.dtype)
            .view(layout.size)
        )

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
    ) -> tuple[_kernels.Routing, CudaCall]:
        kernels, routing = self._start_dispatch(plan, x.shape[0], deferred)
        x, ids = vector_rows(self._out_of_slots(x)), ids.contiguous()
        weights = None if weights is None else weights.float().contiguous()
        sent = kernels.dispatch(
            routing.stream,
            routing.memory.data_ptr(),
            routing.tokens,
            routing.has_flags,
            x.data_ptr(),
            x.stride(0),
            ids.data_ptr(),
            ids.dtype is torch.int64,
            address_of(weights),
            address_of(global_scale),
            values.data_ptr(),
            address_of(scales),
            counts.data_ptr(),
            deferred,
            *counter_place(cumulative_counts),
            *counter_place(waited_ns),
        )
        tensors = routing.memory, values, scales, counts, cumulative_counts, waited_ns
        return routing, CudaCall(sent, self.streams, routing.stream, tensors)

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
    ) -> tuple[_kernels.Routing, CudaCall]:
        kernels, routing = self._start_dispatch(plan, sent.values.shape[0], deferred)
        dense = self._dense_tokens(sent)
        call = kernels.dispatch_tokens(
            routing.stream,
            routing.memory.data_ptr(),
            routing.tokens,
            routing.has_flags,
            ANY_SLOT if slot is None else slot,
            sent.ids.dtype is torch.int64,
            sent.values.shape[1] * sent.values.itemsize,
            address_of(global_scale),
            *_addresses(dense),
            *_addresses(received),
            deferred,
            *counter_place(cumulative_counts),
            *counter_place(waited_ns),
        )
        tensors = routing.memory, *received, cumulative_counts, waited_ns
        return routing, CudaCall(call, self.streams, routing.stream, tensors)

    def dispatch_compact(
        self,
        plan: Plan,
        sent: Tokens,
        received: Compact,
        cumulative_counts: torch.Tensor | None,
        waited_ns: torch.Tensor | None,
        deferred: bool,
    ) -> tuple[_kernels.Routing, CudaCall]:
        kernels, routing = self._start_dispatch(plan, sent.values.shape[0], deferred)
        dense = self._dense_tokens(sent)
        call = kernels.dispatch_compact(
            routing.stream,
            routing.memory.data_ptr(),
            routing.tokens,
            routing.has_flags,
            sent.ids.dtype is torch.int64,
            *_addresses(dense),
            list(map(address_of, received)),
            deferred,
            *counter_place(cumulative_counts),
            *counter_place(waited_ns),
        )
        tensors = routing.memory, *received, cumulative_counts, waited_ns
        return routing, CudaCall(call, self.streams, routing.stream, tensors)

    def combine(
        self,
        plan: Plan,
        routing: _kernels.Routing,
        x: torch.Tensor,
        choices: tuple[torch.Tensor, torch.Tensor] | None,
        out: torch.Tensor,
        waited_ns: torch.Tensor | None,
        deferred: bool,
        spoils_out: bool,
        signals: Signals | None = None,
        sms: int | None = None,
        biases: Sequence[torch.Tensor] = (),
    ) -> CudaCall:
        kernels, _ = self.kernels_for(plan)
        stream = self.streams.enter() if signals is None else self.streams.enter_beside()
        if stream != routing.stream:
            self.streams.protect(routing.memory)
        x = vector_rows(self._out_of_slots(x))
        epoch = self.empty((1,), (1,), torch.int64) if routing.has_combined else None
        routing.has_combined = True
        ids = weights = None
        copies: list[Copy] = []  # As in DeepEP, it is the receive that reads the ids and weights.
        if choices:
            ids = self._dense(choices[0], choices[0].dtype, copies)
            weights = self._dense(choices[1], torch.float32, copies)
        sums = out if is_dense(out, VECTOR_BYTES) else out.new_empty(out.shape)
        sent = kernels.combine(
            stream,
            routing.memory.data_ptr(),
            routing.tokens,
            routing.has_flags,
            address_of(epoch) or routing.memory.data_ptr() + _kernels.HANDLE_HEAD_BYTES,
            x.data_ptr(),
            plan.shape.expert_rows * x.stride(1) if plan.shape.is_token_major else x.stride(0),
            x.stride(1),
            address_of(ids),
            ids is not None and ids.dtype is torch.int64,
            address_of(weights),
            sums.data_ptr(),
            deferred,
            deferred or bool(copies or biases),
            spoils_out,
            *counter_place(waited_ns),
            sms or (MAX_COUNT if signals is None else DEFAULT_SMS),
            *((0, 0, 1, 0) if signals is None else (signals.counters.data_ptr(), *signals[1:])),
        )
        if biases := [self._dense(each, each.dtype, copies, VECTOR_BYTES) for each in biases]:
            sent.add_biases(biases[0].data_ptr(), biases[1].data_ptr() if len(biases) > 1 else 0)
        tensors = (
            routing.memory,
            epoch,
            ids,
            weights,
            sums,
            out,
            waited_ns,
            *biases,
            *(given for _, given in copies),
        )
        return CudaCall(sent, self.streams, stream, tensors, copies, () if sums is out else [(out, sums)])

    def faults(self) -> list[Fault]:
        if not (faults := self.runtime.faults()) or not self.settings.shrink:
            return faults
        with self.runtime.lock:
            for fault in self.runtime.faults():
                if fault.cause == Cause.SILENCE and fault not in self._logged:
                    self._logged.add(fault)
                    self._once_masked.add(fault.peer)
                    log_mask(self.rank, fault.peer, f"was silent in {fault.place}")
        return [fault for fault in faults if fault.cause != Cause.SILENCE]

    def masked_ranks(self) -> list[int]:
        with self.runtime.lock:
            if self.runtime.lifetime.has_ended:
                return []
            (words,) = copy_to_host([self._control_words])
        return self._masks(words)[:, 0].nonzero()[:, 0].tolist()

    def set_masks(self, peers: range, masked: bool) -> None:
        self.faults()
        with self.runtime.lock:
            if masked:
                self._once_masked.update(peers)
            elif self._once_masked.intersection(peers):
                # The combine of a dispatch that left a peer out would now sum old rows for it.
                self._once_masked.difference_update(peers)
                self._resets += 1
                self.has_changed = True
        self.note_use()
        self.streams.enter()
        self._masks(self._control_words)[peers.start : peers.stop].fill_(masked)

    def read_masks(self, out: torch.Tensor) -> None:
        # In the current stream's order alone: an engine may ask from a side stream while its own is stuck.
        self.runtime.lifetime.note_use()
        with torch.inference_mode():
            torch.clamp(self._masks(self._control_words)[:, 0], max=1, out=out)

    def memory(self) -> torch.Tensor:
        self.note_use()
        if self._view is None:
            self._view = self.runtime.lifetime.tensor(self._layout.nbytes, keeps_alive=True)
            self.has_changed = True
        return self._view

    def unwatched_memory(self) -> torch.Tensor | None:
        """The buffer, unless each call must look whether the program has written to it."""
        return (
            self.runtime.lifetime.tensor(self._layout.nbytes, keeps_alive=False)
            if self._view is None
            else None
        )

    def network_bytes(self) -> list[int]:
        """What this rank has put to each rank through NVSHMEM. It waits for the current stream."""
        place = self.runtime.endpoint.bytes_sent
        return self._mailbox_field(self._control_words, torch.int64, *place).sum(1).tolist()

    def wait(self) -> None:
        self.runtime.wait()

    def settle(self) -> None:
        self.runtime.settle()

    def restart(self) -> None:
        # A graph's handle stays valid, but until the next replay its dispatch must not pass for a new one.
        with torch.inference_mode():
            for routing in list(self._captured_routings):
                routing.memory[: _kernels.HANDLE_HEAD_BYTES].fill_(0xFF)
        self.wait()
        with self.runtime.lock:
            self.runtime.restart(self._layout.inboxes_offset)
            self._logged, self._once_masked = set(), set()
        self._resets += 1
        self.has_changed = True

    def close(self) -> None:
        with self.runtime.lock:
            self._view, self._rows_in_place = None, {}
            self.runtime.lifetime.end()

    def _log_masks(self) -> None:
        """A program that only replays graphs makes no call that would."""
        while not self.runtime.lifetime.has_ended:
            self.faults()
            time.sleep(MASK_POLL_S)

    def _start_dispatch(
        self, plan: Plan, tokens: int, deferred: bool
    ) -> tuple[_kernels.Plan, _kernels.Routing]:
        kernels, views = self.kernels_for(plan)
        memory = self.empty((views.layout.nbytes,), (1,), torch.uint8)
        routing = _kernels.new_routing(
            views, memory, self.streams.enter(), tokens, kernels.has_flags(tokens, deferred)
        )
        if self._capture:
            self._captured_routings.add(routing)
        return kernels, routing

    def _out_of_slots(self, rows: MaybeTensor) -> MaybeTensor:
        """A copy of rows that lie in a slot, which a send may free while it still reads them."""
        if rows is None or not self._rows_in_place:
            return rows
        return (
            rows.clone() if 0 <= rows.data_ptr() - self.runtime.region.local < self._layout.nbytes else rows
        )

    def _dense_tokens(self, sent: Tokens) -> Tokens:
        values, scales = (
            densified(self._out_of_slots(sent.values), VECTOR_BYTES),
            densified(self._out_of_slots(sent.scales), VECTOR_BYTES),
        )
        return Tokens(values, scales, sent.ids.contiguous(), sent.weights.float().contiguous())

    def _dense(
        self, given: torch.Tensor, dtype: torch.dtype, copies: list[Copy], alignment: int = 1
    ) -> torch.Tensor:
        if given.dtype is dtype and is_dense(given, alignment):
            return given
        copies.append((dense := self.empty(tuple(given.shape), (given.shape[1], 1), dtype), given))
        return dense

    def _masks(self, control_words: torch.Tensor) -> torch.Tensor:
        return self._mailbox_field(control_words, torch.int32, *self.runtime.endpoint.masks)

    def _mailbox_field(self, words: torch.Tensor, dtype: torch.dtype, first: int, step: int) -> torch.Tensor:
        """As [ranks, kinds]."""
        return (
            words[first:].view(dtype)[:: step // dtype.itemsize][: self._layout.ranks * KINDS].view(-1, KINDS)
        )


def _addresses(tokens: Tokens) -> tuple[int, int, int, int]:
    values, scales, ids, weights = tokens
    return values.data_ptr(), address_of(scales), ids.data_ptr(), weights.data_ptr()
