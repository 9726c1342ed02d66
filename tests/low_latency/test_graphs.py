"""CUDA graphs, streams and the SM budget."""

import json
import random
import tempfile
from dataclasses import replace

import pytest
import torch

from ..harness.ranks import on_ranks
from ..harness.trips import Case, Trip

CASE = Case(cap=16, tokens=(5, 5))


def capture(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return graph, result


def queue_round_trips(trips, **options):
    for trip in trips:
        trip.dispatch(**options)
        trip.event.current_stream_wait()
        trip.run_experts_without_sync()
        trip.combine(**options)
        trip.event.current_stream_wait()


def refill(trips, seed):
    for index, trip in enumerate(trips):
        trip.refill(replace(trip.case, seed=10 * seed + index).batches(trip.buffer.group_size))


def check(trips):
    for trip in trips:
        trip.check_dispatch()
        trip.check_combine()
        trip.buffer.check()


@on_ranks(3, only=["cuda"])
def test_graphs_of_any_size_and_length_replay_in_any_order_between_eager_calls(rank):
    buffer = rank.buffer(CASE)
    graphs = []
    for tokens, length in ((1, 1), (4, 2), (16, 3), (7, 4)):
        trips = [Trip(buffer, replace(CASE, tokens=(tokens, tokens // 2, tokens))) for _ in range(length)]
        graphs.append((capture(lambda trips=trips: queue_round_trips(trips))[0], trips))
    choose = random.Random(0)
    for seed in range(30):
        graph, trips = choose.choice(graphs)
        refill(trips, seed)
        graph.replay()
        check(trips)
        if choose.random() < 0.4:
            Trip(buffer, replace(CASE, tokens=None, seed=seed)).run()
            buffer.clean_low_latency_buffer(CASE.cap, CASE.hidden, CASE.experts)


@on_ranks(2, only=["cuda"])
def test_each_send_and_each_hook_in_a_graph_of_its_own(rank):
    buffer = rank.buffer(CASE)
    trips, phases = [Trip(buffer, CASE), Trip(buffer, CASE)], []
    for trip in trips:
        dispatch_send, hook = capture(lambda trip=trip: trip.dispatch(return_recv_hook=True))
        dispatch_receive = capture(hook)[0]
        experts = capture(trip.run_experts_without_sync)[0]
        combine_send, hook = capture(lambda trip=trip: trip.combine(return_recv_hook=True))
        phases.append([dispatch_send, dispatch_receive, experts, combine_send, capture(hook)[0]])
    for seed in range(4):
        refill(trips, seed)
        # They were captured one after the other. Now both are in flight, and hooks come in either order.
        for step, pair in enumerate(zip(*phases, strict=True)):
            for graph in pair[::-1] if step in (1, 4) and seed % 2 else pair:
                graph.replay()
        check(trips)
        Trip(buffer, CASE).run()


@on_ranks(2, only=["cuda"])
def test_async_finish_in_a_graph(rank):
    trips = [Trip(rank.buffer(CASE), CASE)]
    graph = capture(lambda: queue_round_trips(trips, async_finish=True))[0]
    for seed in range(3):
        refill(trips, seed)
        graph.replay()
        check(trips)


@on_ranks(2, only=["cuda", "nccl"])
def test_a_hook_on_another_stream_follows_its_send(rank):
    trip = Trip(rank.buffer(CASE), CASE)
    torch.cuda._sleep(50_000_000)
    hook = trip.dispatch(return_recv_hook=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        hook()
        trip.finish()


@on_ranks(2, only=["cuda"])
def test_no_call_waits_for_the_device(rank):
    """The others start only after rank 0 has queued a whole round trip."""
    trips = [Trip(rank.buffer(CASE), CASE)]
    queue_round_trips(trips)  # Loads torch's kernels.
    if rank.index == 0:
        queue_round_trips(trips)
        assert not torch.cuda.current_stream().query()
    rank.barrier()
    if rank.index != 0:
        queue_round_trips(trips)
    check(trips)


@on_ranks(1, only=["nccl"])
def test_the_torch_backend_refuses_capture(rank):
    trip = Trip(rank.buffer(CASE), replace(CASE, tokens=(5,)))
    with pytest.raises(RuntimeError, match="no CUDA graph can capture it"):
        capture(trip.dispatch)
    trip.run()


@on_ranks(1, only=["cuda"])
def test_kernels_keep_to_the_sm_budget(rank):
    case = Case(hidden=4096, cap=64, tokens=(64,))
    trip = Trip(rank.buffer(case, max_sms=5), case)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        trip.run()
    with tempfile.NamedTemporaryFile("r") as file:
        profile.export_chrome_trace(file.name)
        with open(file.name) as trace:
            events = json.load(trace)["traceEvents"]
    grids = [
        event["args"]["grid"] for event in events if event.get("cat") == "kernel" and "ll_ep" in event["name"]
    ]
    assert len(grids) == (8 if rank.ranks_per_node else 4)
    assert max(grids) == [5, 1, 1]
