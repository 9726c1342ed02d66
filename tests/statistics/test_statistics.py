"""Counting, the report, the Prometheus export and NVTX ranges."""

import os
import subprocess
import sys
import time
from dataclasses import replace
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
from prometheus_client import CollectorRegistry
from prometheus_client.multiprocess import MultiProcessCollector

from ll_ep import PeerTimeout, Statistics
from ll_ep.common import nvtx
from ll_ep.statistics.multiprocess import MetricsWriter
from ll_ep.statistics.prometheus import StatisticsCollector
from ll_ep.statistics.report import Report, Totals

from ..harness import normal_trips
from ..harness.local_ranks import make_local_buffers, on_threads
from ..harness.ranks import on_ranks
from ..harness.trips import Case

gpu = pytest.mark.gpu
CASE = Case(experts=8, topk=3, cap=8, tokens=(8, 0, 5, 3))
LAYOUTS = ["expert-major", "token-major"]


def trip(buffer, layout, batch, in_experts=lambda: None, experts=CASE.experts, **stats):
    x, ids, weights = (part.to(buffer.device) for part in vars(batch).values())
    if layout == "expert-major":
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, CASE.cap, experts, use_fp8=False, **stats)
        in_experts()
        buffer.low_latency_combine(rows, ids, weights, handle)
    else:
        rows, _, _, handle, _ = buffer.dispatch_tokens(x, ids, weights, CASE.cap, experts, **stats)
        in_experts()
        buffer.combine_tokens(rows, handle)


def tokens_by_expert(batches):
    ids = torch.cat([batch.ids.cpu() for batch in batches])
    return [int((ids == expert).any(1).sum()) for expert in range(CASE.experts)]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=gpu)])
def buffer(request):
    (made,) = make_local_buffers(1, CASE.hint(1), device=request.param)
    yield made
    made.destroy()


