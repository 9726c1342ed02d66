"""Rows with scales, which are [tokens, n] within the library and may be [tokens] outside it."""

from __future__ import annotations

from typing import Any

import torch


def values_and_scales(x: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
    if not isinstance(x, tuple):
        return x, None
    if len(x) != 2:
        raise ValueError(f"x is a tuple of {len(x)}: pass a tensor, or a pair of values and scales")
    values, scales = x
    return values, scales[:, None] if isinstance(scales, torch.Tensor) and scales.dim() == 1 else scales


def rows_like(x: Any, values: torch.Tensor, scales: torch.Tensor | None) -> Any:
    """A call's result, in the form of its argument `x`."""
    if scales is None:
        return values
    return values, scales[:, 0] if x[1].dim() == 1 else scales
