"""vLLM's prepare and finalize steps of an MoE layer, in each layout."""

from __future__ import annotations

import inspect
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.fused_moe import modular_kernel, topk_weight_and_reduce
from vllm.model_executor.layers.fused_moe.all2all_utils import get_ep_all2all_manager
from vllm.model_executor.layers.fused_moe.utils import moe_kernel_quantize_input
from vllm.v1.worker.ubatching import dbo_current_ubatch_id, dbo_maybe_run_recv_hook

from ll_ep import Buffer

from .options import refuse

FP8_BLOCK = [128, 128]

Hook = Callable[[], None] | None
# Rows, scales, per-expert counts, ids and weights, as vLLM's expert kernels take them.
Prepared = tuple[Any, Any, Any, Any, Any]


def make_prepare_finalize(vllms_own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(vllms_own).bind(*args, **kwargs).arguments
    moe, quant_config = call["moe"], call["quant_config"]
    if not moe.moe_parallel_config.use_all2all_kernels:
        return vllms_own(*args, **kwargs)
    if call.get("use_monolithic"):
        raise refuse("cannot feed a kernel that does its own routing", "pass --moe-backend triton")
    is_fp8 = quant_config is not None and quant_config.quant_dtype is not None
    if is_fp8 and (quant_config.quant_dtype != torch.float8_e4m3fn or quant_config.block_shape != FP8_BLOCK):
        given = f"{quant_config.quant_dtype} in blocks of {quant_config.block_shape}"
        raise refuse(f"sends unquantised or block-FP8 activations, not {given}", "use another backend")
    batched = moe.activation_format.is_batched
    if batched and moe.in_dtype != torch.bfloat16:
        raise refuse("feeds batched kernels only from BF16", "pass --dtype bfloat16")
    buffer = (call.get("all2all_manager") or get_ep_all2all_manager()).buffer_for(moe)
    return (LlEpExpertMajor if batched else LlEpTokenMajor)(buffer, moe.max_num_tokens)


class LlEpPrepareAndFinalize(modular_kernel.FusedMoEPrepareAndFinalizeModular):
    def __init__(self, buffer: Buffer, cap: int) -> None:
        super().__init__()
        self.buffer, self.cap = buffer, cap
        self.handles: dict[int, Any] = {}  # By micro-batch.

    @abstractmethod
    def dispatch(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, experts: int, fp8: Any
    ) -> tuple[Any, Hook, Callable[[], Prepared]]:
        """`fp8` is the quantisation to apply, if any. Returns the handle, the hook and what follows it."""

    @abstractmethod
    def combine(
        self,
        handle: Any,
        y: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        reducer: Any,
        out: torch.Tensor,
    ) -> Hook: ...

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
    ) -> tuple[Hook, Callable[[], Prepared]]:
        if apply_router_weight_on_input:  # vLLM does this for top-1 alone.
            a1 = a1 * topk_weights.to(a1.dtype)
        fp8 = None if defer_input_quant or quant_config.quant_dtype is None else quant_config
        handle, hook, receiver = self.dispatch(a1, topk_ids, topk_weights.float(), num_experts, fp8)
        self.handles[dbo_current_ubatch_id()] = handle
        return hook, receiver

    def finalize_async(
        self,
        output: torch.Tensor,
        fused_expert_output: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        apply_router_weight_on_input: bool,
        weight_and_reduce_impl: Any,
    ) -> tuple[Hook, Callable[[], None]]:
        weights = torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights
        handle = self.handles.pop(dbo_current_ubatch_id())
        dbo_maybe_run_recv_hook()  # The other micro-batch's, which vLLM holds only one of.
        hook = self.combine(
            handle, fused_expert_output, topk_ids, weights.float(), weight_and_reduce_impl, output
        )
        return hook, lambda: None

    def prepare(self, *args: Any, **kwargs: Any) -> Prepared:
        hook, receiver = self.prepare_async(*args, **kwargs)
        assert hook is not None
        hook()
        return receiver()

    def finalize(self, *args: Any, **kwargs: Any) -> None:
        hook, _ = self.finalize_async(*args, **kwargs)
        assert hook is not None
        hook()


class LlEpExpertMajor(LlEpPrepareAndFinalize):
    activation_format = modular_kernel.FusedMoEActivationFormat.BatchedExperts

    def max_num_tokens_per_rank(self) -> int:
        return self.cap

    def dispatch(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, experts: int, fp8: Any
    ) -> tuple[Any, Hook, Callable[[], Prepared]]:
        received, counts, handle, _, hook = self.buffer.low_latency_dispatch(
            x, ids, self.cap, experts, use_fp8=fp8 is not None, return_recv_hook=True
        )
        rows, scales = received if isinstance(received, tuple) else (received, None)
        metadata = modular_kernel.ExpertTokensMetadata(expert_num_tokens=counts, expert_num_tokens_cpu=None)
        return handle, hook, lambda: (rows, scales, metadata, None, None)

    def combine(
        self,
        handle: Any,
        y: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        reducer: Any,
        out: torch.Tensor,
    ) -> Hook:
        return self.buffer.low_latency_combine(y, ids, weights, handle, return_recv_hook=True, out=out)[2]


class LlEpTokenMajor(LlEpPrepareAndFinalize):
    activation_format = modular_kernel.FusedMoEActivationFormat.Standard

    def max_num_tokens_per_rank(self) -> None:
        return None

    def dispatch(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, experts: int, fp8: Any
    ) -> tuple[Any, Hook, Callable[[], Prepared]]:
        sent = (
            x if fp8 is None else moe_kernel_quantize_input(x, None, fp8.quant_dtype, False, fp8.block_shape)
        )
        received, ids, weights, handle, hook = self.buffer.dispatch_tokens(
            sent, ids, weights, self._step_cap(), experts, return_recv_hook=True
        )
        rows, scales = received if isinstance(received, tuple) else (received, None)
        # Not all of vLLM's kernels take -1, but all skip an expert of another rank.
        elsewhere = experts - 1 if self.buffer.rank == 0 else 0
        return handle, hook, lambda: (rows, scales, None, ids.where(ids >= 0, elsewhere), weights)

    def combine(
        self,
        handle: Any,
        y: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        reducer: Any,
        out: torch.Tensor,
    ) -> Hook:
        if isinstance(reducer, topk_weight_and_reduce.TopKWeightAndReduceDelegate):
            reducer = topk_weight_and_reduce.TopKWeightAndReduceContiguous()
        rows = reducer.apply(None, y, weights, ids, apply_router_weight_on_input=False)
        return self.buffer.combine_tokens(rows, handle, out=out, return_recv_hook=True)[1]

    def _step_cap(self) -> int:
        """The most tokens of any rank in this step, so that a decode's kernels get few rows."""
        step = get_forward_context().dp_metadata if is_forward_context_available() else None
        return self.cap if step is None else max(int(step.num_tokens_across_dp_cpu.max()), 1)
