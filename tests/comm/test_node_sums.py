"""Combines that sum within a node before they cross the network, through NVSHMEM."""

from dataclasses import replace

import pytest
import torch

import ll_ep

from ..elastic import test_elastic as elastic
from ..elastic.reference import Reference
from ..harness import reference
from ..harness.bundles import bundles_from
from ..harness.ranks import on_ranks
from ..harness.token_trips import TokenTrip
from ..harness.trips import WeightedTrip
from ..low_latency.test_graphs import capture
from .test_bundles import CASE, bundling_buffer, on_two_nodes, trips_of_every_layout_and_format
from .test_network import MESSAGE_HEADER_BYTES, bytes_put


def summing_buffer(rank, **options):
    """With room for twice the top-k, so that no routing of these few ranks outgrows it."""
    nbytes = replace(CASE, topk=2 * CASE.topk).hint(rank.size)
    return bundling_buffer(rank, nbytes=nbytes, allow_multiple_reduction=True, **options)


def summed(trip, rank):
    trip.node_of = reference.nodes_seen_from(rank.index, 2)
    return trip


@on_two_nodes
@pytest.mark.parametrize("max_sms", [2, None])
def test_every_layout_and_format(rank, max_sms):
    """The plain layout returns a row for each expert, so its reference sums nothing."""
    for trip in trips_of_every_layout_and_format(summing_buffer(rank, max_sms=max_sms)):
        summed(trip, rank).run()


@on_two_nodes
def test_a_row_returns_once_for_each_token_and_node(rank):
    trip, partner = summed(TokenTrip(summing_buffer(rank), CASE), rank), (rank.index + 2) % rank.size
    trip.dispatch()
    before = sum(bytes_put(trip.buffer))
    trip.finish()
    rows = (trip.batches[partner].ids // (CASE.experts // 2) == rank.index // 2).any(1).sum()
    assert sum(bytes_put(trip.buffer)) - before == MESSAGE_HEADER_BYTES + rows * 2 * CASE.hidden


@on_two_nodes
def test_a_node_goes_direct_if_one_of_its_ranks_has_a_hook(rank):
    trip = WeightedTrip(summing_buffer(rank), CASE)
    trip.dispatch()
    trip.run_experts()
    if hook := trip.combine(return_recv_hook=rank.index == 3):
        hook()
    (trip if rank.index < 2 else summed(trip, rank)).check_combine()


@on_two_nodes
def test_nothing_is_summed_unless_the_caller_allows_it(rank):
    buffer = bundling_buffer(rank, nbytes=replace(CASE, topk=2 * CASE.topk).hint(rank.size))
    trip = WeightedTrip(buffer, CASE).run()
    assert not torch.equal(trip.out.cpu(), summed(trip, rank).expected_out())


@on_two_nodes
def test_a_graph_replays_with_other_routing(rank):
    trip = summed(TokenTrip(summing_buffer(rank), CASE), rank)
    graph, _ = capture(lambda: (trip.dispatch(), trip.combine()))
    for seed in range(3):
        trip.refill(replace(CASE, seed=seed).batches(rank.size))
        graph.replay()
        trip.check_dispatch()
        trip.check_combine()


@on_two_nodes
@pytest.mark.parametrize("deterministic", [False, True])
def test_an_elastic_buffer_sums_unless_it_is_deterministic(rank, deterministic):
    with bundles_from(1):
        buffer = elastic.new_buffer(rank, hidden=4 * elastic.CASE.hidden, deterministic=deterministic)
    expected = Reference(elastic.CASE, rank.index, rank.size, elastic.CAP)
    for is_expanded in (False, True):
        elastic.round_trip(
            buffer, expected if deterministic else summed(expected, rank), 4, is_expanded, True, 1
        )


@on_two_nodes
def test_a_rank_that_never_combines_is_named(rank):
    trip = TokenTrip(summing_buffer(rank, timeout_s=2), CASE)
    trip.dispatch()
    if rank.index != 2:
        with pytest.raises(ll_ep.PeerTimeout, match="rank 2"):
            trip.combine()
            assert trip.out.isnan().all()
            trip.buffer.check()
    rank.barrier()


@on_ranks(2, only=["cpu"])
def test_ranks_must_agree_on_it(rank):
    with pytest.raises(ValueError, match="allow_multiple_reduction"):
        rank.buffer(CASE, allow_multiple_reduction=rank.index == 0)
