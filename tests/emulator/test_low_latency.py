"""The low-latency kernels' own source on the host, where every access is checked for a data race."""

import pytest

from ll_ep.common.errors import Cause
from ll_ep.common.formats import Format
from ll_ep.low_latency import layout

from .low_latency.build import NETWORK_FILES, SOURCES
from .low_latency.cluster import COMBINE, Cluster, ExpertTrip, TokenTrip


def round_trips(cluster):
    for kind in (ExpertTrip, TokenTrip, ExpertTrip):
        kind(cluster).receive().combine().finish()


def weighted_and_quantised(cluster):
    ExpertTrip(cluster, is_weighted=True).receive().combine().finish()
    TokenTrip(cluster, Format.FP8).receive()


def one_slot_again_and_again(cluster):
    for slot in (0, 0, 0, 1):
        TokenTrip(cluster, slot=slot).receive().read().combine().finish()


def ordinary_calls_beside_a_held_slot(cluster):
    held = TokenTrip(cluster, slot=1).receive()
    for _ in range(3):
        ExpertTrip(cluster).receive()
    held.read().combine().finish()
    TokenTrip(cluster, Format.FP8, slot=1).receive().read()
    TokenTrip(cluster, slot=1).receive().read().combine().finish()


def two_dispatches_in_flight(cluster):
    """Only a credit can tell a sender that its slot is free, since no combine answers."""
    pending = [ExpertTrip(cluster), ExpertTrip(cluster, Format.FP8)]
    for _ in range(2):
        pending.pop(0).receive()
        pending.append(ExpertTrip(cluster))


def combines_that_are_never_received(cluster):
    first, second = (ExpertTrip(cluster).receive() for _ in range(2))
    for trip in (first, first, second, second, first):
        trip.combine()
    first.finish()


def round_trips_without_rank_0(cluster):
    cluster.silent = {0}
    round_trips(cluster)


def rank_0_stops_and_rank_1_has_masked_it(cluster):
    """Both write to one slot on rank 2, whose credit alone puts rank 1's rows behind those of rank 0."""
    cluster.kernels.mask(cluster.endpoints[1], COMBINE, 0)
    first, second = (ExpertTrip(cluster).receive() for _ in range(2))
    first.combine().combine()
    cluster.silent = {0}
    second.combine()


def a_dispatch_without_rank_0(cluster):
    cluster.silent = {0}
    ExpertTrip(cluster).receive(check=lambda: None)


PROGRAMS = (round_trips, two_dispatches_in_flight, combines_that_are_never_received, weighted_and_quantised)
IN_PLACE = (one_slot_again_and_again, ordinary_calls_beside_a_held_slot)
SHORT_TIMEOUT = {"timeout": 20_000}
ONE_KERNEL = {"flagged": (0, 1, 2), "hooks": False, "sms": 6}


def race_in(kernels, program, ranks=3, **options):
    cluster = Cluster(kernels, ranks, **options)
    program(cluster)
    return cluster.run()


@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize(
    ("ranks", "sms", "shrink"), [(1, 2, False), (2, 6, False), (3, 2, False), (3, 2, True)]
)
def test_results_are_right_and_nothing_races(kernels, program, ranks, sms, shrink):
    for seed in range(3):
        assert race_in(kernels, program, ranks, seed=seed, sms=sms, shrink=shrink) is None


@pytest.mark.parametrize("program", IN_PLACE)
@pytest.mark.parametrize(("ranks", "sms"), [(1, 2), (2, 6), (3, 2)])
def test_rows_that_are_read_in_place(kernels, program, ranks, sms):
    for seed in range(3):
        assert race_in(kernels, program, ranks, seed=seed, sms=sms) is None


@pytest.mark.parametrize("program", PROGRAMS + IN_PLACE)
@pytest.mark.parametrize(
    ("ranks", "flagged", "sms", "hooks"),
    [
        (1, (0,), 2, True),
        (3, (0, 1, 2), 3, True),
        (3, (1,), 2, True),
        (2, (0, 1), 6, False),
        (3, (0, 2), 4, False),
    ],
)
def test_the_same_with_flags_on_some_ranks_or_all(kernels, program, ranks, flagged, sms, hooks):
    for seed in range(2):
        assert race_in(kernels, program, ranks, seed=seed, sms=sms, flagged=flagged, hooks=hooks) is None


def test_rows_that_are_read_after_their_combine_race_with_the_next_dispatch(kernels):
    def program(cluster):
        TokenTrip(cluster, slot=0).receive().read().combine().read().finish()
        TokenTrip(cluster, slot=0)

    assert " race on byte " in race_in(kernels, program)


@pytest.mark.parametrize(
    "between",
    [lambda trip: trip.combine(), lambda trip: TokenTrip(trip.cluster, slot=0)],
    ids=["combined", "dispatched into"],
)
def test_the_combine_of_a_stale_slot_is_a_fault_and_nan(kernels, between):
    cluster = Cluster(kernels, 2)
    between(stale := TokenTrip(cluster, slot=0).receive().read())
    stale.combine().receive(check=lambda: None)
    cluster.causes = {Cause.LOST_DISPATCH}
    assert cluster.run() is None and stale.sums.isnan().all()


@pytest.mark.parametrize(
    ("program", "shrink"),
    [(round_trips_without_rank_0, True), (rank_0_stops_and_rank_1_has_masked_it, False)],
)
def test_the_silent_rank_alone_is_masked(kernels, program, shrink):
    for seed in range(3 if shrink else 30):
        assert race_in(kernels, program, seed=seed, shrink=shrink, **SHORT_TIMEOUT) is None


@pytest.mark.parametrize(
    "edit",
    [
        edit
        for edit in SOURCES.edits
        if "unchecked" not in edit.name and not edit.name.startswith(NETWORK_FILES)
    ],
    ids=lambda edit: edit.name,
)
def test_weakening_any_ordering_makes_a_race(kernels, edit):
    usual = [(program, {}) for program in PROGRAMS]
    usual += [(two_dispatches_in_flight, {"flagged": (0,), "seed": seed}) for seed in range(3)]
    usual += [(a_dispatch_without_rank_0, {**SHORT_TIMEOUT, **ONE_KERNEL})]
    rare = [(rank_0_stops_and_rank_1_has_masked_it, {**SHORT_TIMEOUT, "seed": seed}) for seed in range(300)]
    for program, options in usual + rare:
        if race_in(kernels, program, edit=edit.number, **options):
            assert race_in(kernels, program, **options) is None
            return
    pytest.fail("no run had a race, so either the ordering is not needed or a program is missing")


def test_every_ordering_in_the_protocol_is_edited():
    """One that is spelled in a new way needs a pattern in edits.py."""
    orderings = r"[.:]\w*(?:acquire|release|fence)\w*|__threadfence\w*|__sync\w+\(\w*|\basm\b"
    # The one on `exists` also orders a word of LocalState, which the emulator does not check for races.
    votes = ["warp_index", "wants", "overflows", "threadIdx", "declines", "is_silent", "exists", "may"]
    assert SOURCES.find_in_the_rest(orderings) == [f"__syncthreads_or({vote}" for vote in votes]


@pytest.mark.parametrize(
    ("room", "what"), [("CONTROL_BYTES_PER_RANK", "control words"), ("ROUTING_BYTES_PER_CHOICE", "routing")]
)
def test_a_layout_with_too_little_room_for_the_kernels_is_refused(kernels, monkeypatch, room, what):
    monkeypatch.setattr(layout, room, 0)
    with pytest.raises(RuntimeError, match=f"bytes for {what}, but the kernels need"):
        ExpertTrip(Cluster(kernels, 3))
