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
from operator import methodcaller
from typing import Any
from unittest.mock import patch

import torch
from torch.profiler import ProfilerActivity, profile

import ll_ep
from ll_ep.low_latency.cuda import CudaBackend
from ll_ep.low_latency.layout import BufferLayout, Stages

from .overlap import measure_cycles_per_us, timed_event
from .phases import CAP, ERROR_LIMIT, Case, Rank
from .profiles import kernels_of, short_name
from .ranks import on_local_ranks
from .simulated_nic.network import Link, SimulatedNetwork

MODEL, NODE_SIZE, TOKENS = "deepseek-v3", 8, (1, 8, 32, 128)
CALLS, SAMPLES, WORK_US, NEVER_BYTES = 40, 7, 200, 2**31 - 1
INSTANT = Link(bytes_per_us=10**9, latency_ns=0, message_ns=0)
HEAD_START_CYCLES = 20_000_000  # For the host, which has launched every graph by then.
SLOWER = 5  # For a wire that outlasts the send on the node, which otherwise hides it.
Step = Callable[[Rank], object]
DISPATCH, RECEIVE, COMBINE = map(methodcaller, ("dispatch", "receive", "combine"))


class SummingRank(Rank):
    """Its dispatch has the weights, and its combine has no hook. So the rows of a bundle return summed."""

    def dispatch(self) -> None:
        self.rows, self.counts, self.handle, _, self.hook = self.buffer.low_latency_dispatch(
            self.x, self.ids, CAP, self.shape.experts, topk_weights=self.weights, return_recv_hook=True
        )

    def combine(self) -> None:
        self.sums, _, _ = self.buffer.low_latency_combine(self.y, self.ids, self.weights, self.handle)
        self.hook = lambda: None


