"""Times normal mode against a plain copy kernel that has the same SMs and makes the same hops.

    python -m benchmarks.normal

Ranks are streams of one GPU, so this shows what a number of SMs can move, and nothing of a link. A row
takes two hops, into a ring and out of it. The copy kernel moves as many rows through as large a ring, but
waits for nothing. Results are checked before they are timed.
"""

from __future__ import annotations

import argparse
import ctypes
import os
import statistics
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from cuda.bindings import driver, nvrtc

import ll_ep

from .ranks import on_local_ranks

CALLS_PER_GRAPH = 4
SAMPLES = 7
COPY_THREADS = 1024
COPY_RUN_BYTES = COPY_THREADS * 8 * 16
COPY_SOURCE = b"""
extern "C" __global__ void __launch_bounds__(1024) copy(
    const uint4* from, long from_runs, uint4* to, long to_runs, long runs) {
  for (unsigned run = blockIdx.x; run < runs; run += gridDim.x) {
    const uint4* source = from + run % unsigned(from_runs) * 8192ul + threadIdx.x;
    uint4* target = to + run % unsigned(to_runs) * 8192ul + threadIdx.x;
    uint4 held[8];
    for (int i = 0; i < 8; ++i) held[i] = source[i * 1024];
    for (int i = 0; i < 8; ++i) target[i * 1024] = held[i];
  }
}"""


def checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the copy kernel failed with {result[0].name}")
    return result[-1]


@cache
def copy_kernel() -> Any:
    program = checked(nvrtc.nvrtcCreateProgram(COPY_SOURCE, b"copy.cu", 0, [], []))
    checked(nvrtc.nvrtcCompileProgram(program, 1, [b"-arch=sm_%d%d" % torch.cuda.get_device_capability()]))
    cubin = b" " * checked(nvrtc.nvrtcGetCUBINSize(program))
    checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    return checked(driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(cubin)), b"copy"))


