"""What a V2 caller asks of a dispatch's results, whichever engine carries it."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..common.addresses import VECTOR_BYTES, align
from ..normal.arguments import Rows
from .handle import EPHandle

OptionalTensor = torch.Tensor | None
Dispatched = tuple[Rows, OptionalTensor, OptionalTensor, EPHandle]  # With the ids and the weights.
Combined = tuple[torch.Tensor, OptionalTensor]


class Layout(NamedTuple):
    experts: int
    cap: int
    alignment: int
    is_expanded: bool
    is_exact: bool  # The host waits for the sizes.
    sums_on_ranks: bool  # A combine sums a token's expanded rows before they travel.
    zeroes_padding: bool
    has_scales_by_column: bool

    @property
    def returns_per_expert(self) -> bool:
        return self.is_expanded and not self.sums_on_ranks


def scale_column(rows: int, itemsize: int) -> int:
    """TMA reads columns that start on 16 bytes."""
    return align(rows, VECTOR_BYTES // itemsize)


def by_column(rows: Rows, layout: Layout) -> Rows:
    if not (layout.has_scales_by_column and isinstance(rows, tuple) and rows[1].dim() == 2):
        return rows
    values, scales = rows
    if scales.stride() == (strides := (1, scale_column(len(scales), scales.itemsize))):
        return rows
    return values, scales.new_empty_strided(scales.shape, strides).copy_(scales)


def weights_by_choice(weights: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """From each expanded row's weight. Row -1 reads a zero."""
    return torch.cat([weights, weights.new_zeros(1)])[rows]
