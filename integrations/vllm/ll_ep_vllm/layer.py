"""Sends each step of an MoE layer the way that suits its size."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernelModularImpl
from vllm.utils.math_utils import cdiv
from vllm.v1.worker import workspace

from .adapters import own_adapters
from .layouts import choose_kernels
from .prepare_finalize import LlEpExpertMajor, LlEpNormal, LlEpPrepareAndFinalize, LlEpTokenMajor
from .step import Step, largest_step

logger = init_logger("vllm.ll_ep")

PER_TOKEN = ("hidden_states", "topk_weights", "topk_ids")


def assemble_layer(
    vllms_own: Callable[..., None], kernel: Any, prepare_finalize: Any, fused_experts: Any
) -> None:
    """In place of `FusedMoEKernel.__init__`, which pairs one way of moving tokens with one expert kernel."""
    if not isinstance(prepare_finalize, LlEpPrepareAndFinalize):
        vllms_own(kernel, prepare_finalize, fused_experts)
        return
    layer = Layer(prepare_finalize, fused_experts)
    # vLLM sees one pair. It warms up that kernel for large batches, so show it the one for prefill.
    shown = layer.prefill or layer.decode
    vllms_own(kernel, shown.prepare_finalize, shown.fused_experts)
    kernel.impl.apply = layer.apply


class Layer:
    def __init__(self, given: LlEpPrepareAndFinalize, given_experts: Any) -> None:
        manager, moe, cap, ranks = given.manager, given.moe, given.cap, given.buffer.group_size
        self._moe, self._cap, self._ranks = moe, cap, ranks
        kernels = choose_kernels(given_experts)

        def pair(mover: LlEpPrepareAndFinalize, experts_type: type) -> Any:
            experts = given_experts
            if type(experts) is not experts_type:
                sizes = (mover.max_num_tokens_per_rank(), ranks) if mover.activation_format.is_batched else ()
                experts = experts_type(moe, given_experts.quant_config, *sizes)
            mover.post_init_setup(experts)
            return FusedMoEKernelModularImpl(mover, experts)

        self._is_batched = kernels.decode.activation_format().is_batched  # type: ignore[attr-defined]
        layout = LlEpExpertMajor if self._is_batched else LlEpTokenMajor
        self.decode = pair(layout(manager, given.buffer, moe, cap), kernels.decode)
        self.prefill = None
        larger = "do not occur"
        if (most := largest_step(moe)) > cap:
            larger = "go in chunks"
            # Normal mode cannot mask a peer.
            if kernels.prefill is not None and not manager.support_fault_tolerance:
                self.prefill = pair(
                    LlEpNormal(manager, manager.normal_buffer_for(moe), moe, most), kernels.prefill
                )
                larger = f"take normal mode with {kernels.prefill.__name__}"
        logger.info_once(
            "ll_ep: steps of up to %d tokens a rank take the %s layout with %s (%s). Larger ones %s",
            cap,
            "expert-major" if self._is_batched else "token-major",
            kernels.decode.__name__,
            kernels.reason,
            larger,
        )

    def apply(self, **call: Any) -> Any:
        step = Step.of(self._moe, self._ranks, len(call["hidden_states"]))
        self.decode.prepare_finalize.has_shared_experts = call.get("shared_experts") is not None
        if self._is_batched:
            self._reserve_decode_workspace(call)
        adapters = own_adapters(self.decode.fused_experts, len(call["hidden_states"]))
        if self.prefill is not None:
            return _apply(self.decode if step.most <= self._cap else self.prefill, call, adapters)
        # Micro-batches hand over to each other in every call, so both must make as many.
        chunks = cdiv(step.most_of_any_micro_batch, self._cap)
        return _apply(self.decode, call, adapters) if chunks <= 1 else self._in_chunks(chunks, call, adapters)

    def _in_chunks(self, chunks: int, call: dict[str, Any], adapters: torch.Tensor | None) -> torch.Tensor:
        outputs = []
        for start in range(0, chunks * self._cap, self._cap):
            tokens = slice(start, start + self._cap)
            chunk = {**call, **{name: call[name][tokens] for name in PER_TOKEN}}
            if start:  # The shared experts run once, on the whole batch.
                chunk.update(shared_experts=None, shared_experts_input=None)
            outputs.append(_apply(self.decode, chunk, None if adapters is None else adapters[tokens]))
        return torch.cat(outputs)

    def _reserve_decode_workspace(self, call: dict[str, Any]) -> None:
        """vLLM sizes its workspace by the largest step alone, and growing it would break earlier graphs."""
        if not workspace.is_workspace_manager_initialized():
            return
        if (manager := workspace.current_workspace_manager()).is_locked():
            return
        experts, moe = self.decode.fused_experts, self._moe
        experts.max_num_tokens = self.decode.prepare_finalize.max_num_tokens_per_rank()
        local, rows = len(call["w1"]), self._ranks * experts.max_num_tokens
        received = torch.empty(local, rows, moe.hidden_dim, device="meta")
        _, *sizes = experts.moe_problem_size(received, call["w1"], call["w2"], call["topk_ids"])
        first, second, output = experts.workspace_shapes(
            *sizes, moe.num_experts, local, None, call["activation"]
        )
        dtype = experts.workspace_dtype(moe.in_dtype)
        manager.get_simultaneous((max(first, output, key=math.prod), dtype), (second, dtype))


def _apply(kernel: Any, call: dict[str, Any], adapters: torch.Tensor | None) -> Any:
    kernel.prepare_finalize.adapters = adapters
    return kernel.apply(**call)
