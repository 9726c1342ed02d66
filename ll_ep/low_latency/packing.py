"""The torch backend's rows on the wire. A token travels once to each of its ranks, as int32 words."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch.nn.functional import pad

from ..comm.exchange import Arrival
from ..common.formats import Format
from ..common.shape import MAX_TOPK
from . import formats
from .base import Tokens
from .layout import TILE_ROWS
from .plan import Plan

BAD_ID = -2


@dataclass
class TorchRouting:
    plan: Plan
    call: int
    sent_to: torch.Tensor  # [tokens, top-k]: the expert whose row comes back at this place, or -1.
    homes: torch.Tensor  # That expert's rank, or -1.
    ids: torch.Tensor  # [tokens, top-k], as given, with BAD_ID for each that is out of range.
    weights: torch.Tensor | None  # Likewise, if an expert-major dispatch has them.
    source_tokens: torch.Tensor
    source_ranges: torch.Tensor
    # Set on receipt: each delivery's expert and row, ordered by source, token and k.
    experts: torch.Tensor = field(init=False)
    rows: torch.Tensor = field(init=False)
    rows_by_source: list[int] = field(init=False)
    # With weights: each delivery's k, and its weight, and the row that it is summed into.
    summands: tuple[torch.Tensor, torch.Tensor, torch.Tensor] = field(init=False)

    def sources(self) -> torch.Tensor:
        return self.source_tokens

    def ranges(self) -> torch.Tensor:
        return self.source_ranges


def route(plan: Plan, call: int, ids: torch.Tensor, weights: torch.Tensor | None) -> TorchRouting:
    """`ids` are int64, and BAD_ID wherever they are invalid."""
    shape, valid = plan.shape, ids.clamp(min=-1)
    firsts = ids.new_tensor([shape.first_expert(rank) for rank in range(shape.ranks)])
    homes = torch.bucketize(valid.contiguous(), firsts, right=True) - 1
    answers = homes if shape.returns_a_row_per_rank else valid
    # In DeepEP V2's order of a sum, a row counts as that of its last choice.
    repeated = _is_repeat(answers.flip(1)).flip(1) if shape.compaction else _is_repeat(answers)
    return TorchRouting(
        plan,
        call,
        valid.masked_fill(repeated, -1),
        homes.masked_fill(repeated, -1),
        ids,
        None if weights is None else weights.detach().to(torch.float32, copy=True),
        source_tokens=ids.new_empty(plan.rows_size[:2], dtype=torch.int32),
        source_ranges=ids.new_empty(plan.local_experts, shape.ranks),
    )


def _is_repeat(choices: torch.Tensor) -> torch.Tensor:
    return (choices[:, :, None] == choices[:, None, :]).tril(-1).any(2)


def _encoded(x: torch.Tensor, wire_format: Format, global_scale: torch.Tensor | None) -> list[torch.Tensor]:
    if not wire_format.is_quantised_in_send:
        return [x]
    global_scale = None if global_scale is None else global_scale.detach().flatten()[0]
    return list(formats.encode_for_dispatch(x.detach().contiguous(), wire_format, global_scale))


def _address(routing: TorchRouting, parts: list[torch.Tensor]) -> tuple[torch.Tensor, list[int]]:
    """Each token's parts and index, repeated for each of its ranks and sorted by rank."""
    tokens, device = len(routing.homes), routing.homes.device
    parts = [*parts, torch.arange(tokens, dtype=torch.int32, device=device)[:, None]]
    dense = [part.detach().clone(memory_format=torch.contiguous_format) for part in parts]
    words = torch.cat([part.view(torch.int32) for part in dense], dim=1)
    wanted = torch.zeros(routing.plan.shape.ranks + 1, tokens, dtype=torch.bool, device=device)
    wanted = wanted.scatter_(0, routing.homes.T + 1, True)[1:]
    return words[wanted.nonzero()[:, 1]], wanted.sum(1).tolist()


