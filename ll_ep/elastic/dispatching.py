"""A dispatch in normal mode. The labels, ids and weights go first, and the rows follow by their handle.

Nothing here waits on the host unless it is asked to, so a CUDA graph can hold it.
"""

from __future__ import annotations

from typing import Any

import torch

from ..common.shape import experts_of
from ..low_latency.compact_fields import at_last_choice, describe_received, ranks_of, scan
from ..normal import calls as normal_calls
from ..normal.arguments import Rows
from ..normal.config import Config
from ..normal.engine import NormalEngine, Timing
from ..permutation import Permutation, permute
from .handle import EPHandle, Expected, NormalWay, Received
from .labels import SOURCE, TOKEN, as_rows, new_labels, new_serial
from .layout import Layout, OptionalTensor, by_column


def route(
    engine: NormalEngine, ids: torch.Tensor, weights: OptionalTensor, layout: Layout, config: Config
) -> tuple[EPHandle, OptionalTensor]:
    """The handle, and the received weights."""
    experts, cap, alignment = layout[:3]
    serial, ranks, local = new_serial(), engine.ranks, len(experts_of(engine.rank, engine.ranks, experts))
    _, _, per_expert, in_rank, _ = normal_calls.layout(engine, ids, experts, Timing(), config.num_sms)
    sent = as_rows(new_labels(engine.rank, len(ids), serial, engine.device))
    worst = 0 if layout.is_exact else ranks * cap
    rows, local_ids, weights, aligned_counts, way, _ = normal_calls.dispatch(
        engine, sent, None, in_rank, per_expert, ids, weights, alignment, worst, config, Timing()
    )
    labels = rows.view(torch.int32) * (local_ids >= 0).any(1, keepdim=True)  # A spare row holds anything.

    grouped = None
    if layout.is_expanded:
        num_rows = Permutation.worst_rows(worst, ids.shape[1], local, alignment) if worst else None
        grouped = Permutation(local_ids, local, alignment=alignment, num_rows=num_rows)
        if layout.is_exact:
            aligned_counts = grouped.offsets.diff().tolist()
    fields = describe_received(
        local_ids, labels[:, SOURCE], labels[:, TOKEN], grouped, ranks, local, cap, alignment
    )
    handle = EPHandle(
        layout.is_expanded,
        experts,
        alignment,
        cap,
        config.num_sms,
        ids,
        len(labels),
        grouped.num_rows if grouped else len(labels),
        aligned_counts,
        fields.rank_ends,
        fields.expert_ends,
        fields.counts,
        fields.metadata,
        (engine.rank, ranks),
        NormalWay(way, ids, cap, Received(local_ids, labels, grouped), _expect(ids, serial, layout, ranks)),
    )
    return handle, weights


def send_weights(engine: NormalEngine, weights: torch.Tensor, way: NormalWay, config: Config) -> torch.Tensor:
    """For a dispatch that repeats a handle's routing."""
    received: torch.Tensor = send_rows(engine, as_rows(weights.float()), way, config).view(torch.float32)
    return received[:, : weights.shape[1]].where(way.received.ids >= 0, 0)


def send_rows(engine: NormalEngine, x: Rows, way: NormalWay, config: Config) -> Any:
    return normal_calls.dispatch(engine, x, way.routing, None, None, None, None, 1, 0, config, Timing())[0]


def lay_out(
    rows: Any, weights: OptionalTensor, way: NormalWay, layout: Layout
) -> tuple[Rows, OptionalTensor, OptionalTensor]:
    """The received rows, ids and weights as the caller wants them."""
    ids = None
    if (grouped := way.received.grouped) is None or not layout.is_expanded:
        ids = way.received.ids.clone()  # vLLM makes them global in place.
    else:
        rows, weights = permute(rows, grouped, weights, clear_unused=layout.zeroes_padding)
    return by_column(rows, layout), ids, weights


def _expect(ids: torch.Tensor, serial: int, layout: Layout, ranks: int) -> Expected:
    is_bad = (ids < -1) | (ids >= layout.experts)
    ids = ids.masked_fill(is_bad, -1)
    # Rows come back by rank, and from each in the order that it holds them: by token, or by expert and token.
    if layout.returns_per_expert:
        returned = scan(ids, layout.experts)
    else:
        returned = scan(ranks_of(ids, layout.experts, ranks), ranks)
    terms, has_bad_id = at_last_choice(returned.rows), is_bad.any(1, keepdim=True)
    return Expected(serial, returned.rows, terms, has_bad_id, returned.num_rows, layout.returns_per_expert)
