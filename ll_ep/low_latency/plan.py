"""What all calls of one shape on one rank have in common, worked out once."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from ..common.formats import Format
from ..common.shape import Shape, ceil_div
from .layout import TILE_ROWS, BufferLayout, ScalesLayout

Allocate = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]

TOKEN_TYPES = {
    Format.BF16: (torch.bfloat16, None),
    Format.FP16: (torch.float16, None),
    Format.FP8: (torch.float8_e4m3fn, torch.float32),
    Format.FP8_ROUND_SCALE: (torch.float8_e4m3fn, torch.float32),
    Format.FP8_UE8M0: (torch.float8_e4m3fn, torch.uint8),
    Format.MXFP8: (torch.float8_e4m3fn, torch.uint8),
    Format.NVFP4: (torch.uint8, torch.float8_e4m3fn),
}


class TensorLayout(NamedTuple):
    size: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def output_layouts(shape: Shape, experts: int) -> tuple[TensorLayout, TensorLayout | None]:
    """Of an expert-major dispatch's values and scales."""
    rows, hidden, words, scales = shape.expert_rows, shape.hidden, shape.scale_words, ScalesLayout.of(shape)
    if shape.format is Format.NVFP4:
        # As FlashInfer's masked GEMM takes them: the experts come last, though they lie outermost.
        size = (32, 4, ceil_div(rows, TILE_ROWS), 4, words, experts)
        strides = (16, 4, 4 * scales.tile_stride, 1, 4 * scales.word_stride, 4 * scales.expert_stride)
        width = shape.value_bytes
        return TensorLayout((rows, width, experts), (width, 1, rows * width), torch.uint8), TensorLayout(
            size, strides, torch.float8_e4m3fn
        )
    values = TensorLayout((experts, rows, hidden), (rows * hidden, hidden, 1), torch.float8_e4m3fn)
    if shape.format is Format.BF16:
        return values._replace(dtype=torch.bfloat16), None
    scale_type = torch.int32 if shape.format.has_byte_scales else torch.float32
    return values, TensorLayout(
        (experts, rows, words), (scales.expert_stride, 1, scales.word_stride), scale_type
    )


def token_layouts(shape: Shape) -> tuple[TensorLayout, TensorLayout | None]:
    """The same of a token-major dispatch."""

    def dense(row_bytes: int, dtype: torch.dtype, column: int = 0) -> TensorLayout:
        width = row_bytes // dtype.itemsize
        return TensorLayout((shape.received_rows, width), (1, column) if column else (width, 1), dtype)

    value_type, scale_type = shape.given_types or TOKEN_TYPES[shape.format]
    column = shape.compaction.scale_column if shape.compaction else 0
    scales = dense(4 * shape.scale_words, scale_type, column) if scale_type else None
    return dense(shape.value_bytes, value_type), scales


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
        self.values, self.scales = (
            token_layouts(shape) if shape.is_token_major else output_layouts(shape, self.local_experts)
        )
        self.counts = TensorLayout((self.local_experts,), (1,), torch.int32)
        self.combines: dict[tuple[Format, int], Plan] = {}  # A dispatch's, by the rows that return.

    def new_rows(self, empty: Allocate) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Room for a dispatch's values and scales."""
        return empty(*self.values), None if self.scales is None else empty(*self.scales)

    def choices(self, id_type: torch.dtype) -> tuple[TensorLayout, TensorLayout]:
        """Of a token-major dispatch's ids and weights."""
        size, strides = (self.shape.expert_rows, self.shape.topk), (self.shape.topk, 1)
        return TensorLayout(size, strides, id_type), TensorLayout(size, strides, torch.float32)
