"""DeepEP's Buffer: its signatures and its docs. The engines check each call and carry it out."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from ..comm.context import Context
from ..comm.rendezvous import Communicator, Rendezvous
from ..comm.settings import Links, Settings, agree
from ..comm.streams import EventHandle, EventOverlap
from ..common.formats import Format
from ..common.nvtx import marked
from ..common.shape import HIDDEN_MULTIPLE, MAX_EXPERTS, MAX_RANKS, MAX_TOPK, Shape, experts_of, within
from ..common.torch_internals import never_traced
from ..compiled import calls as traced
from ..compiled.calls import traced_as
from ..compiled.handles import eager_handle
from ..compiled.registry import number_buffer
from ..low_latency import expert_major, token_major
from ..low_latency.advice import weights_at_dispatch_pay
from ..low_latency.engine import Hook, LowLatencyEngine, Rows
from ..low_latency.handle import Handle, TokenHandle
from ..low_latency.layout import BufferLayout
from ..low_latency.masks import Masks
from ..normal import calls as normal_calls
from ..normal.arguments import Bias
from ..normal.base import NormalHandle
from ..normal.calls import OptionalTensor
from ..normal.config import Config, default_config
from ..normal.engine import NormalEngine, Timing
from ..normal.layout import MAX_SMS

__all__ = ["Buffer"]

SM_90 = 900  # As nvcc numbers it.


class Buffer:
    """Expert-parallel dispatch and combine among the ranks of a group. See docs/api.md.

    Every rank of the group creates it, and then makes the same calls in the same order.
    `allocate_on_comm_stream` changes nothing: a call allocates on the stream that it runs on.
    """

    num_sms: ClassVar[int] = 20

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_nvl_bytes: float | None = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        comm: Communicator | None = None,
        *,
        use_fabric: bool = False,
        enable_shrink: bool = False,
        device: torch.device | str | int | None = None,
        backend: str | None = None,
        timeout_s: float = 300.0,
        max_sms: int | None = None,
        ranks_per_node: int | None = None,
        allow_multiple_reduction: bool = False,
    ) -> None:
        """
        Args:
            group: The ranks. Its own backend does not matter. `comm`, from mpi4py, can stand in for it.
            num_nvl_bytes: For normal mode, from `Config.get_nvl_buffer_size_hint`.
            num_rdma_bytes: The larger of `get_low_latency_rdma_size_hint` and, for normal mode across
                nodes, `Config.get_rdma_buffer_size_hint`.
            low_latency_mode: Offer the low-latency calls. Normal mode's memory then waits for its first call.
            num_qps_per_rank: Queue pairs to each rank of another node, up to 4, with NVSHMEM's IBGDA.
            allow_nvlink_for_low_latency_mode: If false, reach even this node's ranks over the network.
            allow_mnnvl: Use NVLink between nodes that have it. `use_fabric` means the same.
            explicitly_destroy: Keep the memory until `destroy()`, even if this object is collected.
            enable_shrink: Mask a silent peer and go on without it, instead of raising.
            device: By default the current CUDA device, or the CPU where there is none.
            backend: "cuda" or "torch". By default it follows from the device and the topology.
            timeout_s: The longest wait for a peer, after which `PeerTimeout` is raised.
            max_sms: The most SMs that one kernel occupies. By default, all.
            ranks_per_node: Take each run of this many ranks for a node, even within one machine.
            allow_multiple_reduction: Let a low-latency combine sum within a node first, and round once more.
        """
        num_nvl_bytes = int(num_nvl_bytes or 0)  # Programs write 1e9.
        for name, size in (("num_nvl_bytes", num_nvl_bytes), ("num_rdma_bytes", num_rdma_bytes)):
            if operator.index(size) < 0:
                raise ValueError(f"{name} is {size}: pass a size hint")
        links = Links.checked(
            ranks_per_node, num_qps_per_rank, allow_nvlink_for_low_latency_mode, allow_mnnvl or use_fabric
        )
        nbytes = num_rdma_bytes if low_latency_mode else max(num_nvl_bytes, 1)
        settings = Settings.checked(
            nbytes, device, backend, timeout_s, max_sms, enable_shrink, links, allow_multiple_reduction
        )
        rendezvous = Rendezvous(group, comm, timeout_s)
        within("the number of ranks", rendezvous.ranks, 1, MAX_RANKS, "use a buffer per subgroup")
        rendezvous = rendezvous.attempt("buffer")
        settings = agree(rendezvous, settings, low_latency_mode)

        self.group = comm if group is None else group
        self.rank, self.group_size, self.device = rendezvous.rank, rendezvous.ranks, settings.device
        self.low_latency_mode = low_latency_mode
        self.explicitly_destroy = explicitly_destroy
        self._context = Context(self.group, rendezvous, settings, explicitly_destroy)
        self._low_latency = LowLatencyEngine(self._context, low_latency_mode)
        self._masks = Masks(self._low_latency)
        remote_bytes = settings.nbytes if low_latency_mode else int(num_rdma_bytes)
        self._normal = NormalEngine(self._context, num_nvl_bytes, remote_bytes)
        self._number = number_buffer(self)
        self.backend = (self._low_latency.backend or self._normal.open()).name

    @property
    def num_nvl_bytes(self) -> int:
        """The largest that any rank passed, once normal mode has its memory."""
        return self._normal.num_nvl_bytes

    @property
    def num_rdma_bytes(self) -> int:
        """The largest that any rank passed."""
        return self._normal.num_rdma_bytes

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """Set the SMs of the default configs, for every buffer."""
        Buffer.num_sms = within("new_num_sms", new_num_sms, 1, MAX_SMS, "pass the SMs that a call may occupy")

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Whether the kernels were built for sm_90 or later. FP8 works either way."""
        name = "ll_ep.native._kernels"
        return find_spec(name) is not None and max(import_module(name).ARCHITECTURES) >= SM_90

    @property
    def nbytes(self) -> int:
        """All the device memory that the buffer holds."""
        return sum(backend.nbytes for backend in self._context.backends)

    def local_experts(self, num_experts: int) -> range:
        """The global ids of the experts that this rank holds, in the order of a dispatch's results."""
        experts = within("num_experts", num_experts, 1, MAX_EXPERTS, "count the experts of all ranks")
        return experts_of(self.rank, self.group_size, experts)

    def destroy(self) -> None:
        """Wait for the queued work and free the memory, or leave that to the last graph or view that uses it.

        It needs no peer, and may be repeated.
        """
        backends = self._context.destroy()
        self._low_latency.backend = self._normal.backend = None
        self._low_latency.known.clear()
        with ExitStack() as closing:
            for backend in backends:
                closing.callback(backend.close)
            self._low_latency.abandon_pending_calls()
            for backend in backends:
                backend.wait()

    def check(self, *, wait: bool = True) -> None:
        """Raise what the device reported, after waiting for the queued work unless `wait` is false.

        Without the wait, any thread may call it at any time.
        """
        self._context.check_not_destroyed()
        for backend in self._context.backends if wait else ():
            backend.wait()
        self._context.raise_pending_fault()

    def reset(self, *, collective: bool = True) -> None:
        """Forget masks, faults and pending calls, so that a stalled rank rejoins. Graphs stay valid.

        Every rank calls it. With `collective=False` it waits for no peer: the live ranks must then stop
        calling before any of them resets, and go on only once all have.
        """
        context = self._context
        context.check_not_destroyed()
        for backend in context.backends:
            backend.settle()
        everyone = context.rendezvous.attempt("reset") if collective else None
        if everyone and not all(everyone.gather(self._normal.backend is not None)):
            self._normal.undo_open()
        self._low_latency.abandon_pending_calls()
        for backend in context.backends:
            backend.restart()
        context.has_raised = False
        self._masks.set_by_caller.clear()
        if everyone:
            everyone.gather("restarted")

    @torch.inference_mode(False)  # Or torch would not count the writes to it.
    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: Sequence[int] | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> torch.Tensor:
        """This rank's buffer from element `offset` on, which it keeps alive. All zeros is its start."""
        if use_rdma_buffer and self._low_latency.backend:
            memory = self._low_latency.backend.memory()
        else:
            memory = (self._normal.backend or self._normal.open()).memory(remote=use_rdma_buffer)
        elements = memory[: len(memory) - len(memory) % dtype.itemsize].view(dtype)
        elements = elements[within("offset", offset, 0, len(elements), "pass a smaller one") :]
        if size is None:
            return elements
        count = within("the product of size", math.prod(size), 0, len(elements), "pass a smaller size")
        return elements[:count].view(*size)

    # Low-latency mode.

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

    def should_dispatch_weights(self, num_tokens: int, hidden: int, num_topk: int) -> bool:
        """Whether `topk_weights=` should shorten a round trip over NVLink, with this many tokens a rank.

        All ranks must choose alike, so pass a number of tokens that all of them know.
        """
        return weights_at_dispatch_pay(self.group_size, num_tokens, hidden, num_topk)

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Check that the shape fits. No control word ever needs clearing, so captured graphs stay valid.

        With `enable_shrink` it also waits for every peer to call it, and masks one that stays silent.
        """
        shrinks = self._low_latency.checked_backend().settings.shrink
        self._low_latency.plan(num_max_dispatch_tokens_per_rank, hidden, num_experts, 1, Format.BF16)
        if shrinks:
            no_rows = torch.empty(0, HIDDEN_MULTIPLE, dtype=torch.bfloat16, device=self.device)
            no_ids = torch.empty(0, 1, dtype=torch.int32, device=self.device)
            self.low_latency_dispatch(no_rows, no_ids, 1, num_experts, use_fp8=False)

    @traced_as(traced.dispatch)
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
        topk_weights: torch.Tensor | None = None,
    ) -> tuple[Rows, torch.Tensor, Handle, EventOverlap, Hook | None]:
        """Send each row of `x` to the experts that its row of `topk_idx` names.

        Args:
            x: BF16 [tokens, hidden].
            topk_idx: int64 or int32 [tokens, top-k]. Each is an expert, or -1 for none.
            num_max_dispatch_tokens_per_rank: The cap on tokens, which is the same on every rank.
            cumulative_local_expert_recv_stats: int32 [local experts]. The counts are added to it.
            dispatch_wait_recv_cost_stats: int64 [ranks] or [ranks, ranks]. Adds each wait, in nanoseconds.
            x_global_scale: One FP32 value, for NVFP4. It is the same on every rank.
            topk_weights: [tokens, top-k], of any float type. With them, each rank sums its own experts' rows
                for a token, and combine moves one row for them all. It must get the same ids and weights.

        Returns:
            rows: BF16 [local experts, ranks * cap, hidden]. With `use_fp8`, a pair of e4m3 values of that
                shape and FP32 scales [local experts, ranks * cap, hidden / 128]. See docs/formats.md.
            counts: int32 [local experts]. An expert's rows past its count are not written.
            handle: For `low_latency_combine`.
            event: For `async_finish`. The results hold their values once it or the hook has been used.
            hook: For `return_recv_hook`, or else None.
        """
        return expert_major.dispatch(
            self._low_latency,
            x,
            topk_idx,
            num_max_dispatch_tokens_per_rank,
            num_experts,
            cumulative_local_expert_recv_stats,
            dispatch_wait_recv_cost_stats,
            use_fp8,
            round_scale,
            use_ue8m0,
            async_finish,
            return_recv_hook,
            use_mxfp8,
            use_nvfp4,
            x_global_scale,
            topk_weights,
        )

    @traced_as(traced.combine)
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
        """Return the experts' rows to their tokens, and sum each token's rows by its weights.

        Args:
            x: BF16 [local experts, ranks * cap, hidden], in the order that the dispatch returned.
            topk_idx: int64 or int32 [tokens, top-k], as in the dispatch.
            topk_weights: [tokens, top-k], of any float type.
            zero_copy: Send the rows of `get_next_low_latency_combine_buffer` in place of `x`.
            out: BF16 [tokens, hidden], to hold the sums.
            combine_wait_recv_cost_stats: int64 [ranks] or [ranks, ranks]. Adds each wait, in nanoseconds.
            use_fp8: Compress the rows on their way. `use_logfmt` is another format for that.
            overlap: Send each row once the GEMM that writes `x` has signalled it. See docs/api.md.
            packed_recv_count: It is not read, since the handle knows the counts.

        Returns:
            sums: BF16 [tokens, hidden].
            event: For `async_finish`.
            hook: For `return_recv_hook`, or else None.
        """
        return expert_major.combine(
            self._low_latency,
            x,
            topk_idx,
            topk_weights,
            eager_handle(handle),
            use_logfmt,
            zero_copy,
            async_finish,
            return_recv_hook,
            out,
            combine_wait_recv_cost_stats,
            use_fp8,
            overlap,
            comp_signal,
            block_m,
            threshold,
            num_sms,
            src_signals,
            src_signal_expect_value,
        )

    @traced_as(traced.combine_buffer)
    def get_next_low_latency_combine_buffer(self, handle: Handle) -> torch.Tensor:
        """The BF16 tensor, shaped as dispatch's rows, that `zero_copy=True` sends for this handle."""
        return expert_major.combine_buffer(self._low_latency, eager_handle(handle))

    @traced_as(traced.dispatch_tokens)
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
        slot: int | None = None,
        absent_id: int = -1,
        use_fp8: bool = False,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        use_mxfp8: bool = False,
        use_nvfp4: bool = False,
        x_global_scale: torch.Tensor | None = None,
    ) -> tuple[Rows, torch.Tensor, torch.Tensor, TokenHandle, Hook | None]:
        """Send each token once to every rank that has one of its experts: the token-major layout.

        Args:
            x: BF16 or FP16 [tokens, hidden], or a pair of 8-bit values of that shape and their scales.
            topk_idx: int64 or int32 [tokens, top-k]. Each is an expert, or -1 for none.
            topk_weights: [tokens, top-k], of any float type.
            slot: 0 or 1, to read the rows where they land. They last until this handle's combine, or the next
                dispatch into the slot.
            absent_id: What `ids` holds in place of -1, for expert kernels that need another value there.
            use_fp8: Quantise BF16 rows on their way. It and the rest are as in `low_latency_dispatch`.

        Returns:
            rows: As `x`, or quantised values and their scales, with ranks * cap rows. A row whose ids are all
                -1 is not written.
            ids: [ranks * cap, top-k], of the type of `topk_idx`. Another rank's expert is -1.
            weights: FP32 [ranks * cap, top-k], with zero where the id is -1.
            handle: For `combine_tokens`.
            hook: For `return_recv_hook`, or else None.
        """
        return token_major.dispatch(
            self._low_latency,
            x,
            topk_idx,
            topk_weights,
            num_max_dispatch_tokens_per_rank,
            num_experts,
            cumulative_local_expert_recv_stats,
            dispatch_wait_recv_cost_stats,
            return_recv_hook,
            slot,
            absent_id,
            (use_fp8, round_scale, use_ue8m0, use_mxfp8, use_nvfp4),
            x_global_scale,
        )

    @traced_as(traced.combine_tokens)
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
        """Return one row for each row of `dispatch_tokens`, and sum them by token.

        Args:
            x: BF16 or FP16 [ranks * cap, hidden], to which the experts have applied the weights.
            out: [tokens, hidden] of the type of `x`, to hold the sums.

        Returns:
            sums: [tokens, hidden] of the type of `x`.
            hook: For `return_recv_hook`, or else None.
        """
        return token_major.combine(
            self._low_latency, x, eager_handle(handle), out, combine_wait_recv_cost_stats, return_recv_hook
        )

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Have later calls do without a peer, or with `mask=False` wait for it again."""
        self._masks.update(rank_to_mask, bool(mask))

    def low_latency_query_mask_buffer(self, mask_status: torch.Tensor) -> None:
        """Write 1 for each masked rank, and 0 for each other, to `mask_status`: [ranks] int32."""
        self._masks.read(mask_status)

    def low_latency_clean_mask_buffer(self) -> None:
        """Unmask every rank. One that has missed calls needs `reset()` instead."""
        self._masks.clear()

    # Normal mode.

    @classmethod
    def get_dispatch_config(cls, num_ranks: int) -> Config:
        return default_config(cls.num_sms, num_ranks)

    @classmethod
    def get_combine_config(cls, num_ranks: int) -> Config:
        return default_config(cls.num_sms, num_ranks)

    @staticmethod
    def capture() -> EventOverlap:
        """This point of the current stream, for `previous_event`."""
        return EventHandle()

    def get_comm_stream(self) -> torch.cuda.Stream | None:
        """The stream of calls that have a `previous_event` or `async_finish`. The CPU has none."""
        backend = self._low_latency.backend or self._normal.start_call(mid_trip=True)
        return backend.streams.side_stream if backend.streams else None

    @never_traced
    @marked
    def get_dispatch_layout(
        self,
        topk_idx: torch.Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, OptionalTensor, torch.Tensor, torch.Tensor, EventOverlap]:
        """Count where the tokens go.

        Args:
            topk_idx: int64 or int32 [tokens, top-k]. Each is an expert, or -1 for none.

        Returns:
            num_tokens_per_rank: int32 [ranks].
            num_tokens_per_rdma_rank: int32 [nodes], or None on one node.
            num_tokens_per_expert: int32 [experts]. An expert that a token names twice counts twice.
            is_token_in_rank: bool [tokens, ranks].
            event: For `async_finish`.
        """
        return normal_calls.layout(
            self._normal, topk_idx, num_experts, Timing(previous_event, async_finish), self.num_sms
        )

    @never_traced
    @marked
    def dispatch(
        self,
        x: Rows,
        handle: NormalHandle | None = None,
        num_tokens_per_rank: OptionalTensor = None,
        num_tokens_per_rdma_rank: OptionalTensor = None,
        is_token_in_rank: OptionalTensor = None,
        num_tokens_per_expert: OptionalTensor = None,
        topk_idx: OptionalTensor = None,
        topk_weights: OptionalTensor = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, Any, Any, Any, Any, EventOverlap]:
        """Send each token once to every rank that `is_token_in_rank` names, or that it went to for `handle`.

        Args:
            x: BF16 or FP16 [tokens, hidden], or a pair of 8-bit values of that shape and their scales.
            num_tokens_per_rank: It is not read, and nor is `num_tokens_per_rdma_rank`.
            is_token_in_rank: bool [tokens, ranks], from `get_dispatch_layout`.
            num_tokens_per_expert: int32 [experts], from `get_dispatch_layout`.
            topk_idx: int64 or int32 [tokens, top-k].
            topk_weights: [tokens, top-k], of any float type.
            num_worst_tokens: Return this many rows, so that the host does not wait for their number.

        Returns:
            rows: As `x`, with a row for each received token, ordered by source rank and then by token.
            ids: [received, top-k] of the type of `topk_idx`. Each is a local expert, or -1.
            weights: FP32 [received, top-k].
            counts: A list of each local expert's tokens, which sums every rank's `num_tokens_per_expert` and
                is rounded up to `expert_alignment`. It is empty with `num_worst_tokens`.
            handle: For `combine`. If one was passed, this and the three before it are None.
            event: For `async_finish`.
        """
        return normal_calls.dispatch(
            self._normal,
            x,
            handle,
            is_token_in_rank,
            num_tokens_per_expert,
            topk_idx,
            topk_weights,
            expert_alignment,
            num_worst_tokens,
            self._config(config),
            Timing(previous_event, async_finish),
        )

    @never_traced
    @marked
    def combine(
        self,
        x: torch.Tensor,
        handle: NormalHandle,
        topk_weights: OptionalTensor = None,
        bias: Bias = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[torch.Tensor, OptionalTensor, EventOverlap]:
        """Return a row for each that was received, and sum them by token, with no weights.

        Args:
            x: BF16 or FP16 [received, hidden].
            topk_weights: [received, top-k], of any float type.
            bias: One or two tensors [tokens, hidden] of the type of `x`, which are added to the sums.

        Returns:
            sums: [tokens, hidden] of the type of `x`.
            weights: FP32 [tokens, top-k], the sums of `topk_weights`. It is None without those.
            event: For `async_finish`.
        """
        return normal_calls.combine(
            self._normal,
            x,
            handle,
            topk_weights,
            bias,
            self._config(config),
            Timing(previous_event, async_finish),
        )

    @never_traced
    @marked
    def dispatch_permute(
        self,
        x: Rows,
        topk_idx: torch.Tensor,
        topk_weights: OptionalTensor,
        num_experts: int,
        *,
        alignment: int = 1,
        num_worst_tokens: int = 0,
        num_rows: int | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
    ) -> tuple[Any, OptionalTensor, OptionalTensor, list[int], NormalHandle, EventOverlap]:
        """`get_dispatch_layout`, `dispatch` and `permute` in one, with no copy between the last two.

        Args:
            x: BF16 or FP16 [tokens, hidden], or a pair of 8-bit values of that shape and their scales.
            topk_idx: int64 or int32 [tokens, top-k].
            topk_weights: [tokens, top-k], of any float type.
            num_rows: Goes with `num_worst_tokens`, and is by default `Permutation.worst_rows` of that.

        Returns:
            rows: As `x`, with the rows grouped by expert and each group padded to `alignment`.
            row_weights: FP32 [rows].
            weights: FP32 [received, top-k], as from `dispatch`.
            counts: A list of each local expert's rows. An expert that a token names twice counts once.
            handle: For `unpermute_combine`.
            event: For `async_finish`.
        """
        return normal_calls.dispatch_permute(
            self._normal,
            x,
            topk_idx,
            topk_weights,
            num_experts,
            alignment,
            num_worst_tokens,
            num_rows,
            self._config(config),
            Timing(previous_event, async_finish),
        )

    @never_traced
    @marked
    def unpermute_combine(
        self,
        x: torch.Tensor,
        handle: NormalHandle,
        topk_weights: OptionalTensor = None,
        *,
        bias: Bias = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
    ) -> tuple[torch.Tensor, EventOverlap]:
        """`unpermute` and `combine` in one, for the handle of a `dispatch_permute`.

        Args:
            x: BF16 or FP16 [rows, hidden], in the order that `dispatch_permute` returned.
            topk_weights: The received ones, [received, top-k]. Leave them out if the experts applied them.
            bias: One or two tensors [tokens, hidden] of the type of `x`, which are added to the sums.

        Returns:
            sums: [tokens, hidden] of the type of `x`.
            event: For `async_finish`.
        """
        return normal_calls.unpermute_combine(
            self._normal,
            x,
            handle,
            topk_weights,
            bias,
            self._config(config),
            Timing(previous_event, async_finish),
        )

    def _config(self, config: Config | None) -> Config:
        if config is None:
            return default_config(self.num_sms, self.group_size)
        if not isinstance(config, Config):
            raise ValueError(f"config is a {type(config).__name__}: pass an ll_ep.Config, or None")
        return config
