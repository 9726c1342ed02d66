"""What Dynamo traces in place of each low-latency call. The arguments are those of the eager call.

Each returns NotImplemented for what it cannot trace, which breaks the graph. It checks what its
outputs' shapes and types follow from, so that a bad input is not first noticed by the code that uses them.
When a check raises, Dynamo gives up tracing, and the eager call raises.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..comm.streams import EventOverlap
from ..common import checks
from ..common.torch_internals import outside_the_graph
from . import ops
from .handles import TracedHandle, TracedHook
from .registry import EAGER_CALLS

Method = TypeVar("Method", bound=Callable[..., Any])


def traced_as(traced: Callable[..., Any]) -> Callable[[Method], Method]:
    def decorate(eager: Method) -> Method:
        EAGER_CALLS[eager.__name__] = eager
        untraced = outside_the_graph(eager)

        @functools.wraps(eager)
        def call(*arguments: Any, **options: Any) -> Any:
            if not is_dynamo_compiling():
                return eager(*arguments, **options)
            result = traced(*arguments, **options)
            return untraced(*arguments, **options) if result is NotImplemented else result

        return cast(Method, call)

    return decorate


def dispatch(
    buffer: Any,
    x: Tensor,
    topk_idx: Tensor,
    num_max_dispatch_tokens_per_rank: int,
    num_experts: int,
    cumulative_local_expert_recv_stats: Tensor | None = None,
    dispatch_wait_recv_cost_stats: Tensor | None = None,
    use_fp8: bool = True,
    round_scale: bool = False,
    use_ue8m0: bool = False,
    async_finish: bool = False,
    return_recv_hook: bool = False,
    *,
    use_mxfp8: bool = False,
    use_nvfp4: bool = False,
    x_global_scale: Tensor | None = None,
    topk_weights: Tensor | None = None,
) -> Any:
    checks.check_tokens(x, topk_idx, buffer.device)
    if topk_weights is not None:
        checks.check_weights(topk_weights, buffer.device, topk_idx.shape)
    checks.check_finish(async_finish, return_recv_hook)
    stats = _dispatch_stats(buffer, cumulative_local_expert_recv_stats, dispatch_wait_recv_cost_stats)
    results = ops.dispatch(
        buffer._number,
        buffer.rank,
        buffer.group_size,
        x.detach(),
        topk_idx,
        num_max_dispatch_tokens_per_rank,
        num_experts,
        [bool(flag) for flag in (use_fp8, round_scale, use_ue8m0, use_mxfp8, use_nvfp4)],
        _global_scale(buffer, x_global_scale),
        None if topk_weights is None else topk_weights.detach(),
        *_lengths(stats),
        return_recv_hook,
    )
    has_scales = use_fp8 or use_mxfp8 or use_nvfp4
    rows, counts = ((results[1], results[2]), results[3]) if has_scales else (results[1], results[2])
    rows_size = (counts.shape[0], buffer.group_size * num_max_dispatch_tokens_per_rank, x.shape[1])
    handle = TracedHandle(results[0], topk_idx, rows_size)
    return rows, counts, handle, EventOverlap(), TracedHook(results, return_recv_hook, stats).hook()


def combine(
    buffer: Any,
    x: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    handle: Any,
    use_logfmt: bool = False,
    zero_copy: bool = False,
    async_finish: bool = False,
    return_recv_hook: bool = False,
    out: Tensor | None = None,
    combine_wait_recv_cost_stats: Tensor | None = None,
    *,
    use_fp8: bool = False,
    overlap: bool = False,
    packed_recv_count: Tensor | None = None,
    comp_signal: Tensor | None = None,
    block_m: int = 64,
    threshold: int = 0,
    num_sms: int | None = None,
    src_signals: Tensor | None = None,
    src_signal_expect_value: int = 0,
) -> Any:
    # With `overlap`, another stream is still writing `x`, which a graph's dependencies cannot say.
    if not isinstance(handle, TracedHandle) or overlap:
        return NotImplemented
    if (rows := handle.combine_buffer if zero_copy else x) is None:
        return NotImplemented
    _check_rows(buffer, x, checks.ROW_TYPES, handle)
    checks.check_tensor(
        "topk_idx", topk_idx, checks.ID_TYPES, buffer.device, handle.ids_size, "as dispatched"
    )
    checks.check_weights(topk_weights, buffer.device, topk_idx.shape)
    checks.check_finish(async_finish, return_recv_hook)
    _check_out(out, rows, handle)
    stats = _combine_stats(buffer, combine_wait_recv_cost_stats)
    tensors = handle.ticket, rows.detach(), topk_idx, topk_weights.detach()
    options = bool(use_fp8), bool(use_logfmt), num_sms
    results = ops.combine(buffer._number, *tensors, *options, *_lengths(stats), return_recv_hook)
    hook = TracedHook(results, return_recv_hook, stats, out).hook()
    return results[1] if out is None else out, EventOverlap(), hook


def combine_buffer(buffer: Any, handle: Any) -> Any:
    if not isinstance(handle, TracedHandle):
        return NotImplemented
    if handle.combine_buffer is None:
        handle.combine_buffer = handle.ticket.new_empty(handle.rows_size, dtype=torch.bfloat16)
    return handle.combine_buffer


def dispatch_tokens(
    buffer: Any,
    x: Tensor | tuple[Tensor, Tensor],
    topk_idx: Tensor,
    topk_weights: Tensor,
    num_max_dispatch_tokens_per_rank: int,
    num_experts: int,
    *,
    cumulative_local_expert_recv_stats: Tensor | None = None,
    dispatch_wait_recv_cost_stats: Tensor | None = None,
    return_recv_hook: bool = False,
    slot: int | None = None,
    absent_id: int = -1,
    use_fp8: bool = False,
    round_scale: bool = False,
    use_ue8m0: bool = False,
    use_mxfp8: bool = False,
    use_nvfp4: bool = False,
    x_global_scale: Tensor | None = None,
) -> Any:
    values, scales = x if isinstance(x, tuple) else (x, None)
    if scales is not None and not (isinstance(scales, Tensor) and scales.dim() == 2):
        return NotImplemented
    dtypes = checks.TOKEN_ROW_TYPES if scales is None else checks.QUANTISED_TYPES
    checks.check_tokens(values, topk_idx, buffer.device, dtypes)
    checks.check_weights(topk_weights, buffer.device, topk_idx.shape)
    stats = _dispatch_stats(buffer, cumulative_local_expert_recv_stats, dispatch_wait_recv_cost_stats)
    sent = [part.detach() for part in (values, scales) if part is not None]
    results = ops.dispatch_tokens(
        buffer._number,
        buffer.group_size,
        sent,
        topk_idx,
        topk_weights.detach().float(),
        num_max_dispatch_tokens_per_rank,
        num_experts,
        [bool(flag) for flag in (use_fp8, round_scale, use_ue8m0, use_mxfp8, use_nvfp4)],
        _global_scale(buffer, x_global_scale),
        slot,
        absent_id,
        *_lengths(stats),
        return_recv_hook,
    )
    has_scales = scales is not None or use_fp8 or use_mxfp8 or use_nvfp4
    rows, (ids, weights) = (
        ((results[1], results[2]), results[3:5]) if has_scales else (results[1], results[2:4])
    )
    handle = TracedHandle(results[0], topk_idx, (ids.shape[0], values.shape[1]))
    return rows, ids, weights, handle, TracedHook(results, return_recv_hook, stats).hook()


def combine_tokens(
    buffer: Any,
    x: Tensor,
    handle: Any,
    *,
    out: Tensor | None = None,
    combine_wait_recv_cost_stats: Tensor | None = None,
    return_recv_hook: bool = False,
) -> Any:
    if not isinstance(handle, TracedHandle):
        return NotImplemented
    _check_rows(buffer, x, checks.TOKEN_ROW_TYPES, handle)
    _check_out(out, x, handle)
    stats = _combine_stats(buffer, combine_wait_recv_cost_stats)
    results = ops.combine_tokens(
        buffer._number, handle.ticket, x.detach(), handle.tokens, *_lengths(stats), return_recv_hook
    )
    return results[1] if out is None else out, TracedHook(results, return_recv_hook, stats, out).hook()


def _global_scale(buffer: Any, scale: Tensor | None) -> Tensor | None:
    if scale is None:
        return None
    checks.check_kind("x_global_scale", scale, (torch.float32,), buffer.device)
    return scale.detach()


def _check_rows(buffer: Any, x: Tensor, dtypes: tuple[torch.dtype, ...], handle: TracedHandle) -> None:
    checks.check_tensor("x", x, dtypes, buffer.device, handle.rows_size, "the shape that dispatch returned")


def _check_out(out: Tensor | None, x: Tensor, handle: TracedHandle) -> None:
    if out is not None:
        size = (handle.tokens, x.shape[-1])
        checks.check_output("out", out, x.dtype, x.device, size, "the shape that was dispatched")


def _dispatch_stats(buffer: Any, counts: Tensor | None, waited: Tensor | None) -> list[Tensor | None]:
    if counts is not None:  # The eager call checks its length.
        name, size = "cumulative_local_expert_recv_stats", (counts.numel(),)
        checks.check_output(name, counts, torch.int32, buffer.device, size, "one count per local expert")
    return [counts, _wait_stats(buffer, "dispatch_wait_recv_cost_stats", waited)]


def _combine_stats(buffer: Any, waited: Tensor | None) -> list[Tensor | None]:
    return [_wait_stats(buffer, "combine_wait_recv_cost_stats", waited)]


def _wait_stats(buffer: Any, name: str, waited: Tensor | None) -> Tensor | None:
    return checks.wait_stats_row(name, waited, buffer.rank, buffer.group_size, buffer.device)


def _lengths(stats: list[Tensor | None]) -> list[int | None]:
    return [None if each is None else each.shape[0] for each in stats]
