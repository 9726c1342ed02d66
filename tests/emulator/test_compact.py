"""The kernels behind ElasticBuffer's decode sizes, on the emulator."""

import itertools
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

from ll_ep import ElasticBuffer
from ll_ep.common.formats import Format, RowOrder
from ll_ep.common.shape import Compaction
from ll_ep.low_latency import compact

from ..elastic.reference import Reference
from ..elastic.test_elastic import CAP, CASE, round_trip
from .low_latency.buffer import launch_on_the_emulator
from .low_latency.cluster import Cluster
from .low_latency.compact_trip import LAYOUTS, CompactTrip


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "options",
    [{}, {"shrink": True}, {"flagged": (0, 1, 2), "hooks": False, "sms": 6}, {"flagged": (1,)}],
    ids=["stamps", "shrink", "flags", "flags on one rank"],
)
def test_results_are_right_and_nothing_races(kernels, layout, options):
    cluster = Cluster(kernels, 3, experts=7, topk=4, **options)
    for biases, dtype in enumerate((torch.bfloat16, torch.float8_e4m3fn, torch.bfloat16)):
        CompactTrip(cluster, layout, dtype).receive().combine(biases).finish()
    assert cluster.run() is None


@pytest.mark.parametrize("layout", LAYOUTS)
def test_lists_of_several_words_and_rows_that_are_no_whole_vectors(kernels, layout):
    cluster = Cluster(kernels, 2, cap=37, hidden=136, experts=5, sms=3)
    CompactTrip(cluster, layout, torch.float8_e4m3fn).receive().combine(1).finish()
    assert cluster.run() is None


def test_more_words_and_more_experts_than_a_warp_has_lanes(kernels):
    cluster = Cluster(kernels, 1, cap=1060, hidden=8, experts=35, topk=2, sms=2, shrink=True)
    CompactTrip(cluster, LAYOUTS[2], torch.bfloat16).receive().combine().finish()
    assert cluster.run() is None


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_silent_peer_leaves_nan_and_no_tokens(kernels, layout):
    cluster = Cluster(kernels, 2, timeout=20_000)
    cluster.silent = {1}
    trip = CompactTrip(cluster, layout, torch.float8_e4m3fn).receive(check=lambda: None)
    assert cluster.run() is None
    values, scales, _, weights, *rest = trip.received[0]
    assert all(each.float().isnan().all() for each in (values, scales, weights))
    assert [set(each.flatten().tolist()) for each in rest[:-1]] == [{-1}, {-1}, {0}, {0}, {0}]


@pytest.mark.parametrize(("ranks", "experts"), [(1, 4096), (2, 4096)])
def test_python_chooses_this_engine_only_where_the_index_fits(kernels, ranks, experts):
    cap = max(cap for cap in range(1, 1000) if compact.index_fits(cap, ranks, -(-experts // ranks)))
    cluster = Cluster(kernels, ranks, cap=cap, experts=experts, hidden=8, topk=1)
    compaction = Compaction(ranks * cap, 1, False, False, False, 0)
    shape = cluster.shape(Format.BF16, RowOrder.TOKEN_MAJOR, compaction=compaction)
    cluster.plans(shape)
    with pytest.raises(RuntimeError, match="the index of a compact dispatch"):
        cluster.plans(replace(shape, cap=cap + 64))


@pytest.fixture
def new_buffer(kernels, monkeypatch):
    if not find_spec("ll_ep.native._kernels"):
        pytest.skip("needs a build with the kernels")
    launch_on_the_emulator(kernels, monkeypatch)
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    sizes = {"num_max_tokens_per_rank": CAP, "hidden": CASE.hidden, "device": "cpu"}
    yield lambda **options: ElasticBuffer(torch.distributed.group.WORLD, **sizes, **options)
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("sums_on_ranks", [False, True])
def test_a_whole_buffer_on_these_kernels(new_buffer, sums_on_ranks):
    buffer = new_buffer(allow_multiple_reduction=sums_on_ranks)
    dtypes = itertools.cycle([torch.bfloat16, torch.float8_e4m3fn, torch.float8_e4m3fn])
    for number, layout in enumerate(itertools.product((False, True), repeat=2)):
        reference = Reference(replace(CASE, dtype=next(dtypes), experts=5), 0, 1, CAP)
        round_trip(buffer, reference, 4, *layout, number % 3, ["at once", "deferred"][number % 2])
    assert buffer.backend == "cuda"


@pytest.mark.parametrize("sums_on_ranks", [False, True])
def test_a_repeated_expert_has_one_row_and_a_bad_id_is_nan(new_buffer, sums_on_ranks):
    buffer = new_buffer(allow_multiple_reduction=sums_on_ranks)
    ids = torch.tensor([[1, 0, 1], [-1, -1, -1], [0, 2, 1]], dtype=torch.int32)
    x, weights = torch.ones(3, CASE.hidden).bfloat16(), 2.0 ** torch.arange(9.0).view(3, 3)
    rows, _, weights, handle, _ = buffer.dispatch(x, ids, weights, num_experts=2, do_expand=True)
    assert weights.tolist() == [2, 64, 5, 256] and handle.topk_idx.tolist() == ids.tolist()
    assert handle.recv_src_metadata.tolist() == [[0, 2, 2, 0, 2], [2, 2, 1, -1, 3]]
    sums = buffer.combine(rows, handle)[0]
    torch.testing.assert_close(sums[:, 0].float(), torch.tensor([2, 0, torch.nan]), equal_nan=True)
