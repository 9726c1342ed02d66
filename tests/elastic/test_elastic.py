"""ElasticBuffer and EPBuffer against the plain reference."""

import itertools
from dataclasses import replace

import pytest
import torch

import ll_ep
from ll_ep import ElasticBuffer, EPBuffer
from ll_ep.elastic.decode import MOST_TOKENS
from ll_ep.elastic.handle import DecodeWay

from ..harness.normal_trips import Case, assert_same
from ..harness.ranks import on_ranks
from .reference import Reference, parts_of

CASE = Case(tokens=(9, 5, 0, 7), hidden=136, experts=11, topk=4)
CAP, LARGE_CAP = 9, MOST_TOKENS + 1
both_engines = pytest.mark.parametrize("cap", [CAP, LARGE_CAP], ids=["decode", "normal"])


def new_buffer(rank, kind=ElasticBuffer, cap=CAP, **options):
    place = {"device": rank.device, "backend": rank.backend, "ranks_per_node": rank.ranks_per_node}
    sizes = {"num_max_tokens_per_rank": cap, "hidden": CASE.hidden, "num_gpu_timeout_secs": 30}
    rank.buffers.append(buffer := kind(rank.group, **place | sizes | options))
    return buffer


def inputs_of(reference, device):
    values, scales, ids, weights = (None if each is None else each.to(device) for each in reference.sent)
    x = values if scales is None else (values, scales)
    return {"x": x, "topk_idx": ids, "topk_weights": weights, "num_experts": reference.case.experts}


def finish(call, timing, **arguments):
    """Its results, without the event."""
    if timing != "at once":
        arguments.update(async_with_compute_stream=True, previous_event=ElasticBuffer.capture())
    if timing == "deferred":
        return call(**arguments, defer_epilogue=True).current_stream_wait()
    *results, event = call(**arguments)
    event.current_stream_wait()
    return results


