"""Times ll_ep's token-major round trip beside TensorRT-LLM's, on one Hopper GPU and with no link in it.

    python -m benchmarks.peers.build
    python -m benchmarks.peers [--routing FILE]

With one rank, a time is that of a round trip in a CUDA graph. With eight, it is that of rank 0's dispatch and
combine in torch's profiler, each from its first kernel's start to its last one's end.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch.profiler import ProfilerActivity, profile

from ll_ep.tools.bench.job import ERROR_LIMIT, Batch
from ll_ep.tools.table import format_table

from ..profiles import kernels_of, marked_medians_us
from ..workload import TOKENS, graph_trip_us, job_for
from .contenders import Contender, Fences, LlEp, Sentinels

Result = TypeVar("Result")

CONTENDERS: dict[str, type[Contender]] = {"fences": Fences, "sentinels": Sentinels, "ll_ep": LlEp}
REPEATS = 15
HEAD_START_CYCLES = 600_000  # For the host to queue all of a call's kernels.


class RoundTrip:
    def __init__(self, contender: Contender, tokens: int) -> None:
        self.contender, ranks = contender, contender.ranks
        self.batches = [
            Batch(contender.job, tokens, rank, ranks, torch.device("cuda")) for rank in range(ranks)
        ]
        for batch in self.batches:
            batch.ids = batch.ids.int()
        own = self.batches[0]
        self.rows_for_rank_0 = torch.stack(
            [each.weighted_here(own.x, own.ids, own.weights) for each in self.batches]
        )

    def run_in_turns(self) -> None:
        contender, has_peers = self.contender, len(self.batches) > 1
        if has_peers:
            contender.before_dispatches()
        received = self._rank_0_last(lambda rank: contender.dispatch(rank, self.batches[rank]))
        last_expert = contender.job.model.experts - 1  # A rank that has not waited may see any ids.
        self.rows = [
            contender.place_for_combine(rank, batch.weighted_here(rows, ids.clamp(-1, last_expert), weights))
            for rank, (batch, (rows, ids, weights)) in enumerate(zip(self.batches, received, strict=True))
        ]
        if has_peers:
            contender.before_combines(self.rows_for_rank_0)
        self.sums = self._rank_0_last(lambda rank: contender.combine(rank, self.rows[rank]))[0]

    def check(self) -> None:
        if (error := self.batches[0].error_of(self.sums)) > ERROR_LIMIT:
            raise RuntimeError(f"{type(self.contender).__name__} is wrong: a sum is off by {error:.1%}")

    def us_in_turns(self) -> float:
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            for _ in range(REPEATS):
                self.run_in_turns()
        return sum(marked_medians_us(kernels_of(trace), phases=2, repeats=REPEATS))

    def us_in_a_graph(self) -> float:
        contender = self.contender
        return graph_trip_us(
            lambda: contender.dispatch(0, self.batches[0]), lambda: contender.combine(0, self.rows[0])
        )

    def _rank_0_last(self, call: Callable[[int], Result]) -> list[Result]:
        others = [call(rank) for rank in range(1, len(self.batches))]
        torch.cuda._sleep(HEAD_START_CYCLES)
        own = call(0)
        torch.cuda._sleep(1)
        self.contender.after_rank_0()
        torch.cuda.synchronize()
        return [own, *others]


def measure(contender: Contender, tokens: int) -> float:
    trip = RoundTrip(contender, tokens)
    trip.run_in_turns()
    trip.check()
    us = trip.us_in_a_graph() if contender.ranks == 1 else trip.us_in_turns()
    trip.run_in_turns()  # The graph combined old rows, and some kernels order each dispatch's anew.
    trip.check()
    return us


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--routing", type=Path, help="replay the middle layer of a file from `ll-ep record`")
    routing = parser.parse_args().routing
    rows: list[list[object]] = [["", "ranks", *(f"{tokens} tokens" for tokens in TOKENS)]]
    for ranks in (8, 1):
        times = {
            name: list(map(partial(measure, make(job_for(ranks, routing), ranks)), TOKENS))
            for name, make in CONTENDERS.items()
        }
        rows += [[name, ranks, *(f"{us:.1f} us" for us in row)] for name, row in times.items()]
        speeds = [min(theirs) / ours for *theirs, ours in zip(*times.values(), strict=True)]
        rows.append(["ll_ep's speed", ranks, *(f"{speed:.2f}x" for speed in speeds)])
    print(f"{torch.cuda.get_device_name()}\n{format_table(rows)}")


if __name__ == "__main__":
    main()
