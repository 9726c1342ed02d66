"""Has SGLang's low-latency dispatcher ask for hooks and pass weights where that pays with ll_ep."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher import deepep

from ll_ep import Buffer

from .buffer import buffers
from .per_token_nvfp4 import send_as_bf16


class Calls:
    """Stands for the buffer in one layer's dispatcher."""

    def __init__(self, buffer: Buffer, wants_hook: bool, weights: torch.Tensor | None) -> None:
        self._buffer, self._weights, self.group_size = buffer, weights, buffer.group_size
        self._finish: dict[str, Any] = {"return_recv_hook": wants_hook, "async_finish": False}

    def low_latency_dispatch(self, x: Any, ids: Any, cap: int, experts: int, **options: Any) -> Any:
        # The ranks must choose alike, and all that they share here is the cap.
        if self._buffer.should_dispatch_weights(cap, x.shape[1], ids.shape[1]):
            options["topk_weights"] = self._weights
        *results, hook = self._buffer.low_latency_dispatch(x, ids, cap, experts, **options | self._finish)
        return *results, hook or _nothing

    def low_latency_combine(self, **arguments: Any) -> Any:
        *results, hook = self._buffer.low_latency_combine(**arguments | self._finish)
        return *results, hook or _nothing


class LowLatencyDispatcher(deepep._DeepEPDispatcherImplLowLatency):
    wants_hook = True
    _weights: torch.Tensor | None = None

    def dispatch_a(self, hidden_states: Any, topk_output: Any, *arguments: Any, **keywords: Any) -> Any:
        ids, weights = topk_output.topk_ids, topk_output.topk_weights
        if len(hidden_states) and not len(ids):
            # Under two-batch overlap, Qwen3-MoE does not route the rows that pad an idle rank's eager step.
            size = len(hidden_states), ids.shape[1]
            topk_output = topk_output._replace(
                topk_ids=ids.new_full(size, -1), topk_weights=weights.new_zeros(size)
            )
        return super().dispatch_a(hidden_states, topk_output, *arguments, **keywords)

    def _dispatch_core(self, hidden_states: Any, topk_ids: Any, topk_weights: Any) -> Any:
        self._weights = topk_weights
        try:
            return super()._dispatch_core(hidden_states, topk_ids, topk_weights)
        finally:
            self._weights = None

    def _get_buffer(self) -> Calls:
        super()._get_buffer()
        return Calls(buffers.decode[-1], self.wants_hook, self._weights)


def check_formats(dispatcher: Any) -> None:
    """Adapt or refuse a layer by its activations, which are known only as the model loads."""
    wire_format, quantisation = dispatcher.deepep_output_dtype.value, dispatcher.quant_config or {}
    if wire_format == "nvfp4" and quantisation.get("nvfp4_per_token_activation"):
        # SGLang's normal mode does not quantise for these experts.
        send_as_bf16(dispatcher, quantises_on_arrival=isinstance(dispatcher, LowLatencyDispatcher))
    if wire_format != "nvfp4" and quantisation.get("input_global_scale") is not None:
        raise ValueError(
            f"this model's experts take nvfp4, not {wire_format}: "
            "leave out --deepep-dispatcher-output-dtype, or unset SGLANG_MOE_NVFP4_DISPATCH"
        )
    if dispatcher.params_dtype == torch.float16:
        raise ValueError("SGLang's DeepEP path takes BF16 activations, not FP16: pass --dtype bfloat16")


def dispatch(sglangs_own: Any, dispatcher: Any, *arguments: Any, **keywords: Any) -> Any:
    """Two-batch overlap calls the halves of this, and so always gets hooks."""
    with _hook_only_if(bool(dispatcher._deepep_dispatch_hooks.hook_dict), dispatcher):
        return sglangs_own(dispatcher, *arguments, **keywords)


def combine(sglangs_own: Any, dispatcher: Any, *arguments: Any, **keywords: Any) -> Any:
    with _hook_only_if(dispatcher.overlap_args is not None, dispatcher):
        return sglangs_own(dispatcher, *arguments, **keywords)


@contextmanager
def _hook_only_if(has_other_work: bool, dispatcher: Any) -> Iterator[None]:
    chosen = dispatcher._get_impl()
    chosen.wants_hook = has_other_work
    try:
        yield
    finally:
        chosen.wants_hook = True


def _nothing() -> None:
    pass