def pack_tokens(
    routing: TorchRouting, sent: Tokens, global_scale: torch.Tensor | None
) -> tuple[torch.Tensor, list[int]]:
    parts = _encoded(sent.values, routing.plan.shape.format, global_scale)
    scales = [] if sent.scales is None else [sent.scales]
    return _address(routing, [*parts, *scales, routing.ids.clamp(min=-1).int(), sent.weights.float()])


def split_tokens(routing: TorchRouting, rank: int, arrival: Arrival) -> tuple[torch.Tensor, ...]:
    """The words of the values, scales, ids and weights, and each row's token and source.

    Another rank's choice has the id -1 and the weight zero.
    """
    shape = routing.plan.shape
    widths = [shape.value_bytes // 4, shape.scale_words, shape.topk, shape.topk, 1]
    values, scales, ids, weights, tokens = arrival.rows.split(widths, dim=1)
    sources = torch.repeat_interleave(tokens.new_tensor(arrival.rows_by_source))
    is_local = (ids >= shape.first_expert(rank)) & (ids < shape.first_expert(rank + 1))
    return values, scales, ids.where(is_local, -1), weights * is_local, tokens[:, 0], sources


def unpack_tokens(
    routing: TorchRouting,
    rank: int,
    received: Tokens,
    cumulative_counts: torch.Tensor | None,
    arrival: Arrival,
) -> None:
    """`received` has absent ids and weights of zero so far."""
    shape = routing.plan.shape
    values, scales, ids, weights, tokens, sources = split_tokens(routing, rank, arrival)
    rows = sources.long() * shape.cap + tokens
    received.values.view(torch.int32)[rows] = values
    if received.scales is not None:
        received.scales.view(torch.int32)[rows] = scales
    received.ids[rows] = ids.where(ids >= 0, shape.absent_id).to(received.ids.dtype)
    received.weights.view(torch.int32)[rows] = weights
    routing.experts, routing.rows, routing.rows_by_source = (
        torch.zeros_like(rows),
        rows,
        arrival.rows_by_source,
    )
    if cumulative_counts is not None:
        cumulative_counts.add_(_count_tokens(routing.plan, rank, ids))


def _count_tokens(plan: Plan, rank: int, ids: torch.Tensor) -> torch.Tensor:
    """How many of the received tokens chose each local expert."""
    columns = (ids.long() - plan.shape.first_expert(rank)).where(ids >= 0, plan.local_experts)
    chosen = ids.new_zeros(len(ids), plan.local_experts + 1, dtype=torch.bool).scatter_(1, columns, True)
    return chosen[:, :-1].sum(0)


def pack(
    routing: TorchRouting, x: torch.Tensor, global_scale: torch.Tensor | None
) -> tuple[torch.Tensor, list[int]]:
    shape, ids = routing.plan.shape, routing.ids.clamp(min=-1)
    # Ranks may differ in top-k, so every row has room for the most.
    delivered = pad(ids.masked_fill(_is_repeat(ids), -1), (0, MAX_TOPK - shape.topk), value=-1)
    parts = [*_encoded(x, shape.format, global_scale), delivered.to(torch.int16)]
    if routing.weights is not None:
        parts.append(totals := routing.weights.clone())
        for k in range(1, shape.topk):  # An expert's first choice gets the weights of its later ones.
            totals[:, :k] = totals[:, :k].where(
                ids[:, :k] != ids[:, k, None], totals[:, :k] + routing.weights[:, k, None]
            )
    return _address(routing, parts)


def unpack(
    routing: TorchRouting,
    rank: int,
    values: torch.Tensor,
    scales: torch.Tensor | None,
    counts: torch.Tensor,
    cumulative_counts: torch.Tensor | None,
    arrival: Arrival,
) -> None:
    """Give each arrived row to its experts here."""
    plan, shape = routing.plan, routing.plan.shape
    widths = [shape.value_bytes // 4, shape.scale_words, MAX_TOPK // 2, shape.is_weighted * shape.topk, 1]
    row_values, row_scales, row_ids, row_weights, row_tokens = arrival.rows.split(widths, dim=1)
    local_ids = row_ids.contiguous().view(torch.int16).long() - shape.first_expert(rank)
    is_local = (local_ids >= 0) & (local_ids < plan.local_experts)
    (arrived, ks), experts = is_local.nonzero(as_tuple=True), local_ids[is_local]
    sources = torch.repeat_interleave(experts.new_tensor(arrival.rows_by_source))[arrived]

    cells = plan.local_experts * shape.ranks
    by_source = torch.bincount(experts * shape.ranks + sources, minlength=cells).view(
        plan.local_experts, shape.ranks
    )
    counts.copy_(by_source.sum(1))
    rows = experts.argsort(stable=True).argsort() - (counts.cumsum(0) - counts)[experts]

    if shape.format is Format.NVFP4 and scales is not None:
        values = values.permute(2, 0, 1)
        tiles = scales.permute(5, 2, 0, 1, 4, 3).view(torch.int32)[..., 0]
        tiles[experts, rows // TILE_ROWS, rows % 32, rows % TILE_ROWS // 32] = row_scales[arrived]
    elif scales is not None:
        scales.view(torch.int32)[experts, rows] = row_scales[arrived]
    values.view(torch.int32)[experts, rows] = row_values[arrived]
    routing.source_tokens[experts, rows] = row_tokens[arrived, 0]
    routing.source_ranges.copy_((by_source.cumsum(1) - by_source) << 32 | by_source)
    routing.experts, routing.rows, routing.rows_by_source = experts, rows, by_source.sum(0).tolist()
    if shape.is_weighted:
        routing.summands = ks, row_weights[arrived, ks].view(torch.float32), arrived
        routing.rows_by_source = arrival.rows_by_source
    if cumulative_counts is not None:
        cumulative_counts.add_(counts)


def rows_to_return(routing: TorchRouting, x: torch.Tensor) -> torch.Tensor:
    rows = x.detach()[routing.experts, routing.rows].contiguous()
    if not routing.plan.shape.is_weighted:
        return rows
    ks, weights, targets = routing.summands
    sums = weights.new_zeros(sum(routing.rows_by_source), rows.shape[1])
    for k in range(routing.plan.shape.topk):
        sums[targets[ks == k]] += rows[ks == k].float() * weights[ks == k, None]
    return sums.to(rows.dtype)


def differs_from_dispatch(routing: TorchRouting, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """For each choice of a combine whose dispatch had the weights."""
    assert routing.weights is not None
    is_valid = (ids >= 0) & (ids < routing.plan.shape.experts)
    other_bits = weights.float().contiguous().view(torch.int32) != routing.weights.contiguous().view(
        torch.int32
    )
    return (ids.where(is_valid | (ids == -1), BAD_ID) != routing.ids) | is_valid & other_bits


def weighted_sum(
    routing: TorchRouting,
    arrival: Arrival,
    matches: torch.Tensor,
    weights: torch.Tensor,
    biases: Sequence[torch.Tensor],
) -> torch.Tensor:
    """Rows return ordered by rank, token and k. `matches[t, k, j]` says that choice k was sent at j."""
    returned = arrival.rows
    # A masked rank returns none. The last entry serves the home -1.
    answered = (routing.homes.new_tensor([*arrival.rows_by_source, 0]) > 0)[routing.homes]
    homes, matches = routing.homes.where(answered, -1), matches & answered[:, None, :]
    row_of = homes.flatten().argsort(stable=True).argsort().view_as(homes) - (homes < 0).sum()
    sums = weights.new_zeros(len(homes), returned.shape[1])
    for bias in biases:
        sums += bias
    for k in range(homes.shape[1]):
        tokens, sent_at = matches[:, k].nonzero(as_tuple=True)
        sums[tokens] += returned[row_of[tokens, sent_at]].float() * weights[tokens, k, None]
    return sums
