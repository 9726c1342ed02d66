"""The low-latency kernels across nodes, over a simulated NIC that delays and reorders all that it may."""

import mmap
import random
from dataclasses import replace

import pytest
import torch

from ll_ep.common.formats import Format, RowOrder

from .low_latency.build import NETWORK_FILES, SOURCES
from .low_latency.cluster import DISPATCH, Cluster, ExpertTrip, TokenTrip
from .low_latency.compact_trip import LAYOUTS, CompactTrip
from .low_latency.network_programs import (
    SUMMING,
    any_calls,
    hooks_in_opposite_orders,
    more_rows_than_the_stages_hold,
    nodes,
    sums_again_and_again,
)
from .test_low_latency import PROGRAMS, round_trips

ALL = range(64)
SHORT_TIMEOUT = {"timeout": 40_000, "finds_races": False}


@pytest.mark.parametrize("program", [*PROGRAMS, hooks_in_opposite_orders])
@pytest.mark.parametrize(
    ("size", "options"),
    [
        (1, {}),
        (2, {"shrink": True}),
        (2, {"bundling": ALL, "sms": 3}),
        (2, {"bundling": ALL, "idle": (1, 2)}),
    ],
    ids=["direct", "shrinking", "bundles", "some bundles"],
)
def test_results_are_right_and_nothing_races(kernels, program, size, options):
    program(cluster := nodes(kernels, 2, size, **options))
    assert cluster.run() is None


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_compact_layouts(kernels, layout):
    cluster = nodes(kernels, 2, 2, bundling=(0, 1, 3), experts=9, topk=4)
    CompactTrip(cluster, layout, torch.float8_e4m3fn).receive().combine(1).finish()
    assert cluster.run() is None


@pytest.mark.parametrize(("count", "size"), [(2, 4), (4, 2)])
def test_any_calls_in_any_order(kernels, count, size):
    any_calls(kernels, count, size, seed=count)


@pytest.mark.parametrize("bundling", [(), ALL], ids=["direct", "bundles"])
def test_more_tokens_than_a_block_has_threads(kernels, bundling):
    cluster = nodes(
        kernels, 2, 2, bundling=bundling, cap=130, hidden=8, topk=1, is_tight=True, finds_races=False
    )
    TokenTrip(cluster).receive().combine().finish()
    assert cluster.run() is None


def test_a_message_that_outgrows_its_stages_goes_in_rounds(kernels):
    more_rows_than_the_stages_hold(cluster := nodes(kernels, 2, 1))
    assert cluster.run() is None


@pytest.mark.parametrize("wire_format", [Format.BF16, Format.FP8, Format.LOGFMT])
def test_rows_that_are_longer_than_a_stage_come_as_on_one_node(kernels, wire_format):
    sums = []
    for node_size in (2, 1):
        cluster = Cluster(kernels, 2, node_size=node_size, hidden=2304, cap=2, finds_races=False)
        if node_size == 1:
            cluster.connect(
                replace(cluster.stages, parts=2, dispatch_stage_bytes=640, combine_stage_bytes=896)
            )
        ExpertTrip(cluster, Format.FP8).receive()
        trip = ExpertTrip(cluster, is_weighted=True).receive().combine(wire_format=wire_format).receive()
        assert cluster.run() is None
        sums.append(trip.sums.clone())
    assert sums[0].any() and torch.equal(*sums)


def test_a_weighted_combine_finds_its_rows_among_many_routes(kernels):
    cluster = nodes(kernels, 2, 1, cap=70, hidden=8, experts=16, topk=12, finds_races=False)
    ExpertTrip(cluster, is_weighted=True).receive().combine().finish()
    assert cluster.run() is None


@pytest.mark.parametrize(
    ("order", "is_weighted"), [(RowOrder.EXPERT_MAJOR, True), (RowOrder.TOKEN_MAJOR, False)]
)
def test_the_largest_bundle_that_is_chosen_fits_its_room(kernels, order, is_weighted):
    cluster = nodes(kernels, 4, 2, bundling=ALL, cap=64, topk=2, is_tight=True, finds_races=False)
    plan = cluster.plans(cluster.shape(Format.BF16, order, is_weighted=is_weighted))[0]
    tokens = max(filter(plan.has_bundles, range(cluster.cap + 1)))
    assert tokens < cluster.cap
    ids = torch.tensor([4, 6]).repeat(tokens, 1)  # Each token goes to both ranks of the second node.
    send_from_rank_0(cluster, torch.full_like(ids, -1), Format.BF16, order, is_weighted=is_weighted)
    empty_bundle = kernels.traffic_from(0)[0] // 3
    send_from_rank_0(cluster, ids, Format.BF16, order, is_weighted=is_weighted)
    assert 0.9 < (kernels.traffic_from(0)[0] - 5 * empty_bundle) / cluster.stages.bundle_bytes <= 1


