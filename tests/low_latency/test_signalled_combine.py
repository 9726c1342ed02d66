"""A combine that runs beside the GEMM that writes its rows."""

import threading
import time
from dataclasses import replace

import pytest
import torch

import ll_ep

from ..harness import reference
from ..harness.ranks import flags_on, on_ranks
from ..harness.trips import Case, Trip, assert_same_bits, run_expert
from .test_compressed_combine import through_fp8
from .test_faults import error_of
from .test_graphs import capture
from .test_refusals import refuses

CASE = Case(hidden=2880, experts=12, topk=4, cap=40, tokens=(40, 23))
TILES = 12


class OverlappedTrip(Trip):
    """With `block_m`, signals as SGLang's Hopper GEMM does. With None, as its Blackwell one."""

    def __init__(self, buffer, case, block_m):
        super().__init__(buffer, case)
        self.rows = buffer.group_size * case.cap
        self.block_rows = block_m or self.rows
        self.per_expert = -(-self.rows // self.block_rows)
        self.signals = torch.zeros(
            len(self.experts) * self.per_expert, dtype=torch.int32, device=buffer.device
        )
        self.options = {"src_signals": self.signals.view(torch.uint32), "src_signal_expect_value": TILES}
        if block_m:
            self.options = {"comp_signal": self.signals, "block_m": block_m, "threshold": TILES, "num_sms": 3}
        self.beside = torch.cuda.Stream() if buffer.device.type == "cuda" else None

    def start(self):
        self.dispatch()
        self.run_experts_without_sync()
        self.finished, self.y = self.y, torch.full_like(self.y, torch.nan)
        self.signals.zero_()
        if self.beside:
            self.beside.wait_stream(torch.cuda.current_stream())

    def produce(self, first=0, last=None):
        last = len(self.signals) if last is None else last
        if self.beside:
            from ..harness.producer import COLUMNS, produce

            sizes = self.rows, self.case.hidden, self.per_expert, self.block_rows
            produce[(TILES,)](self.finished, self.y, self.signals, first, last, *sizes, COLUMNS)
        else:
            threading.Thread(target=self.produce_on_the_cpu, args=(first, last)).start()

    def produce_on_the_cpu(self, first, last):
        for block in range(first, last):
            time.sleep(0.002)
            expert, index = divmod(block, self.per_expert)
            rows = slice(index * self.block_rows, (index + 1) * self.block_rows)
            self.y[expert, rows] = self.finished[expert, rows]
            self.signals[block] = TILES

    def combine_beside(self, **options):
        with torch.cuda.stream(self.beside):
            return self.combine(overlap=True, packed_recv_count=self.counts, **self.options, **options)

    def run_beside(self, **options):
        self.start()
        self.produce()
        if hook := self.combine_beside(**options):
            hook()
        self.event.current_stream_wait()
        if self.beside:
            torch.cuda.current_stream().wait_stream(self.beside)


@pytest.mark.parametrize("block_m", [16, None])
@on_ranks(2)
def test_rows_leave_only_once_signalled(rank, block_m):
    trip = OverlappedTrip(rank.buffer(CASE), CASE, block_m)
    for seed, options in enumerate(({}, {"return_recv_hook": True}, {"async_finish": True})):
        trip.refill(replace(CASE, seed=seed).batches(rank.size))
        trip.run_beside(**options)
        trip.check_combine()
    trip.run_beside(use_fp8=True)
    batch = trip.batches[rank.index]
    rows = run_expert(trip.encode(batch.x)[0][:, None], batch.ids[..., None])
    rows = through_fp8(rows.flatten(0, 1)).view(rows.shape)
    assert_same_bits(trip.out, reference.combine(rows, batch.ids, batch.weights, CASE.experts))
    trip.buffer.check()


@on_ranks(2, only=["cuda"])
def test_in_a_graph(rank):
    trip = OverlappedTrip(rank.buffer(CASE), CASE, 16)
    trip.run_beside()
    graph, _ = capture(lambda: trip.run_beside(return_recv_hook=True))
    for seed in range(3):
        trip.refill(replace(CASE, seed=seed).batches(rank.size))
        graph.replay()
        trip.check_combine()
    trip.buffer.check()


@on_ranks(1, only=["cuda"], one_node=True)
def test_finished_rows_leave_while_the_gemm_still_runs(rank):
    with flags_on(rank, "no"):  # They would count as written too.
        trip = OverlappedTrip(rank.buffer(CASE), CASE, 16)
    trip.run_beside()  # Loads every kernel, and leaves the other combine slot empty.
    trip.start()
    memory = trip.buffer.get_local_buffer_tensor(torch.int16, use_rdma_buffer=True)
    before = int(memory.count_nonzero())
    trip.produce(0, trip.per_expert)
    torch.cuda._sleep(2_000_000_000)
    trip.produce(trip.per_expert)
    trip.combine_beside()
    with torch.cuda.stream(torch.cuda.Stream()):
        time.sleep(0.1)
        written = int(memory.count_nonzero()) - before
        assert not trip.signals[trip.per_expert :].cpu().any()
        assert round(written / CASE.hidden) == int(trip.counts[0]) > 0
    trip.buffer.check()
    trip.check_combine()


@on_ranks(2)
def test_a_signal_that_never_comes_is_named_and_peers_get_no_unfinished_rows(rank):
    OverlappedTrip(rank.buffer(CASE), CASE, 16).run_beside()
    trip = OverlappedTrip(rank.buffer(CASE, timeout_s=1.5), CASE, 16)
    trip.start()
    trip.produce(first=trip.per_expert * (rank.index == 0))
    error = error_of(trip.buffer, trip.combine_beside)
    if rank.index == 0:
        assert f"to reach {TILES}" in str(error)
    else:
        assert isinstance(error, ll_ep.PeerTimeout) and error.ranks == [0]
    rank.barrier()


@on_ranks(2)
def test_mistakes_are_refused_and_idle_arguments_are_taken(rank):
    trip = OverlappedTrip(rank.buffer(CASE), CASE, 16)
    trip.run()
    good = {"x": trip.y, "topk_idx": trip.ids, "topk_weights": trip.weights, "handle": trip.handle}
    mistakes = [
        ({"comp_signal": None}, "either comp_signal or src_signals"),
        ({"src_signals": trip.signals}, "either comp_signal or src_signals"),
        ({"comp_signal": trip.signals[1:]}, f"with {trip.per_expert} for each"),
        ({"comp_signal": trip.signals.long()}, "must have torch.int32"),
        ({"threshold": 0}, "threshold is 0"),
        ({"num_sms": 0}, "num_sms is 0"),
        ({"x": trip.y.transpose(1, 2).contiguous().transpose(1, 2)}, "would have to be copied"),
    ]
    refuses(trip.buffer.low_latency_combine, {**good, "overlap": True, **trip.options}, mistakes)
    # As SGLang calls it to overlap only its shared experts.
    trip.combine(
        overlap=False, packed_recv_count=trip.counts, comp_signal=None, block_m=None, threshold=0, num_sms=3
    )
    trip.check_combine()
