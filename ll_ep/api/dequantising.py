"""FP8 rows back in a type that any kernel takes."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..common.addresses import align
from ..common.formats import SCALES_PER_WORD, VALUES_PER_SCALE, Format
from ..common.shape import ceil_div

GROUP_SIZES = (VALUES_PER_SCALE, Format.MXFP8.values_per_scale)
EXPONENT_TYPES = (torch.int32, torch.uint8, torch.float8_e8m0fnu)


def dequantise(
    rows: Tensor | tuple[Tensor, Tensor],
    dtype: torch.dtype = torch.bfloat16,
    *,
    values_per_scale: int | None = None,
) -> Tensor:
    """Each value times its scale in FP32, rounded once to `dtype`, in the shape of the values.

    Args:
        rows: As a dispatch returned them: e4m3 values [..., hidden] and their scales [..., n], which are
            FP32 or exponents. Rows that are not quantised are only converted.
        values_per_scale: By default 128 or 32, whichever the number of scales shows.
    """
    if isinstance(rows, Tensor):
        if rows.itemsize == 1:
            raise ValueError(f"rows has dtype {rows.dtype} and no scales: pass the pair (values, scales)")
        return rows.to(dtype)
    values, scales = rows
    if values.dtype != torch.float8_e4m3fn or scales.dtype not in (torch.float32, *EXPONENT_TYPES):
        raise ValueError(
            f"rows has values of {values.dtype} and scales of {scales.dtype}, but only FP8 and MXFP8 can be "
            "dequantised: float8_e4m3fn values, with scales that are float32 or exponents"
        )
    if not values.dim() or values.dim() != scales.dim() or values.shape[:-1] != scales.shape[:-1]:
        raise ValueError(
            f"the values have shape {list(values.shape)} and the scales {list(scales.shape)}: "
            "take the same rows of both"
        )
    hidden, are_exponents = values.shape[-1], scales.dtype in EXPONENT_TYPES
    if are_exponents:
        scales = scales.clone(memory_format=torch.contiguous_format).view(torch.float8_e8m0fnu).float()
    size = _group_size(hidden, scales.shape[-1], are_exponents, values_per_scale)
    count = ceil_div(hidden, size)
    groups: Tensor = pad(values.float(), (0, -hidden % size)).unflatten(-1, (count, size))
    return (groups * scales[..., :count, None]).flatten(-2)[..., :hidden].to(dtype).contiguous()


def _group_size(hidden: int, scales: int, are_padded: bool, given: int | None) -> int:
    if given is not None and given < 1:
        raise ValueError(f"values_per_scale is {given}, but must be at least 1")
    sizes = (given,) if given else GROUP_SIZES if are_padded else (VALUES_PER_SCALE,)
    multiple = SCALES_PER_WORD if are_padded else 1
    # Sizes past the row's length all mean the same.
    fitting = {min(size, hidden) for size in sizes if align(ceil_div(hidden, size), multiple) == scales}
    if not fitting:
        raise ValueError(
            f"a row has {hidden} values and {scales} scales, which is not one for each "
            f"{' or '.join(map(str, sizes))} values: pass the right values_per_scale"
        )
    if len(fitting) > 1:
        raise ValueError(
            f"a row of {hidden} values has {scales} exponents in both FP8 and MXFP8: "
            "pass values_per_scale=128 for FP8, or 32 for MXFP8"
        )
    return fitting.pop()
