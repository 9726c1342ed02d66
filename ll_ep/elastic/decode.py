"""Calls with a small cap, which the low-latency engine carries.

Each sends at once, and returns the step that gives its results. If the call is deferred, that step receives.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch.nn.functional import pad

from ..common.addresses import WORD_BYTES, align
from ..common.formats import Format, RowOrder
from ..common.shape import HIDDEN_MULTIPLE, MAX_EXPERTS, Compaction, Shape, experts_of
from ..low_latency import compact
from ..low_latency.base import Compact, Tokens
from ..low_latency.engine import Hook, LowLatencyEngine
from ..low_latency.layout import BufferLayout
from ..low_latency.pending import NAN_BITS, bits_of
from ..normal.arguments import Rows
from ..permutation import Permutation, unpermute
from ..permutation.scales import rows_like, values_and_scales
from .handle import DecodeWay, EPHandle
from .layout import Combined, Dispatched, Layout, OptionalTensor, by_column, scale_column, weights_by_choice

MOST_TOKENS = 256
USUAL_TOPK = 8
NAN_BYTE = 0xFF


def bytes_needed(cap: int, hidden: int, ranks: int, topk: int, shrink: bool) -> int:
    """For any number of experts, since a buffer is not told that."""
    if not cap or not hidden:
        return 0
    shape = Shape.checked(min(cap, MOST_TOKENS), hidden, ranks, MAX_EXPERTS, topk or USUAL_TOPK, Format.BF16)
    return BufferLayout.holding(shape, shrink).nbytes


def takes(engine: LowLatencyEngine, x: Rows, topk: int, layout: Layout) -> bool:
    """It follows from what all ranks share."""
    if engine.backend is None or layout.cap > MOST_TOKENS:
        return False
    (values, scales), settings = values_and_scales(x), engine.backend.settings
    words = 0 if scales is None else scales.shape[1] * scales.itemsize // WORD_BYTES
    sizes = layout.cap, values.shape[1], engine.ranks, layout.experts, topk
    return _fits(sizes, words, settings.nbytes, settings.shrink)


@lru_cache(maxsize=256)
def _fits(sizes: tuple[int, int, int, int, int], scale_words: int, nbytes: int, shrink: bool) -> bool:
    shape = Shape(*sizes, Format.GIVEN if scale_words else Format.BF16, RowOrder.TOKEN_MAJOR, scale_words)
    has_room = BufferLayout.holding(shape, shrink).nbytes <= nbytes
    return has_room and compact.index_fits(shape.cap, shape.ranks, shape.local_experts(0))


def dispatch(
    engine: LowLatencyEngine,
    x: Rows,
    ids: torch.Tensor,
    weights: OptionalTensor,
    stats: OptionalTensor,
    layout: Layout,
    num_sms: int,
    given: EPHandle | None,
    copies_ids: bool,
    deferred: bool,
) -> Callable[[], Dispatched]:
    """With a `given` handle, it sends by that one's ids again."""
    values, scales = values_and_scales(x)
    sent = Tokens(
        values, scales, ids, ids.new_empty(ids.shape, dtype=torch.float32) if weights is None else weights
    )
    plan = compact.plan_for(engine, sent, layout.cap, layout.experts, _compaction(engine, sent, layout))
    whole, routing, hook = compact.dispatch(engine, plan, sent, stats, deferred)

    def finish() -> Dispatched:
        if hook:
            hook()
        received, counts = _cut_to_size(engine, whole, layout, given)
        handle = given or EPHandle(
            layout.is_expanded,
            layout.experts,
            layout.alignment,
            layout.cap,
            num_sms,
            received.kept_ids if copies_ids else ids,
            len(received.metadata),
            len(received.values),
            counts,
            received.rank_ends,
            received.expert_ends,
            received.counts,
            received.metadata,
            (engine.rank, engine.ranks),
            DecodeWay(
                routing,
                received.kept_ids,
                received.metadata,
                received.choice_rows,
                tuple(received.weights.shape),
            ),
        )
        rows = rows_like(x, received.values, received.scales)
        return by_column(rows, layout), received.ids, None if weights is None else received.weights, handle

    return finish


def _compaction(engine: LowLatencyEngine, sent: Tokens, layout: Layout) -> Compaction:
    rows, scales = engine.ranks * layout.cap, sent.scales
    if layout.is_expanded:
        experts = len(experts_of(engine.rank, engine.ranks, layout.experts))
        rows = Permutation.worst_rows(rows, sent.ids.shape[1], experts, layout.alignment)
    has_columns = layout.has_scales_by_column and scales is not None and scales.itemsize == WORD_BYTES
    return Compaction(
        rows,
        layout.alignment,
        layout.is_expanded,
        layout.returns_per_expert,
        layout.zeroes_padding,
        scale_column(rows, WORD_BYTES) if has_columns else 0,
    )


