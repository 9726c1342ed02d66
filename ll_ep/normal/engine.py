"""What normal mode's calls share: their memory, their rings, their stream and their gradients."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch.nn.functional import pad

from ..comm.backend import choose_backend
from ..comm.context import Context
from ..comm.streams import EventOverlap, is_capturing_on
from ..common.shape import HIDDEN_MULTIPLE
from ..permutation.gradients import unpermute_gradients
from .arguments import check_handle, wire_of
from .base import Backend, NormalHandle, Payload, Routing
from .config import Config, rings_of
from .distributed import DistributedBackend
from .faults import BUFFER_NUMBER_BITS, DISPATCHES_PER_BUFFER, error_for
from .gradients import Tensors, attach, is_recorded
from .layout import Rings
from .wire import Call, Wire

Result = TypeVar("Result")

_rings_of = lru_cache(maxsize=256)(rings_of)


class Timing(NamedTuple):
    previous_event: EventOverlap | None = None
    async_finish: bool = False

    def checked(self) -> Timing:
        if not isinstance(self.previous_event, EventOverlap | None):
            raise ValueError(
                f"previous_event is a {type(self.previous_event).__name__}: pass Buffer.capture()"
            )
        return self


class NormalEngine:
    """Servers pass a large num_nvl_bytes to buffers that never use it, so the memory waits for a call."""

    def __init__(self, context: Context, num_nvl_bytes: int, num_rdma_bytes: int) -> None:
        self.context = context
        self.rank, self.ranks, self.device = context.rank, context.ranks, context.device
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.backend: Backend | None = None

    def start_call(self, mid_trip: bool = False) -> Backend:
        """The backend, unless either mode has reported a fault. This does not wait."""
        self.context.raise_pending_fault(mid_trip)
        return self.backend or self.open()

    def open(self) -> Backend:
        """Set up the backend, together with every other rank."""
        context = self.context
        context.check_not_destroyed()
        if is_capturing_on(self.device):
            raise RuntimeError(
                "normal mode's first call allocates, which a CUDA graph cannot hold: make one beforehand"
            )
        rendezvous = context.rendezvous.attempt("normal")
        ours = (self.num_nvl_bytes, self.num_rdma_bytes, secrets.randbits(BUFFER_NUMBER_BITS))
        same_node_sizes, remote_sizes, numbers = zip(*rendezvous.gather(ours), strict=True)
        self.num_nvl_bytes, self.num_rdma_bytes = same_node, remote = max(same_node_sizes), max(remote_sizes)
        # A buffer of no bytes still computes layouts.
        # allow_nvlink_for_low_latency_mode is not about this mode.
        settings = replace(
            context.settings, nbytes=max(same_node, 1), links=replace(context.settings.links, nvlink=True)
        )

        def open_cuda() -> Backend:
            # Imported late, so that a machine with no GPU needs neither the kernels nor cuda-python.
            from .cuda import CudaBackend

            return CudaBackend(rendezvous, settings, context.streams, remote)

        open_torch = partial(DistributedBackend, rendezvous, settings, context.streams)
        backend = choose_backend(rendezvous, settings, " for normal mode", open_cuda, open_torch)
        backend.group, backend.first_dispatch = context.group, numbers[0] * DISPATCHES_PER_BUFFER
        context.add(backend, error_for)
        self.backend = backend
        return backend

    def undo_open(self) -> None:
        """An interrupt can end `open` on one rank just as the others finish it."""
        if (backend := self.backend) is not None:
            backend.restart()
            backend.close()
            self.context.remove(backend)
            self.backend = None

    def sms(self, backend: Backend, wanted: int) -> int:
        return min(wanted, backend.max_sms or wanted)

    def _rings(self, backend: Backend, wire: Wire, config: Config, num_sms: int = 0) -> Rings:
        """The rings of a call, if they fit. A handle's calls have its dispatch's `num_sms`."""
        nodes = backend.nodes
        rings = _rings_of(config, nodes, wire.slot_bytes, num_sms or self.sms(backend, config.num_sms))
        for link, has, needs in (
            ("nvl", self.num_nvl_bytes, rings.same_node_bytes),
            ("rdma", self.num_rdma_bytes, rings.remote_bytes),
        ):
            if has < needs:
                raise ValueError(
                    f"num_{link}_bytes is {has}, but this call needs {needs} on {rings.num_sms} SMs: pass "
                    f"config.get_{link}_buffer_size_hint({wire.value_bytes}, {nodes.ranks}, "
                    f"ranks_per_node={nodes.node_ranks}), or use a smaller config"
                )
        return rings

    def run(
        self,
        backend: Backend,
        timing: Timing,
        inputs: Iterable[torch.Tensor | None],
        work: Callable[[], tuple[Result, Iterable[torch.Tensor | None]]],
    ) -> tuple[Result, EventOverlap]:
        """`work` returns its result, and the tensors in it that the caller's stream will use."""
        previous_event, async_finish = timing.checked()
        after = previous_event or EventOverlap()
        with torch.no_grad():
            if backend.streams is None or (after.event is None and not async_finish):
                return work()[0], EventOverlap()
            result, event = backend.streams.run_after(after, work, inputs)
        if async_finish:
            return result, event
        event.current_stream_wait()
        return result, EventOverlap()

    def dispatch(
        self,
        wire: Wire,
        sent: Payload,
        way: Callable[[], Routing] | NormalHandle,
        config: Config,
        timing: Timing,
        more_inputs: Tensors = (),
        zeroed: bool = False,
    ) -> tuple[Payload, NormalHandle, EventOverlap]:
        backend = self.start_call(mid_trip=True)
        num_sms = check_handle(way, backend).num_sms if isinstance(way, NormalHandle) else 0
        rings = self._rings(backend, wire, config, num_sms)
        # Quantised values have no gradient.
        inputs = (sent.values if sent.scales is None else None, sent.weights)
        recorded = is_recorded(*inputs)

        def work() -> tuple[tuple[Payload, NormalHandle], Tensors]:
            taken = way if isinstance(way, NormalHandle) else way()
            received, handle = backend.dispatch(
                wire, rings, sent.with_fp32_weights(), taken, zeroed or recorded
            )
            grouped = handle.permutation
            return (received, handle), (*received, *((grouped.rows, grouped.counts) if grouped else ()))

        (received, handle), event = self.run(backend, timing, (*sent, *more_inputs), work)
        if recorded:
            received = self._attach_dispatch(
                inputs, received, handle, config, wire.call is Call.DISPATCH_PERMUTE
            )
        return received, handle, event

    def combine(
        self,
        sent: Payload,
        handle: NormalHandle,
        biases: tuple[torch.Tensor, ...],
        config: Config,
        timing: Timing,
        unpermutes: bool = False,
    ) -> tuple[Payload, EventOverlap]:
        backend = self.start_call(mid_trip=True)
        wire = wire_of(Call.COMBINE, Payload(sent.values) if unpermutes else sent)
        rings = self._rings(backend, wire, config, check_handle(handle, backend).num_sms)
        combine = backend.unpermute_combine if unpermutes else backend.combine

        def work() -> tuple[Payload, Tensors]:
            sums = combine(wire, rings, sent.with_fp32_weights(), handle, biases)
            return sums, sums

        sums, event = self.run(backend, timing, (*sent, *biases), work)
        if is_recorded(sent.values, sent.weights, *biases):
            sums = self._attach_combine(sent, biases, sums, handle, config, unpermutes)
        return sums, event

    def _attach_dispatch(
        self, inputs: Tensors, received: Payload, handle: NormalHandle, config: Config, grouped: bool
    ) -> Payload:
        has_values = inputs[0] is not None
        ids = None if received.weights is None else received.ids

        def backward(of_values: Any, of_weights: Any, of_row_weights: Any, ids: Any) -> Tensors:
            if of_row_weights is not None:
                assert handle.permutation is not None
                # Row -1 reads the zero that is appended.
                of_weights = of_weights + pad(of_row_weights, (0, 1))[handle.permutation.rows]
            if ids is not None:
                of_weights = of_weights.masked_fill(ids < 0, 0)
            of_tokens = None
            if has_values:
                together = Payload(of_values, weights=None if grouped else of_weights)
                sums, _ = self.combine(together, handle, (), config, Timing(), grouped)
                if not grouped or of_weights is None:
                    return sums.values, sums.weights
                of_tokens = sums.values
            least = of_weights.new_zeros(len(of_weights), HIDDEN_MULTIPLE, dtype=torch.bfloat16)
            return of_tokens, self.combine(Payload(least, weights=of_weights), handle, (), config, Timing())[
                0
            ].weights

        outputs = (received.values if has_values else None, received.weights, received.row_weights)
        values, weights, row_weights = attach(backward, inputs, outputs, [ids])
        return Payload(
            values if has_values else received.values, received.scales, received.ids, weights, row_weights
        )

    def _attach_combine(
        self,
        sent: Payload,
        biases: tuple[torch.Tensor, ...],
        sums: Payload,
        handle: NormalHandle,
        config: Config,
        unpermutes: bool,
    ) -> Payload:
        bias_count = len(biases)

        def backward(of_sums: Any, of_weight_sums: Any, rows: Any, weights: Any) -> Tensors:
            back = Payload(of_sums, weights=of_weight_sums)
            wire = wire_of(Call.DISPATCH_BY_HANDLE, back)
            spread = self.dispatch(wire, back, handle, config, Timing(), zeroed=True)[0]
            of_inputs: Tensors = (spread.values, spread.weights)
            if unpermutes:
                assert handle.permutation is not None
                of_inputs = unpermute_gradients(
                    handle.permutation._permuter(None),
                    spread.values,
                    rows,
                    None if weights is None else weights.float(),
                    True,
                )
            return *of_inputs, *[of_sums] * bias_count

        saved = (sent.values, sent.weights) if unpermutes and sent.weights is not None else (None, None)
        values, weights = attach(
            backward, (sent.values, sent.weights, *biases), (sums.values, sums.weights), saved
        )
        return Payload(values, weights=weights)
