"""What Statistics add to a round trip, in a CUDA graph and on the host.

    python -m benchmarks.statistics_cost

Graphs captured before and after the buffers got Statistics take turns. The ranks are streams of one GPU.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from ll_ep import Buffer, Statistics

from .ranks import on_local_ranks

HIDDEN, TOPK, LOCAL_EXPERTS, CAP = 7168, 8, 32, 128
TRIPS_PER_GRAPH = 32
SAMPLES = 31
LAYOUTS = {"expert-major": False, "token-major": True}


class Ranks:
    def __init__(self, ranks: int) -> None:
        self.experts = ranks * LOCAL_EXPERTS
        nbytes = Buffer.get_low_latency_rdma_size_hint(CAP, HIDDEN, ranks, self.experts, num_topk=TOPK)
        sms = torch.cuda.get_device_properties().multi_processor_count
        # Streams that share a GPU must all fit on it, each with the kernel that is starting next.
        max_sms = None if ranks == 1 else sms // (2 * ranks)
        self.buffers = on_local_ranks(
            ranks, partial(Buffer, num_rdma_bytes=nbytes, low_latency_mode=True, max_sms=max_sms, timeout_s=3)
        )
        self.streams = [torch.cuda.Stream() for _ in self.buffers]

    def start_counting(self) -> list[Statistics]:
        return [Statistics(buffer, self.experts) for buffer in self.buffers]

    def trip(self, buffer: Buffer, token_major: bool, inputs: list[torch.Tensor]) -> None:
        x, ids, weights, y = inputs
        if token_major:
            token_handle = buffer.dispatch_tokens(x, ids, weights, CAP, self.experts)[3]
            buffer.combine_tokens(y[0], token_handle)
        else:
            buffer.low_latency_combine(
                y, ids, weights, buffer.low_latency_dispatch(x, ids, CAP, self.experts)[2]
            )

    def in_graph(self, token_major: bool, inputs: list[torch.Tensor]) -> Callable[[], float]:
        graphs = [torch.cuda.CUDAGraph() for _ in self.buffers]
        for graph, buffer, stream in zip(graphs, self.buffers, self.streams, strict=True):
            with torch.cuda.graph(graph, stream=stream):
                for _ in range(TRIPS_PER_GRAPH):
                    self.trip(buffer, token_major, inputs)

        def sample_us() -> float:
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            for mark in marks:  # The first replay brings the ranks into step.
                for graph, stream in zip(graphs, self.streams, strict=True):
                    with torch.cuda.stream(stream):
                        graph.replay()
                mark.record(self.streams[0])
            for buffer in self.buffers:
                buffer.check()
            return float(marks[0].elapsed_time(marks[1])) * 1e3 / TRIPS_PER_GRAPH

        return sample_us

    def on_host(self, token_major: bool, inputs: list[torch.Tensor]) -> Callable[[], float]:
        def sample_us() -> float:
            self.buffers[0].check()
            start = time.perf_counter()
            for _ in range(TRIPS_PER_GRAPH):
                self.trip(self.buffers[0], token_major, inputs)
            return (time.perf_counter() - start) * 1e6 / TRIPS_PER_GRAPH

        return sample_us


def draw_inputs(tokens: int, ranks: int) -> list[torch.Tensor]:
    x = torch.randn(tokens, HIDDEN, device="cuda", dtype=torch.bfloat16)
    weights, ids = torch.rand(tokens, ranks * LOCAL_EXPERTS, device="cuda").topk(TOPK)
    return [x, ids, weights, x.new_empty(LOCAL_EXPERTS, ranks * CAP, HIDDEN).normal_()]


def compare(label: str, samplers: list[Callable[[], float]]) -> None:
    rounds = [[sample() for sample in samplers] for _ in range(SAMPLES)]
    without, counting = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"{label:>34}: {without:6.2f} us, counting {counting:6.2f} ({counting / without - 1:+.1%})",
        flush=True,
    )


def compare_graphs(count: int, token_counts: list[int]) -> None:
    ranks, inputs = Ranks(count), {tokens: draw_inputs(tokens, count) for tokens in token_counts}
    cases = list(itertools.product(LAYOUTS, token_counts))

    def capture() -> list[Callable[[], float]]:
        return [ranks.in_graph(LAYOUTS[layout], inputs[tokens]) for layout, tokens in cases]

    plain, everyones, counting = capture(), ranks.start_counting(), capture()
    for (layout, tokens), *samplers in zip(cases, plain, counting, strict=True):
        compare(f"{count} ranks, {layout}, {tokens:3} tokens", samplers)
    if not all(any(each.totals().tokens[0]) for each in everyones):
        raise RuntimeError("a rank counted no tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 32, CAP], help="per rank")
    options = parser.parse_args()
    for count in options.ranks:
        compare_graphs(count, options.tokens)
    plain, counting, inputs = Ranks(1), Ranks(1), draw_inputs(CAP, 1)
    counting.start_counting()
    for layout, token_major in LAYOUTS.items():
        compare(f"on the host, {layout}", [each.on_host(token_major, inputs) for each in (plain, counting)])


if __name__ == "__main__":
    main()
