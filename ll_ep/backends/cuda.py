"""The CUDA kernels. No dispatch or combine waits for the GPU."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace

import torch

from .. import _kernels
from ..addresses import address_of, densified, is_dense
from ..checks import has_vector_rows
from ..errors import Cause, Fault
from ..layout import KINDS, VECTOR_BYTES, BufferLayout, HandleLayout, ScalesLayout, Stages, WireLayout, align
from ..plan import Allocate, Plan
from ..rendezvous import Rendezvous
from ..shape import Format
from ..signals import DEFAULT_SMS, MAX_COUNT, Signals
from ..streams import StreamOrder
from .base import Backend, Receive, Settings, Tokens
from .memory import open_memory

logger = logging.getLogger("ll_ep")


NETWORK_SOURCE = "internode_ll/network.nvshmem.cu"
NETWORK_KERNELS = ["ll_ep_network_gate", "ll_ep_ship_dispatch", "ll_ep_ship_combine"]

# What Inductor's code allocates with. It skips torch's dispatcher, which is most of an allocation's time.
_empty_on_current_device: Allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


@dataclass(slots=True)
class CudaRouting:
    plan: Plan
    layout: HandleLayout
    memory: torch.Tensor
    stream: int
    tokens: int

    def sources(self) -> torch.Tensor:
        return self._view(self.layout.sources_offset, torch.int32, self.plan.shape.expert_rows)

    def ranges(self) -> torch.Tensor:
        return self._view(self.layout.ranges_offset, torch.int64, self.plan.shape.ranks)

    def _view(self, offset: int, dtype: torch.dtype, columns: int) -> torch.Tensor:
        rows = self.plan.local_experts
        return self.memory[offset : offset + rows * columns * dtype.itemsize].view(dtype).view(rows, columns)


class CudaBackend(Backend):
    name = "cuda"
    streams: StreamOrder

    def __init__(self, rendezvous: Rendezvous, settings: Settings) -> None:
        super().__init__(rendezvous.rank, settings)
        self._device, self._index = settings.device, settings.device.index
        self._plans: dict[Plan, tuple[_kernels.Plan, HandleLayout]] = {}
        self._faults: list[Fault] = []
        self._logged: set[Fault] = set()
        plain = replace(BufferLayout.within(settings.nbytes, rendezvous.ranks), shrink=settings.shrink)
        self._memory = memory = open_memory(
            rendezvous,
            settings,
            lambda near: replace(plain, networked=not all(near)).nbytes,
            _kernels.REPORT_BYTES,
            NETWORK_SOURCE,
        )
        self.far_peers = memory.far_peers
        self._layout = replace(plain, networked=bool(self.far_peers))
        self.nbytes = memory.nbytes
        self._bytes = memory.tensor(self._layout.nbytes)
        try:
            self._endpoint = rendezvous.together(self._open_endpoint)
        except BaseException:
            memory.close()
            raise

    @property
    def reason(self) -> str:
        if not self.far_peers:
            return "every rank can map the memory of every other"
        return f"peer memory within each of {len(set(self._memory.nodes))} nodes, and NVSHMEM between them"

    def _open_endpoint(self) -> _kernels.Endpoint:
        memory, layout = self._memory, self._layout
        endpoint = _kernels.Endpoint(
            layout,
            self.rank,
            memory.local,
            memory.host,
            self._index,
            self.settings.usable_sms,
            self.settings.timeout_ns,
        )
        if memory.network is not None and self.far_peers:
            kernels = memory.network.load(NETWORK_SOURCE, NETWORK_KERNELS)
            endpoint.connect(layout, Stages.of(layout, len(self.far_peers)), *kernels)
        return endpoint

    def empty(self, size: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if torch._C._cuda_getDevice() != self._index:
            return super().empty(size, strides, dtype)
        return _empty_on_current_device(size, strides, dtype)

    def dispatch(
        self,
        plan: Plan,
        x: torch.Tensor,
        ids: torch.Tensor,
        global_scale: torch.Tensor | None,
        values: torch.Tensor,
        scales: torch.Tensor | None,
        counts: torch.Tensor,
        cumulative_counts: torch.Tensor | None,
        waited_ns: torch.Tensor | None,
    ) -> tuple[CudaRouting, Receive]:
        kernels, layout = self._plans.get(plan) or self._prepare(plan)
        stream = self.streams.enter()
        x, (token_stride, _) = _vector_rows(x)
        ids, tokens = ids.contiguous(), x.shape[0]
        memory = self.empty((layout.nbytes,), (1,), torch.uint8)
        handle = memory.data_ptr()
        kernels.dispatch_send(
            stream,
            handle,
            tokens,
            x.data_ptr(),
            token_stride,
            ids.data_ptr(),
            ids.dtype is torch.int64,
            address_of(global_scale),
        )

        def receive() -> None:
            hook_stream = self.streams.enter()
            if hook_stream != stream:
                self.streams.protect(memory, values, scales, counts)
            kernels.dispatch_recv(
                hook_stream,
                handle,
                tokens,
                values.data_ptr(),
                address_of(scales),
                counts.data_ptr(),
                *_counters(cumulative_counts),
                *_counters(waited_ns),
            )

        return CudaRouting(plan, layout, memory, stream, tokens), receive

    def dispatch_tokens(
        self,
        plan: Plan,
        sent: Tokens,
        received: Tokens,
        cumulative_counts: torch.Tensor | None,
        waited_ns: torch.Tensor | None,
    ) -> tuple[CudaRouting, Receive]:
        kernels, layout = self._plans.get(plan) or self._prepare(plan)
        stream, tokens = self.streams.enter(), sent.values.shape[0]
        memory = self.empty((layout.nbytes,), (1,), torch.uint8)
        values, scales = densified(sent.values, VECTOR_BYTES), densified(sent.scales, VECTOR_BYTES)
        dense = Tokens(values, scales, sent.ids.contiguous(), sent.weights.contiguous())
        kernels.token_send(
            stream,
            memory.data_ptr(),
            tokens,
            *_token_arguments(dense),
            received.ids.data_ptr(),
            received.weights.data_ptr(),
        )

        def receive() -> None:
            hook_stream = self.streams.enter()
            if hook_stream != stream:
                self.streams.protect(memory, *received)
            kernels.token_recv(
                hook_stream,
                memory.data_ptr(),
                tokens,
                *_token_arguments(received),
                *_counters(cumulative_counts),
                *_counters(waited_ns),
            )

        return CudaRouting(plan, layout, memory, stream, tokens), receive

    def combine(
        self,
        plan: Plan,
        routing: CudaRouting,
        x: torch.Tensor,
        choices: tuple[torch.Tensor, torch.Tensor] | None,
        out: torch.Tensor,
        waited_ns: torch.Tensor | None,
        signals: Signals | None = None,
        sms: int | None = None,
    ) -> Receive:
        kernels, layout = self._plans.get(plan) or self._prepare(plan)
        stream = self.streams.enter() if signals is None else self.streams.enter_beside()
        if stream != routing.stream:
            self.streams.protect(routing.memory)
        x, (expert_stride, row_stride, _) = _vector_rows(x)
        epoch = self.empty((1,), (1,), torch.int64)
        handle = routing.memory.data_ptr()
        far_rows = None
        if self.far_peers and plan.shape.format in (Format.COMBINE_FP8, Format.COMBINE_LOGFMT):
            far_rows = x.new_empty(layout.max_routes, align(plan.shape.combine_row_bytes), dtype=torch.uint8)
        kernels.combine_send(
            stream,
            handle,
            routing.tokens,
            epoch.data_ptr(),
            x.data_ptr(),
            expert_stride,
            row_stride,
            address_of(far_rows),
            sms or (MAX_COUNT if signals is None else DEFAULT_SMS),
            *((0, 0, 1, 0) if signals is None else (signals.counters.data_ptr(), *signals[1:])),
        )

        def receive() -> None:
            hook_stream = self.streams.enter()
            if hook_stream != stream:
                self.streams.protect(routing.memory, epoch, out, *(choices or ()))
            ids, weights = (choices[0].contiguous(), choices[1].contiguous()) if choices else (None, None)
            in_place = is_dense(out, VECTOR_BYTES)
            sums = out if in_place else out.new_empty(out.shape)
            kernels.combine_recv(
                hook_stream,
                handle,
                routing.tokens,
                epoch.data_ptr(),
                address_of(ids),
                ids is not None and ids.dtype is torch.int64,
                address_of(weights),
                sums.data_ptr(),
                *_counters(waited_ns),
            )
            if not in_place:
                with torch.inference_mode():
                    out.copy_(sums)

        return receive

    def faults(self) -> list[Fault]:
        if found := self._endpoint.new_faults():
            faults = [Fault(*fields) for fields in found]
            masked = {fault for fault in faults if self.settings.shrink and fault.cause == Cause.SILENCE}
            for fault in masked - self._logged:
                logger.warning(
                    "rank %d masked rank %d, which was silent in %s", self.rank, fault.peer, fault.place
                )
            self._logged |= masked
            self._faults = [fault for fault in faults if fault not in masked]
        return self._faults

    def set_masks(self, peers: range, masked: bool) -> None:
        self.streams.enter()
        self._masks()[peers.start : peers.stop].fill_(masked)

    def read_masks(self, out: torch.Tensor) -> None:
        # In the current stream's order alone: an engine may ask from a side stream while its own is stuck.
        with torch.inference_mode():
            out.copy_(self._masks()[:, 0])

    def memory(self) -> torch.Tensor:
        return self._bytes

    def network_bytes(self) -> list[int]:
        """What this rank has put to each rank through NVSHMEM. It waits for the current stream."""
        if not self.far_peers:
            return [0] * self._layout.ranks
        start, end = self._layout.far_mailboxes_offset, self._layout.inboxes_offset
        return self._mailbox_words(start, end, _kernels.BYTES_SENT_OFFSET, torch.int64).sum(1).tolist()

    def settle(self) -> None:
        self.wait()
        if self._memory.network is not None:
            self._memory.network.drain()

    def restart(self) -> None:
        self._memory.zero(self._layout.inboxes_offset)
        self._faults, self._logged = [], set()

    def wait(self) -> None:
        # The whole device, since a graph may have been replayed on any stream.
        torch.cuda.synchronize(self._device)

    def close(self) -> None:
        self._memory.close()

    def _masks(self) -> torch.Tensor:
        start, end = self._layout.mailboxes_offset, self._layout.far_mailboxes_offset
        return self._mailbox_words(start, end, _kernels.MASK_OFFSET, torch.int32)

    def _mailbox_words(self, start: int, end: int, offset: int, dtype: torch.dtype) -> torch.Tensor:
        """One field of an array of mailboxes, as [ranks, kinds]."""
        return (
            self._bytes[start:end]
            .view(dtype)
            .view(self._layout.ranks, KINDS, -1)[:, :, offset // dtype.itemsize]
        )

    def _prepare(self, plan: Plan) -> tuple[_kernels.Plan, HandleLayout]:
        layout = HandleLayout.of(plan.shape, self.rank, len(self.far_peers))
        self._plans[plan] = (
            _kernels.Plan(
                self._endpoint, plan.shape, WireLayout.of(plan.shape), layout, ScalesLayout.of(plan.shape)
            ),
            layout,
        )
        return self._plans[plan]


def _vector_rows(rows: torch.Tensor) -> tuple[torch.Tensor, tuple[int, ...]]:
    """`rows` and its strides, copied only if its rows are not dense runs of aligned vectors."""
    if not has_vector_rows(rows):
        rows = rows.clone(memory_format=torch.contiguous_format)
    return rows, rows.stride()


def _token_arguments(tokens: Tokens) -> tuple[int, int, int, bool, int]:
    values, scales, ids, weights = tokens
    return values.data_ptr(), address_of(scales), ids.data_ptr(), ids.dtype is torch.int64, weights.data_ptr()


def _counters(tensor: torch.Tensor | None) -> tuple[int, int]:
    return (0, 0) if tensor is None else (tensor.data_ptr(), tensor.stride()[0])
