"""DeepEP's low-latency dispatch and combine. A call is checked here, once, and then goes to the backend."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from ..comm.streams import EventOverlap, no_overlap
from ..common import checks
from ..common.formats import Format
from ..common.shape import within
from .base import Routing, SentCall
from .engine import Hook, LowLatencyEngine, Rows
from .handle import Handle
from .pending import PendingCall, Results
from .signals import MAX_COUNT, Signals


def dispatch(
    engine: LowLatencyEngine,
    x: torch.Tensor,
    topk_idx: torch.Tensor,
    num_max_dispatch_tokens_per_rank: int,
    num_experts: int,
    cumulative_local_expert_recv_stats: torch.Tensor | None,
    dispatch_wait_recv_cost_stats: torch.Tensor | None,
    use_fp8: bool,
    round_scale: bool,
    use_ue8m0: bool,
    async_finish: bool,
    return_recv_hook: bool,
    use_mxfp8: bool,
    use_nvfp4: bool,
    x_global_scale: torch.Tensor | None,
    topk_weights: torch.Tensor | None,
) -> tuple[Rows, torch.Tensor, Handle, EventOverlap, Hook | None]:
    cap = num_max_dispatch_tokens_per_rank
    is_rare = (
        async_finish
        or x_global_scale is not None
        or cumulative_local_expert_recv_stats is not None
        or dispatch_wait_recv_cost_stats is not None
    )
    options = cap, num_experts, use_fp8, round_scale, use_ue8m0, use_mxfp8, use_nvfp4, topk_weights is None
    known = None if is_rare else engine.known.get(options)
    if known and (made := known.send(engine, x, None, topk_idx, topk_weights, return_recv_hook)):
        tokens, routing, hook, (values, scales, counts) = made
        handle = Handle(known.plan, tokens, routing, routing, engine.restarts)
        return values if scales is None else (values, scales), counts, handle, no_overlap(), hook

    backend, capture = engine.start_call()
    device = engine.device
    tokens, hidden, topk = checks.check_tokens(x, topk_idx, device)
    wire_format = Format.from_flags(use_fp8, round_scale, use_ue8m0, use_mxfp8, use_nvfp4)
    plan = engine.plan(cap, hidden, num_experts, topk, wire_format, is_weighted=topk_weights is not None)
    if topk_weights is not None:
        checks.check_weights(topk_weights, device, (tokens, topk))
    if x_global_scale is not None:
        checks.check_global_scale(x_global_scale, use_nvfp4, device)
    checks.check_cap(tokens, cap)
    cumulative, waited = engine.dispatch_stats(
        plan, cumulative_local_expert_recv_stats, dispatch_wait_recv_cost_stats
    )
    checks.check_finish(async_finish, return_recv_hook)
    engine.dispatches.free_next_slot(capture)
    (values, scales), counts = plan.new_rows(backend.empty), backend.empty(*plan.counts)
    tensors = x, topk_idx, topk_weights, x_global_scale, values, scales, counts, cumulative, waited
    # A closure would make cells of these variables at every call, usual ones too.
    send = partial(backend.dispatch, plan, *tensors, return_recv_hook)
    run = partial(_start_dispatch, engine, send, (values, scales), return_recv_hook, capture)
    if async_finish and backend.streams:
        (routing, pending), event = backend.streams.run_aside(run, tensors)
    else:
        (routing, pending), event = run(), no_overlap()
    if engine.usual and not (is_rare or capture):
        checked, results = (x, None, topk_idx, topk_weights), [plan.values, plan.scales, plan.counts]
        engine.usual.learn_dispatch(
            engine.context.backends, options, plan, checked, results, None, (cumulative, waited)
        )
    handle = Handle(plan, tokens, routing, pending.receipt if pending else None, engine.restarts_of(capture))
    return values if scales is None else (values, scales), counts, handle, event, engine.hook_of(pending)


def combine(
    engine: LowLatencyEngine,
    x: torch.Tensor,
    topk_idx: torch.Tensor,
    topk_weights: torch.Tensor,
    handle: Handle,
    use_logfmt: bool,
    zero_copy: bool,
    async_finish: bool,
    return_recv_hook: bool,
    out: torch.Tensor | None,
    combine_wait_recv_cost_stats: torch.Tensor | None,
    use_fp8: bool,
    overlap: bool,
    comp_signal: torch.Tensor | None,
    block_m: int,
    threshold: int,
    num_sms: int | None,
    src_signals: torch.Tensor | None,
    src_signal_expect_value: int,
) -> tuple[torch.Tensor, EventOverlap, Hook | None]:
    is_rare = (
        zero_copy
        or async_finish
        or overlap
        or num_sms is not None
        or combine_wait_recv_cost_stats is not None
    )
    if not is_rare and type(handle) is Handle and handle.restarts == engine.restarts:
        known = engine.known.get((handle.plan, use_fp8, use_logfmt))
        if known and (
            made := known.send(
                engine, handle.routing, handle.receipt, x, topk_idx, topk_weights, out, return_recv_hook
            )
        ):
            return made[0], no_overlap(), made[1]

    backend, capture = engine.start_call(mid_trip=True)
    handle = engine.check_handle(handle, Handle)
    if use_fp8 and use_logfmt:
        raise ValueError("use_fp8 and use_logfmt are two formats: pass only one")
    wire_format = Format.FP8 if use_fp8 else Format.LOGFMT if use_logfmt else Format.BF16
    device, plan = engine.device, engine.combine_plan(handle.plan, wire_format)
    choices_size, out_size = (handle.tokens, plan.shape.topk), (handle.tokens, plan.shape.hidden)
    checks.check_tensor("x", x, checks.ROW_TYPES, device, plan.rows_size, "the shape that dispatch returned")
    checks.check_tensor("topk_idx", topk_idx, checks.ID_TYPES, device, choices_size, "as in the dispatch")
    checks.check_weights(topk_weights, device, choices_size)
    if out is not None:
        checks.check_output("out", out, torch.bfloat16, device, out_size, "the shape that was dispatched")
    waited = engine.combine_stats(combine_wait_recv_cost_stats)
    checks.check_finish(async_finish, return_recv_hook)
    rows = handle.combine_buffer if zero_copy else x
    if rows is None:
        raise ValueError("zero_copy=True sends get_next_low_latency_combine_buffer(handle): fill that first")
    signals = None
    if overlap:
        signals = Signals.checked(plan, comp_signal, block_m, threshold, src_signals, src_signal_expect_value)
        checks.check_read_in_place("x", rows)
    if num_sms is not None:
        num_sms = within("num_sms", num_sms, 1, MAX_COUNT, "or leave it out")
    engine.free_combine_slot(handle, capture)
    sums = backend.empty(out_size, (out_size[1], 1), torch.bfloat16) if out is None else out
    spoils = return_recv_hook and out is None  # The caller's own tensor may be in use until the hook.
    choices = topk_idx, topk_weights
    send = partial(
        backend.combine,
        plan,
        handle.routing,
        rows,
        choices,
        sums,
        waited,
        return_recv_hook,
        spoils,
        signals,
        num_sms,
    )
    run = partial(_start_combine, engine, send, sums, return_recv_hook, capture)
    if async_finish and backend.streams:
        used = rows, topk_idx, topk_weights, sums, waited, comp_signal, src_signals
        pending, event = backend.streams.run_aside(run, used)
    else:
        pending, event = run(), no_overlap()
    if engine.usual and not (is_rare or capture):
        options, checked = (handle.plan, use_fp8, use_logfmt), (x, topk_idx, topk_weights, sums)
        engine.usual.learn_combine(engine.context.backends, options, plan, checked, waited)
    return sums, event, engine.hook_of(pending)


def combine_buffer(engine: LowLatencyEngine, handle: Handle) -> torch.Tensor:
    engine.start_call(mid_trip=True)
    handle = engine.check_handle(handle, Handle)
    if handle.combine_buffer is None:
        handle.combine_buffer = torch.empty(handle.plan.rows_size, dtype=torch.bfloat16, device=engine.device)
    return handle.combine_buffer


def _start_dispatch(
    engine: LowLatencyEngine,
    send: Callable[[], tuple[Routing, SentCall]],
    results: Results,
    deferred: bool,
    capture: int,
) -> tuple[Routing, PendingCall | None]:
    routing, sent = send()
    return routing, engine.dispatches.start(sent, results, deferred, capture)


def _start_combine(
    engine: LowLatencyEngine, send: Callable[[], SentCall], sums: torch.Tensor, deferred: bool, capture: int
) -> PendingCall | None:
    return engine.combines.start(send(), (sums,), deferred, capture)