def round_trip(
    buffer, reference, alignment, is_expanded, is_exact, bias_count=0, timing="at once", **options
):
    inputs, device = inputs_of(reference, buffer.device), buffer.device
    options.update(do_expand=is_expanded, use_tma_aligned_col_major_sf=is_expanded)
    layout = alignment, is_expanded, is_exact
    stats = torch.ones(len(reference.experts), dtype=torch.int32, device=device)
    fresh = {
        "expert_alignment": alignment,
        "num_max_tokens_per_rank": reference.cap,
        "do_cpu_sync": is_exact,
        "cumulative_local_expert_recv_stats": stats,
    }
    rows, _, weights, handle = results = finish(buffer.dispatch, timing, **inputs, **fresh, **options)
    reference.check_dispatch(results, *layout, has_zero_padding=reference.cap > MOST_TOKENS)
    assert isinstance(handle._way, DecodeWay) == (reference.cap <= MOST_TOKENS)
    values, scales = parts_of(rows)
    if scales is not None and is_expanded:
        assert scales.stride() == (1, -(-len(scales) // 4) * 4)
    cached = {"x": inputs["x"], "topk_weights": inputs["topk_weights"], "handle": handle}
    again = finish(buffer.dispatch, timing, **cached, **options, do_zero_padding=True)
    reference.check_dispatch(again, *layout, has_zero_padding=True)
    assert (stats - 1).tolist() == reference.counts

    y = reference.run_experts(len(values), alignment, is_expanded).to(device)
    biases = [reference.outputs[buffer.rank_idx][:, -each].roll(1 + each, 1) for each in range(bias_count)]
    bias = tuple(each.to(device) for each in biases)
    sums, weight_sums = finish(
        buffer.combine,
        timing,
        x=y,
        handle=handle,
        topk_weights=weights,
        bias=bias[0] if len(bias) == 1 else bias,
    )
    assert_same(sums.cpu(), reference.sums(biases, buffer.allow_multiple_reduction or not is_expanded))
    assert_same(weight_sums.cpu(), reference.sent.weights.where(reference.sent.ids >= 0, 0))


@on_ranks(4)
@pytest.mark.parametrize("kind", [ElasticBuffer, EPBuffer])
@both_engines
def test_the_product_of_the_options(rank, kind, cap):
    timings = itertools.cycle(["at once", "async", "deferred"])
    bias_counts = itertools.cycle([0, 1, 2, 2, 1])
    for sums_on_ranks, dtype in itertools.product((True, False), (torch.bfloat16, torch.float8_e4m3fn)):
        buffer = new_buffer(rank, kind, cap, allow_multiple_reduction=sums_on_ranks)
        reference = Reference(replace(CASE, dtype=dtype), rank.index, rank.size, cap)
        for layout in itertools.product((1, 8), (False, True), (False, True)):
            round_trip(buffer, reference, *layout, next(bias_counts), next(timings))
        buffer.destroy()


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
@on_ranks(None, one_node=True)
@both_engines
def test_any_number_of_ranks_and_of_sms(rank, cap):
    hint = ElasticBuffer.get_buffer_size_hint(rank.group, cap, CASE.hidden, num_topk=30)
    buffer = new_buffer(rank, cap=0, hidden=0, num_bytes=hint)
    cases = CASE, replace(CASE, favourites=1, topk=1), replace(CASE, tokens=(0,)), replace(CASE, topk=30)
    for case, num_sms, is_expanded, is_exact in zip(
        cases, (0, 2, 64, 132), *[(0, 1, 1, 0), (1, 1, 0, 0)], strict=True
    ):
        reference = Reference(case, rank.index, rank.size, cap)
        round_trip(buffer, reference, 4, is_expanded, is_exact, 2, num_sms=num_sms)
    buffer.barrier(with_cpu_sync=True)
    assert buffer.get_logical_domain_size() == buffer.get_physical_domain_size() == (1, rank.size)


@on_ranks(4, only=["cpu"])
@both_engines
def test_simulated_nodes(rank, cap):
    buffer = new_buffer(rank, cap=cap, ranks_per_node=2)
    assert (buffer.get_logical_domain_size(), buffer.get_physical_domain_size()) == ((1, 4), (2, 2))
    round_trip(buffer, Reference(CASE, rank.index, rank.size, cap), 4, True, True, 1)


@on_ranks(2, only=["cuda"])
@pytest.mark.parametrize("is_expanded", [False, True])
@both_engines
def test_a_graph_replays_with_other_routing(rank, is_expanded, cap):
    buffer, case = new_buffer(rank, cap=cap), replace(CASE, tokens=(CAP,))
    references = [Reference(replace(case, seed=seed), rank.index, rank.size, cap) for seed in range(3)]
    inputs = inputs_of(references[0], rank.device)
    options = {"expert_alignment": 4, "do_cpu_sync": False, "do_expand": is_expanded}
    y = torch.zeros_like(buffer.dispatch(**inputs, **options)[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        *results, _ = buffer.dispatch(**inputs, **options)
        sums, _, event = buffer.combine(y, results[3], async_with_compute_stream=True)
        event.current_stream_wait()
    for reference in references:
        for name, new in list(inputs_of(reference, rank.device).items())[:3]:
            inputs[name].copy_(new)
        y.copy_(reference.run_experts(len(y), 4, is_expanded))
        graph.replay()
        reference.check_dispatch(results, 4, is_expanded, False)
        assert_same(sums.cpu(), reference.sums([], True))


def send_ones(buffer, ids, **options):
    ids = torch.tensor(ids, device=buffer.device)
    x = torch.ones(len(ids), CASE.hidden, dtype=torch.bfloat16, device=buffer.device)
    rows, _, _, handle, _ = buffer.dispatch(x, ids, num_experts=buffer.num_ranks, **options)
    return rows, handle


@on_ranks(2, only=["cpu", "cuda"], one_node=True)
def test_a_rank_that_combines_another_handle_gives_nan(rank):
    buffer = new_buffer(rank, cap=LARGE_CAP)
    first, second = send_ones(buffer, [[0], [1], [0]]), send_ones(buffer, [[0], [0], [1]], do_cpu_sync=False)
    sums = buffer.combine(*(first, second)[rank.index])[0]
    expected = [[1, torch.nan, 1], [torch.nan, torch.nan, 1]][rank.index]
    torch.testing.assert_close(sums[:, 0].float().cpu(), torch.tensor(expected), equal_nan=True)


@on_ranks(2, only=["cpu", "cuda"], one_node=True)
def test_at_decode_sizes_that_is_an_error(rank):
    buffer = new_buffer(rank)
    first, second = send_ones(buffer, [[0], [1], [0]]), send_ones(buffer, [[0], [0], [1]])
    with pytest.raises(RuntimeError, match="handle"):
        assert buffer.combine(*(first, second)[rank.index])[0].isnan().all()
        buffer.check()


@on_ranks(2, only=["cpu", "cuda"], one_node=True)
def test_a_rank_that_dispatches_by_another_handle_gives_its_peer_nan(rank):
    buffer = new_buffer(rank)
    handles = send_ones(buffer, [[0], [1]])[1], send_ones(buffer, [[1], [0]])[1]
    x = torch.ones(2, CASE.hidden, dtype=torch.bfloat16, device=rank.device)
    assert buffer.dispatch(x, handle=handles[rank.index])[0].isnan().all()


@on_ranks(2, only=["cpu", "cuda"], one_node=True)
def test_a_deferred_call_sends_at_once_and_its_event_receives(rank):
    """Rank 1 sends only after rank 0's call has returned, and has its results before rank 0 asks for any."""
    buffer, ids = new_buffer(rank), torch.tensor([[0, 1]], device=rank.device)
    x = torch.full((1, CASE.hidden), 1.0 + rank.index, dtype=torch.bfloat16, device=rank.device)

    def in_turn(call):
        event = call() if rank.index == 0 else None
        rank.barrier()
        results = call().current_stream_wait() if rank.index == 1 else None
        assert results is None or results[0].cpu().all()
        rank.barrier()
        return results or event.current_stream_wait()

    rows, _, _, handle = in_turn(lambda: buffer.dispatch(x, ids, num_experts=2, defer_epilogue=True))
    assert rows[:, 0].tolist() == [1, 2]
    assert_same(in_turn(lambda: buffer.combine(rows, handle, defer_epilogue=True))[0], 2 * x)


@on_ranks(3, only=["cpu", "cuda"], one_node=True)
@pytest.mark.parametrize("sums_on_ranks", [False, True])
def test_a_silent_peer_is_masked_at_decode_sizes(rank, sums_on_ranks):
    options = {"enable_shrink": True, "num_gpu_timeout_secs": 2, "allow_multiple_reduction": sums_on_ranks}
    buffer = new_buffer(rank, **options)
    if rank.index < 2:
        rows, handle = send_ones(buffer, [[0, 1, 2], [2, -1, -1]], do_expand=True)
        assert handle.psum_num_recv_tokens_per_scaleup_rank.tolist() == [1, 2, 2]
        assert buffer.combine(rows, handle)[0][:, 0].tolist() == [2, 0]
        buffer.barrier(with_cpu_sync=True)
        buffer.low_latency_query_mask_buffer(masks := torch.empty(3, dtype=torch.int32, device=rank.device))
        assert masks.tolist() == [0, 0, 1]
    rank.barrier()


@on_ranks(2, only=["cpu", "cuda"], one_node=True)
@pytest.mark.parametrize("hidden", [8, 3 * CASE.hidden - 8])
@both_engines
def test_the_rows_that_return_may_have_another_length(rank, hidden, cap):
    buffer = new_buffer(rank, cap=cap)
    rows, handle = send_ones(buffer, [[0, 1], [1, -1]])
    columns = (torch.arange(hidden, device=rank.device) % 61).bfloat16()
    sums = buffer.combine(columns.expand(len(rows), -1), handle, bias=columns.expand(2, -1))[0]
    assert_same(sums, torch.stack([3 * columns, 2 * columns]))


@on_ranks(2, only=["cpu", "cuda"], one_node=True)
@both_engines
def test_the_defaults_that_deep_ep_s_tests_set(rank, cap):
    reference = Reference(CASE, rank.index, rank.size, cap)
    assert reference.outputs  # Drawn under the usual defaults.
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode():
            round_trip(new_buffer(rank, EPBuffer, cap), reference, 128, True, True, 2, "deferred")
    finally:
        torch.set_default_dtype(torch.float32)


@on_ranks(2, only=["cpu", "cuda"], one_node=True)
@both_engines
def test_a_bad_id_gives_nan_for_its_token_and_then_an_error(rank, cap):
    buffer = new_buffer(rank, cap=cap)
    sums = buffer.combine(*send_ones(buffer, [[0, 1], [1, 2], [-1, -1], [1, 1]], do_expand=True))[0]
    torch.testing.assert_close(sums[:, 0].float().cpu(), torch.tensor([2, torch.nan, 0, 1]), equal_nan=True)
    with pytest.raises(RuntimeError, match="expert id 2"):
        buffer.check()


@on_ranks(2, only=["cpu", "cuda"], one_node=True)
@both_engines
def test_a_silent_peer_is_named(rank, cap):
    buffer = new_buffer(rank, cap=cap, num_gpu_timeout_secs=2)
    sent = send_ones(buffer, [[0, 1]])
    if rank.index == 0:
        with pytest.raises(ll_ep.PeerTimeout, match="rank 1"):
            assert buffer.combine(*sent)[0].isnan().all()
            buffer.check()
    rank.barrier()


@on_ranks(1, only=["cpu"])
def test_refusals(rank):
    buffer = new_buffer(rank)
    rows, handle = send_ones(buffer, [[0]])
    for call, message in [
        (lambda: buffer.dispatch(rows, num_experts=1), "from topk_idx or from a handle"),
        (lambda: buffer.dispatch(rows, handle.topk_idx), "needs num_experts"),
        (lambda: buffer.dispatch(rows, handle=handle, expert_alignment=2), "the handle's is 1"),
        (lambda: buffer.dispatch(rows, handle=handle, do_expand=True), "handle of the expanded layout"),
        (lambda: send_ones(buffer, [[0]] * (CAP + 1)), "10 tokens"),
        (lambda: buffer.combine(rows[:0], handle), "must have 1"),
        (lambda: buffer.combine(rows, ()), "handle is a tuple"),
        (lambda: send_ones(new_buffer(rank, num_bytes=1), [[0]]), "pass the size hint"),
        (lambda: new_buffer(rank, hidden=0), "num_bytes or hidden"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    for call in (buffer.pp_send, buffer.all_gather, EPBuffer.lb_reduce_grads, buffer.engram_fetch):
        with pytest.raises(NotImplementedError, match="expert-parallel calls, and not"):
            call()
    assert buffer.combine(rows, handle)[0].tolist() == rows.tolist()
