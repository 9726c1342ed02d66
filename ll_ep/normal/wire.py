"""What travels with each token of a call."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import torch

from .. import checks
from ..addresses import WORD_BYTES
from ..layout import LINE_BYTES, VECTOR_BYTES, align
from ..shape import HIDDEN_MULTIPLE

ABSENT = -1
VALUE_TYPES = (*checks.TOKEN_ROW_TYPES, *checks.QUANTISED_TYPES)

# What ranks must agree on, as the caller spells it, and its bits in the signature.
SIGNATURE_BITS = {
    "the call": 2,
    "hidden": 13,
    "the dtype of x": 3,
    "words of scales": 10,
    "top-k": 6,
    "whether topk_idx is given": 1,
    "whether topk_weights is given": 1,
    "num_experts": 13,
}


class Call(IntEnum):
    DISPATCH = 0
    DISPATCH_BY_HANDLE = 1
    DISPATCH_PERMUTE = 2
    COMBINE = 3


@dataclass(frozen=True)
class Wire:
    call: Call
    hidden: int
    dtype: torch.dtype
    scale_words: int = 0
    topk: int = 0
    has_ids: bool = False
    has_weights: bool = False
    experts: int = 0
    mask_words: int = 0  # For forwarders. One node has them too, so that no size depends on the topology.

    @property
    def is_fresh(self) -> bool:
        """Whether the call makes a handle."""
        return self.call in (Call.DISPATCH, Call.DISPATCH_PERMUTE)

    @cached_property
    def value_bytes(self) -> int:
        return align(self.hidden * self.dtype.itemsize, VECTOR_BYTES)

    @cached_property
    def _side(self) -> tuple[tuple[int, ...], int]:
        has_places = self.call is Call.DISPATCH_PERMUTE
        sizes = [self.topk * has for has in (self.has_weights, self.has_ids, has_places)] + [self.mask_words]
        places, words = [], self.scale_words
        for size in sizes:
            places.append(words if size else ABSENT)
            words += size
        return tuple(places), words

    @property
    def side_places(self) -> tuple[int, ...]:
        """The words at which the weights, ids, places and mask start. The scales come before them."""
        return self._side[0]

    @cached_property
    def side_bytes(self) -> int:
        return align(self._side[1] * WORD_BYTES, LINE_BYTES)

    @cached_property
    def slot_bytes(self) -> int:
        return align(self.side_bytes + self.value_bytes, LINE_BYTES)

    @cached_property
    def signature(self) -> int:
        values = (
            self.call,
            self.hidden // HIDDEN_MULTIPLE,
            VALUE_TYPES.index(self.dtype),
            self.scale_words,
            self.topk,
            self.has_ids,
            self.has_weights,
            self.experts,
        )
        packed = 0
        for value, bits in zip(values, SIGNATURE_BITS.values(), strict=True):
            packed = packed << bits | value
        return packed


def read_signature(signature: int) -> dict[str, object]:
    numbers = []
    for bits in reversed(SIGNATURE_BITS.values()):
        signature, number = divmod(signature, 1 << bits)
        numbers.append(number)
    call, hidden, dtype, scale_words, topk, has_ids, has_weights, experts = reversed(numbers)
    values = (
        Call(call).name.lower(),
        hidden * HIDDEN_MULTIPLE,
        VALUE_TYPES[dtype],
        scale_words,
        topk,
        bool(has_ids),
        bool(has_weights),
        experts,
    )
    return dict(zip(SIGNATURE_BITS, values, strict=True))
