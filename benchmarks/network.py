"""Low-latency calls across nodes, over a simulated NIC: in bundles, direct, and as if on one node.

    python -m benchmarks.network

Ranks are streams of one GPU, so each has few SMs, and no NVLink is in the times. A time is that of the
slowest rank, for one of many calls in a graph. Results are checked before they are timed.
"""

from __future__ import annotations

import argparse
import os
import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity, profile

import ll_ep
from ll_ep.low_latency.layout import BufferLayout, Stages

from .overlap import measure_cycles_per_us, timed_event
from .phases import CAP, ERROR_LIMIT, Case, Rank
from .profiles import kernels_of, short_name
from .ranks import on_local_ranks
from .simulated_nic.network import Link, SimulatedNetwork

MODEL, NODE_SIZE, TOKENS = "deepseek-v3", 8, (1, 8, 32, 128)
CALLS, SAMPLES, WORK_US, NEVER_BYTES = 40, 7, 200, 2**31 - 1
INSTANT = Link(bytes_per_us=10**9, latency_ns=0, message_ns=0)
Step = Callable[[Rank], object]


class Cluster:
    def __init__(self, ranks: int, node_size: int, link: Link, least_saved_bytes: int) -> None:
        plain = BufferLayout.holding(Case(MODEL, ranks, CAP).shape)
        heap_bytes = plain.for_kernels(False, True).nbytes + (1 << 20)
        self.network = SimulatedNetwork(ranks, node_size, heap_bytes, link)
        # Every rank's waiting kernel, and the one that starts behind it, must fit beside the NICs.
        sms = (torch.cuda.get_device_properties(0).multi_processor_count - ranks) // (2 * ranks)
        make = partial(
            ll_ep.Buffer, num_rdma_bytes=plain.nbytes, low_latency_mode=True, max_sms=sms, timeout_s=5
        )
        with self.network.joining(), patch.object(Stages, "least_saved_bytes", least_saved_bytes):
            self.buffers = on_local_ranks(ranks, make)
        self.streams = [torch.cuda.Stream() for _ in self.buffers]

    def checked_ranks(self, tokens: int) -> list[Rank]:
        ranks = [Rank(buffer, Case(MODEL, len(self.buffers), tokens)) for buffer in self.buffers]
        self._run(ranks, Rank.dispatch, Rank.receive)
        for rank in ranks:
            rank.run_experts()
        self._run(ranks, Rank.combine, Rank.receive)
        if not all(rank.error() < ERROR_LIMIT for rank in ranks):
            raise RuntimeError(f"the result at {tokens} tokens is wrong")
        return ranks

    def time_us(self, ranks: list[Rank], *steps: Step, samples: int = SAMPLES) -> float:
        graphs = [torch.cuda.CUDAGraph() for _ in ranks]
        for rank, graph, stream in zip(ranks, graphs, self.streams, strict=True):
            with torch.cuda.graph(graph, stream=stream):
                for step in steps * CALLS:
                    step(rank)
        times = []
        for _ in range(samples):
            with self.network.running(self.streams):
                # The first replay lines the ranks up, and covers the host's launches.
                marks = [self._replay(graphs) for _ in range(2)]
            times.append(max(start.elapsed_time(end) for start, end in zip(*marks, strict=True)))
        for buffer in self.buffers:
            buffer.check()
        return 1e3 * float(statistics.median(times)) / CALLS

    def kernels_us(self, ranks: list[Rank]) -> dict[str, float]:
        """The median of each kernel of a dispatch, its waits included."""
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            self.time_us(ranks, Rank.dispatch, Rank.receive, samples=1)
        by_rank = defaultdict(list)
        for kernel in kernels_of(trace):
            if "ll_ep" in kernel.name:
                by_rank[kernel.stream].append(kernel)
        steps = defaultdict(list)
        for kernels in by_rank.values():
            for earlier, kernel in pairwise(kernels):
                # A dependent launch starts before the kernel ahead of it has ended.
                name = short_name(kernel) + " of the send" * (
                    "recv" in earlier.name and "wait" in kernel.name
                )
                steps[name].append(kernel.end - earlier.end)
        return {name: statistics.median(times) for name, times in steps.items()}

    def _replay(self, graphs: list[torch.cuda.CUDAGraph]) -> list[torch.cuda.Event]:
        ends = []
        for graph, stream in zip(graphs, self.streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
                ends.append(timed_event())
        return ends

    def _run(self, ranks: list[Rank], *steps: Step) -> None:
        with self.network.running(self.streams):
            for step in steps:
                for rank, stream in zip(ranks, self.streams, strict=True):
                    with torch.cuda.stream(stream):
                        step(rank)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gigabytes-per-s", type=int, default=50)
    parser.add_argument("--latency-us", type=int, default=5)
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    options = parser.parse_args()
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"  # Streams that share a queue would wait for each other.
    link, count = Link(1000 * options.gigabytes_per_s, 1000 * options.latency_us), 2 * NODE_SIZE
    cycles = int(WORK_US * measure_cycles_per_us())

    def work(_: Rank) -> None:
        torch.cuda._sleep(cycles)

    print(f"{MODEL} at {count} ranks, in microseconds. The NIC is simulated.")
    print(f"| Way | Tokens | Dispatch | Beyond {WORK_US} us of work | Round trip | Dispatch's kernels |")
    usual = Stages.least_saved_bytes
    ways = {
        "As chosen": (NODE_SIZE, link, usual),
        "As chosen, on an instant link": (NODE_SIZE, INSTANT, usual),
        "Direct": (NODE_SIZE, link, NEVER_BYTES),
        "One node": (count, link, usual),
    }
    for name, way in ways.items():
        cluster = Cluster(count, *way)
        for tokens in options.tokens:
            torch.manual_seed(tokens)
            time_us = partial(cluster.time_us, ranks := cluster.checked_ranks(tokens))
            times = (
                time_us(Rank.dispatch, Rank.receive),
                time_us(Rank.dispatch, work, Rank.receive) - time_us(work),
                time_us(Rank.dispatch, Rank.receive, Rank.combine, Rank.receive),
            )
            kernels = ", ".join(f"{kernel} {us:.1f}" for kernel, us in cluster.kernels_us(ranks).items())
            print(
                f"| {name} | {tokens} | {' | '.join(f'{us:.1f}' for us in times)} | {kernels} |", flush=True
            )
        for buffer in cluster.buffers:
            buffer.destroy()


if __name__ == "__main__":
    main()
