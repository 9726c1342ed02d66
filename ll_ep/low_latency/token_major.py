"""Low-latency dispatch and combine that deliver each token once to a rank."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..common import checks
from ..common.addresses import VECTOR_BYTES
from ..common.formats import Format, RowOrder
from ..common.shape import within
from .base import Tokens
from .engine import Hook, LowLatencyEngine, Rows
from .handle import SlotUse, TokenHandle
from .layout import SLOTS

TOKEN_FORMATS = {torch.bfloat16: Format.BF16, torch.float16: Format.FP16}


def dispatch(
    engine: LowLatencyEngine,
    x: Rows,
    topk_idx: torch.Tensor,
    topk_weights: torch.Tensor,
    num_max_dispatch_tokens_per_rank: int,
    num_experts: int,
    cumulative_local_expert_recv_stats: torch.Tensor | None,
    dispatch_wait_recv_cost_stats: torch.Tensor | None,
    return_recv_hook: bool,
    slot: int | None,
    absent_id: int,
    flags: tuple[bool, bool, bool, bool, bool],
    x_global_scale: torch.Tensor | None,
) -> tuple[Rows, torch.Tensor, torch.Tensor, TokenHandle, Hook | None]:
    """`flags` are those of Format.from_flags()."""
    cap = num_max_dispatch_tokens_per_rank
    values, scales = x if isinstance(x, tuple) else (x, None)
    # A float would pass for an equal slot.
    options = cap, num_experts, flags, slot, type(slot), absent_id, scales is None
    is_rare = (
        x_global_scale is not None
        or cumulative_local_expert_recv_stats is not None
        or dispatch_wait_recv_cost_stats is not None
    )
    known = None if is_rare else engine.known.get(options)
    if known and (made := known.send(engine, values, scales, topk_idx, topk_weights, return_recv_hook)):
        tokens, routing, hook, (values, scales, ids, weights) = made
        use = None if slot is None else _hold(engine, slot, 0)
        if slot is not None and known.plan.shape.is_in_place:
            values, scales = engine.required_backend().rows_in_place(known.plan, slot)
        handle = TokenHandle(known.plan, tokens, routing, routing, engine.restarts, use)
        return values if scales is None else (values, scales), ids, weights, handle, hook

    backend, capture = engine.start_call()
    device = engine.device
    dtypes = checks.TOKEN_ROW_TYPES if scales is None else checks.QUANTISED_TYPES
    tokens, hidden, topk = checks.check_tokens(values, topk_idx, device, dtypes)
    checks.check_weights(topk_weights, device, (tokens, topk))
    scale_words = 0 if scales is None else checks.check_scales(scales, tokens, device)
    wire_format = format_of(values.dtype, flags)
    if x_global_scale is not None:
        checks.check_global_scale(x_global_scale, wire_format is Format.NVFP4, device)
    if slot is not None:
        slot = within("slot", slot, 0, SLOTS - 1, "or leave it out")
    # Dense rows of any other length would not start on whole vectors.
    in_place = (
        slot is not None
        and backend.can_hold_rows
        and not hidden * wire_format.value_bits % (8 * VECTOR_BYTES)
    )
    given_types = None if scales is None else (values.dtype, scales.dtype)
    plan = engine.plan(
        cap,
        hidden,
        num_experts,
        topk,
        wire_format,
        RowOrder.TOKEN_MAJOR,
        scale_words,
        given_types,
        False,
        in_place,
        absent_id,
    )
    checks.check_cap(tokens, cap)
    stats = engine.dispatch_stats(plan, cumulative_local_expert_recv_stats, dispatch_wait_recv_cost_stats)
    held = slot if in_place else None
    engine.dispatches.free_next_slot(capture, held)

    rows = plan.new_rows(backend.empty) if held is None else backend.rows_in_place(plan, held)
    choices = plan.choices(topk_idx.dtype)
    received = Tokens(*rows, backend.empty(*choices[0]), backend.empty(*choices[1]))
    sent = Tokens(values, scales, topk_idx, topk_weights)
    routing, call = backend.dispatch_tokens(
        plan, sent, x_global_scale, held, received, *stats, return_recv_hook
    )
    if engine.usual and not (is_rare or capture):
        layouts = [*((None, None) if in_place else (plan.values, plan.scales)), *choices]
        engine.usual.learn_dispatch(engine.context.backends, options, plan, sent, layouts, held, stats)
    # A dropped call must not write to its slot, which peers may be filling again.
    results = (received.weights,) if in_place else (*rows, received.weights)
    pending = engine.dispatches.start(call, results, return_recv_hook, capture, held)
    use = None if slot is None else _hold(engine, slot, capture)
    handle = TokenHandle(
        plan, tokens, routing, pending.receipt if pending else None, engine.restarts_of(capture), use
    )
    pair = received.values if received.scales is None else (received.values, received.scales)
    return pair, received.ids, received.weights, handle, engine.hook_of(pending)


def _hold(engine: LowLatencyEngine, slot: int, capture: int) -> SlotUse:
    engine.slot_holders[slot, bool(capture)] = use = SlotUse(slot, capture)
    return use


def format_of(dtype: torch.dtype, flags: Sequence[bool]) -> Format:
    if (asked := Format.from_flags(*flags)) is Format.BF16:
        return TOKEN_FORMATS.get(dtype, Format.GIVEN)
    if dtype is not torch.bfloat16:
        raise ValueError(f"x has dtype {dtype}, but only BF16 is quantised on its way: pass x.bfloat16()")
    return asked


def combine(
    engine: LowLatencyEngine,
    x: torch.Tensor,
    handle: TokenHandle,
    out: torch.Tensor | None,
    combine_wait_recv_cost_stats: torch.Tensor | None,
    return_recv_hook: bool,
) -> tuple[torch.Tensor, Hook | None]:
    is_rare = combine_wait_recv_cost_stats is not None
    if not is_rare and type(handle) is TokenHandle and handle.restarts == engine.restarts:
        use = handle.slot_use
        is_stale = use and engine.slot_holders.get((use.slot, False)) is not use
        known = None if is_stale else engine.known.get(handle.plan)
        if known and (
            made := known.send(engine, handle.routing, handle.receipt, x, None, None, out, return_recv_hook)
        ):
            if use:
                del engine.slot_holders[use.slot, False]
            return made[0], made[1]

    backend, capture = engine.start_call(mid_trip=True)
    handle = engine.check_handle(handle, TokenHandle)
    device, shape = engine.device, handle.plan.shape
    rows_size, out_size = (shape.expert_rows, shape.hidden), (handle.tokens, shape.hidden)
    checks.check_tensor("x", x, checks.TOKEN_ROW_TYPES, device, rows_size, "the shape that dispatch returned")
    if out is not None:
        checks.check_output("out", out, x.dtype, device, out_size, "the shape that was dispatched")
    plan = engine.combine_plan(handle.plan, TOKEN_FORMATS[x.dtype])
    waited = engine.combine_stats(combine_wait_recv_cost_stats)
    # Only the device can judge a handle from another graph.
    use = handle.slot_use if handle.slot_use and handle.slot_use.capture == capture else None
    if use and engine.slot_holders.get((use.slot, bool(capture))) is not use:
        raise ValueError(
            f"handle is stale: slot {use.slot} has been combined or dispatched into since. Pass the "
            "handle of its last dispatch, once"
        )
    engine.free_combine_slot(handle, capture)
    sums = backend.empty(out_size, (shape.hidden, 1), x.dtype) if out is None else out
    spoils = return_recv_hook and out is None  # The caller's own tensor may be in use until the hook.
    call = backend.combine(plan, handle.routing, x[None], None, sums, waited, return_recv_hook, spoils)
    if use:
        del engine.slot_holders[use.slot, bool(capture)]
    if engine.usual and not (is_rare or capture):
        engine.usual.learn_combine(engine.context.backends, handle.plan, plan, (x, None, None, sums), waited)
    return sums, engine.hook_of(engine.combines.start(call, (sums,), return_recv_hook, capture))
