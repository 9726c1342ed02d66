"""Low-latency dispatch and combine in DeepEP V2's layouts, which have no holes.

They travel as token-major calls do. `ll_ep/elastic` has checked their arguments.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..common.formats import Format, RowOrder
from ..common.shape import Compaction
from .base import Compact, Tokens
from .engine import Hook, LowLatencyEngine
from .handle import TokenHandle
from .plan import Allocate, Plan
from .token_major import TOKEN_FORMATS

# The receive keeps lists of a bit for each token of each rank in 96 KiB of shared memory.
INDEX_WORDS = 24 << 10


def index_fits(cap: int, ranks: int, local_experts: int) -> bool:
    return (local_experts + 1) * (ranks * cap // 32 + 2) <= INDEX_WORDS


def plan_for(engine: LowLatencyEngine, sent: Tokens, cap: int, experts: int, compaction: Compaction) -> Plan:
    values, scales, ids, _ = sent
    return engine.plan(
        cap,
        values.shape[1],
        experts,
        ids.shape[1],
        TOKEN_FORMATS.get(values.dtype, Format.GIVEN),
        RowOrder.TOKEN_MAJOR,
        0 if scales is None else scales.shape[1] * scales.itemsize // 4,
        None if scales is None else (values.dtype, scales.dtype),
        compaction=compaction,
    )


def dispatch(
    engine: LowLatencyEngine, plan: Plan, sent: Tokens, counts: torch.Tensor | None, deferred: bool
) -> tuple[Compact, TokenHandle, Hook | None]:
    """The experts' counts are added to `counts`."""
    backend, capture = engine.start_call()
    stats = engine.dispatch_stats(plan, counts, None)
    engine.dispatches.free_next_slot(capture)
    received = new_compact(plan, sent.ids, backend.empty)
    routing, call = backend.dispatch_compact(plan, sent, received, *stats, deferred)
    pending = engine.dispatches.start(call, (*received[:2], received.weights), deferred, capture)
    receipt = pending.receipt if pending else None
    handle = TokenHandle(plan, len(sent.ids), routing, receipt, engine.restarts_of(capture), None)
    return received, handle, engine.hook_of(pending)


def combine(
    engine: LowLatencyEngine,
    x: torch.Tensor,
    handle: TokenHandle,
    biases: Sequence[torch.Tensor],
    deferred: bool,
) -> tuple[torch.Tensor, Hook | None]:
    """`x` has a row for each received token, or each expanded row if the shape returns those."""
    backend, capture = engine.start_call(mid_trip=True)
    plan = engine.combine_plan(
        engine.check_handle(handle, TokenHandle).plan, TOKEN_FORMATS[x.dtype], x.shape[1]
    )
    engine.free_combine_slot(handle, capture)
    sums = backend.empty((handle.tokens, x.shape[1]), (x.shape[1], 1), x.dtype)
    waited = engine.combine_stats(None)
    call = backend.combine(plan, handle.routing, x[None], None, sums, waited, deferred, False, biases=biases)
    return sums, engine.hook_of(engine.combines.start(call, (sums,), deferred, capture))


def new_compact(plan: Plan, ids: torch.Tensor, empty: Allocate) -> Compact:
    shape, (tokens, topk) = plan.shape, ids.shape
    is_expanded = shape.compaction is not None and shape.compaction.is_expanded

    def matrix(rows: int, columns: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return empty((rows, columns), (columns, 1), dtype)

    return Compact(
        *plan.new_rows(empty),
        None if is_expanded else matrix(shape.expert_rows, topk, ids.dtype),
        empty((shape.received_rows,), (1,), torch.float32)
        if is_expanded
        else matrix(shape.expert_rows, topk, torch.float32),
        matrix(shape.expert_rows, topk),
        matrix(shape.expert_rows, 2 + topk),
        empty((shape.ranks,), (1,), torch.int32),
        empty(*plan.counts),
        empty(*plan.counts),
        matrix(tokens, topk, ids.dtype),
    )
