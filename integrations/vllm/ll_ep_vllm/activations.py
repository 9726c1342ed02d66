"""Where a layer's rows are quantised: before they travel if each has its own scales, or else on arrival."""

from __future__ import annotations

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.utils import moe_kernel_quantize_input

FP8_BLOCK = [128, 128]
BYTE_TYPES = (torch.float8_e4m3fn, torch.int8)

Rows = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


def is_block_fp8(quant_config: Any) -> bool:
    return bool(quant_config.quant_dtype == torch.float8_e4m3fn and quant_config.block_shape == FP8_BLOCK)


def values_and_scales(rows: Rows) -> tuple[torch.Tensor, torch.Tensor | None]:
    return rows if isinstance(rows, tuple) else (rows, None)


class Activations:
    def __init__(self, quant_config: Any, experts_quantise: bool) -> None:
        self._config = quant_config
        self.are_quantised = quant_config.quant_dtype is not None and not experts_quantise
        is_dynamic = quant_config.quant_dtype in BYTE_TYPES and quant_config.a1_scale is None
        by_row = quant_config.per_act_token_quant or quant_config.block_shape is not None
        self._travel_quantised = self.are_quantised and is_dynamic and by_row
        self.are_block_fp8 = self._travel_quantised and is_block_fp8(quant_config)
        self._share_a_scale = is_dynamic and not by_row

    def to_send(self, x: torch.Tensor) -> Rows:
        if not self._travel_quantised:
            return x
        # vLLM's kernels cannot be launched on no rows, which a rank's last chunks may have.
        values, scales = self._quantise(x if len(x) else x.new_zeros(1, x.shape[1]), for_experts=False)
        return (values, scales) if len(x) else (values[:0], scales[:0])

    def for_experts(
        self, received: Rows, ids: torch.Tensor, absent_id: int
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        if isinstance(received, tuple):
            return received
        if self._share_a_scale:  # A row that holds no token holds anything, which must not set that scale.
            received = received.where((ids != absent_id).any(1, keepdim=True), 0)
        return self._quantise(received, for_experts=True) if self.are_quantised else (received, None)

    def _quantise(self, x: torch.Tensor, for_experts: bool) -> tuple[torch.Tensor, torch.Tensor]:
        config = self._config
        values, scales = moe_kernel_quantize_input(
            x,
            config.a1_gscale if config.use_nvfp4_w4a4 else config.a1_scale,
            config.quant_dtype,
            config.per_act_token_quant,
            config.block_shape,
            is_scale_swizzled=for_experts and config.is_scale_swizzled,
            is_scale_transposed=for_experts and config.is_scale_transposed,
            mx_alignment=config.mx_alignment,
        )
        return values, scales
