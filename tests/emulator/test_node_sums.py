"""Combines that sum within a node before they cross the simulated NIC."""

import random

import pytest
import torch

from ll_ep.common.errors import Cause
from ll_ep.common.formats import Format
from ll_ep.low_latency.layout import BufferLayout

from ..harness import reference
from .low_latency.cluster import ExpertTrip, TokenTrip
from .low_latency.network_programs import SUMMING, nodes, sums_again_and_again

SHORT_TIMEOUT = {"timeout": 40_000, "finds_races": False}
HEADER_BYTES = 32


def summing_nodes(kernels, count=2, size=2, **options):
    return nodes(kernels, count, size, **SUMMING | options)


@pytest.mark.parametrize("options", [{}, {"sms": 6}, {"bundling": (0, 3)}, {"idle": (1,)}], ids=str)
def test_sums_are_right_and_nothing_races(kernels, options):
    sums_again_and_again(cluster := summing_nodes(kernels, **options))
    assert cluster.run() is None


def test_a_row_crosses_the_network_once_for_each_token_and_node(kernels):
    cluster = summing_nodes(kernels, 2, 4, cap=12, topk=6, finds_races=False)
    trip = TokenTrip(cluster).receive()
    assert cluster.run() is None
    before = kernels.traffic_from(4)
    trip.combine().finish()
    assert cluster.run() is None
    nbytes, puts, _ = (now - earlier for now, earlier in zip(kernels.traffic_from(4), before, strict=True))
    rows = int((trip.owners[0] >= 4).any(1).sum())
    assert (nbytes, puts) == (rows * 2 * cluster.hidden + HEADER_BYTES, 2)
    summed = trip.expected_sums(0)
    trip.decliners = {4}
    assert not torch.equal(summed, trip.expected_sums(0))


@pytest.mark.parametrize("with_hooks", [(0,), (1, 2)], ids=str)
def test_a_node_goes_direct_if_one_of_its_ranks_has_a_hook(kernels, with_hooks):
    cluster = summing_nodes(kernels, sms=4)
    for hooks in (with_hooks, (), with_hooks):
        ExpertTrip(cluster, is_weighted=True).receive().combine(with_hooks=hooks).finish()
    assert cluster.run() is None


@pytest.mark.parametrize(("room_rows", "decliners"), [(80, ()), (8, range(4)), (0, range(4))])
def test_a_node_goes_direct_if_its_rows_outgrow_their_room(kernels, monkeypatch, room_rows, decliners):
    cap, topk = 16, 4
    monkeypatch.setattr(BufferLayout, "combine_slot_bytes", (2 * cap * topk + room_rows) * 128)
    cluster = summing_nodes(kernels, cap=cap, topk=topk, finds_races=False)
    trip = ExpertTrip(cluster, is_weighted=True).receive().combine()
    trip.decliners = set(decliners)
    trip.finish()
    assert cluster.run() is None


def test_the_sum_of_a_node_is_what_is_compressed(kernels):
    def as_fp8(rows):
        values, scales = reference.quantise(rows, round_scale=False)
        return values.float() * scales.repeat_interleave(128, 1)

    cluster = summing_nodes(kernels, hidden=128, finds_races=False)
    trip = ExpertTrip(cluster, is_weighted=True).receive().combine(wire_format=Format.FP8).receive()
    assert cluster.run() is None
    for rank in cluster.ranks:
        outputs = trip.x[rank, :, None].expand(-1, cluster.topk, -1)
        choices = trip.ids[rank], trip.weights[rank], cluster.experts, len(cluster.ranks)
        assert torch.equal(
            trip.sums[rank], reference.combine_by_rank(outputs, *choices, as_fp8, trip.node_of(rank))
        )


def test_a_rank_that_never_combines_is_named_and_not_those_that_wait_for_it(kernels):
    cluster = summing_nodes(kernels, **SHORT_TIMEOUT)
    trip = TokenTrip(cluster).receive()
    cluster.silent = {2}
    trip.combine().receive(ranks=cluster.live)
    assert cluster.named_by_each() == {0: {2}, 1: {2}, 3: {2}}
    assert trip.sums[cluster.live].isnan().all()


def test_neighbours_that_answer_other_dispatches_sum_nothing(kernels):
    cluster = summing_nodes(kernels, **SHORT_TIMEOUT)
    first, second = (TokenTrip(cluster).receive() for _ in range(2))
    for trip, ranks in ((first, [0, 1, 2]), (second, [3])):
        trip.combine(ranks).receive(ranks=ranks)
    cluster.causes = {Cause.OTHER_HANDLE}
    assert cluster.run() is None
    assert first.sums[:3].isnan().all() and second.sums[3].isnan().all()


@pytest.mark.parametrize("seed", range(24))
def test_a_rank_that_stops_in_a_combine_leaves_right_sums_or_nan(kernels, seed):
    cluster = summing_nodes(kernels, seed=seed, **SHORT_TIMEOUT)
    trips = [TokenTrip(cluster).receive(), ExpertTrip(cluster, is_weighted=True).receive()]
    assert cluster.run() is None
    for trip in trips:
        trip.combine().receive()
    kernels.stop_after(lost := seed % 4, random.Random(seed).randrange(500))
    cluster.silent = {lost}
    assert all(named == {lost} for named in cluster.named_by_each().values())
    for trip in trips:
        for rank in cluster.live:
            assert (trip.sums[rank].isnan() | (trip.sums[rank] == trip.expected_sums(rank))).all()
