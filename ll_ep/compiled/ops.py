"""The custom ops, torch.ops.ll_ep.*, and their fake implementations.

An op for a call returns a ticket, the call's outputs, and then what it added to each statistic asked for.
A fake looks at its arguments alone, since they are all that the compiler's caches are keyed by.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.library import custom_op

from ..common.formats import Format
from ..common.shape import Shape
from ..common.torch_internals import keep_in_order
from ..low_latency.plan import Allocate, Plan, token_layouts
from ..low_latency.token_major import format_of
from .registry import Call, blank_ticket, call_eagerly

DISPATCH_FLAGS = ("use_fp8", "round_scale", "use_ue8m0", "use_mxfp8", "use_nvfp4")


@custom_op("ll_ep::dispatch", mutates_args=())
def dispatch(
    buffer: int,
    rank: int,
    ranks: int,
    x: Tensor,
    ids: Tensor,
    cap: int,
    experts: int,
    flags: list[bool],
    global_scale: Tensor | None,
    weights: Tensor | None,
    counted: int | None,
    timed: int | None,
    hooked: bool,
) -> list[Tensor]:
    stats = _zeroed_stats(x, counted, timed)
    options = dict(
        zip(DISPATCH_FLAGS, flags, strict=True),
        x_global_scale=global_scale,
        topk_weights=weights,
        return_recv_hook=hooked,
    )
    rows, counts, handle, _, hook = call_eagerly(
        "low_latency_dispatch", buffer, x, ids, cap, experts, *stats, **options
    )
    return _results(handle, hook, [*(rows if isinstance(rows, tuple) else [rows]), counts, *stats])


@dispatch.register_fake
def _(
    buffer: int,
    rank: int,
    ranks: int,
    x: Tensor,
    ids: Tensor,
    cap: int,
    experts: int,
    flags: list[bool],
    global_scale: Tensor | None,
    weights: Tensor | None,
    counted: int | None,
    timed: int | None,
    hooked: bool,
) -> list[Tensor]:
    with _refused_outside_the_graph():
        shape = Shape.checked(cap, x.shape[1], ranks, experts, ids.shape[1], Format.from_flags(*flags))
    plan = Plan(shape, int(rank), x.device, sys.maxsize, shrink=False, owner=None)
    empty = _allocator(x.device)
    return _fake_results([*plan.new_rows(empty), empty(*plan.counts), *_zeroed_stats(x, counted, timed)])


@custom_op("ll_ep::combine", mutates_args=())
def combine(
    buffer: int,
    ticket: Tensor,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    use_fp8: bool,
    use_logfmt: bool,
    num_sms: int | None,
    timed: int | None,
    hooked: bool,
) -> list[Tensor]:
    if hooked:  # The hook reads them, and by then the graph may have reused their memory.
        ids, weights = ids.clone(), weights.clone()
    _, waited = _zeroed_stats(x, None, timed)
    options = {"return_recv_hook": hooked, "combine_wait_recv_cost_stats": waited}
    out, _, hook = call_eagerly(
        "low_latency_combine",
        buffer,
        x,
        ids,
        weights,
        Call.of(ticket).handle,
        use_logfmt,
        use_fp8=use_fp8,
        num_sms=num_sms,
        **options,
    )
    return _results(None, hook, [out, waited])


@combine.register_fake
def _(
    buffer: int,
    ticket: Tensor,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    use_fp8: bool,
    use_logfmt: bool,
    num_sms: int | None,
    timed: int | None,
    hooked: bool,
) -> list[Tensor]:
    return _fake_results([x.new_empty(ids.shape[0], x.shape[-1]), *_zeroed_stats(x, None, timed)])


@custom_op("ll_ep::dispatch_tokens", mutates_args=())
def dispatch_tokens(
    buffer: int,
    ranks: int,
    x: list[Tensor],
    ids: Tensor,
    weights: Tensor,
    cap: int,
    experts: int,
    flags: list[bool],
    global_scale: Tensor | None,
    slot: int | None,
    absent_id: int,
    counted: int | None,
    timed: int | None,
    hooked: bool,
) -> list[Tensor]:
    stats = _zeroed_stats(ids, counted, timed)
    rows, *choices, handle, hook = call_eagerly(
        "dispatch_tokens",
        buffer,
        tuple(x) if len(x) > 1 else x[0],
        ids,
        weights,
        cap,
        experts,
        cumulative_local_expert_recv_stats=stats[0],
        dispatch_wait_recv_cost_stats=stats[1],
        return_recv_hook=hooked,
        slot=slot,
        absent_id=absent_id,
        x_global_scale=global_scale,
        **dict(zip(DISPATCH_FLAGS, flags, strict=True)),
    )
    parts = rows if isinstance(rows, tuple) else (rows,)
    results = _results(handle, hook, [*parts, *choices, *stats])
    # A graph owns an op's outputs, and may reuse their memory. With a hook, mark_received() does the copy.
    if handle.plan.shape.is_in_place:
        results[1 : 1 + len(parts)] = map(torch.empty_like if hooked else torch.clone, parts)
    return results


@dispatch_tokens.register_fake
def _(
    buffer: int,
    ranks: int,
    x: list[Tensor],
    ids: Tensor,
    weights: Tensor,
    cap: int,
    experts: int,
    flags: list[bool],
    global_scale: Tensor | None,
    slot: int | None,
    absent_id: int,
    counted: int | None,
    timed: int | None,
    hooked: bool,
) -> list[Tensor]:
    with _refused_outside_the_graph():
        wire_format = format_of(x[0].dtype, flags)
        shape = Shape.checked(cap, x[0].shape[1], ranks, experts, ids.shape[1], wire_format)
    received = [sent.new_empty(ranks * cap, sent.shape[-1]) for sent in (*x, ids, weights)]
    if wire_format.is_quantised_in_send:
        received[:1] = [_allocator(ids.device)(*layout) for layout in token_layouts(shape) if layout]
    return _fake_results([*received, *_zeroed_stats(ids, counted, timed)])


@custom_op("ll_ep::combine_tokens", mutates_args=())
def combine_tokens(
    buffer: int, ticket: Tensor, x: Tensor, tokens: int, timed: int | None, hooked: bool
) -> list[Tensor]:
    _, waited = _zeroed_stats(x, None, timed)
    options = {"return_recv_hook": hooked, "combine_wait_recv_cost_stats": waited}
    out, hook = call_eagerly("combine_tokens", buffer, x, Call.of(ticket).handle, **options)
    return _results(None, hook, [out, waited])


@combine_tokens.register_fake
def _(buffer: int, ticket: Tensor, x: Tensor, tokens: int, timed: int | None, hooked: bool) -> list[Tensor]:
    return _fake_results([x.new_empty(tokens, x.shape[-1]), *_zeroed_stats(x, None, timed)])


# A hook is two ops, since torch lets an op either keep its place among others or write to its arguments.
@custom_op("ll_ep::receive", mutates_args=())
def receive(ticket: Tensor, outputs: list[Tensor]) -> Tensor:
    """Calls the hook. It takes the outputs so that the graph keeps their memory until then."""
    call = Call.of(ticket)
    assert call.hook is not None
    call.hook()
    return call.ticket(ticket.device)


@receive.register_fake
def _(ticket: Tensor, outputs: list[Tensor]) -> Tensor:
    return blank_ticket(ticket.device)


@custom_op("ll_ep::mark_received", mutates_args=("outputs",))
def mark_received(ticket: Tensor, outputs: list[Tensor]) -> None:
    """Puts the outputs' readers after the hook. Inductor passes the outputs, but other backends copies."""
    call = Call.of(ticket)
    for output, received in zip(outputs, call.pending_outputs, strict=True):
        if output.data_ptr() != received.data_ptr():
            output.copy_(received)
    call.pending_outputs = []


