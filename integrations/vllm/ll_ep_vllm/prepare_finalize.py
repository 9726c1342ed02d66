"""vLLM's prepare and finalize steps of an MoE layer: both low-latency layouts, and normal mode."""

from __future__ import annotations

import functools
import inspect
import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from vllm.model_executor.layers.fused_moe import modular_kernel, topk_weight_and_reduce
from vllm.model_executor.layers.fused_moe.all2all_utils import get_ep_all2all_manager
from vllm.model_executor.layers.fused_moe.experts.batched_deep_gemm_moe import BatchedDeepGemmExperts
from vllm.model_executor.layers.fused_moe.experts.fused_batched_moe import BatchedTritonExperts
from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used
from vllm.utils.math_utils import round_up
from vllm.v1.worker.ubatching import dbo_current_ubatch_id, dbo_enabled, dbo_maybe_run_recv_hook

from ll_ep import Buffer

from .activations import Activations, Rows, is_block_fp8, values_and_scales
from .adapters import with_adapters, without_adapters
from .options import LAYOUT, Options, refuse
from .step import Step, largest_step

# DeepGEMM's masked GEMM stores whole tiles of rows, so an expert's rows must end where a tile does.
MASKED_ROWS = 256

Format = modular_kernel.FusedMoEActivationFormat
Hook = Callable[[], None]
# Rows, scales, per-expert counts, ids and weights, as vLLM's expert kernels take them.
Prepared = tuple[Any, Any, Any, Any, Any]
Result = TypeVar("Result")


