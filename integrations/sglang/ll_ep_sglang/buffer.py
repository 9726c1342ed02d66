"""The buffer that SGLang's DeepEP dispatcher gets."""

from __future__ import annotations

import logging
from typing import Any

import torch
import torch.distributed as dist
from sglang.srt.layers.moe.token_dispatcher.deepep import DeepEPBuffer
from sglang.srt.runtime_context import get_device

from ll_ep import Buffer

logger = logging.getLogger("ll_ep")

# One per process. SGLang keeps its buffer there, and reads it back itself.
_engine_state = DeepEPBuffer._state


class SglangBuffer(Buffer):
    # Two-batch overlap keeps this many SMs from its GEMMs. None is held between a send and its hook.
    num_sms = 0


def shared_buffer(
    group: dist.ProcessGroup,
    hidden_size: int,
    param_bytes: int,
    deepep_mode: Any,
    num_max_dispatch_tokens_per_rank: int,
    num_experts: int,
) -> Any:
    """The buffer of all layers, which the first call creates. It takes `get_deepep_buffer`'s arguments."""
    state = _engine_state()
    if state.buffer is None:
        cap = num_max_dispatch_tokens_per_rank
        nbytes = Buffer.get_low_latency_rdma_size_hint(cap, hidden_size, group.size(), num_experts)
        # Sooner than SGLang's watchdog, which would end the server without naming the silent rank.
        timeout_s = get_device().watchdog_timeout / 2
        state.buffer = SglangBuffer(group, num_rdma_bytes=nbytes, low_latency_mode=True, timeout_s=timeout_s)
        state.hidden_size, state.num_experts = hidden_size, num_experts
        state.num_max_dispatch_tokens_per_rank = cap
        logger.info(
            "ll_ep carries the expert traffic of %d ranks on its %s backend, with up to %d tokens a rank",
            group.size(),
            state.buffer.backend,
            cap,
        )
    return state.buffer


def check_formats(dispatcher: Any) -> None:
    """Refuse a layer whose activations ll_ep cannot carry. They are known only as the model loads."""
    wire_format = dispatcher.deepep_output_dtype.value
    if (dispatcher.quant_config or {}).get("input_global_scale") is not None:
        wire_format = "nvfp4"
    if wire_format not in ("bf16", "fp8"):
        raise ValueError(
            f"--ep-backend ll_ep dispatches bf16 or fp8, but this model dispatches {wire_format}: "
            "serve a BF16 or FP8 checkpoint, or leave out --ep-backend"
        )
    if dispatcher.params_dtype == torch.float16:
        raise ValueError("--ep-backend ll_ep takes BF16 activations, not FP16: pass --dtype bfloat16")


def raise_faults(*_arguments: object, **_keywords: object) -> None:
    """Raise what the device has reported so far, such as a `PeerTimeout`."""
    if (buffer := _engine_state().buffer) is not None:
        buffer.check(wait=False)