# Peers count on every call, in order, even on one whose results this rank does not use.
for _op in (dispatch, combine, dispatch_tokens, combine_tokens, receive):
    keep_in_order(_op)


@contextmanager
def _refused_outside_the_graph() -> Iterator[None]:
    """Dynamo wraps a fake's errors in its own. At this one it breaks the graph, and the real op refuses."""
    try:
        yield
    except ValueError as refusal:
        raise NotImplementedError(str(refusal)) from None


def _allocator(device: torch.device) -> Allocate:
    return lambda size, strides, dtype: torch.empty_strided(size, strides, dtype=dtype, device=device)


def _zeroed_stats(like: Tensor, counted: int | None, timed: int | None) -> list[Tensor | None]:
    """`counted` and `timed` are the lengths of the statistics that the caller passed."""
    return [
        None if length is None else like.new_zeros(length, dtype=dtype)
        for length, dtype in ((counted, torch.int32), (timed, torch.int64))
    ]


def _results(handle: Any, hook: Callable[[], None] | None, outputs: list[Tensor | None]) -> list[Tensor]:
    present = [output for output in outputs if output is not None]
    return [Call(handle, hook, present if hook else []).ticket(present[0].device), *present]


def _fake_results(outputs: list[Tensor | None]) -> list[Tensor]:
    present = [output for output in outputs if output is not None]
    return [blank_ticket(present[0].device), *present]
