"""A call's shape, its limits, and where experts lie."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import torch

from .formats import SCALES_PER_WORD, Format, RowOrder
from .signature import Signature

MAX_RANKS = 256
MAX_EXPERTS = 4096
MAX_TOPK = 32
MAX_HIDDEN = 32768
MAX_CAP = 65536
HIDDEN_MULTIPLE = 8
MAX_SCALE_WORDS = 1023
HIDDEN_SIZES = range(HIDDEN_MULTIPLE, MAX_HIDDEN + 1, HIDDEN_MULTIPLE)
QUANTISED_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8)
SCALE_TYPES = (torch.float32, torch.int32, torch.uint8, torch.float8_e8m0fnu)

# Of values that the caller has quantised, and their scales.
GivenTypes = tuple[torch.dtype, torch.dtype] | None


LAYOUTS = (
    "expert-major",
    "expert-major with topk_weights",
    "token-major",
    "token-major with a slot, or with a row back from each expert",
)


def _format_name(wire_format: Format, types: GivenTypes) -> str:
    return wire_format.name if types is None else f"{types[0]} with scales of {types[1]}"


# A header has 62 bits for it.
SIGNATURE = Signature(
    {
        "hidden": HIDDEN_SIZES,
        "num_experts": range(MAX_EXPERTS + 1),
        "num_max_dispatch_tokens_per_rank": range(MAX_CAP + 1),
        "top-k": range(MAX_TOPK + 1),
        "bytes of scales": range(0, 4 * MAX_SCALE_WORDS + 1, 4),
        "the layout": LAYOUTS,
        "format": [
            *(each.name for each in Format),
            *(_format_name(Format.GIVEN, types) for types in product(QUANTISED_TYPES, SCALE_TYPES)),
        ],
    }
)


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def within(name: str, value: int, least: int, most: int, remedy: str) -> int:
    """`value` as a plain int, which a NumPy integer is not."""
    number = operator.index(value)
    if not least <= number <= most:
        raise ValueError(f"{name} is {number}, but must be from {least} to {most}: {remedy}")
    return number


def checked_hidden(hidden: int) -> int:
    hidden = within("hidden", hidden, HIDDEN_MULTIPLE, MAX_HIDDEN, "pad the rows, or take them in parts")
    if missing := -hidden % HIDDEN_MULTIPLE:
        raise ValueError(
            f"hidden is {hidden}, but must be a multiple of {HIDDEN_MULTIPLE}: pad it to {hidden + missing}"
        )
    return hidden


def experts_of(rank: int, ranks: int, experts: int) -> range:
    """Experts lie on the ranks in order. Where they do not divide, the first ranks hold one more."""
    share, fuller_ranks = divmod(experts, ranks)
    first = rank * share + min(rank, fuller_ranks)
    return range(first, first + share + (rank < fuller_ranks))


class Compaction(NamedTuple):
    """How a token-major dispatch returns its rows without holes, in one of DeepEP V2's layouts."""

    rows: int  # That any routing fits in.
    alignment: int
    is_expanded: bool  # A token has a row for each of its local experts, grouped by expert.
    returns_per_expert: bool  # Each of those rows comes back by itself.
    zeroes_padding: bool
    scale_column: int  # The words from one column of scales to the next, or 0 if they are row-major.


@dataclass(frozen=True)
class Shape:
    """All that is fixed about a dispatch, or about a combine, except its number of tokens."""

    cap: int
    hidden: int
    ranks: int
    experts: int
    topk: int
    format: Format
    order: RowOrder = RowOrder.EXPERT_MAJOR
    given_scale_words: int = 0  # Of rows that the caller has quantised.
    given_types: GivenTypes = None
    is_weighted: bool = False  # Expert-major, with the weights at dispatch.
    is_in_place: bool = False  # Token-major, with the rows read where they land.
    absent_id: int = -1  # What a token-major dispatch returns for no expert of its rank.
    compaction: Compaction | None = None

    @staticmethod
    def checked(
        cap: int,
        hidden: int,
        ranks: int,
        experts: int,
        topk: int,
        format: Format,
        order: RowOrder = RowOrder.EXPERT_MAJOR,
        scale_words: int = 0,
        given_types: GivenTypes = None,
        is_weighted: bool = False,
        is_in_place: bool = False,
        absent_id: int = -1,
        compaction: Compaction | None = None,
    ) -> Shape:
        return Shape(
            within("num_max_dispatch_tokens_per_rank", cap, 1, MAX_CAP, "send a larger batch in chunks"),
            checked_hidden(hidden),
            within("the number of ranks", ranks, 1, MAX_RANKS, "use a buffer per subgroup"),
            within("num_experts", experts, 1, MAX_EXPERTS, "use a buffer per set of experts"),
            within("top-k", topk, 1, MAX_TOPK, "split the columns of topk_idx over calls"),
            format,
            order,
            within("a row's 32-bit words of scales", scale_words, 0, MAX_SCALE_WORDS, "use larger groups"),
            given_types,
            is_weighted,
            is_in_place,
            within("absent_id", absent_id, -1, 2**31 - 1, "pass -1, or an id that is not this rank's"),
            compaction,
        )

    def first_expert(self, rank: int) -> int:
        return experts_of(rank, self.ranks, self.experts).start

    def local_experts(self, rank: int) -> int:
        return len(experts_of(rank, self.ranks, self.experts))

    @cached_property
    def expert_rows(self) -> int:
        return self.ranks * self.cap

    @cached_property
    def is_token_major(self) -> bool:
        return self.order is RowOrder.TOKEN_MAJOR

    @property
    def received_rows(self) -> int:
        """Of a token-major dispatch's result."""
        return self.compaction.rows if self.compaction else self.expert_rows

    @property
    def returns_per_expert(self) -> bool:
        return self.compaction is not None and self.compaction.returns_per_expert

    @property
    def returns_a_row_per_rank(self) -> bool:
        return self.is_weighted or (self.is_token_major and not self.returns_per_expert)

    @cached_property
    def value_bytes(self) -> int:
        return self.hidden * self.format.value_bits // 8

    @cached_property
    def scale_words(self) -> int:
        if not self.format.is_quantised_in_send:
            return self.given_scale_words
        scales = ceil_div(self.hidden, self.format.values_per_scale)
        return ceil_div(scales, SCALES_PER_WORD) if self.format.has_byte_scales else scales

    @cached_property
    def signature(self) -> int:
        # Otherwise ranks may differ in top-k, since no shape depends on a peer's.
        topk = self.topk if self.is_token_major or self.is_weighted else 0
        layout = LAYOUTS[
            2 * self.is_token_major + (self.is_weighted or self.is_in_place or self.returns_per_expert)
        ]
        name, scale_bytes = _format_name(self.format, self.given_types), 4 * self.given_scale_words
        return SIGNATURE.pack(self.hidden, self.experts, self.cap, topk, scale_bytes, layout, name)