def _cut_to_size(
    engine: LowLatencyEngine, whole: Compact, layout: Layout, given: EPHandle | None
) -> tuple[Compact, list[int]]:
    """Also returns the experts' aligned counts, if the host has waited for them."""
    if given is not None:
        assert isinstance(given._way, DecodeWay)
        tokens, counts = len(given._way.metadata), []
        rows = given._way.weights_size[0] if layout.is_expanded else tokens
        _spoil_unless_alike(whole, given._way.metadata[:, : None if layout.is_expanded else 2])
    elif layout.is_exact:
        tokens, *counts = torch.cat([whole.rank_ends[-1:], whole.counts]).tolist()
        engine.checked_backend(mid_trip=True)
        counts = [align(count, layout.alignment) for count in counts]
        rows = sum(counts) if layout.is_expanded else tokens
    else:
        return whole, []

    def first(tensor: torch.Tensor, length: int) -> torch.Tensor:
        """A copy, since training keeps these while the room for the worst case is many times as large."""
        return tensor if len(tensor) == length else tensor[:length].clone()

    cut = whole._replace(
        values=first(whole.values, rows),
        scales=None if whole.scales is None else first(whole.scales, rows),
        ids=None if whole.ids is None else first(whole.ids, tokens),
        choice_rows=first(whole.choice_rows, tokens),
        weights=first(whole.weights, rows),
        metadata=first(whole.metadata, tokens),
    )
    return cut, counts


def _spoil_unless_alike(received: Compact, metadata: torch.Tensor) -> None:
    """Other tokens come if a peer has passed another handle, or has been masked since."""
    tokens, columns = metadata.shape
    differs = (received.metadata[:tokens, :columns] != metadata).any() | (received.rank_ends[-1] > tokens)
    for result in (*received[:2], received.weights):
        if result is not None:
            bits_of(result).masked_fill_(differs, NAN_BITS)


def combine(
    engine: LowLatencyEngine,
    x: torch.Tensor,
    weights: OptionalTensor,
    biases: Sequence[torch.Tensor],
    way: DecodeWay,
    deferred: bool,
) -> Callable[[], Combined]:
    returned_weights = None if weights is None else _return_weights(engine, weights, way)
    if way.is_expanded and not way.routing.plan.shape.returns_per_expert:
        x = unpermute(x, Permutation._of_terms(way.choice_rows, len(x)))
    sums, hook = _return_rows(engine, x, way, biases, deferred)

    def finish() -> Combined:
        if hook:
            hook()
        return sums, returned_weights

    return finish


def _return_rows(
    engine: LowLatencyEngine, x: torch.Tensor, way: DecodeWay, biases: Sequence[torch.Tensor], deferred: bool
) -> tuple[torch.Tensor, Hook | None]:
    """The way back has room for rows as long as the dispatch's, so longer ones go in parts."""
    if x.shape[1] <= (most := way.routing.plan.shape.hidden):
        return compact.combine(engine, x, way.routing, biases, deferred)
    parts = zip(*(each.split(most, 1) for each in (x, *biases)), strict=True)
    return torch.cat([_return_rows(engine, rows, way, rest, False)[0] for rows, *rest in parts], 1), None


def _return_weights(engine: LowLatencyEngine, weights: torch.Tensor, way: DecodeWay) -> torch.Tensor:
    """Each byte of a weight travels as a BF16 number. One rank alone adds to it, so it arrives exactly."""
    rows, count = way.choice_rows, len(weights)
    weights = weights_by_choice(weights, rows) if way.is_expanded else weights.where(rows >= 0, 0)
    digits = weights.float().contiguous().view(torch.uint8).bfloat16()
    digits = pad(digits, (0, -digits.shape[1] % HIDDEN_MULTIPLE))
    if way.routing.plan.shape.returns_per_expert:  # One of the token's rows takes them all.
        digits = digits.new_zeros(count + 1, digits.shape[1]).index_put_((rows.amax(1).long(),), digits)[:-1]
    digits = _return_rows(engine, digits, way, (), False)[0][:, : WORD_BYTES * rows.shape[1]]
    return digits.nan_to_num(NAN_BYTE).to(torch.uint8).contiguous().view(torch.float32)
