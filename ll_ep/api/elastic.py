"""DeepEP V2's ElasticBuffer and EPBuffer: their signatures, their docs and their checks."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ..comm.streams import EventHandle, EventOverlap, is_capturing_on
from ..common.addresses import align
from ..common.nvtx import marked
from ..common.shape import HIDDEN_MULTIPLE, MAX_EXPERTS, within
from ..common.torch_internals import never_traced
from ..elastic import decode
from ..elastic.calls import Engines, When
from ..elastic.configs import bytes_needed
from ..elastic.handle import EPHandle, checked_handle
from ..elastic.layout import Layout, OptionalTensor
from ..normal.arguments import MAX_TOKENS, Bias, Rows
from ..normal.config import default_config
from ..normal.engine import Timing
from ..permutation.map import MAX_ALIGNMENT
from .buffer import Buffer

__all__ = ["EPBuffer", "ElasticBuffer"]

ALIGNMENT_BYTES = 2 << 20
SMS_WITHOUT_OVERLAP = 64
USUAL_QPS = 24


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
        topk: int,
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
        self._shrinks = bool(options.get("enable_shrink"))
        decode_bytes = decode.bytes_needed(cap, hidden, self.num_ranks, topk, self._shrinks)
        if num_bytes is None:
            normal_bytes = _size_for(self.get_theoretical_num_sms(), hidden, self.num_ranks)
        else:
            normal_bytes, decode_bytes = int(num_bytes), int(min(decode_bytes or num_bytes, num_bytes))
        self._buffer = buffer = Buffer(
            group,
            normal_bytes,
            decode_bytes or normal_bytes,
            low_latency_mode=decode_bytes > 0,
            allow_mnnvl=True,
            explicitly_destroy=explicitly_destroy,
            timeout_s=timeout_s,
            # A batch's size decides whether its rows are summed within nodes, and so would change its bits.
            allow_multiple_reduction=allow_hybrid_mode and allow_multiple_reduction and not deterministic,
            **options,
        )
        buffer._normal.num_rdma_bytes = normal_bytes
        self._engines = Engines(buffer._low_latency, buffer._normal)
        self.num_bytes = max(buffer.num_nvl_bytes, align(decode_bytes, ALIGNMENT_BYTES))
        self.device, self.backend = buffer.device, buffer.backend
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
        """The `num_bytes` that holds the larger of the two engines. It stops growing at 256 tokens."""
        decode_bytes = decode.bytes_needed(num_max_tokens_per_rank, hidden, group.size(), num_topk, False)
        return max(_size_for(Buffer.num_sms, hidden, group.size()), align(decode_bytes, ALIGNMENT_BYTES))

    @property
    def nbytes(self) -> int:
        """All the device memory that the buffer holds."""
        return self._buffer.nbytes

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
        return self._engines.nodes.count, self._engines.nodes.node_ranks

    @staticmethod
    def capture() -> EventHandle:
        """This point of the current stream, for `previous_event`."""
        return EventHandle()

    def get_comm_stream(self) -> torch.cuda.Stream | None:
        return self._buffer.get_comm_stream()

    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        """The current stream waits until every rank's has come here, or with `enable_shrink` is masked."""
        if self._shrinks:
            self._buffer.clean_low_latency_buffer(1, HIDDEN_MULTIPLE, self.num_ranks)
        else:
            no_rows = torch.empty(0, HIDDEN_MULTIPLE, dtype=torch.bfloat16, device=self.device)
            in_rank = no_rows.new_empty(0, self.num_ranks, dtype=torch.bool)
            counts = no_rows.new_zeros(self.num_ranks, dtype=torch.int32)
            config = self._engines.config(1, HIDDEN_MULTIPLE)
            self._buffer.dispatch(
                no_rows, None, None, None, in_rank, counts, num_worst_tokens=1, config=config
            )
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

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """As `Buffer`'s, like the next two. Masks hold for calls of decode size."""
        self._buffer.low_latency_update_mask_buffer(rank_to_mask, mask)

    def low_latency_query_mask_buffer(self, mask_status: torch.Tensor) -> None:
        self._buffer.low_latency_query_mask_buffer(mask_status)

    def low_latency_clean_mask_buffer(self) -> None:
        self._buffer.low_latency_clean_mask_buffer()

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
                if value not in (None, kept := getattr(checked_handle(handle), name)):
                    raise ValueError(f"{name} is {value}, but the handle's is {kept}: pass the same")
            if do_expand and not handle.do_expand:
                raise ValueError(
                    "do_expand needs a handle of the expanded layout: pass it to both dispatches"
                )
            num_experts, cap = handle.num_experts, handle.num_max_tokens_per_rank
            alignment, do_cpu_sync = handle.expert_alignment, False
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


