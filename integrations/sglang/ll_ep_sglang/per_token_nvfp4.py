"""NVFP4 with a scale for each token, which no format of ll_ep's has. Rows travel as BF16 instead."""

from __future__ import annotations

from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher import deepep

# The masked GEMM reads block scales in tiles of 4 x 32 rows by 4 blocks.
TILE_QUARTERS, QUARTER_ROWS, TILE_BLOCKS = 4, 32, 4


def send_as_bf16(dispatcher: Any, quantises_on_arrival: bool) -> None:
    dispatcher.deepep_output_dtype = type(dispatcher.deepep_output_dtype).BF16
    if quantises_on_arrival:
        receive = type(dispatcher).dispatch_b
        dispatcher.dispatch_b = lambda *given, **named: _quantised(receive(dispatcher, *given, **named))


def _quantised(received: Any) -> Any:
    """Each row has its own scales, so it gets the bits that its sender would have given it."""
    by_expert = received.hidden_states.shape[:2]
    values, block_scales, token_scales = (
        each.unflatten(0, by_expert)
        for each in deepep._quantize_per_token_nvfp4(received.hidden_states.flatten(0, 1))
    )
    return received._replace(
        hidden_states=values, hidden_states_scale=_in_tiles(block_scales), per_token_scale=token_scales
    )


def _in_tiles(scales: torch.Tensor) -> torch.Tensor:
    """From [experts, rows, blocks] to the layout of docs/formats.md."""
    _, rows, blocks = scales.shape
    padding = 0, -blocks % TILE_BLOCKS, 0, -rows % (TILE_QUARTERS * QUARTER_ROWS)
    tiles = torch.nn.functional.pad(scales, padding).unflatten(2, (-1, TILE_BLOCKS))
    in_memory: torch.Tensor = (
        tiles.unflatten(1, (-1, TILE_QUARTERS, QUARTER_ROWS)).transpose(2, 4).contiguous()
    )
    return in_memory.permute(3, 4, 1, 5, 2, 0).view(torch.float8_e4m3fn)