class Cluster:
    def __init__(self, ranks: int, node_size: int, link: Link, least_saved_bytes: int) -> None:
        plain = BufferLayout.holding(Case(MODEL, ranks, CAP).shape)
        heap_bytes = plain.for_kernels(False, True).nbytes + (1 << 20)
        self.network = SimulatedNetwork(ranks, node_size, heap_bytes, link)
        # Every rank's waiting kernel, and the one that starts behind it, must fit beside the NICs.
        sms = (torch.cuda.get_device_properties(0).multi_processor_count - ranks) // (2 * ranks)
        options: dict[str, Any] = {"max_sms": sms, "timeout_s": 5, "allow_multiple_reduction": True}
        make = partial(ll_ep.Buffer, num_rdma_bytes=plain.nbytes, low_latency_mode=True, **options)
        with self.network.joining(), patch.object(Stages, "least_saved_bytes", least_saved_bytes):
            self.buffers = on_local_ranks(ranks, make)
        self.streams = [torch.cuda.Stream() for _ in self.buffers]
        torch.cuda._sleep(1)  # A first launch waits for the whole GPU, so it must come before the NICs run.

    def checked_ranks(self, tokens: int, kind: type[Rank] = Rank) -> list[Rank]:
        torch.manual_seed(tokens)
        ranks = [kind(buffer, Case(MODEL, len(self.buffers), tokens)) for buffer in self.buffers]
        self.run(ranks, DISPATCH, RECEIVE)
        for rank in ranks:
            rank.run_experts()
        self.run(ranks, COMBINE, RECEIVE)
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
                for stream in self.streams:
                    with torch.cuda.stream(stream):
                        torch.cuda._sleep(HEAD_START_CYCLES)
                # The first replay lines the ranks up.
                marks = [self._replay(graphs) for _ in range(2)]
            times.append(max(start.elapsed_time(end) for start, end in zip(*marks, strict=True)))
        for buffer in self.buffers:
            buffer.check()
        return 1e3 * float(statistics.median(times)) / CALLS

    def kernels_us(self, ranks: list[Rank], *steps: Step) -> list[tuple[str, float]]:
        """The median of each kernel, its waits included."""
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            self.time_us(ranks, *steps, samples=1)
        by_rank = defaultdict(list)
        for kernel in kernels_of(trace):
            if "ll_ep" in kernel.name:
                by_rank[kernel.stream].append(kernel)
        times = defaultdict(list)
        for kernels in by_rank.values():
            for index, (earlier, kernel) in enumerate(pairwise(kernels), 1):
                # A dependent launch starts before the kernel ahead of it has ended.
                times[index % (len(kernels) // (2 * CALLS)), short_name(kernel)].append(
                    kernel.end - earlier.end
                )
        return [(name, statistics.median(each)) for (_, name), each in sorted(times.items())]

    def _replay(self, graphs: list[torch.cuda.CUDAGraph]) -> list[torch.cuda.Event]:
        ends = []
        for graph, stream in zip(graphs, self.streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
                ends.append(timed_event())
        return ends

    def run(self, ranks: list[Rank], *steps: Step) -> None:
        with self.network.running(self.streams):
            for step in steps:
                for rank, stream in zip(ranks, self.streams, strict=True):
                    with torch.cuda.stream(stream):
                        step(rank)


def print_times(name: str, cluster: Cluster, tokens: int) -> None:
    trip = DISPATCH, RECEIVE, COMBINE, RECEIVE
    summing = cluster.checked_ranks(tokens, SummingRank)
    summed_us, summed_kernels = cluster.time_us(summing, *trip), cluster.kernels_us(summing, *trip)
    del summing
    ranks = cluster.checked_ranks(tokens)
    times = cluster.time_us(ranks, DISPATCH, RECEIVE), cluster.time_us(ranks, *trip), summed_us
    print(f"| {name} | {tokens} | {' | '.join(f'{us:.1f}' for us in times)} |")
    for kernels in (cluster.kernels_us(ranks, *trip), summed_kernels):
        print("   ", ", ".join(f"{kernel} {us:.1f}" for kernel, us in kernels), flush=True)


def print_hidden_wire(cluster: Cluster, link: Link) -> None:
    """What a link adds to a dispatch, beside one with no latency and no limit."""
    ranks, cycles = cluster.checked_ranks(CAP), int(WORK_US * measure_cycles_per_us())
    backend = cluster.buffers[0]._low_latency.backend
    assert isinstance(backend, CudaBackend)
    before = sum(backend.network_bytes())
    cluster.run(ranks, DISPATCH, RECEIVE)
    nbytes = sum(backend.network_bytes()) - before

    def times_us(over: Link) -> list[float]:
        cluster.network.change_link(over)
        works: list[list[Step]] = [[], [lambda _: torch.cuda._sleep(cycles)]]
        return [cluster.time_us(ranks, DISPATCH, *work, RECEIVE) for work in works]

    print(f"| GB/s | Wire | Added to a dispatch | With {WORK_US} us of work before the hook | Hidden |")
    instant = times_us(INSTANT)
    for each in (link, link._replace(bytes_per_us=link.bytes_per_us // SLOWER)):
        wire_us = nbytes / each.bytes_per_us + each.latency_ns / 1000
        bare, beside = (us - least for us, least in zip(times_us(each), instant, strict=True))
        times = " | ".join(f"{us:.1f}" for us in (wire_us, bare, beside))
        print(f"| {each.bytes_per_us // 1000} | {times} | {1 - beside / wire_us:.0%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gigabytes-per-s", type=int, default=50)
    parser.add_argument("--latency-us", type=int, default=5)
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    options = parser.parse_args()
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"  # Streams that share a queue would wait for each other.
    link, count = Link(1000 * options.gigabytes_per_s, 1000 * options.latency_us), 2 * NODE_SIZE

    print(f"{MODEL} at {count} ranks, in microseconds. The NIC is simulated.")
    print("Below each row are the kernels of its two round trips.")
    print("| Way | Tokens | Dispatch | Round trip | With early weights, and no hook in combine |")
    ways = {
        "One node": (count, link, Stages.least_saved_bytes),
        "Direct": (NODE_SIZE, link, NEVER_BYTES),
        "As chosen": (NODE_SIZE, link, Stages.least_saved_bytes),
    }
    for name, way in ways.items():
        cluster = Cluster(count, *way)
        for tokens in options.tokens:
            print_times(name, cluster, tokens)
        if name == "As chosen":
            print_hidden_wire(cluster, link)
        for buffer in cluster.buffers:
            buffer.destroy()


if __name__ == "__main__":
    main()
