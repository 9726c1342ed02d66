"""The tensors of DeepEP V2's handle, in torch operations that never wait on the host.

The kernels write the same for a compact dispatch. docs/deep-ep-programs.md says what each holds.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..permutation import Permutation


class ReceivedFields(NamedTuple):
    metadata: torch.Tensor
    rank_ends: torch.Tensor
    expert_ends: torch.Tensor
    counts: torch.Tensor


def describe_received(
    ids: torch.Tensor,
    sources: torch.Tensor,
    tokens: torch.Tensor,
    grouped: Permutation | None,
    ranks: int,
    local_experts: int,
    cap: int,
    alignment: int,
) -> ReceivedFields:
    """Of each received token: its local ids, its rank, and its place there. A spare row has no ids."""
    is_ours, topk, ones = ids >= 0, ids.shape[1], sources.new_ones(ids.numel())
    if grouped is not None:
        counts, ends, rows = grouped.counts.clone(), grouped.offsets[:-1] + grouped.counts, grouped.rows
    else:
        distinct = at_last_choice(ids).flatten() + 1
        counts = sources.new_zeros(local_experts + 1).index_add_(0, distinct, ones)[1:]
        ends = (counts + -counts % alignment).cumsum(0, dtype=torch.int32)
        rows = torch.full_like(ids, -1, dtype=torch.int32)
    last_choice = (is_ours * torch.arange(topk, dtype=torch.int32, device=ids.device)).amax(1)
    metadata = torch.column_stack([sources * cap + tokens, sources * topk + last_choice, rows])
    has_come = is_ours.any(1)
    by_rank = sources.new_zeros(ranks).index_add_(0, sources * has_come, has_come.int())
    return ReceivedFields(
        metadata.where(has_come[:, None], -1), by_rank.cumsum(0, dtype=torch.int32), ends, counts
    )


def places_on_ranks(ids: torch.Tensor, experts: int, ranks: int, first: int) -> torch.Tensor:
    """At a token's last choice of each rank: `first`, plus its place among the tokens for that rank."""
    homes = ranks_of(ids.where((ids >= 0) & (ids < experts), -1), experts, ranks)
    by_rank = scan(homes, ranks)
    rows = at_last_choice(by_rank.rows)
    return (rows - by_rank.offsets[homes.clamp(min=0)] + first).where(rows >= 0, -1)


def scan(ids: torch.Tensor, count: int) -> Permutation:
    return Permutation(ids, count, num_rows=Permutation.worst_rows(len(ids), ids.shape[1], count))


def ranks_of(ids: torch.Tensor, experts: int, ranks: int) -> torch.Tensor:
    """The inverse of experts_of(). -1 stays."""
    share, fuller_ranks = divmod(experts, ranks)
    return torch.maximum(ids // (share + 1), (ids - fuller_ranks) // share)


def at_last_choice(choices: torch.Tensor) -> torch.Tensor:
    """With -1 wherever the token has the same value again later."""
    return choices.masked_fill((choices[:, :, None] == choices[:, None, :]).triu(1).any(2), -1)
