"""What a V2 dispatch hands to its combine, and to later dispatches of the same routing."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ..low_latency.compact_fields import places_on_ranks
from ..low_latency.handle import TokenHandle
from ..normal.base import NormalHandle
from ..permutation import Permutation


class Received(NamedTuple):
    """Each has a row for each token that this rank received."""

    ids: torch.Tensor  # Local ones.
    labels: torch.Tensor  # int32. See labels.py.
    grouped: Permutation | None  # In the expanded layout.


class Expected(NamedTuple):
    """Where this rank's tokens will lie among the rows that a combine brings back."""

    serial: int  # Of the dispatch. Each of those rows must carry it.
    rows: torch.Tensor  # int32 [tokens, top-k]. The row that holds each choice's result, or -1.
    terms: torch.Tensor  # The same with each row only at its last choice, which is V2's order of a sum.
    has_bad_id: torch.Tensor  # [tokens, 1]
    most_rows: int
    has_row_per_expert: bool  # Or else for each rank.


class NormalWay(NamedTuple):
    """The routing of a dispatch that normal mode has carried."""

    routing: NormalHandle
    ids: torch.Tensor  # As sent.
    cap: int
    received: Received
    expected: Expected

    @property
    def weights_size(self) -> tuple[int, ...]:
        grouped = self.received.grouped
        return (grouped.num_rows,) if grouped else tuple(self.received.ids.shape)


class DecodeWay(NamedTuple):
    """The same of the low-latency engine. Its tensors are those of a Compact."""

    routing: TokenHandle
    ids: torch.Tensor
    metadata: torch.Tensor
    choice_rows: torch.Tensor
    weights_size: tuple[int, ...]

    @property
    def is_expanded(self) -> bool:
        return len(self.weights_size) == 1


@dataclass(eq=False, repr=False)
class EPHandle:
    """DeepEP's fields, which docs/deep-ep-programs.md lists."""

    do_expand: bool
    num_experts: int
    expert_alignment: int
    num_max_tokens_per_rank: int
    num_sms: int
    topk_idx: torch.Tensor
    num_recv_tokens: int
    num_expanded_tokens: int
    num_recv_tokens_per_expert_list: list[int]
    psum_num_recv_tokens_per_scaleup_rank: torch.Tensor
    psum_num_recv_tokens_per_expert: torch.Tensor
    num_unaligned_recv_tokens_per_expert: torch.Tensor
    recv_src_metadata: torch.Tensor
    _rank_and_ranks: tuple[int, int]
    _way: NormalWay | DecodeWay
    token_metadata_at_forward: None = field(default=None, init=False)
    channel_linked_list: None = field(default=None, init=False)

    @property
    def dst_buffer_slot_idx(self) -> torch.Tensor:
        """It is made at each use, since no step needs it, and a replayed graph changes the ids."""
        rank, ranks = self._rank_and_ranks
        return places_on_ranks(self._way.ids, self.num_experts, ranks, rank * self.num_max_tokens_per_rank)

    def _parts(self) -> list[object]:
        """With the tensors that a call on another stream must keep the allocator from reusing."""
        grouped = self._way.received.grouped if isinstance(self._way, NormalWay) else None
        return [*vars(self).values(), *(vars(grouped).values() if grouped else ())]


def checked_handle(handle: object) -> EPHandle:
    if not isinstance(handle, EPHandle):
        raise ValueError(f"handle is a {type(handle).__name__}: pass what this class's dispatch returned")
    return handle
