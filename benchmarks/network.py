"""Low-latency calls across nodes, over a simulated NIC: in bundles, direct, and as if on one node.

    python -m benchmarks.network

Ranks are streams of one GPU, so each has few SMs, and no NVLink is in the times. A time is that of the
slowest rank, for one of many calls in a graph. Results are checked before they are timed.
"""

from __future__ import annotations

import argparse
import os
import statistics
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import torch

import ll_ep
from ll_ep.low_latency.layout import BufferLayout, Stages

from .overlap import measure_cycles_per_us, timed_event
from .phases import CAP, ERROR_LIMIT, Case, Rank
from .ranks import local_buffers
from .simulated_nic.network import Link, SimulatedNetwork

MODEL, NODE_SIZE, TOKENS = "deepseek-v3", 8, (1, 8, 32, 128)
CALLS, SAMPLES, WORK_US, NEVER_BYTES = 40, 7, 200, 2**31 - 1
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
            self.buffers = local_buffers(ranks, make)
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

    def time_us(self, ranks: list[Rank], *steps: Step) -> float:
        graphs = [torch.cuda.CUDAGraph() for _ in ranks]
        for rank, graph, stream in zip(ranks, graphs, self.streams, strict=True):
            with torch.cuda.graph(graph, stream=stream):
                for step in steps * CALLS:
                    step(rank)
        samples = []
        for _ in range(SAMPLES):
            with self.network.running(self.streams):
                # The first replay lines the ranks up, and covers the host's launches.
                marks = [self._replay(graphs) for _ in range(2)]
            samples.append(max(start.elapsed_time(end) for start, end in zip(*marks, strict=True)))
        for buffer in self.buffers:
            buffer.check()
        return 1e3 * float(statistics.median(samples)) / CALLS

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
    options = parser.parse_args()
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"  # Streams that share a queue would wait for each other.
    link, count = Link(1000 * options.gigabytes_per_s, 1000 * options.latency_us), 2 * NODE_SIZE
    cycles = int(WORK_US * measure_cycles_per_us())

    def work(_: Rank) -> None:
        torch.cuda._sleep(cycles)

    print(f"{MODEL} at {count} ranks, in microseconds. The NIC is simulated.")
    print(f"| Way | Tokens | Dispatch | The same, beyond {WORK_US} us of work before its hook | Round trip |")
    usual = Stages.least_saved_bytes
    ways = {"As chosen": (NODE_SIZE, usual), "Direct": (NODE_SIZE, NEVER_BYTES), "One node": (count, usual)}
    for name, (node_size, least_saved_bytes) in ways.items():
        cluster = Cluster(count, node_size, link, least_saved_bytes)
        for tokens in TOKENS:
            torch.manual_seed(tokens)
            time_us = partial(cluster.time_us, cluster.checked_ranks(tokens))
            times = (
                time_us(Rank.dispatch, Rank.receive),
                time_us(Rank.dispatch, work, Rank.receive) - time_us(work),
                time_us(Rank.dispatch, Rank.receive, Rank.combine, Rank.receive),
            )
            print(f"| {name} | {tokens} | {' | '.join(f'{us:.1f}' for us in times)} |", flush=True)
        for buffer in cluster.buffers:
            buffer.destroy()


if __name__ == "__main__":
    main()
