"""How the torch backend receives a compact dispatch. Its rows arrive in the order that V2 returns them in."""

from __future__ import annotations

import torch

from ..comm.exchange import Arrival
from ..permutation import Permutation, permute
from ..permutation.scales import rows_like, values_and_scales
from .base import Compact
from .compact_fields import at_last_choice, describe_received
from .packing import TorchRouting, split_tokens


def unpack_compact(
    routing: TorchRouting,
    rank: int,
    received: Compact,
    cumulative_counts: torch.Tensor | None,
    arrival: Arrival,
) -> None:
    shape, experts = routing.plan.shape, routing.plan.local_experts
    assert shape.compaction is not None
    alignment = shape.compaction.alignment
    values, scales, ids, weights, tokens, sources = split_tokens(routing, rank, arrival)
    ids, weights = ids.where(ids < 0, ids - shape.first_expert(rank)), weights.view(torch.float32)
    values = values.contiguous().view(received.values.dtype)
    typed_scales = None if received.scales is None else scales.contiguous().view(received.scales.dtype)
    rows = rows_like(received[:2], values, typed_scales)

    grouped = Permutation(ids, experts, alignment=alignment) if shape.compaction.is_expanded else None
    fields = describe_received(ids, sources, tokens, grouped, shape.ranks, experts, shape.cap, alignment)
    routing.rows, routing.rows_by_source = torch.arange(len(ids), device=ids.device), arrival.rows_by_source
    choice_rows = routing.rows[:, None].where(ids >= 0, -1)
    if grouped is not None:
        (rows, by_row), choice_rows = permute(rows, grouped, weights), grouped.rows
        assert by_row is not None
        weights = by_row
    for target, part in zip(received[:2], values_and_scales(rows), strict=True):
        if target is not None and part is not None:
            target[: len(part)] = part
    if received.ids is not None:
        received.ids.fill_(-1)[: len(ids)] = ids
    received.choice_rows.fill_(-1)[: len(ids)] = choice_rows
    received.weights.zero_()[: len(weights)] = weights
    received.metadata.fill_(-1)[: len(ids)] = fields.metadata
    for name in fields._fields[1:]:
        getattr(received, name).copy_(getattr(fields, name))
    if cumulative_counts is not None:
        cumulative_counts.add_(fields.counts)

    if shape.returns_per_expert:
        answers = at_last_choice(ids) >= 0
        routing.rows = choice_rows[answers].long()
        routing.rows_by_source = sources[answers.nonzero()[:, 0]].bincount(minlength=shape.ranks).tolist()
    routing.experts = torch.zeros_like(routing.rows)
