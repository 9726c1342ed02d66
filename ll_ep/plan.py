"""What all calls of one shape on one rank have in common, worked out once."""

from __future__ import annotations

import torch

from .layout import BufferLayout
from .shape import Format, Shape


class Plan:
    def __init__(
        self, shape: Shape, rank: int, device: torch.device, buffer_bytes: int, shrink: bool, owner: object
    ) -> None:
        needed = BufferLayout.holding(shape, shrink).nbytes
        if needed > buffer_bytes:
            raise ValueError(
                f"the buffer has {buffer_bytes} bytes, but this call needs {needed}: create it with "
                f"num_rdma_bytes=Buffer.get_low_latency_rdma_size_hint({shape.cap}, {shape.hidden}, "
                f"{shape.ranks}, {shape.experts}, num_topk={shape.topk}{', enable_shrink=True' * shrink})"
            )
        self.shape = shape
        self.device = device
        self.owner = owner
        self.local_experts = shape.local_experts(rank)
        self.rows_size = (self.local_experts, shape.expert_rows, shape.hidden)
        self._value_type = torch.bfloat16 if shape.format is Format.BF16 else torch.float8_e4m3fn
        self._scale_type = torch.int32 if shape.format is Format.FP8_UE8M0 else torch.float32
        self._scales_size = (self.local_experts, shape.expert_rows, shape.scale_words)
        self._scales_strides = (shape.expert_rows * shape.scale_words, 1, shape.expert_rows)

    def new_outputs(self) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]:
        """Room for a dispatch's values, scales (column-major, as the GEMMs want) and counts."""
        values = torch.empty(self.rows_size, dtype=self._value_type, device=self.device)
        counts = torch.empty(self.local_experts, dtype=torch.int32, device=self.device)
        if self.shape.format is Format.BF16:
            return values, None, counts
        scales = torch.empty_strided(
            self._scales_size, self._scales_strides, dtype=self._scale_type, device=self.device
        )
        return values, scales, counts
