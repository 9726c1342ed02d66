"""The low-latency calls. A call is checked here, once, and then handed to the backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from . import checks
from .backends.base import Tokens
from .compiled import calls as twins
from .compiled.calls import traced_as
from .compiled.handles import TracedHandle
from .compiled.registry import number_buffer
from .core import BufferCore
from .flights import Flight
from .handle import Handle, TokenHandle
from .layout import BufferLayout
from .nvtx import marked
from .plan import Plan
from .shape import MAX_TOPK, Format, Shape, within
from .signals import MAX_COUNT, Signals
from .statistics.counters import Counters
from .streams import EventOverlap

Hook = Callable[[], None]
Rows = tuple[torch.Tensor, torch.Tensor] | torch.Tensor
AnyHandle = TypeVar("AnyHandle", Handle, TokenHandle)

TOKEN_FORMATS = {torch.bfloat16: Format.TOKENS_BF16, torch.float16: Format.TOKENS_FP16}


class LowLatencyCalls(BufferCore):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._number = number_buffer(self)
        self._counters = Counters()

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int,
        hidden: int,
        num_ranks: int,
        num_experts: int,
        *,
        num_topk: int | None = None,
        enable_shrink: bool = False,
    ) -> int:
        """The `num_rdma_bytes` that takes any routing in any format, for top-k up to `num_topk` or 32.

        `enable_shrink` raises it only for some shapes of more than 8 ranks.
        """
        topk = MAX_TOPK if num_topk is None else num_topk
        shape = Shape.checked(
            num_max_dispatch_tokens_per_rank, hidden, num_ranks, num_experts, topk, Format.BF16
        )
        return BufferLayout.holding(shape, enable_shrink).nbytes

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Check that the shape fits. No control word ever needs clearing, so captured graphs stay valid."""
        self._sound_backend()
        self._plan(num_max_dispatch_tokens_per_rank, hidden, num_experts, 1, Format.BF16)

    @traced_as(twins.dispatch)
    @marked
    def low_latency_dispatch(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: torch.Tensor | None = None,
        dispatch_wait_recv_cost_stats: torch.Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        *,
        use_mxfp8: bool = False,
        use_nvfp4: bool = False,
        x_global_scale: torch.Tensor | None = None,
    ) -> tuple[Rows, torch.Tensor, Handle, EventOverlap, Hook | None]:
        """Send each row of `x` to the experts that its row of `topk_idx` names.

        Returns the rows as [local experts, ranks * cap, hidden] (with their scales, if quantised), how many
        each expert got, a handle for combine, an event for `async_finish`, and a hook for
        `return_recv_hook`. The first three hold their values once the event or the hook has been used.
        docs/formats.md has the layouts of MXFP8 and NVFP4.
        """
        backend = self._sound_backend()
        device, cap = self.device, num_max_dispatch_tokens_per_rank
        tokens, hidden, topk = checks.check_tokens(x, topk_idx, device)
        wire_format = Format.from_flags(use_fp8, round_scale, use_ue8m0, use_mxfp8, use_nvfp4)
        plan = self._plan(cap, hidden, num_experts, topk, wire_format)
        if x_global_scale is not None:
            checks.check_global_scale(x_global_scale, use_nvfp4, device)
        checks.check_cap(tokens, cap)
        cumulative, waited = self._dispatch_stats(
            plan, cumulative_local_expert_recv_stats, dispatch_wait_recv_cost_stats
        )
        checks.check_finish(async_finish, return_recv_hook)
        self._dispatches.free_next_slot()
        values, scales, counts = plan.new_outputs()

        def run() -> Handle:
            routing, receive = backend.dispatch(
                plan, x, topk_idx, x_global_scale, values, scales, counts, cumulative, waited
            )
            return Handle(plan, tokens, routing, self._dispatches.start(receive, return_recv_hook))

        if async_finish and backend.streams:
            handle, event = backend.streams.run_aside(
                run, (x, topk_idx, x_global_scale, values, scales, counts, cumulative, waited)
            )
        else:
            handle, event = run(), EventOverlap()
        return (
            values if scales is None else (values, scales),
            counts,
            handle,
            event,
            self._hook(handle.flight),
        )

    @traced_as(twins.combine)
    @marked
    def low_latency_combine(
        self,
        x: torch.Tensor,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        handle: Handle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: torch.Tensor | None = None,
        combine_wait_recv_cost_stats: torch.Tensor | None = None,
        *,
        use_fp8: bool = False,
        overlap: bool = False,
        packed_recv_count: torch.Tensor | None = None,
        comp_signal: torch.Tensor | None = None,
        block_m: int = 64,
        threshold: int = 0,
        num_sms: int | None = None,
        src_signals: torch.Tensor | None = None,
        src_signal_expect_value: int = 0,
    ) -> tuple[torch.Tensor, EventOverlap, Hook | None]:
        """Return the experts' rows `x` to their tokens, and sum each token's rows by `topk_weights`.

        Returns the sums as [tokens, hidden], an event for `async_finish`, and a hook for
        `return_recv_hook`. With `zero_copy`, the rows are those of `get_next_low_latency_combine_buffer`.
        `use_fp8` and `use_logfmt` compress the rows on their way. With `overlap`, each leaves once the GEMM
        that writes `x` has signalled it; the handle knows the counts, so `packed_recv_count` is not read.
        """
        backend = self._sound_backend(mid_trip=True)
        handle = self._own(handle, Handle)
        device, plan = self.device, self._combine_plan(handle.plan, use_fp8, use_logfmt)
        choices_size, out_size = (handle.tokens, plan.shape.topk), (handle.tokens, plan.shape.hidden)
        checks.check_tensor(
            "x", x, checks.ROW_TYPES, device, plan.rows_size, "the shape that dispatch returned"
        )
        checks.check_tensor("topk_idx", topk_idx, checks.ID_TYPES, device, choices_size, "as in the dispatch")
        checks.check_tensor(
            "topk_weights", topk_weights, (torch.float32,), device, choices_size, "one per id"
        )
        if out is not None:
            checks.check_output("out", out, torch.bfloat16, device, out_size, "the shape that was dispatched")
        waited = self._combine_stats(combine_wait_recv_cost_stats)
        checks.check_finish(async_finish, return_recv_hook)
        rows = handle.combine_buffer if zero_copy else x
        if rows is None:
            raise ValueError(
                "zero_copy=True sends get_next_low_latency_combine_buffer(handle): fill that first"
            )
        signals = None
        if overlap:
            signals = Signals.checked(
                plan, comp_signal, block_m, threshold, src_signals, src_signal_expect_value
            )
            checks.check_read_in_place("x", rows)
        if num_sms is not None:
            num_sms = within("num_sms", num_sms, 1, MAX_COUNT, "or leave it out")
        self._free_combine_slot(handle)
        sums = torch.empty(out_size, dtype=torch.bfloat16, device=device) if out is None else out

        def run() -> Flight | None:
            receive = backend.combine(
                plan, handle.routing, rows, (topk_idx, topk_weights), sums, waited, signals, num_sms
            )
            return self._combines.start(receive, return_recv_hook)

        if async_finish and backend.streams:
            used = rows, topk_idx, topk_weights, sums, waited, comp_signal, src_signals
            flight, event = backend.streams.run_aside(run, used)
        else:
            flight, event = run(), EventOverlap()
        return sums, event, self._hook(flight)

    @traced_as(twins.combine_buffer)
    def get_next_low_latency_combine_buffer(self, handle: Handle) -> torch.Tensor:
        """The BF16 tensor, shaped as dispatch's rows, that `zero_copy=True` sends for this handle."""
        self._sound_backend(mid_trip=True)
        handle = self._own(handle, Handle)
        if handle.combine_buffer is None:
            handle.combine_buffer = torch.empty(
                handle.plan.rows_size, dtype=torch.bfloat16, device=self.device
            )
        return handle.combine_buffer

    @traced_as(twins.dispatch_tokens)
    @marked
    def dispatch_tokens(
        self,
        x: Rows,
        topk_idx: torch.Tensor,
        topk_weights: torch.Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        *,
        cumulative_local_expert_recv_stats: torch.Tensor | None = None,
        dispatch_wait_recv_cost_stats: torch.Tensor | None = None,
        return_recv_hook: bool = False,
    ) -> tuple[Rows, torch.Tensor, torch.Tensor, TokenHandle, Hook | None]:
        """Send each token once to every rank that has one of its experts: the token-major layout.

        `x` is BF16 or FP16, or a pair of 8-bit values and their scales. Returns the same, then ids and
        weights, all with ranks * cap rows; a handle; and a hook for `return_recv_hook`. An id is -1 and
        its weight zero unless the expert is this rank's. A row with no other id holds anything.
        """
        backend = self._sound_backend()
        device, cap = self.device, num_max_dispatch_tokens_per_rank
        values, scales = x if isinstance(x, tuple) else (x, None)
        dtypes = checks.TOKEN_ROW_TYPES if scales is None else checks.QUANTISED_TYPES
        tokens, hidden, topk = checks.check_tokens(values, topk_idx, device, dtypes)
        checks.check_tensor(
            "topk_weights", topk_weights, (torch.float32,), device, (tokens, topk), "one per id"
        )
        scale_words = 0 if scales is None else checks.check_scales(scales, tokens, device)
        wire_format = TOKEN_FORMATS.get(values.dtype, Format.TOKENS_QUANTISED)
        plan = self._plan(cap, hidden, num_experts, topk, wire_format, scale_words)
        checks.check_cap(tokens, cap)
        stats = self._dispatch_stats(plan, cumulative_local_expert_recv_stats, dispatch_wait_recv_cost_stats)
        self._dispatches.free_next_slot()

        sent = Tokens(values, scales, topk_idx, topk_weights)
        received = sent.with_rows(plan.shape.expert_rows)
        routing, receive = backend.dispatch_tokens(plan, sent, received, *stats)
        handle = TokenHandle(plan, tokens, routing, self._dispatches.start(receive, return_recv_hook))
        rows = received.values if received.scales is None else (received.values, received.scales)
        return rows, received.ids, received.weights, handle, self._hook(handle.flight)

    @traced_as(twins.combine_tokens)
    @marked
    def combine_tokens(
        self,
        x: torch.Tensor,
        handle: TokenHandle,
        *,
        out: torch.Tensor | None = None,
        combine_wait_recv_cost_stats: torch.Tensor | None = None,
        return_recv_hook: bool = False,
    ) -> tuple[torch.Tensor, Hook | None]:
        """Return one weighted BF16 or FP16 row for each row of `dispatch_tokens`, and sum them by token.

        Returns the sums as [tokens, hidden], and a hook for `return_recv_hook`.
        """
        backend = self._sound_backend(mid_trip=True)
        handle = self._own(handle, TokenHandle)
        device, shape = self.device, handle.plan.shape
        rows_size, out_size = (shape.expert_rows, shape.hidden), (handle.tokens, shape.hidden)
        checks.check_tensor(
            "x", x, checks.TOKEN_ROW_TYPES, device, rows_size, "the shape that dispatch returned"
        )
        if out is not None:
            checks.check_output("out", out, x.dtype, device, out_size, "the shape that was dispatched")
        plan = self._plan(shape.cap, shape.hidden, shape.experts, shape.topk, TOKEN_FORMATS[x.dtype])
        waited = self._combine_stats(combine_wait_recv_cost_stats)
        self._free_combine_slot(handle)
        sums = x.new_empty(out_size) if out is None else out
        receive = backend.combine(plan, handle.routing, x[None], None, sums, waited)
        return sums, self._hook(self._combines.start(receive, return_recv_hook))

    def _plan(
        self, cap: int, hidden: int, experts: int, topk: int, wire_format: Format, scale_words: int = 0
    ) -> Plan:
        key = (cap, hidden, experts, topk, wire_format, scale_words)
        if (plan := self._plans.get(key)) is None:
            shape = Shape.checked(cap, hidden, self.group_size, experts, topk, wire_format, scale_words)
            settings = self._open_backend().settings
            plan = Plan(shape, self.rank, self.device, settings.nbytes, settings.shrink, self._identity)
            self._plans[key] = plan
        return plan

    def _combine_plan(self, plan: Plan, use_fp8: bool, use_logfmt: bool) -> Plan:
        if not use_fp8 and not use_logfmt:
            return plan
        if use_fp8 and use_logfmt:
            raise ValueError("use_fp8 and use_logfmt are two formats: pass only one")
        shape, wire_format = plan.shape, Format.COMBINE_FP8 if use_fp8 else Format.COMBINE_LOGFMT
        return self._plan(shape.cap, shape.hidden, shape.experts, shape.topk, wire_format)

    def _dispatch_stats(
        self, plan: Plan, counts: torch.Tensor | None, waited: torch.Tensor | None
    ) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """The caller's tensors, or else those of the buffer's Statistics."""
        if counts is None:
            counts = self._counters.tokens.get(plan.shape.experts)
        else:
            name, size = "cumulative_local_expert_recv_stats", (plan.local_experts,)
            checks.check_output(name, counts, torch.int32, self.device, size, "one count per local expert")
        if waited is None:
            return counts, self._counters.dispatch_wait_ns
        name = "dispatch_wait_recv_cost_stats"
        return counts, checks.wait_stats_row(name, waited, self.rank, self.group_size, self.device)

    def _combine_stats(self, waited: torch.Tensor | None) -> torch.Tensor | None:
        if waited is None:
            return self._counters.combine_wait_ns
        name = "combine_wait_recv_cost_stats"
        return checks.wait_stats_row(name, waited, self.rank, self.group_size, self.device)

    def _own(self, handle: object, kind: type[AnyHandle]) -> AnyHandle:
        if type(handle) is TracedHandle:
            handle = handle.eager()
        if not isinstance(handle, kind) or handle.plan.owner is not self._identity:
            maker = "low_latency_dispatch" if kind is Handle else "dispatch_tokens"
            raise ValueError(f"handle is not from this buffer's {maker}: pass the one that it returned")
        return handle

    def _free_combine_slot(self, handle: Handle | TokenHandle) -> None:
        if handle.flight is not None and handle.flight.pending:
            raise RuntimeError("this handle's dispatch has not been received: call its hook first")
        self._combines.free_next_slot()

    def _hook(self, flight: Flight | None) -> Hook | None:
        if flight is None:
            return None

        @marked
        def hook() -> None:
            backend = self._sound_backend(mid_trip=True)
            if not flight.pending and backend.streams:
                backend.streams.enter()  # It was received early, perhaps on another stream.
            flight.land()

        return hook
