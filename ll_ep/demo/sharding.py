"""Spreads a transformers model's experts over the ranks of a group."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .. import Buffer


class ShardedExperts(nn.Module):
    """Stands in for a layer's experts, and keeps only this rank's share of them."""

    def __init__(self, experts: Any, buffer: Buffer, cap: int) -> None:
        super().__init__()
        self.buffer, self.cap, self.num_experts = buffer, cap, experts.num_experts
        own = buffer.local_experts(self.num_experts)
        for weights in experts.parameters():
            weights.data = weights.data[own.start : own.stop].clone()
        experts.num_experts = len(own)
        self.local = experts

    def forward(self, hidden_states: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        rows, counts, handle, _, _ = self.buffer.low_latency_dispatch(
            hidden_states, ids, self.cap, self.num_experts, use_fp8=False
        )
        assert isinstance(rows, torch.Tensor)
        filled = torch.arange(rows.shape[1], device=rows.device) < counts[:, None]
        expert, row = filled.nonzero(as_tuple=True)
        if len(expert):
            rows[expert, row] = self.local(rows[expert, row], expert[:, None], rows.new_ones(len(expert), 1))
        return self.buffer.low_latency_combine(rows, ids, weights.float(), handle)[0]


def find_experts(model: nn.Module) -> dict[str, Any]:
    """The modules, by name, that hold a layer's experts as stacked weights."""
    found = {
        name: module
        for name, module in model.named_modules()
        if type(module).__name__.endswith("Experts")
        and {len(weights) for weights in module.parameters()} == {getattr(module, "num_experts", None)}
    }
    if not found:
        raise ValueError(f"{type(model).__name__} has no stacked experts: choose a mixture-of-experts model")
    return found


def shard(model: Any, group: dist.ProcessGroup, device: torch.device, cap: int) -> Buffer:
    layers = find_experts(model)
    experts = max(layer.num_experts for layer in layers.values())
    hidden = model.config.get_text_config().hidden_size
    nbytes = Buffer.get_low_latency_rdma_size_hint(cap, hidden, group.size(), experts)
    buffer = Buffer(group, num_rdma_bytes=nbytes, low_latency_mode=True, device=device)
    for name, layer in layers.items():
        model.set_submodule(name, ShardedExperts(layer, buffer, cap))
    return buffer
