"""Takes each token's LoRA adapter to its experts, in columns that double the token's ids and weights."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from vllm.forward_context import get_forward_context
from vllm.v1.worker.ubatching import dbo_current_ubatch_id, dbo_enabled

NO_ADAPTER = -1
SENDS_ADAPTERS = "allgather_reducescatter"


def allow_adapters(vllms_own: Callable[[Any], None], layer: Any) -> None:
    """vLLM goes by the backend's name to tell whether adapters are sent."""
    parallel = layer.moe_config.moe_parallel_config
    presented, parallel.all2all_backend = parallel.all2all_backend, SENDS_ADAPTERS
    try:
        vllms_own(layer)
    finally:
        parallel.all2all_backend = presented


def own_adapters(experts: Any, tokens: int) -> torch.Tensor | None:
    """Those of the tokens of this micro-batch, or None if the layer has no LoRA."""
    if (lora := getattr(experts, "_lora_context", None)) is None:
        return None
    first = 0
    if dbo_enabled():
        first = get_forward_context().ubatch_slices[dbo_current_ubatch_id()].token_slice.start
    adapters: torch.Tensor = lora.punica_wrapper.token_mapping_meta.token_lora_mapping
    return adapters[first : first + tokens]


def with_adapters(
    ids: torch.Tensor, weights: torch.Tensor, adapters: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """A rank gets only the weights of its own experts, so each choice has a twin that names the adapter."""
    if adapters is None:
        return ids, weights
    return ids.repeat(1, 2), torch.cat([weights, (adapters - NO_ADAPTER)[:, None].expand_as(weights)], 1)


def without_adapters(
    experts: Any, ids: torch.Tensor, weights: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Hands the received rows' adapters to `experts`."""
    weights, adapters = weights.chunk(2, 1)
    # After a fault they are NaN, and must not lead a kernel astray.
    experts._lora_context.local_token_lora_mapping = adapters.amax(1).nan_to_num().int() + NO_ADAPTER
    return ids.chunk(2, 1)[0].contiguous(), weights.contiguous()
