"""FP8 encoding in torch operations, byte for byte as csrc/common/formats.cuh does it."""

from __future__ import annotations

import torch
from torch.nn.functional import pad

from ..shape import EXPONENTS_PER_WORD, VALUES_PER_SCALE, Format, ceil_div

LARGEST = 448.0
AMAX_FLOOR = 1e-4
MANTISSA_BITS = 23
MANTISSA_MASK = (1 << MANTISSA_BITS) - 1
BITS_OF_ONE = 127 << MANTISSA_BITS


def encode(x: torch.Tensor, wire_format: Format) -> tuple[torch.Tensor, torch.Tensor]:
    """The e4m3 values of contiguous BF16 rows, and their scales as int32 words."""
    tokens, hidden = x.shape
    scales = ceil_div(hidden, VALUES_PER_SCALE)
    groups = pad(x.float(), (0, -hidden % VALUES_PER_SCALE)).view(tokens, scales, VALUES_PER_SCALE)
    amax = groups.abs().nan_to_num(nan=0.0, posinf=torch.inf).amax(2).clamp(min=AMAX_FLOOR)
    words = (amax * (1 / LARGEST)).view(torch.int32)
    if wire_format is Format.FP8:
        multiplier = torch.full_like(amax, LARGEST) / amax  # A scalar over a tensor would round twice.
    else:
        words = (words + MANTISSA_MASK) & ~MANTISSA_MASK
        multiplier = (2 * BITS_OF_ONE - words).view(torch.float32)
    scaled = (groups * multiplier[..., None]).flatten(1)[:, :hidden]
    values = scaled.clamp(-LARGEST, LARGEST).to(torch.float8_e4m3fn)
    if wire_format is Format.FP8_UE8M0:
        exponents = (words >> MANTISSA_BITS).to(torch.uint8)
        words = pad(exponents, (0, -scales % EXPONENTS_PER_WORD)).view(torch.int32)
    return values, words
