"""Profiles a round trip under each protocol, whatever its size would choose.

    python -m benchmarks.designs [CONTENDER ...] [--routing FILE]

Ranks take turns on one GPU, and rank 0 comes last, so it never waits and no link is in the times. A phase's
time is the median from its first kernel's start to its last one's end. Results are checked first.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity, profile

from ll_ep.low_latency import layout
from ll_ep.tools.bench.contenders import Contender, open_contender
from ll_ep.tools.bench.job import ERROR_LIMIT, Batch, Job
from ll_ep.tools.table import format_table

from .profiles import kernels_of, marked_medians_us
from .ranks import on_local_ranks
from .workload import graph_trip_us, job_for

REPEATS, HEAD_START_CYCLES = 9, 1_000_000
ROOM_FOR_ALL = 1 << 26
# The most bytes that travel with flags, if not the usual, and whether rank 0 has hooks.
DESIGNS = {
    "stamps": (0, True),
    "flags, with hooks": (ROOM_FOR_ALL, True),
    "flags, one kernel where it fits": (ROOM_FOR_ALL, False),
    "as chosen, with hooks": (None, True),
    "as chosen": (None, False),
}


@contextmanager
def flags_up_to(nbytes: int | None) -> Iterator[None]:
    if nbytes is None:
        yield
        return
    with (
        patch.multiple(layout, COMBINE_CELLS_PAYLOAD=nbytes, INBOX_CELLS_PAYLOAD=nbytes),
        patch.multiple(layout.BufferLayout, most_flagged_bytes=nbytes, cells_per_plain_byte=2),
    ):
        yield


class Turns:
    def __init__(self, name: str, job: Job, ranks: int, design: str, device: torch.device) -> None:
        most_flagged_bytes, has_hooks = DESIGNS[design]
        self.device = device
        with flags_up_to(most_flagged_bytes):
            self.ranks: list[Contender] = on_local_ranks(
                ranks,
                lambda group: open_contender(
                    name, replace(job, hooks=has_hooks or group.rank() > 0), device, group
                ),
            )

    def check(self, tokens: int) -> None:
        for index, rank in enumerate(self.ranks):
            rank.batch = Batch(rank.job, tokens, index, len(self.ranks), self.device)
        self._round_trip(lambda phase: phase(), runs_experts=True)
        if (error := max(rank.batch.error_of(rank.sums) for rank in self.ranks)) > ERROR_LIMIT:
            raise RuntimeError(f"a sum of {tokens} tokens is off by {error:.1%}")

    def phases_us(self) -> list[float]:
        def between_markers(phase: Callable[[], None]) -> None:
            torch.cuda._sleep(HEAD_START_CYCLES)
            phase()
            torch.cuda._sleep(1)

        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            for _ in range(REPEATS):
                self._round_trip(between_markers)
            torch.cuda.synchronize()
        return marked_medians_us(kernels_of(trace), len(self._own_phases()), REPEATS)

    def graph_us(self) -> float:
        return graph_trip_us(*self._own_phases())

    def _own_phases(self) -> list[Callable[[], None]]:
        return [*(self.ranks[0].dispatch_phases() | self.ranks[0].combine_phases()).values()]

    def _round_trip(self, run_own: Callable[[Callable[[], None]], None], runs_experts: bool = False) -> None:
        for phases_of in (Contender.dispatch_phases, Contender.combine_phases):
            own, *others = ([*phases_of(rank).values()] for rank in self.ranks)
            for send, _ in others:
                send()
            for phase in own:
                run_own(phase)
            for _, hook in others:
                hook()
            for rank in self.ranks if runs_experts and phases_of is Contender.dispatch_phases else ():
                rank.run_experts()


def cell_of(turns: Turns, tokens: int) -> str:
    turns.check(tokens)
    phases = turns.phases_us()
    total = turns.graph_us() if len(turns.ranks) == 1 else sum(phases)
    return f"{total:.2f} ({' '.join(f'{us:.1f}' for us in phases)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("contenders", nargs="*", default=["ll_ep", "in-slot"], help="as for `ll-ep bench`")
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=DESIGNS)
    parser.add_argument("--format", choices=["fp8", "bf16"], default="fp8")
    parser.add_argument("--routing", type=Path, help="replay the middle layer of a file from `ll-ep record`")
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}: a round trip's microseconds, and those of its phases.")
    print("With one rank, the round trip is replayed from a graph.")
    for name, ranks in product(options.contenders, (8, 1)):
        job = replace(job_for(ranks, options.routing), format=options.format)
        rows: list[list[object]] = [[f"{name}, {ranks} ranks", *(f"{each} tokens" for each in job.tokens)]]
        for design in options.designs:
            turns = Turns(name, job, ranks, design, torch.device("cuda", torch.cuda.current_device()))
            rows.append([design, *map(partial(cell_of, turns), job.tokens)])
            for rank in turns.ranks:
                rank.close()
        print(format_table(rows), flush=True)


if __name__ == "__main__":
    main()
