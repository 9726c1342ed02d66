"""What can go wrong where a call's flags travel inside its data, on the emulator."""

from functools import partial

import pytest
import torch

from ll_ep.common.errors import Cause, Fault
from ll_ep.common.formats import Format
from ll_ep.low_latency.layout import CELL_BYTES

from .low_latency.build import SOURCES
from .low_latency.cluster import Cluster, ExpertTrip, TokenTrip, view_of
from .test_low_latency import ONE_KERNEL, SHORT_TIMEOUT, race_in, round_trips

ALL = (0, 1, 2)
PERIOD, SENDS_PER_CLEARING, CELLS_PER_CLEARING = 2**31, 1024, 8


@pytest.mark.parametrize("kind", [ExpertTrip, TokenTrip])
@pytest.mark.parametrize(
    ("change", "launches"), [({}, 2), ({"hooks": True}, 4), ({"flagged": ()}, 4), ({"sms": 3}, 4)]
)
def test_a_small_call_with_no_hook_is_one_kernel(kernels, kind, change, launches):
    cluster = Cluster(kernels, 2, **{**ONE_KERNEL, **change})
    kind(cluster).receive().combine().finish()
    assert kernels.queued_kernels(0) == launches
    assert cluster.run() is None


def test_sums_that_overwrite_the_experts_rows_wait_for_the_send(kernels):
    cluster = Cluster(kernels, 2, **ONE_KERNEL)
    trip = ExpertTrip(cluster).receive(check=lambda: None)
    trip.sums = trip.rows[:, 0, : trip.sums.shape[1]]
    trip.combine().finish()
    assert cluster.run() is None


@pytest.mark.parametrize("options", [{"flagged": ALL}, {"flagged": (1,)}, ONE_KERNEL])
def test_rows_of_several_pieces(kernels, options):
    cluster = Cluster(kernels, 2, hidden=1056, **options)
    for kind in (ExpertTrip, TokenTrip):
        kind(cluster).receive().combine().finish()
        kind(cluster, Format.FP8).receive()
    assert cluster.run() is None


@pytest.mark.parametrize(
    "edit", [edit for edit in SOURCES.edits if "unchecked" in edit.name], ids=lambda edit: edit.name
)
def test_a_flag_that_is_not_checked_gives_wrong_results(kernels, edit):
    with pytest.raises(AssertionError):
        for seed in range(20):
            race_in(kernels, round_trips, seed=seed, edit=edit.number, **ONE_KERNEL)


@pytest.mark.parametrize("kind", [ExpertTrip, TokenTrip])
@pytest.mark.parametrize("hooks", [True, False])
def test_a_rank_that_stops_in_mid_call_leaves_right_sums_or_nan(kernels, kind, hooks):
    outcomes = set()
    for turns in range(40, 6000, 120):
        # Warps that give up overwrite what others have written, and so race by design.
        options = {**ONE_KERNEL, "hooks": hooks, "timeout": 10_000, "finds_races": False}
        cluster = Cluster(kernels, 2, seed=turns, **options)
        trip = kind(cluster).receive().combine().receive()
        kernels.stop_after(0, turns)
        kernels.run(turns)
        lost = trip.sums[1].isnan()
        assert torch.equal(trip.sums[1][~lost], trip.expected_sums(1)[~lost])
        faults = [Fault(*fields) for fields in cluster.reports[1].new_faults()]
        assert {fault.peer for fault in faults if fault.cause == Cause.SILENCE} <= {0}
        assert faults or not lost.any()
        outcomes.add(bool(lost.any()))
    assert outcomes == {True, False}


def narrower(cluster):
    cluster.hidden -= 32
    return ExpertTrip(cluster)


@pytest.mark.parametrize("other", [narrower, TokenTrip, partial(ExpertTrip, is_weighted=True)])
@pytest.mark.parametrize("change", [{}, {"hooks": True}, {"flagged": (0,)}, {"flagged": (1,)}])
def test_ranks_that_disagree_get_a_fault_and_nan(kernels, other, change):
    # Warps that give up overwrite what others have written, and so race by design.
    cluster = Cluster(kernels, 2, **{**ONE_KERNEL, **SHORT_TIMEOUT, **change}, finds_races=False)
    trips = []
    for peer, kind in ((1, ExpertTrip), (0, other)):
        cluster.silent = {peer}  # Queues the calls on the other rank alone.
        trips.append(kind(cluster).receive().combine().receive())
    kernels.run(0)
    for rank, trip in enumerate(trips):
        causes = {Fault(*fields).cause for fields in cluster.reports[rank].new_faults()}
        assert Cause.OTHER_SHAPE in causes
        needs_peer = (trip.owners[rank] == 1 - rank).any(1)
        assert needs_peer.any() and trip.sums[rank][needs_peer].isnan().all()


def test_a_peer_that_returns_no_credit_is_the_only_one_named(kernels):
    """The blocks that receive must not give up on their own rank while it waits."""
    cluster = Cluster(kernels, 2, **ONE_KERNEL, **SHORT_TIMEOUT)
    for _ in range(2):
        ExpertTrip(cluster).receive()
    cluster.silent = {0}
    ExpertTrip(cluster).receive(check=lambda: None)
    ExpertTrip(cluster).receive(check=lambda: None)
    assert cluster.run() is None


@pytest.mark.parametrize("last", [PERIOD - 2, 2 * PERIOD - 2])
def test_calls_across_the_wrap_of_the_flags(kernels, last):
    cluster = Cluster(kernels, 2, **ONE_KERNEL)
    for endpoint in cluster.endpoints:
        kernels.skip_to(endpoint, last)
    round_trips(cluster)
    assert cluster.run() is None


@pytest.mark.parametrize(("age", "is_cleared"), [(PERIOD // 2, True), (10_000, False)])
def test_sends_with_stamps_clear_ancient_flags_too(kernels, age, is_cleared):
    cluster = Cluster(kernels, 1)
    layout, call = cluster.layout, PERIOD + 5 * SENDS_PER_CLEARING
    count = (layout.inboxes_offset - layout.cells_offset) // CELL_BYTES
    flags = view_of(cluster.bases[0] + layout.cells_offset, count * CELL_BYTES, torch.int32)[1::2]
    flags.fill_((call - age) % PERIOD - PERIOD)  # With its top bit set.
    kernels.skip_to(cluster.endpoints[0], call - 1)
    ExpertTrip(cluster).receive().combine().finish()
    assert cluster.run() is None
    kinds = flags.split([2 * layout.inbox_cells, 2 * layout.combine_slot_cells])
    assert [int((each == 0).sum()) for each in kinds] == [CELLS_PER_CLEARING * is_cleared] * 2