class Batch(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    experts: int
    activations: Activations
    step: Step
    adapters: torch.Tensor | None


class Dispatched(NamedTuple):
    handle: Any
    hook: Hook | None
    receiver: Callable[[], Prepared]  # vLLM calls it after the hook, and just before the experts.


def make_prepare_finalize(vllms_own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(vllms_own).bind(*args, **kwargs).arguments
    moe, quant_config = call["moe"], call["quant_config"]
    if not moe.moe_parallel_config.use_all2all_kernels:
        return vllms_own(*args, **kwargs)
    if call.get("use_monolithic"):
        raise refuse("cannot feed a kernel that does its own routing", "pass --moe-backend triton")
    batched = moe.activation_format.is_batched
    is_plain = quant_config is None or quant_config.quant_dtype is None
    if batched and (moe.in_dtype != torch.bfloat16 or not (is_plain or is_block_fp8(quant_config))):
        remedy = f"leave out {LAYOUT} and --moe-backend, and vLLM's ordinary kernels take this model"
        raise refuse("feeds batched kernels only with BF16, or block FP8 made from it", remedy)
    manager = call.get("all2all_manager") or get_ep_all2all_manager()
    cap = min(Options.current().decode_cap, largest_step(moe))
    buffer = manager.buffer_for(moe, round_up(cap, _tokens_per_tile(moe.ep_size)))
    return (LlEpExpertMajor if batched else LlEpTokenMajor)(manager, buffer, moe, cap)


def _tokens_per_tile(ranks: int) -> int:
    return MASKED_ROWS // math.gcd(MASKED_ROWS, ranks)


class LlEpPrepareAndFinalize(modular_kernel.FusedMoEPrepareAndFinalizeModular):
    def __init__(self, manager: Any, buffer: Buffer, moe: Any, cap: int) -> None:
        """`cap` is the most tokens that a rank brings to one call."""
        super().__init__()
        self.manager, self.buffer, self.moe, self.cap = manager, buffer, moe, cap
        self.experts: Any = None
        self.has_shared_experts = False  # vLLM runs them between a combine and its hook.
        self.adapters: torch.Tensor | None = None  # Of the next call's tokens, with LoRA.
        self._handles: dict[int, Any] = {}  # By micro-batch.

    @functools.cached_property
    def _ones(self) -> torch.Tensor:
        """vLLM's eager first step makes them, so that no graph has to."""
        return torch.ones(self.cap, 1, dtype=torch.float32, device=self.buffer.device)

    @abstractmethod
    def dispatch(self, batch: Batch) -> Dispatched: ...

    @abstractmethod
    def combine(
        self, handle: Any, y: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, out: torch.Tensor
    ) -> tuple[Hook | None, Hook]:
        """Returns the hook, and what follows it."""

    def post_init_setup(self, fused_experts: Any) -> None:
        self.experts = fused_experts

    def topk_indices_dtype(self) -> None:
        return None

    def num_dispatchers(self) -> int:
        return self.buffer.group_size

    def output_is_reduced(self) -> bool:
        return True

    def supports_async(self) -> bool:
        return True

    def prepare_async(
        self,
        a1: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        num_experts: int,
        expert_map: torch.Tensor | None,
        apply_router_weight_on_input: bool,
        quant_config: Any,
        defer_input_quant: bool = False,
    ) -> tuple[Hook | None, Callable[[], Prepared]]:
        if apply_router_weight_on_input:  # vLLM does this for top-1 alone.
            a1 = a1 * topk_weights.to(a1.dtype)
        activations = Activations(quant_config, defer_input_quant)
        step = Step.of(self.moe, self.buffer.group_size, len(a1))
        batch = Batch(a1, topk_ids, topk_weights.float(), num_experts, activations, step, self.adapters)
        handle, hook, receiver = self.dispatch(batch)
        self._handles[dbo_current_ubatch_id()] = handle
        return hook, receiver

    def finalize_async(
        self,
        output: torch.Tensor,
        fused_expert_output: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        apply_router_weight_on_input: bool,
        weight_and_reduce_impl: Any,
    ) -> tuple[Hook | None, Hook]:
        y, weights = fused_expert_output, topk_weights.float()
        if not self.activation_format.is_batched:  # One row for each token goes back, already weighted.
            reducer = weight_and_reduce_impl
            if isinstance(reducer, topk_weight_and_reduce.TopKWeightAndReduceDelegate):
                reducer = topk_weight_and_reduce.TopKWeightAndReduceContiguous()
            y = reducer.apply(None, y, weights, topk_ids, apply_router_weight_on_input)
        elif apply_router_weight_on_input:
            weights = self._ones[: len(weights)]
        dbo_maybe_run_recv_hook()  # The other micro-batch's, which vLLM holds only one of.
        return self.combine(self._handles.pop(dbo_current_ubatch_id()), y, topk_ids, weights, output)

    def prepare(self, *args: Any, **kwargs: Any) -> Prepared:
        return _at_once(*self.prepare_async(*args, **kwargs))

    def finalize(self, *args: Any, **kwargs: Any) -> None:
        _at_once(*self.finalize_async(*args, **kwargs))

    def _overlaps_combine(self) -> bool:
        """A call is faster with no hook, so it has one only if vLLM has work to put before that."""
        return self.has_shared_experts or dbo_enabled()

    def _call_cap(self, step: Step) -> int:
        """No more than this step needs, so that a small one gives the experts few rows."""
        return max(min(step.most, self.cap), 1)


class LlEpExpertMajor(LlEpPrepareAndFinalize):
    """Decode steps, for vLLM's batched kernels."""

    activation_format = Format.BatchedExperts

    def max_num_tokens_per_rank(self) -> int:
        return int(round_up(self.cap, _tokens_per_tile(self.buffer.group_size)))

    def dispatch(self, batch: Batch) -> Dispatched:
        cap, as_fp8 = self._call_cap(batch.step), batch.activations.are_quantised
        sums_on_ranks = self.buffer.should_dispatch_weights(
            min(batch.step.most, cap), batch.x.shape[1], batch.ids.shape[1]
        )
        received, counts, handle, _, hook = self.buffer.low_latency_dispatch(
            batch.x,
            batch.ids,
            cap,
            batch.experts,
            use_fp8=as_fp8,
            round_scale=as_fp8 and is_deep_gemm_e8m0_used(),  # As vLLM's own quantiser does.
            use_ue8m0=as_fp8 and self.experts.supports_packed_ue8m0_act_scales(),
            return_recv_hook=dbo_enabled(),
            topk_weights=batch.weights if sums_on_ranks else None,
        )

        def receiver() -> Prepared:
            self.experts.max_num_tokens = cap  # The kernel shapes its output by this.
            metadata = modular_kernel.ExpertTokensMetadata(counts, expert_num_tokens_cpu=None)
            return *values_and_scales(received), metadata, None, None

        return Dispatched(handle, hook, receiver)

    def combine(
        self, handle: Any, y: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, out: torch.Tensor
    ) -> tuple[Hook | None, Hook]:
        hooked = self._overlaps_combine()
        hook = self.buffer.low_latency_combine(y, ids, weights, handle, return_recv_hook=hooked, out=out)[2]
        return hook, lambda: None

    def _call_cap(self, step: Step) -> int:
        if isinstance(self.experts, BatchedTritonExperts):
            return super()._call_cap(step)
        if isinstance(self.experts, BatchedDeepGemmExperts):
            return int(round_up(super()._call_cap(step), _tokens_per_tile(self.buffer.group_size)))
        return self.max_num_tokens_per_rank()  # Other kernels may have sized memory of their own by it.


class RowPerToken(LlEpPrepareAndFinalize):
    """For vLLM's ordinary kernels, which take one row for each token."""

    activation_format = Format.Standard

    def max_num_tokens_per_rank(self) -> None:
        return None

    def _absent_id(self, batch: Batch) -> int:
        """Only some kernels take -1, but all skip an expert of another rank."""
        if self.experts is not None and self.experts.activation_format() == Format.PaddedStandard:
            return -1
        return batch.experts - 1 if self.buffer.rank == 0 else 0

    def _for_experts(
        self, batch: Batch, received: Rows, ids: torch.Tensor, weights: torch.Tensor
    ) -> Prepared:
        if batch.adapters is not None:
            ids, weights = without_adapters(self.experts, ids, weights)
        return *batch.activations.for_experts(received, ids, self._absent_id(batch)), None, ids, weights


class LlEpTokenMajor(RowPerToken):
    """Decode steps."""

    def dispatch(self, batch: Batch) -> Dispatched:
        as_fp8 = batch.activations.are_block_fp8 and batch.x.dtype == torch.bfloat16
        received, ids, weights, handle, hook = self.buffer.dispatch_tokens(
            batch.x if as_fp8 else batch.activations.to_send(batch.x),
            *with_adapters(batch.ids, batch.weights, batch.adapters),
            self._call_cap(batch.step),
            batch.experts,
            return_recv_hook=dbo_enabled(),
            slot=dbo_current_ubatch_id(),
            absent_id=self._absent_id(batch),
            use_fp8=as_fp8,
            round_scale=as_fp8 and is_deep_gemm_e8m0_used(),
        )
        return Dispatched(handle, hook, lambda: self._for_experts(batch, received, ids, weights))

    def combine(
        self, handle: Any, y: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, out: torch.Tensor
    ) -> tuple[Hook | None, Hook]:
        hook = self.buffer.combine_tokens(y, handle, out=out, return_recv_hook=self._overlaps_combine())[1]
        return hook, lambda: None


class LlEpNormal(RowPerToken):
    """Steps above the decode cap, which stream through normal mode's rings."""

    def dispatch(self, batch: Batch) -> Dispatched:
        x, ids, weights, experts, activations, step, adapters = batch
        sent, choices = activations.to_send(x), with_adapters(ids, weights, adapters)
        # vLLM's LoRA takes as many rows as this rank's tokens to be those tokens.
        rows = step.total + (adapters is not None and step.total == len(x))

        def call() -> tuple[Any, ...]:
            per_rank, per_node, per_expert, in_rank, _ = self.buffer.get_dispatch_layout(ids, experts)
            # With room for every token of the step, the host need not wait for a count. So a graph can hold
            # the call, and no routing takes more memory than vLLM's profile run did.
            layout = (per_rank, per_node, in_rank, per_expert)
            return self.buffer.dispatch(sent, None, *layout, *choices, num_worst_tokens=rows)

        (received, local_ids, received_weights, _, handle, _), hook = self._beside_compute(call)

        def receiver() -> Prepared:
            first = self.buffer.local_experts(experts).start
            global_ids = (local_ids + first).where(local_ids >= 0, self._absent_id(batch))
            return self._for_experts(batch, received, global_ids, received_weights)

        return Dispatched(handle, hook, receiver)

    def combine(
        self, handle: Any, y: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, out: torch.Tensor
    ) -> tuple[Hook | None, Hook]:
        sums, hook = self._beside_compute(lambda: self.buffer.combine(y, handle)[0])

        def receiver() -> None:
            out.copy_(sums)

        return hook, receiver

    def _beside_compute(self, call: Callable[[], Result]) -> tuple[Result, Hook]:
        """With dual-batch overlap, the call runs on the buffer's stream until its hook.

        `async_finish` would mark its tensors as shared between streams, and torch reuses none of those within
        a capture. They need no mark: the hook keeps the inputs alive, and the buffer's stream, which owns the
        outputs, waits for their readers before each call.
        """
        side = self.buffer.get_comm_stream() if dbo_enabled() else None
        if side is None:
            return call(), lambda: None
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            result = call()
        done = side.record_event()

        def hook(_inputs: object = call) -> None:
            torch.cuda.current_stream().wait_event(done)

        return result, hook


def _at_once(hook: Hook | None, receiver: Callable[[], Result]) -> Result:
    if hook is not None:
        hook()
    return receiver()
