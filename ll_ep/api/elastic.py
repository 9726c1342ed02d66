"""DeepEP V2's ElasticBuffer and EPBuffer: their signatures, their docs and their checks."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from ..comm.streams import EventHandle, EventOverlap, is_capturing_on
from ..common import checks
from ..common.addresses import align
from ..common.nvtx import marked
from ..common.shape import HIDDEN_MULTIPLE, MAX_EXPERTS, MAX_TOPK, experts_of, within
from ..common.torch_internals import never_traced
from ..elastic import combining, dispatching
from ..elastic.configs import bytes_needed, fitting_config
from ..elastic.dispatching import Layout, OptionalTensor
from ..elastic.handle import EPHandle
from ..normal import arguments
from ..normal.arguments import MAX_TOKENS, Bias, Rows
from ..normal.config import Config, default_config
from ..normal.engine import Timing
from ..normal.layout import MAX_SMS
from ..permutation.map import MAX_ALIGNMENT
from .buffer import Buffer

__all__ = ["EPBuffer", "ElasticBuffer"]

Results = TypeVar("Results", bound=tuple[Any, ...])

ALIGNMENT_BYTES = 2 << 20
SMS_WITHOUT_OVERLAP = 64
USUAL_QPS = 24
MOST_BIASES = 2


def _out_of_scope(feature: str) -> Any:
    def refuse(*_arguments: object, **_options: object) -> NoReturn:
        raise NotImplementedError(f"ll_ep has DeepEP's expert-parallel calls, and not {feature}")

    return staticmethod(refuse)


class _V2Buffer:
    """What both classes share. Their arguments differ in order and in a few names."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        num_bytes: int | None,
        cap: int,
        hidden: int,
        deterministic: bool,
        allow_hybrid_mode: bool,
        allow_multiple_reduction: bool,
        prefer_overlap_with_compute: bool,
        num_allocated_qps: int,
        timeout_s: float,
        explicitly_destroy: bool,
        options: dict[str, Any],
    ) -> None:
        self.group, self.rank_idx, self.num_ranks = group, group.rank(), group.size()
        self.deterministic, self.allow_hybrid_mode = deterministic, allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.num_max_tokens_per_rank, self.explicitly_destroy = cap, explicitly_destroy
        self.num_allocated_qps = num_allocated_qps or USUAL_QPS
        if num_bytes is None:
            num_bytes = _size_for(self.get_theoretical_num_sms(), hidden, self.num_ranks)
        self._buffer = Buffer(
            group,
            num_bytes,
            num_bytes,
            allow_mnnvl=True,
            explicitly_destroy=explicitly_destroy,
            timeout_s=timeout_s,
            **options,
        )
        self._engine = self._buffer._normal
        self.num_bytes = self._buffer.num_nvl_bytes
        self.device, self.backend = self._buffer.device, self._buffer.backend
        self._nodes = self._engine.start_call().nodes
        self.num_scaleout_ranks, self.num_scaleup_ranks = self.get_logical_domain_size()
        self.scaleout_rank_idx, self.scaleup_rank_idx = 0, self.rank_idx
        self.num_rdma_ranks, self.num_nvlink_ranks = self.get_physical_domain_size()

    @staticmethod
    def get_buffer_size_hint(
        group: dist.ProcessGroup,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """The `num_bytes` for any number of tokens. It follows only `hidden` and the number of ranks."""
        return _size_for(Buffer.num_sms, hidden, group.size())

    def get_theoretical_num_sms(self, *_shape: object, **_bandwidths: object) -> int:
        """The SMs of a call that names none."""
        return Buffer.num_sms if self.prefer_overlap_with_compute else SMS_WITHOUT_OVERLAP

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """A call's `num_qps` changes nothing."""
        return self.num_allocated_qps

    def get_logical_domain_size(self) -> tuple[int, int]:
        """One domain of all ranks, since a combine sums as in DeepEP's direct mode."""
        return 1, self.num_ranks

    def get_physical_domain_size(self) -> tuple[int, int]:
        """The nodes, and the ranks of each."""
        return self._nodes.count, self._nodes.node_ranks

    @staticmethod
    def capture() -> EventHandle:
        """This point of the current stream, for `previous_event`."""
        return EventHandle()

    def get_comm_stream(self) -> torch.cuda.Stream | None:
        return self._buffer.get_comm_stream()

    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        """The current stream waits until every rank's has come here."""
        no_rows = torch.empty(0, HIDDEN_MULTIPLE, dtype=torch.bfloat16, device=self.device)
        in_rank = no_rows.new_empty(0, self.num_ranks, dtype=torch.bool)
        counts, config = (
            no_rows.new_zeros(self.num_ranks, dtype=torch.int32),
            self._config(1, HIDDEN_MULTIPLE),
        )
        self._buffer.dispatch(no_rows, None, None, None, in_rank, counts, num_worst_tokens=1, config=config)
        if with_cpu_sync:
            self.check()

    def check(self, *, wait: bool = True) -> None:
        """As `Buffer.check`."""
        self._buffer.check(wait=wait)

    def reset(self, *, collective: bool = True) -> None:
        """As `Buffer.reset`."""
        self._buffer.reset(collective=collective)

    def destroy(self) -> None:
        """As `Buffer.destroy`."""
        self._buffer.destroy()

    def _dispatch(
        self,
        x: Rows,
        topk_idx: OptionalTensor,
        topk_weights: OptionalTensor,
        stats: OptionalTensor,
        layout: Layout,
        num_sms: int,
        timing: Timing,
        before_epilogue: EventOverlap | None,
        given: EPHandle | None,
        copies_ids: bool,
    ) -> tuple[tuple[Rows, OptionalTensor, OptionalTensor, EPHandle], EventOverlap]:
        engine, ids = self._engine, topk_idx if given is None else given.topk_idx
        if ids is None or (given is not None and topk_idx is not None):
            raise ValueError("a dispatch takes its routing from topk_idx or from a handle: pass one of them")
        sent = arguments.payload_of(x, ids, topk_weights, self.device)
        within("top-k", ids.shape[1], 1, MAX_TOPK - MOST_BIASES, "split the columns of topk_idx over calls")
        checks.check_cap(len(ids), layout.cap)
        if stats is not None:
            size = (len(experts_of(self.rank_idx, self.num_ranks, layout.experts)),)
            name = "cumulative_local_expert_recv_stats"
            checks.check_output(name, stats, torch.int32, self.device, size, "one count per local expert")
        config = self._config(given.num_sms if given else num_sms, sent.values.shape[1])

        def work() -> tuple[Rows, OptionalTensor, OptionalTensor, EPHandle]:
            handle, weights = given, topk_weights
            if handle is None:
                handle, weights = dispatching.route(
                    engine, ids.clone() if copies_ids else ids, weights, layout, config
                )
                if stats is not None:
                    stats.add_(handle.num_unaligned_recv_tokens_per_expert)
            elif weights is not None:
                weights = dispatching.send_weights(engine, weights, handle, config)
            rows = dispatching.send_rows(engine, x, handle, config)
            _wait_for(before_epilogue)
            return *dispatching.lay_out(rows, weights, handle, layout), handle

        return self._run(work, timing, (*sent, stats, given), mid_trip=given is not None)

    def _layout(
        self,
        handle: EPHandle | None,
        num_experts: int | None,
        cap: int | None,
        alignment: int | None,
        do_cpu_sync: bool | None,
        do_expand: bool,
        do_zero_padding: bool,
        has_scales_by_column: bool,
    ) -> Layout:
        if handle is not None:
            given = {
                "num_experts": num_experts,
                "num_max_tokens_per_rank": cap,
                "expert_alignment": alignment,
            }
            for name, value in given.items():
                if value not in (None, kept := getattr(_checked(handle), name)):
                    raise ValueError(f"{name} is {value}, but the handle's is {kept}: pass the same")
            if do_expand and not handle.do_expand:
                raise ValueError(
                    "do_expand needs a handle of the expanded layout: pass it to both dispatches"
                )
            num_experts, cap, do_cpu_sync = handle.num_experts, handle.num_max_tokens_per_rank, False
        is_exact = do_cpu_sync is None or bool(do_cpu_sync)
        if is_exact and is_capturing_on(self.device):
            raise ValueError(
                "a CUDA graph cannot hold the host's wait for the counts: pass do_cpu_sync=False"
            )
        if num_experts is None:
            raise ValueError("a dispatch with no handle needs num_experts: pass it")
        cap = self.num_max_tokens_per_rank if cap is None else cap
        return Layout(
            within("num_experts", num_experts, self.num_ranks, MAX_EXPERTS, "every rank needs one"),
            within("num_max_tokens_per_rank", cap, 1, MAX_TOKENS, "pass the most tokens of any rank"),
            within("expert_alignment", alignment or 1, 1, MAX_ALIGNMENT, "pass the GEMM's tile height"),
            bool(do_expand),
            is_exact,
            bool(self.allow_multiple_reduction),
            bool(do_zero_padding),
            bool(has_scales_by_column),
        )

    def _combine(
        self,
        x: torch.Tensor,
        handle: EPHandle,
        weights: OptionalTensor,
        bias: Bias,
        num_sms: int,
        timing: Timing,
        before_epilogue: EventOverlap | None,
    ) -> tuple[tuple[torch.Tensor, OptionalTensor], EventOverlap]:
        arguments.check_rows(x, checks.TOKEN_ROW_TYPES, self.device)
        arguments.check_handle(_checked(handle)._way, self._engine.start_call(mid_trip=True))
        grouped, ids = handle._received.grouped, handle._received.ids
        size = (grouped.num_rows,) if grouped else ids.shape
        arguments.check_row_count(x, size[0], "as the dispatch returned")
        if weights is not None:
            meaning = "as the dispatch returned them"
            checks.check_tensor("topk_weights", weights, checks.WEIGHT_TYPES, self.device, size, meaning)
        tokens = handle._way.num_tokens
        biases = arguments.biases_of(bias, x, tokens)
        config = self._config(num_sms or handle.num_sms, x.shape[1])

        def work() -> tuple[torch.Tensor, OptionalTensor]:
            returned = combining.send_back(self._engine, x, weights, handle, len(biases) * tokens, config)
            _wait_for(before_epilogue)
            return combining.add_up(*returned, handle, biases)

        return self._run(work, timing, (x, weights, *biases, handle), mid_trip=True)

    def _config(self, num_sms: int, hidden: int) -> Config:
        sms = within("num_sms", num_sms or self.get_theoretical_num_sms(), 1, MAX_SMS, "or pass 0")
        return fitting_config(sms, hidden, self._nodes, self.num_bytes)

    def _run(
        self, work: Callable[[], Results], timing: Timing, inputs: Iterable[object], mid_trip: bool
    ) -> tuple[Results, EventOverlap]:
        def with_tensors() -> tuple[Results, list[torch.Tensor]]:
            return (results := work()), self._tensors_in(results)

        backend = self._engine.start_call(mid_trip)
        return self._engine.run(backend, timing, self._tensors_in(inputs), with_tensors)

    def _tensors_in(self, parts: Iterable[object]) -> list[torch.Tensor]:
        found = [
            tensor
            for part in parts
            for tensor in (part._tensors() if isinstance(part, EPHandle) else _unpacked(part))
        ]
        return [each for each in found if isinstance(each, torch.Tensor) and each.device == self.device]


class ElasticBuffer(_V2Buffer):
    """DeepEP V2's buffer: one dispatch and one combine for any batch. See docs/deep-ep-programs.md.

    `options` are `Buffer`'s `device`, `backend`, `max_sms` and `ranks_per_node`.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float = 300,
        num_gpu_timeout_secs: float = 100,
        explicitly_destroy: bool = False,
        **options: Any,
    ) -> None:
        if num_cpu_bytes:
            self.engram_write()
        super().__init__(
            group,
            num_bytes,
            num_max_tokens_per_rank,
            hidden,
            deterministic,
            allow_hybrid_mode,
            allow_multiple_reduction,
            prefer_overlap_with_compute,
            num_allocated_qps,
            num_gpu_timeout_secs,
            explicitly_destroy,
            options,
        )

    @never_traced
    @marked
    def dispatch(
        self,
        x: Rows,
        topk_idx: OptionalTensor = None,
        topk_weights: OptionalTensor = None,
        cumulative_local_expert_recv_stats: OptionalTensor = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventOverlap | None = None,
        previous_event_before_epilogue: EventOverlap | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Rows, OptionalTensor, OptionalTensor, EPHandle, EventOverlap]:
        """Send each token once to every rank that has one of its experts, or that it went to for `handle`.

        Args:
            x: BF16 or FP16 [tokens, hidden], or a pair of 8-bit values of that shape and their scales.
            topk_idx: int64 or int32 [tokens, top-k]. Each is an expert, or -1 for none.
            topk_weights: [tokens, top-k], of any float type.
            cumulative_local_expert_recv_stats: int32 [local experts]. The counts are added to it.
            do_cpu_sync: Unless it is false, the host waits, and the results have no spare rows.
            do_expand: Give a token a row for each of its local experts, with the rows grouped by expert.

        Returns:
            rows: As `x`, ordered by source rank and then by token, within each expert if expanded.
            ids: [received, top-k] of the type of `topk_idx`. Each is a local expert, or -1. None if expanded.
            weights: FP32 [received, top-k], or [rows] if expanded.
            handle: For `combine`.
            event: For `async_with_compute_stream`.
        """
        sizes = num_experts, num_max_tokens_per_rank, expert_alignment
        results, event = self._dispatch(
            x,
            topk_idx,
            topk_weights,
            cumulative_local_expert_recv_stats,
            self._layout(
                handle, *sizes, do_cpu_sync, do_expand, do_zero_padding, use_tma_aligned_col_major_sf
            ),
            num_sms,
            Timing(previous_event, async_with_compute_stream),
            previous_event_before_epilogue,
            handle,
            do_handle_copy,
        )
        return *results, event

    @never_traced
    @marked
    def combine(
        self,
        x: torch.Tensor,
        handle: EPHandle,
        topk_weights: OptionalTensor = None,
        bias: Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventOverlap | None = None,
        previous_event_before_epilogue: EventOverlap | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, OptionalTensor, EventOverlap]:
        """Return a row for each that the dispatch gave, and sum them by token, with no weights.

        Args:
            x: BF16 or FP16 [rows, hidden].
            topk_weights: Of the shape that the dispatch returned.
            bias: One or two tensors [tokens, hidden] of the type of `x`, which are added to the sums.

        Returns:
            sums: [tokens, hidden] of the type of `x`.
            weights: FP32 [tokens, top-k], each from the rank of its expert. None without `topk_weights`.
            event: For `async_with_compute_stream`.
        """
        timing = Timing(previous_event, async_with_compute_stream)
        results, event = self._combine(
            x, handle, topk_weights, bias, num_sms, timing, previous_event_before_epilogue
        )
        return *results, event

    get_engram_storage_size_hint = engram_write = engram_fetch = _out_of_scope("Engram")
    get_pp_buffer_size_hint = pp_set_config = pp_send = pp_recv = _out_of_scope("its pipeline sends")
    all_gather = agrs_set_config = agrs_get_inplace_tensor = agrs_new_session = _out_of_scope(
        "its all-gather"
    )
    create_agrs_session = destroy_agrs_session = all_gather
    get_agrs_num_max_session_bytes = get_agrs_buffer_size_hint = all_gather


class EPBuffer(_V2Buffer):
    """The newest DeepEP's name for `ElasticBuffer`, which documents the calls.

    With `defer_epilogue`, a call returns only its event, and `current_stream_wait()` returns the rest.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        num_bytes: int | None = None,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        lb_allocation_plan_or_num_bytes: object = 0,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int | None = None,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float = 300,
        num_gpu_timeout_secs: float = 100,
        explicitly_destroy: bool = False,
        **options: Any,
    ) -> None:
        if lb_allocation_plan_or_num_bytes:
            self.lb_prefetch_weights()
        super().__init__(
            group,
            num_bytes,
            num_max_tokens_per_rank,
            hidden,
            deterministic,
            allow_hybrid_mode,
            allow_multiple_reduction,
            prefer_overlap_with_compute,
            num_allocated_qps,
            num_gpu_timeout_secs,
            explicitly_destroy,
            options,
        )

    @never_traced
    @marked
    def dispatch(
        self,
        x: Rows,
        topk_idx: OptionalTensor = None,
        topk_weights: OptionalTensor = None,
        cumulative_local_expert_recv_stats: OptionalTensor = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventOverlap | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = False,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:
        sizes = num_experts, num_max_tokens_per_rank, expert_alignment
        results, event = self._dispatch(
            x,
            topk_idx,
            topk_weights,
            cumulative_local_expert_recv_stats,
            self._layout(
                handle, *sizes, do_cpu_sync, do_expand, do_zero_padding, use_tma_aligned_col_major_sf
            ),
            num_sms,
            Timing(previous_event, async_with_compute_stream),
            None,
            handle,
            do_handle_copy,
        )
        return _deliver(results, event, defer_epilogue)

    @never_traced
    @marked
    def combine(
        self,
        x: torch.Tensor,
        handle: EPHandle,
        topk_weights: OptionalTensor = None,
        bias: Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventOverlap | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        defer_epilogue: bool = False,
    ) -> Any:
        timing = Timing(previous_event, async_with_compute_stream)
        return _deliver(*self._combine(x, handle, topk_weights, bias, num_sms, timing, None), defer_epilogue)

    lb_get_theoretical_num_sms = lb_prefetch_weights = lb_reduce_grads = _out_of_scope("its load balancer")


def _size_for(num_sms: int, hidden: int, ranks: int) -> int:
    if not hidden:
        raise ValueError("a buffer needs num_bytes or hidden: pass one of them")
    return align(max(bytes_needed(default_config(num_sms, ranks), hidden, ranks, None)), ALIGNMENT_BYTES)


def _checked(handle: object) -> EPHandle:
    if not isinstance(handle, EPHandle):
        raise ValueError(f"handle is a {type(handle).__name__}: pass what this class's dispatch returned")
    return handle


def _unpacked(part: object) -> tuple[object, ...]:
    return part if isinstance(part, tuple) else (part,)


def _wait_for(event: EventOverlap | None) -> None:
    EventOverlap(event).current_stream_wait()


def _deliver(results: tuple[Any, ...], event: EventOverlap, is_deferred: bool) -> Any:
    if not is_deferred:
        return *results, event
    event.register_hook_after_wait(lambda: results)
    return event