def copy(source: torch.Tensor, target: torch.Tensor, nbytes: int, sms: int) -> None:
    """Moves `nbytes`, going round whichever tensor is smaller than that."""
    numbers = (
        source.data_ptr(),
        source.nbytes // COPY_RUN_BYTES,
        target.data_ptr(),
        target.nbytes // COPY_RUN_BYTES,
    )
    arguments = ((*numbers, nbytes // COPY_RUN_BYTES), (ctypes.c_long,) * 5)
    stream = torch.cuda.current_stream().cuda_stream
    checked(driver.cuLaunchKernel(copy_kernel(), sms, 1, 1, COPY_THREADS, 1, 1, 0, stream, arguments, 0))


class Rank:
    def __init__(self, buffer: ll_ep.Buffer, config: ll_ep.Config, options: argparse.Namespace) -> None:
        self.buffer, self.config, self.experts = buffer, config, options.experts
        self.stream = torch.cuda.Stream()
        torch.manual_seed(buffer.rank)
        self.x = torch.randn(options.tokens, options.hidden, device="cuda").bfloat16()
        self.fp8 = (
            self.x.to(torch.float8_e4m3fn),
            torch.rand(options.tokens, options.hidden // 128, device="cuda"),
        )
        self.weights, self.ids = torch.rand(options.tokens, options.experts, device="cuda").topk(options.topk)
        _, _, self.per_expert, self.in_rank, _ = buffer.get_dispatch_layout(self.ids, self.experts)
        self.sent_rows = int(self.in_rank.sum())
        self.worst = buffer.group_size * options.tokens
        # A little over the mean, since zeroing the worst case's spare rows would be most of the time.
        self.num_rows = self.ids.numel() * 9 // 8
        self.ring = torch.empty(buffer.num_nvl_bytes, dtype=torch.uint8, device="cuda")

    def dispatch(self, x: Any) -> Any:
        return self.buffer.dispatch(
            x,
            is_token_in_rank=self.in_rank,
            num_tokens_per_expert=self.per_expert,
            topk_idx=self.ids,
            topk_weights=self.weights,
            num_worst_tokens=self.worst,
            config=self.config,
        )

    def combine(self, y: torch.Tensor, handle: Any) -> torch.Tensor:
        return self.buffer.combine(y, handle, config=self.config)[0]

    def prepare(self) -> None:
        self.y, _, _, _, self.handle, _ = self.dispatch(self.x)
        self.sums = self.combine(self.y, self.handle)

    def check(self) -> None:
        if not torch.equal(self.sums, (self.x.float() * self.in_rank.sum(1, keepdim=True)).bfloat16()):
            raise RuntimeError(f"the result on rank {self.buffer.rank} is wrong")

    def hops(self, source: torch.Tensor, target: torch.Tensor, row_bytes: int) -> None:
        copy(source, self.ring, self.sent_rows * row_bytes, self.config.num_sms)
        copy(self.ring, target, self.sent_rows * row_bytes, self.config.num_sms)

    def standalone_trip(self) -> None:
        self.buffer.get_dispatch_layout(self.ids, self.experts)
        x, ids, weights, _, handle, _ = self.dispatch(self.x)
        sms, experts = self.config.num_sms, self.experts // self.buffer.group_size
        permutation = ll_ep.Permutation(ids, experts, num_rows=self.num_rows, num_sms=sms)
        rows, _ = ll_ep.permute(x, permutation, num_sms=sms)
        self.combine(ll_ep.unpermute(rows, permutation, weights, num_sms=sms), handle)

    def fused_trip(self) -> None:
        rows, _, weights, _, handle, _ = self.buffer.dispatch_permute(
            self.x,
            self.ids,
            self.weights,
            self.experts,
            num_worst_tokens=self.worst,
            num_rows=self.num_rows,
            config=self.config,
        )
        self.buffer.unpermute_combine(rows, handle, weights, config=self.config)


def microseconds(ranks: list[Rank], call: Callable[[Rank], object]) -> float:
    """The median time until every rank has made the call."""
    graphs = [torch.cuda.CUDAGraph() for _ in ranks]
    for rank, graph in zip(ranks, graphs, strict=True):
        with torch.cuda.graph(graph, stream=rank.stream):
            for _ in range(CALLS_PER_GRAPH):
                call(rank)
    samples = []
    for _ in range(SAMPLES):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(1_000_000)  # While the host launches.
        start.record()
        for rank, graph in zip(ranks, graphs, strict=True):
            rank.stream.wait_event(start)
            with torch.cuda.stream(rank.stream):
                graph.replay()
        for rank in ranks:
            torch.cuda.current_stream().wait_stream(rank.stream)
        end.record()
        end.synchronize()
        samples.append(1000 * start.elapsed_time(end) / CALLS_PER_GRAPH)
    for rank in ranks:
        rank.buffer.check()
    return float(statistics.median(samples))


def measure(count: int, config: ll_ep.Config, options: argparse.Namespace) -> str:
    hidden = options.hidden
    nbytes = config.get_nvl_buffer_size_hint(2 * hidden, count)
    buffers = on_local_ranks(count, partial(ll_ep.Buffer, num_nvl_bytes=nbytes, timeout_s=3))
    ranks = [Rank(buffer, config, options) for buffer in buffers]
    copy_kernel()
    microseconds(ranks, Rank.prepare)
    for rank in ranks:
        rank.check()
    fp8_bytes = hidden + hidden // 32
    pairs: list[tuple[Callable[[Rank], object], Callable[[Rank], object]]] = [
        (lambda rank: rank.dispatch(rank.x), lambda rank: rank.hops(rank.x, rank.y, 2 * hidden)),
        (lambda rank: rank.dispatch(rank.fp8), lambda rank: rank.hops(rank.fp8[0], rank.y, fp8_bytes)),
        (
            lambda rank: rank.combine(rank.y, rank.handle),
            lambda rank: rank.hops(rank.y, rank.sums, 2 * hidden),
        ),
        (Rank.fused_trip, Rank.standalone_trip),
    ]
    times = [[microseconds(ranks, call) for call in pair] for pair in pairs]
    for buffer in buffers:
        buffer.destroy()
    cells = (f"{ours:.0f} / {other:.0f} ({other / ours:.0%})" for ours, other in times)
    return f"| {count} | {config.num_sms} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8])
    parser.add_argument("--sms", type=int, nargs="+", default=[8, 16, 24])
    for name, default in (("tokens", 4096), ("hidden", 7168), ("experts", 256), ("topk", 8)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    # Streams that share a hardware queue would wait for each other.
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
    gpu = torch.cuda.get_device_properties(0)
    print(f"{gpu.name}. Each cell is our microseconds / the other's (our speed as a share of the other's).")
    print(
        "| Ranks | SMs | Dispatch / copy | FP8 dispatch / copy | Combine / copy | Fused trip / standalone |"
    )
    print("| --- " * 6 + "|")
    for count in options.ranks:
        for sms in (sms for sms in options.sms if count * sms <= gpu.multi_processor_count):
            ll_ep.Buffer.set_num_sms(sms)
            print(measure(count, ll_ep.Buffer.get_dispatch_config(count), options), flush=True)


if __name__ == "__main__":
    main()