class ElasticBuffer(_V2Buffer):
    """DeepEP V2's buffer: one dispatch and one combine for any batch. See docs/deep-ep-programs.md.

    `options` are `Buffer`'s `device`, `backend`, `max_sms`, `ranks_per_node` and `enable_shrink`.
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
            num_topk,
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
        *,
        defer_epilogue: bool = False,
    ) -> Any:
        """Send each token once to every rank that has one of its experts, or that it went to for `handle`.

        Args:
            x: BF16 or FP16 [tokens, hidden], or a pair of 8-bit values of that shape and their scales.
            topk_idx: int64 or int32 [tokens, top-k]. Each is an expert, or -1 for none.
            topk_weights: [tokens, top-k], of any float type.
            cumulative_local_expert_recv_stats: int32 [local experts]. The counts are added to it.
            do_cpu_sync: Unless it is false, the host waits, and the results have no spare rows.
            do_expand: Give a token a row for each of its local experts, with the rows grouped by expert.
            defer_epilogue: Return only the event, whose `current_stream_wait()` returns the rest. At decode
                sizes that is the receive hook: the call itself only sends.

        Returns:
            rows: As `x`, ordered by source rank and then by token, within each expert if expanded.
            ids: [received, top-k] of the type of `topk_idx`. Each is a local expert, or -1. None if expanded.
            weights: FP32 [received, top-k], or [rows] if expanded.
            handle: For `combine`.
            event: For `async_with_compute_stream`.
        """
        sizes = num_experts, num_max_tokens_per_rank, expert_alignment
        return self._engines.dispatch(
            x,
            topk_idx,
            topk_weights,
            cumulative_local_expert_recv_stats,
            self._layout(
                handle, *sizes, do_cpu_sync, do_expand, do_zero_padding, use_tma_aligned_col_major_sf
            ),
            num_sms or self.get_theoretical_num_sms(),
            When(
                Timing(previous_event, async_with_compute_stream),
                defer_epilogue,
                previous_event_before_epilogue,
            ),
            handle,
            do_handle_copy,
        )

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
        *,
        defer_epilogue: bool = False,
    ) -> Any:
        """Return a row for each that the dispatch gave, and sum them by token, with no weights.

        Args:
            x: BF16 or FP16 [rows, hidden].
            topk_weights: Of the shape that the dispatch returned.
            bias: One or two tensors [tokens, hidden] of the type of `x`, which are added to the sums.
            defer_epilogue: As in `dispatch`.

        Returns:
            sums: [tokens, hidden] of the type of `x`.
            weights: FP32 [tokens, top-k], each from the rank of its expert. None without `topk_weights`.
            event: For `async_with_compute_stream`.
        """
        when = When(
            Timing(previous_event, async_with_compute_stream), defer_epilogue, previous_event_before_epilogue
        )
        return self._engines.combine(x, handle, topk_weights, bias, num_sms, when)

    get_engram_storage_size_hint = engram_write = engram_fetch = _out_of_scope("Engram")
    get_pp_buffer_size_hint = pp_set_config = pp_send = pp_recv = _out_of_scope("its pipeline sends")
    all_gather = agrs_set_config = agrs_get_inplace_tensor = agrs_new_session = _out_of_scope(
        "its all-gather"
    )
    create_agrs_session = destroy_agrs_session = all_gather
    get_agrs_num_max_session_bytes = get_agrs_buffer_size_hint = all_gather


class EPBuffer(_V2Buffer):
    """The newest DeepEP's name for `ElasticBuffer`, which documents the calls."""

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
            num_topk,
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
        return self._engines.dispatch(
            x,
            topk_idx,
            topk_weights,
            cumulative_local_expert_recv_stats,
            self._layout(
                handle, *sizes, do_cpu_sync, do_expand, do_zero_padding, use_tma_aligned_col_major_sf
            ),
            num_sms or self.get_theoretical_num_sms(),
            When(Timing(previous_event, async_with_compute_stream), defer_epilogue),
            handle,
            do_handle_copy,
        )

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
        when = When(Timing(previous_event, async_with_compute_stream), defer_epilogue)
        return self._engines.combine(x, handle, topk_weights, bias, num_sms, when)

    lb_get_theoretical_num_sms = lb_prefetch_weights = lb_reduce_grads = _out_of_scope("its load balancer")


def _size_for(num_sms: int, hidden: int, ranks: int) -> int:
    if not hidden:
        raise ValueError("a buffer needs num_bytes or hidden: pass one of them")
    return align(max(bytes_needed(default_config(num_sms, ranks), hidden, ranks, None)), ALIGNMENT_BYTES)