@on_ranks(4, only=["cpu", "cuda"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_tokens_are_counted_by_layer_and_the_hot_expert_is_named(rank, layout):
    buffer = rank.buffer(replace(CASE, experts=9))
    statistics = Statistics(buffer, CASE.experts, num_layers=3)
    plain, skewed = CASE.batches(4), replace(CASE, seed=1).batches(4)
    for batch in skewed:
        batch.ids[:, :2], batch.ids[::2, 2] = 4, -1
    for _ in range(2):  # A report starts where the last one ended.
        trip(buffer, layout, plain[rank.index])
        trip(buffer, layout, skewed[rank.index], cumulative_local_expert_recv_stats=statistics.layers[2])
        trip(buffer, layout, plain[rank.index], experts=9)  # Another model's.
        buffer.check()
        report = statistics.report(factor=3)
        assert report.tokens == [tokens_by_expert(plain), [0] * 8, tokens_by_expert(skewed)]
        assert report.hot_experts == [(2, 4, 2, 16, pytest.approx(16 * 8 / sum(report.tokens[2])))]
    assert "expert 4 of layer 2, on rank 2, got 16 tokens" in str(report)


@on_ranks(4, only=["cpu", "cuda"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_delayed_rank_is_named_with_its_phase(rank, layout):
    buffer, batch = rank.buffer(CASE), CASE.batches(4)[rank.index]
    statistics = Statistics(buffer, CASE.experts)
    trip(buffer, layout, batch)

    def delay(late):
        buffer.check()
        time.sleep(0.5 * late)

    for slow, phase in ((2, "dispatch"), (0, "combine")):
        buffer.check()
        statistics.report()
        rank.barrier()
        delay(rank.index == slow and phase == "dispatch")
        late_in_experts = rank.index == slow and phase == "combine"
        trip(buffer, layout, batch, lambda late=late_in_experts: delay(late))
        buffer.check()
        (found,) = statistics.report(least_share=0.25).slow_ranks
        assert found.rank == slow
        assert getattr(found, f"{phase}_s") > found.seconds / 2


@on_ranks(4, only=["cpu", "cuda"])
def test_normal_mode_counts_tokens_and_names_a_delayed_rank(rank):
    case = normal_trips.Case()
    buffer = normal_trips.normal_buffer(rank, case)
    statistics, prefill = Statistics(buffer, case.experts), normal_trips.Trip(buffer, case)
    ids = torch.cat([each.ids for each in prefill.everyone])
    tokens = ids[ids >= 0].bincount(minlength=case.experts).tolist()
    for slow, phase, worst in ((2, "dispatch", 0), (0, "combine", case.worst(4))):
        statistics.report()
        rank.barrier()
        time.sleep(0.5 * (rank.index == slow and phase == "dispatch"))
        prefill.dispatch(num_worst_tokens=worst)
        buffer.dispatch(prefill.sent.x, prefill.handle, config=case.config)  # Those tokens have counted.
        buffer.check()
        time.sleep(0.5 * (rank.index == slow and phase == "combine"))
        prefill.combine()
        buffer.check()
        report = statistics.report(least_share=0.25)
        (found,) = report.slow_ranks
        assert (found.rank, report.tokens) == (slow, [tokens])
        assert getattr(found, f"{phase}_s") > found.seconds / 2


def report_of(lateness_ms, seconds=1.0):
    """Every rank waited that long for each peer, and, absurdly, longest for itself."""
    waits = [
        [10**12 if peer == rank else ms * 10**6 for peer, ms in enumerate(lateness_ms)]
        for rank in range(len(lateness_ms))
    ]
    return Report.of([Totals(seconds, [[1]], row, [0] * len(row)) for row in waits], 2.0, 0.01)


@pytest.mark.parametrize(
    ("lateness_ms", "slow"),
    [
        ([0], []),
        ([0, 0, 0], []),
        ([1, 8, 2], []),
        ([100, 150, 120], []),
        ([5, 100], [1]),
        ([30, 2, 1, 200, 3], [3, 0]),
        ([1, 2, 100, 101], [3, 2]),
    ],
)
def test_a_slow_rank_stands_out_from_the_others_and_from_the_time(lateness_ms, slow):
    report = report_of(lateness_ms)
    assert [each.rank for each in report.slow_ranks] == slow
    assert [each.dispatch_s for each in report.slow_ranks] == pytest.approx(
        [lateness_ms[r] / 1e3 for r in slow]
    )
    assert ("Slow ranks: none" in str(report)) == (not slow)


def test_totals_outlast_the_32_bit_counters(buffer):
    statistics, batch = Statistics(buffer, CASE.experts), CASE.batches(4)[0]
    for lap in range(3):
        for quarter in range(1, 5):
            statistics.layers[0].add_(2**30)
            trip(buffer, "expert-major", batch)
            buffer.check()
            trips = 4 * lap + quarter
            assert statistics.totals().tokens == [[trips * (2**30 + n) for n in tokens_by_expert([batch])]]


def test_prometheus_reads_the_totals_at_each_scrape(buffer):
    registry, batch = CollectorRegistry(), CASE.batches(4)[0]
    statistics = Statistics(buffer, CASE.experts)
    registry.register(StatisticsCollector(decode=statistics))
    source = {"buffer": "decode", "rank": "0"}
    for trips in (1, 2):
        trip(buffer, "token-major", batch)
        buffer.check()
        for expert, tokens in enumerate(tokens_by_expert([batch])):
            labels = {**source, "layer": "0", "expert": str(expert)}
            assert registry.get_sample_value("ll_ep_expert_tokens_total", labels) == trips * tokens
    buffer._context.counters.combine_wait_ns.fill_(2_500_000_000)
    buffer.check()
    labels = {**source, "phase": "combine", "peer": "0"}
    assert registry.get_sample_value("ll_ep_peer_wait_seconds_total", labels) == 2.5


def test_another_process_s_registry_gets_the_sums_of_all_buffers_of_a_name(buffer, tmp_path):
    registry, batch = CollectorRegistry(), CASE.batches(4)[0]
    MultiProcessCollector(registry, str(tmp_path))
    (larger,) = make_local_buffers(1, 2 * CASE.hint(1), device=buffer.device)
    writer, source = MetricsWriter(tmp_path, period_s=0.01), {"buffer": "decode", "rank": "0"}
    for each in (buffer, larger):
        writer.add("decode", each, CASE.experts)
        trip(each, "token-major", batch)
        each.check()
    batch.ids[:] = CASE.experts
    with pytest.raises(RuntimeError, match="topk_idx"):
        trip(buffer, "token-major", batch)
        buffer.check()
    while not registry.get_sample_value("ll_ep_faults", {**source, "cause": "bad_id"}):
        time.sleep(0.01)
    buffer.reset()
    writer.close()
    assert registry.get_sample_value("ll_ep_faults", {**source, "cause": "bad_id"}) == 0
    for expert, tokens in enumerate(tokens_by_expert([CASE.batches(4)[0]])):
        labels = {**source, "layer": "0", "expert": str(expert)}
        assert registry.get_sample_value("ll_ep_expert_tokens_total", labels) == 2 * tokens


def test_refusals(buffer):
    with pytest.raises(ValueError, match="num_experts is 0"):
        Statistics(buffer, 0)
    with pytest.raises(ValueError, match="num_layers is 0"):
        Statistics(buffer, 8, num_layers=0)
    statistics = Statistics(buffer, 8)
    with pytest.raises(ValueError, match="has Statistics already"):
        Statistics(buffer, 8)
    with pytest.raises(ValueError, match=r"factor is 0\.5"):
        statistics.report(factor=0.5)


@on_ranks(2, only=["cpu", "cuda"], one_node=True)
def test_ranks_without_experts_and_ranks_that_disagree(rank):
    assert Statistics(rank.buffer(CASE), 1).report().tokens == [[0]]
    statistics = Statistics(rank.buffer(CASE), 8, num_layers=1 + rank.index)
    with pytest.raises(ValueError, match=r"num_layers=1 and rank 1 of num_experts=8, num_layers=2"):
        statistics.report()


@on_ranks(2, only=["cpu"])
def test_a_rank_that_does_not_report_is_named_and_later_reports_are_right(rank):
    buffer = rank.buffer(CASE)
    statistics = Statistics(buffer, 8)
    for impatient in (0, 1):
        statistics.layers[0].add_(1)
        if rank.index == impatient:
            impatience = patch.object(statistics._rendezvous, "timeout", timedelta(seconds=0.2))
            with (
                impatience,
                pytest.raises(PeerTimeout, match=rf"ranks \[{1 - impatient}\] did not call report"),
            ):
                statistics.report()
        rank.barrier()
        buffer.reset()
        for expected in (11, 10):
            statistics.layers[0].add_(10)
            assert statistics.report().tokens == [[expected] * 8]


@gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_graphs_count_and_name_a_rank_that_is_50_us_late(layout):
    case = replace(CASE, tokens=(8, 8, 8, 8))
    buffers = make_local_buffers(4, case.hint(4), device="cuda", max_sms=8, timeout_s=3)
    everyones = [Statistics(buffer, case.experts) for buffer in buffers]
    batches = [type(batch)(*(part.cuda() for part in vars(batch).values())) for batch in case.batches(4)]
    graphs, streams = [torch.cuda.CUDAGraph() for _ in buffers], [torch.cuda.Stream() for _ in buffers]
    for buffer, batch, graph, stream in zip(buffers, batches, graphs, streams, strict=True):
        with torch.cuda.graph(graph, stream=stream):
            for _ in range(20):
                if buffer.rank == 2:
                    torch.cuda._sleep(100_000)
                trip(buffer, layout, batch)
    for replays in (1, 50):  # A graph's first launch is slow.
        torch.cuda.synchronize()
        on_threads([statistics.report for statistics in everyones])
        for _ in range(replays):
            for graph, stream in zip(graphs, streams, strict=True):
                with torch.cuda.stream(stream):
                    graph.replay()
    for buffer in buffers:
        buffer.check()
    for report in on_threads([statistics.report for statistics in everyones]):
        assert [each.rank for each in report.slow_ranks] == [2], report.lateness
        assert report.tokens == [[1000 * count for count in tokens_by_expert(batches)]]
    print(report, report.lateness)


@gpu
def test_a_scrape_neither_waits_for_the_gpu_nor_breaks_a_capture():
    (buffer,) = make_local_buffers(1, CASE.hint(1), device="cuda")
    statistics = Statistics(buffer, CASE.experts)
    torch.cuda._sleep(2_000_000_000)
    on_threads([statistics.totals])
    assert not torch.cuda.current_stream().query()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        on_threads([statistics.totals])
        statistics.layers[0].add_(7)
    graph.replay()
    buffer.check()
    assert statistics.totals().tokens == [[7] * CASE.experts]


RANGES_OF_A_TRIP = """
import torch
from tests.harness.local_ranks import make_local_buffers
from tests.harness.trips import Case, Trip

# torch's CPU build has no NVTX.
torch.cuda.nvtx.range_push, torch.cuda.nvtx.range_pop = print, lambda: print("end")
trip = Trip(*make_local_buffers(1, Case().hint(1), device="cpu"), Case())
trip.dispatch(return_recv_hook=True)()
trip.finish()
"""


def test_nvtx_ranges_are_there_only_when_asked_for():
    assert nvtx.marked(trip) is trip
    environment = {**os.environ, "LL_EP_NVTX": "1"}
    ranges = subprocess.check_output([sys.executable, "-c", RANGES_OF_A_TRIP], env=environment, text=True)
    names = ["ll_ep.low_latency_dispatch", "ll_ep.hook", "ll_ep.low_latency_combine"]
    assert ranges.split() == [word for name in names for word in (name, "end")]
