"""A dispatch that has the weights, whose combine moves one row for each token and rank."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import ll_ep

from ..harness import reference
from ..harness.ranks import on_ranks
from ..harness.trips import Case, Trip, WeightedTrip, assert_same_sums, run_expert
from .test_compressed_combine import through_fp8
from .test_faults import error_of
from .test_graphs import capture, check, queue_round_trips, refill
from .test_refusals import refuses
from .test_signalled_combine import OverlappedTrip

CASE = Case(hidden=1096, experts=11, topk=6, cap=9, tokens=(9, 4, 7))


def untidy_batches(case, ranks):
    """With ids of -1, whose weights are NaN, and with repeated experts."""
    batches = case.batches(ranks)
    generator = torch.Generator().manual_seed(case.seed)
    for batch in batches:
        batch.ids = torch.randint(-1, case.experts, batch.ids.shape, generator=generator)
        batch.weights[batch.ids < 0] = torch.nan
    return batches


@pytest.mark.parametrize("shrink", [False, True])
@on_ranks(3)
def test_any_shape_and_routing(rank, shrink):
    cases = [
        CASE,
        Case(hidden=8, experts=2, topk=1, cap=1, format="bf16"),
        Case(hidden=7168, experts=16, topk=8, cap=5, tokens=(5, 0)),
        Case(hidden=136, experts=100, topk=32, cap=40, tokens=(40, 33), format="ue8m0"),
        Case(hidden=24, experts=7, topk=3, cap=300, tokens=(300, 129), format="bf16"),
    ]
    buffer = rank.buffer(CASE, nbytes=max(case.hint(rank.size) for case in cases), enable_shrink=shrink)
    for case in cases:
        WeightedTrip(buffer, case, untidy_batches(case, rank.size)).run()
    Trip(buffer, CASE).run()


@on_ranks(2)
def test_weights_of_any_type_and_strides_and_two_calls_in_flight(rank):
    buffer, trips = rank.buffer(CASE), []
    for seed in range(2):
        batches = replace(CASE, seed=seed).batches(rank.size)
        for batch in batches:
            batch.weights = batch.weights.bfloat16().float()
        trips.append(trip := WeightedTrip(buffer, CASE, batches))
        trip.weights = trip.weights.T.contiguous().T.to(torch.bfloat16 if seed else torch.float64)
    for hook in [trip.dispatch(return_recv_hook=True) for trip in trips]:
        hook()
    for trip in trips:
        trip.run_experts()
    for hook in [trip.combine(return_recv_hook=True) for trip in trips]:
        hook()
    check(trips)


@on_ranks(2)
def test_the_sums_can_be_compressed(rank):
    trip = WeightedTrip(rank.buffer(CASE), CASE).run()
    plain, batch = trip.out, trip.batches[rank.index]
    trip.combine(use_fp8=True)
    rows = run_expert(trip.encode(batch.x)[0][:, None], batch.ids[..., None])
    expected = reference.combine_by_rank(rows, batch.ids, batch.weights, CASE.experts, rank.size, through_fp8)
    assert_same_sums(trip.out, expected)
    trip.combine(use_logfmt=True)
    torch.testing.assert_close(trip.out, plain, rtol=0.04, atol=1e-6)
    assert not torch.equal(trip.out, plain)


class WeightedBeside(WeightedTrip, OverlappedTrip):
    pass


@on_ranks(2)
def test_a_sum_waits_for_the_signal_of_each_of_its_rows(rank):
    trip = WeightedBeside(rank.buffer(CASE), CASE, 4)
    trip.run_beside()
    trip.check_combine()
    trip.buffer.check()


@on_ranks(2, only=["cuda"])
def test_in_a_graph(rank):
    trips = [WeightedTrip(rank.buffer(CASE), CASE)]
    graph, _ = capture(lambda: queue_round_trips(trips))
    for seed in range(3):
        refill(trips, seed)
        graph.replay()
        check(trips)


@on_ranks(2, only=["4x1"])
def test_one_row_crosses_the_network_for_each_token_and_rank(rank):
    case = Case(hidden=4096, topk=8, experts=8, tokens=(8,))  # Each token has both experts of every rank.
    sent = []
    for kind in (Trip, WeightedTrip):
        trip = kind(rank.buffer(case), case).run()
        before = sum(trip.buffer._low_latency.backend.network_bytes())
        trip.combine()
        sent.append(sum(trip.buffer._low_latency.backend.network_bytes()) - before)
    assert round(sent[1] / sent[0], 2) == 0.5


@pytest.mark.parametrize("change", ["weight", "id", "order"])
@on_ranks(2)
def test_a_combine_with_other_choices_is_an_error_and_nan(rank, change):
    trip = WeightedTrip(rank.buffer(CASE), CASE)
    trip.dispatch()
    trip.run_experts()
    if change == "weight":
        trip.weights[2, 1] *= 2
    else:
        trip.ids[2] = -1 if change == "id" else trip.ids[2].flip(0)
    assert "other ids or weights for token 2" in str(error_of(trip.buffer, trip.combine))
    assert_same_sums(trip.out, trip.expected_out().index_fill(0, torch.tensor(2), torch.nan))


@on_ranks(2)
def test_a_bad_id_makes_its_token_nan(rank):
    batches = CASE.batches(rank.size)
    for batch in batches:
        batch.ids[1, 3] = CASE.experts
    trip = WeightedTrip(rank.buffer(CASE), CASE, batches)
    trip.dispatch()
    trip.run_experts()
    assert f"skipped expert id {CASE.experts} of token 1" in str(error_of(trip.buffer, trip.combine))
    trip.check_combine()


@on_ranks(2)
def test_ranks_that_disagree_and_weights_of_the_wrong_shape(rank):
    trip = (WeightedTrip if rank.index else Trip)(rank.buffer(CASE), CASE)
    good = {"x": trip.x, "topk_idx": trip.ids, "num_max_dispatch_tokens_per_rank": 9, "num_experts": 11}
    refuses(trip.buffer.low_latency_dispatch, good, [({"topk_weights": trip.weights[1:]}, "one per id")])
    assert "expert-major with topk_weights" in str(error_of(trip.buffer, trip.dispatch))


@pytest.mark.parametrize(
    ("ranks", "tokens", "topk", "pays"),
    [(8, 128, 8, True), (8, 8, 8, False), (1, 4096, 8, False), (8, 4096, 1, False), (256, 128, 8, False)],
)
def test_they_are_advised_only_where_they_save_many_rows_on_a_link(ranks, tokens, topk, pays):
    buffer = SimpleNamespace(group_size=ranks)
    assert ll_ep.Buffer.should_dispatch_weights(buffer, tokens, 7168, topk) == pays
