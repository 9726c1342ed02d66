"""Dispatches that cross the network once a node, through NVSHMEM. The emulator has a hostile link."""

from dataclasses import replace

import pytest

import ll_ep

from ..harness.bundles import bundles_from
from ..harness.ranks import NETWORK_RANKS, on_ranks
from ..harness.token_trips import KINDS, TokenTrip
from ..harness.trips import FORMATS, Case, Trip, WeightedTrip
from ..low_latency.test_graphs import capture, check, queue_round_trips, refill
from .test_network import bytes_put

CASE = Case(hidden=1024, experts=16, topk=6, cap=40, tokens=(40, 33))
on_two_nodes = on_ranks(NETWORK_RANKS, only=["2x2"])


def bundling_buffer(rank, **options):
    """Only a dispatch of no tokens goes direct."""
    with bundles_from(1):
        return rank.buffer(CASE, **options)


def trips_of_every_layout_and_format(buffer):
    for seed, (name, kind) in enumerate(zip(FORMATS, KINDS, strict=True)):
        case = replace(CASE, format=name, seed=seed, tokens=(40, 0, 1) if seed % 2 else None)
        yield from (Trip(buffer, case), WeightedTrip(buffer, case), TokenTrip(buffer, case, kind))


@on_two_nodes
@pytest.mark.parametrize("max_sms", [2, None])
def test_every_layout_and_format(rank, max_sms):
    buffer = bundling_buffer(rank, max_sms=max_sms)
    for trip in trips_of_every_layout_and_format(buffer):
        trip.run()


@on_two_nodes
def test_a_dispatch_puts_to_its_forwarder_alone(rank):
    trip = Trip(bundling_buffer(rank), CASE)
    trip.dispatch()
    (forwarder,) = (peer for peer, count in enumerate(bytes_put(trip.buffer)) if count)
    assert forwarder == (rank.index + 2) % rank.size
    assert bytes_put(trip.buffer)[forwarder] < 1.1 * len(trip.x) * (1024 + 128)
    trip.finish()


@on_two_nodes
def test_neighbours_run_their_hooks_in_opposite_orders(rank):
    buffer = bundling_buffer(rank)
    for seed in range(3):
        trips = [Trip(buffer, replace(CASE, seed=2 * seed + each)) for each in range(2)]
        hooks = [trip.dispatch(return_recv_hook=True) for trip in trips]
        for hook in hooks[:: (-1) ** rank.index]:
            hook()
        for trip in trips:
            trip.finish()


@on_two_nodes
def test_a_graph_replays_with_other_routing(rank):
    buffer = bundling_buffer(rank)
    trips = [Trip(buffer, CASE) for _ in range(3)]
    graph, _ = capture(lambda: queue_round_trips(trips))
    for seed in range(3):
        refill(trips, seed)
        graph.replay()
        check(trips)


@on_two_nodes
def test_a_forwarder_that_stops_after_its_send_is_named(rank):
    trip = Trip(bundling_buffer(rank, timeout_s=2), CASE)
    hook = trip.dispatch(return_recv_hook=True)
    if rank.index < 2:
        hook()
        trip.check_dispatch()
    if rank.index == 3:
        with pytest.raises(ll_ep.PeerTimeout, match="rank 2"):
            hook()
            assert trip.values.float().isnan().all()
            trip.buffer.check()
    rank.barrier()