def send_from_rank_0(cluster, ids, *form, **options):
    plan, hidden = cluster.plans(shape := cluster.shape(*form, **options))[0], cluster.hidden
    x, weights = torch.ones(len(ids), hidden, dtype=torch.bfloat16), torch.ones(ids.shape)
    start = 0, cluster.allocate("a handle", plan.handles.nbytes), len(ids), False
    if shape.is_token_major:
        picks = [cluster.allocate("picks", 8 * shape.expert_rows * shape.topk) for _ in range(2)]
        sent = x.data_ptr(), 0, ids.data_ptr(), weights.data_ptr()
        plan.dispatch_tokens(*start, -1, True, 2 * hidden, 0, *sent, 0, 0, *picks, True, 0, 0, 0, 0)
    else:
        plan.dispatch(
            *start, x.data_ptr(), hidden, ids.data_ptr(), True, weights.data_ptr(), *[0] * 4, True, *[0] * 4
        )
    assert cluster.run() is None


class LargeCluster(Cluster):
    """Its memory is not checked for races, and only the pages that are touched exist."""

    def allocate(self, name, nbytes, alignment=128, first_checked=0):
        pages = mmap.mmap(-1, nbytes + alignment, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self.trips.append(pages)
        return -(-torch.frombuffer(pages, dtype=torch.uint8).data_ptr() // alignment) * alignment


def deepseek_v3(kernels, ranks, **options):
    sizes = {"cap": 128, "hidden": 7168, "experts": 256, "topk": 8}
    return LargeCluster(
        kernels, ranks, node_size=8, network_threads=1024, finds_races=False, **sizes, **options
    )


@pytest.mark.parametrize(("ranks", "saving"), [(16, 3), (32, 1.8), (64, 1.3)])
def test_a_token_of_deepseek_v3_crosses_the_network_once_for_each_node(kernels, ranks, saving):
    ids = torch.rand(128, 256, generator=torch.Generator().manual_seed(0)).topk(8).indices
    traffic = []
    for shrink in (True, False):  # A buffer that shrinks sends each rank its own message.
        send_from_rank_0(deepseek_v3(kernels, ranks, shrink=shrink), ids, Format.FP8)
        traffic.append(kernels.traffic_from(0))
    (direct_bytes, direct_puts, _), (bundled_bytes, puts, _) = traffic
    assert direct_bytes >= saving * bundled_bytes
    assert (direct_puts, puts) == (2 * (ranks - 8), ranks // 8 - 1)  # With each message header.


def test_small_calls_go_direct(kernels):
    cluster = deepseek_v3(kernels, 16)
    plan = cluster.plans(cluster.shape(Format.FP8))[0]
    assert [plan.has_bundles(tokens) for tokens in (0, 1, 22, 23, 128)] == [False, False, False, True, True]


def test_a_round_trip_adds_one_kernel_to_each_phase(kernels):
    for is_weighted in (False, True):
        cluster = nodes(kernels, 2, 2, bundling=(0, 1), may_sum=True, hooks=False)
        ExpertTrip(cluster, is_weighted=is_weighted).receive().combine().finish()
        assert [kernels.queued_kernels(rank) for rank in cluster.ranks] == [8] * 4


def test_credits_take_one_signal_for_each_node(kernels):
    cluster = nodes(kernels, 2, 4, finds_races=False)
    for _ in range(trips := 4):
        ExpertTrip(cluster).receive().combine().finish()
    assert cluster.run() is None
    assert all(0 < kernels.traffic_from(rank)[2] < 2 * trips for rank in cluster.ranks)


def test_a_rank_that_keeps_its_credit_is_named_and_not_its_node(kernels):
    cluster = nodes(kernels, 2, 2, **SHORT_TIMEOUT)
    pending = [ExpertTrip(cluster) for _ in range(2)]
    cluster.silent = {2}
    for trip in pending:
        trip.receive(ranks=cluster.live)
    ExpertTrip(cluster)
    assert cluster.named_by_each() == {0: {2}, 1: {2}, 3: {2}}


@pytest.mark.parametrize("idle", [(), (0, 1)], ids=["bundles", "direct"])
def test_a_silent_rank_is_named_and_not_its_forwarder_or_those_that_it_forwards_for(kernels, idle):
    cluster = nodes(kernels, 2, 2, bundling=ALL, idle=idle, **SHORT_TIMEOUT)
    cluster.silent = {2}
    trips = [ExpertTrip(cluster).receive().combine().receive() for _ in range(3)]
    assert cluster.named_by_each() == {0: {2}, 1: {2}, 3: {2}}
    assert all(trip.sums[rank].isnan().all() for trip in trips for rank in {0, 1, 3} - set(idle))


def test_a_source_whose_direct_call_reaches_only_its_forwarder_is_named(kernels):
    cluster = nodes(kernels, 2, 2, bundling=ALL, idle=(0,), **SHORT_TIMEOUT)
    kernels.mask(cluster.endpoints[0], DISPATCH, 3)
    ExpertTrip(cluster).receive()
    assert cluster.named_by_each() == {0: set(), 1: set(), 2: set(), 3: {0}}


def test_a_forwarder_that_sends_and_then_stops_is_named(kernels):
    cluster = nodes(kernels, 2, 2, bundling=ALL, **SHORT_TIMEOUT)
    trip = ExpertTrip(cluster)
    cluster.silent = {2}
    trip.receive(ranks=cluster.live)
    assert cluster.named_by_each() == {0: set(), 1: set(), 3: {2}}
    assert trip.rows[3].isnan().all()
    trip.check_dispatch(ranks=[0, 1])


@pytest.mark.parametrize("seed", range(8))
def test_a_rank_that_stops_anywhere_leaves_right_sums_or_nan(kernels, seed):
    cluster = nodes(kernels, 2, 2, seed=seed, bundling=ALL, **SHORT_TIMEOUT)
    trips = [kind(cluster).receive().combine().receive() for kind in (ExpertTrip, TokenTrip)]
    kernels.stop_after(lost := seed % 4, random.Random(seed).randrange(3000))
    cluster.silent = {lost}
    assert all(lost in named for named in cluster.named_by_each().values())
    cluster.silent = set()
    for trip in trips:
        for rank in {0, 1, 2, 3} - {lost}:
            sums = trip.sums[rank]
            assert (sums.isnan() | (sums == trip.expected_sums(rank))).all()


def test_the_survivors_of_a_buffer_that_shrinks_go_on(kernels):
    cluster = nodes(kernels, 2, 2, shrink=True, **SHORT_TIMEOUT)
    cluster.silent = {2}
    round_trips(cluster)
    assert cluster.run() is None


def a_dispatch(cluster):
    ExpertTrip(cluster).receive()


RACE_FINDERS = (  # A program, the size of a node, and options.
    (more_rows_than_the_stages_hold, 1, {}),
    *((program, 1, {}) for program in PROGRAMS[1:3]),
    (ExpertTrip, 1, {"cap": 40}),
    (a_dispatch, 2, {"cap": 40, "hidden": 128, "bundling": ALL, "is_tight": True}),
    (PROGRAMS[1], 2, {}),
    (PROGRAMS[1], 2, {"bundling": (0, 2)}),
    (sums_again_and_again, 2, SUMMING | {"cap": 12}),
)


@pytest.mark.parametrize(
    "edit",
    [edit for edit in SOURCES.edits if edit.name.startswith(NETWORK_FILES)],
    ids=lambda edit: edit.name,
)
def test_weakening_any_ordering_or_credit_makes_a_race(kernels, edit):
    def race_in(program, size, options, edit):
        program(cluster := nodes(kernels, 2, size, edit=edit, timeout=100_000, **{"sms": 3} | options))
        return kernels.run(cluster.seed)

    for seed in range(5):
        for program, size, options in RACE_FINDERS:
            if race_in(program, size, {"seed": seed, **options}, edit.number):
                assert not race_in(program, size, {"seed": seed, **options}, 0)
                return
    pytest.fail("no run had a race, so either the ordering is not needed or a program is missing")
