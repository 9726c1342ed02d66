"""A dispatch. The labels, ids and weights go first, and the rows follow by their handle.

Nothing here waits on the host unless it is asked to, so a CUDA graph can hold it.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ..common.addresses import VECTOR_BYTES, align
from ..common.shape import experts_of
from ..normal import calls as normal_calls
from ..normal.arguments import Rows
from ..normal.config import Config
from ..normal.engine import NormalEngine, Timing
from ..permutation import Permutation, permute
from .handle import EPHandle, Expected, Received
from .labels import SOURCE, TOKEN, as_rows, new_labels, new_serial, sources_of

OptionalTensor = torch.Tensor | None


class Layout(NamedTuple):
    """What a dispatch's caller asks of its results."""

    experts: int
    cap: int
    alignment: int
    is_expanded: bool
    is_exact: bool  # The host waits for the sizes.
    sums_on_ranks: bool  # A combine sums a token's expanded rows before they travel.
    clears_unused: bool  # The rows after the last expert's padding are zeros too.
    has_scales_by_column: bool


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
    is_ours = local_ids >= 0
    labels = rows.view(torch.int32) * is_ours.any(1, keepdim=True)  # A spare row holds anything.

    grouped = None
    if layout.is_expanded:
        num_rows = Permutation.worst_rows(worst, ids.shape[1], local, alignment) if worst else None
        grouped = Permutation(local_ids, local, alignment=alignment, num_rows=num_rows)
        counts, ends, slots = grouped.counts.clone(), grouped.offsets[:-1] + grouped.counts, grouped.rows
        if layout.is_exact:
            aligned_counts = grouped.offsets.diff().tolist()
    else:
        counts = labels.new_zeros(local + 1)  # The first is of the id -1.
        counts = counts.index_add_(0, local_ids.flatten() + 1, labels.new_ones(local_ids.numel()))[1:]
        ends = (counts + -counts % alignment).cumsum(0, dtype=torch.int32)
        slots = torch.full_like(local_ids, -1, dtype=torch.int32)

    source, topk = labels[:, SOURCE], ids.shape[1]
    last_choice = (is_ours * torch.arange(topk, dtype=torch.int32, device=engine.device)).amax(1)
    expected, places = _expect(ids, serial, layout, ranks)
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
        sources_of(labels, ranks).sum(0).cumsum(0, dtype=torch.int32),
        ends,
        counts,
        torch.column_stack([source * cap + labels[:, TOKEN], source * topk + last_choice, slots]),
        places.where(places < 0, places + engine.rank * cap),
        way,
        Received(local_ids, labels, grouped),
        expected,
    )
    return handle, weights


def send_weights(
    engine: NormalEngine, weights: torch.Tensor, handle: EPHandle, config: Config
) -> torch.Tensor:
    """For a dispatch that repeats a handle's routing."""
    received: torch.Tensor = send_rows(engine, as_rows(weights.float()), handle, config).view(torch.float32)
    return received[:, : weights.shape[1]].where(handle._received.ids >= 0, 0)


def send_rows(engine: NormalEngine, x: Rows, handle: EPHandle, config: Config) -> Any:
    return normal_calls.dispatch(engine, x, handle._way, None, None, None, None, 1, 0, config, Timing())[0]


def lay_out(
    rows: Any, weights: OptionalTensor, handle: EPHandle, layout: Layout
) -> tuple[Rows, OptionalTensor, OptionalTensor]:
    """The received rows, ids and weights as the caller wants them."""
    ids = None
    if (grouped := handle._received.grouped) is None or not layout.is_expanded:
        ids = handle._received.ids.clone()  # vLLM makes them global in place.
    else:
        rows, weights = permute(rows, grouped, weights, clear_unused=layout.clears_unused)
    if layout.has_scales_by_column and isinstance(rows, tuple) and rows[1].dim() == 2:
        values, scales = rows
        strides = 1, align(len(scales), VECTOR_BYTES // scales.itemsize)
        rows = values, scales.new_empty_strided(scales.shape, strides).copy_(scales)
    return rows, ids, weights


def _expect(ids: torch.Tensor, serial: int, layout: Layout, ranks: int) -> tuple[Expected, torch.Tensor]:
    """Also returns each token's place among those for a rank, at its last choice of that rank."""
    is_bad = (ids < -1) | (ids >= layout.experts)
    ids = ids.masked_fill(is_bad, -1)
    homes = _ranks_of(ids, layout.experts, ranks)
    # Rows come back by rank, and from each in the order that it holds them: by token, or by expert and token.
    by_rank = _scan(homes, ranks)
    has_row_per_expert = layout.is_expanded and not layout.sums_on_ranks
    returned = _scan(ids, layout.experts) if has_row_per_expert else by_rank
    places = _at_last_choice(by_rank.rows) - by_rank.offsets[homes.clamp(min=0)]
    terms, has_bad_id = _at_last_choice(returned.rows), is_bad.any(1, keepdim=True)
    expected = Expected(serial, returned.rows, terms, has_bad_id, returned.num_rows, has_row_per_expert)
    return expected, places.clamp(min=-1)


def _scan(ids: torch.Tensor, count: int) -> Permutation:
    return Permutation(ids, count, num_rows=Permutation.worst_rows(len(ids), ids.shape[1], count))


def _ranks_of(ids: torch.Tensor, experts: int, ranks: int) -> torch.Tensor:
    """The inverse of experts_of(). -1 stays."""
    share, fuller_ranks = divmod(experts, ranks)
    return torch.maximum(ids // (share + 1), (ids - fuller_ranks) // share)


def _at_last_choice(rows: torch.Tensor) -> torch.Tensor:
    return rows.masked_fill((rows[:, :, None] == rows[:, None, :]).triu(1).any(2), -1)
