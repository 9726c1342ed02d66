"""Times a dispatch and a combine, for any modules that have DeepEP's `Buffer`, on the same inputs.

    python benchmarks/latency.py ll_ep
    torchrun --nproc-per-node 8 benchmarks/latency.py deep_ep ll_ep

Each rank needs a GPU of its own. Results are checked before they are timed.
"""

from __future__ import annotations

import argparse
import importlib
import itertools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

TRIPS_PER_GRAPH = 32
SAMPLES = 21
FP8_ERROR_LIMIT = 0.04  # Rounding to three bits of mantissa gives about 0.027.


class Workload:
    """One rank's tokens, with experts that multiply a row by a number of their own."""

    def __init__(self, buffer: Any, tokens: int, options: argparse.Namespace) -> None:
        self.draw_tokens(buffer, tokens, options)
        (values, scales), _, handle, _, _ = self.dispatch()
        self.y = torch.empty_like(values, dtype=torch.bfloat16)
        for index, factor in enumerate(self.factors.chunk(dist.get_world_size())[dist.get_rank()]):
            row_scales = scales[index].repeat_interleave(128, dim=1)[:, : options.hidden]
            self.y[index] = values[index].float() * row_scales * factor
        self.check(self.combine(handle)[0])

    def draw_tokens(self, buffer: Any, tokens: int, options: argparse.Namespace) -> None:
        self.buffer, self.cap = buffer, options.cap
        self.experts = options.local_experts * dist.get_world_size()
        torch.manual_seed(dist.get_rank())
        self.x = torch.randn(tokens, options.hidden, device="cuda").bfloat16()
        self.weights, self.ids = torch.rand(tokens, self.experts, device="cuda").topk(options.topk)
        self.factors = torch.linspace(0.5, 2, self.experts, device="cuda")

    def check(self, out: torch.Tensor) -> None:
        expected = self.x * (self.weights * self.factors[self.ids]).sum(1, keepdim=True)
        error = float((out - expected).norm() / expected.norm())
        if not error < FP8_ERROR_LIMIT:
            raise RuntimeError(f"the result at {len(out)} tokens is wrong, by {error:.3f}")

    def dispatch(self) -> Any:
        return self.buffer.low_latency_dispatch(self.x, self.ids, self.cap, self.experts)

    def combine(self, handle: Any) -> Any:
        return self.buffer.low_latency_combine(self.y, self.ids, self.weights, handle)

    def round_trip(self) -> None:
        self.combine(self.dispatch()[2])

    def round_trips(self) -> None:
        for _ in range(TRIPS_PER_GRAPH):
            self.round_trip()


class TokenMajorWorkload(Workload):
    """The same tokens in ll_ep's other layout. They travel as BF16, so no quantising goes untimed."""

    def __init__(self, buffer: Any, tokens: int, options: argparse.Namespace) -> None:
        self.draw_tokens(buffer, tokens, options)
        rows, ids, weights, handle, _ = self.dispatch()
        self.y = (rows * (weights * self.factors[ids]).sum(1, keepdim=True)).bfloat16()
        self.check(self.combine(handle)[0])

    def dispatch(self) -> Any:
        return self.buffer.dispatch_tokens(self.x, self.ids, self.weights, self.cap, self.experts)

    def combine(self, handle: Any) -> Any:
        return self.buffer.combine_tokens(self.y, handle)

    def round_trip(self) -> None:
        self.combine(self.dispatch()[3])


def median_us(sample_seconds: Callable[[], float]) -> float:
    """Per round trip, on the slowest rank."""
    samples = []
    for _ in range(SAMPLES):
        dist.barrier()
        samples.append(sample_seconds())
        torch.cuda.synchronize()
    slowest = torch.tensor(statistics.median(samples))
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return float(slowest) * 1e6 / TRIPS_PER_GRAPH


def device_us(workload: Workload) -> float:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        workload.round_trips()

    def sample() -> float:
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        for mark in marks:  # The first replay brings the ranks into step.
            graph.replay()
            mark.record()
        marks[1].synchronize()
        return float(marks[0].elapsed_time(marks[1])) / 1e3

    return median_us(sample)


def host_us(workload: Workload) -> float:
    def sample() -> float:
        start = time.perf_counter()
        workload.round_trips()
        return time.perf_counter() - start

    return median_us(sample)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("modules", nargs="*", default=["ll_ep"], help="ratios are to the first")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 8, 32, 128], help="per rank")
    parser.add_argument("--cap", type=int, help="default: the most tokens")
    parser.add_argument("--hidden", type=int, default=7168)
    parser.add_argument("--topk", type=int, default=8)
    parser.add_argument("--local-experts", type=int, default=32)
    parser.add_argument("--max-sms", type=int, help="for ll_ep alone")
    options = parser.parse_args()
    options.cap = options.cap or max(options.tokens)
    return options


def main() -> None:
    options = parse_options()
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    ranks = dist.get_world_size()

    first_times: dict[int, float] = {}
    for name in options.modules:
        buffer_type = importlib.import_module(name).Buffer
        experts = ranks * options.local_experts
        nbytes = buffer_type.get_low_latency_rdma_size_hint(options.cap, options.hidden, ranks, experts)
        settings = {"num_qps_per_rank": options.local_experts, "explicitly_destroy": True}
        if name == "ll_ep":
            settings["max_sms"] = options.max_sms
        buffer = buffer_type(dist.group.WORLD, 0, nbytes, low_latency_mode=True, **settings)
        layouts: dict[str, type[Workload]] = {name: Workload}
        if hasattr(buffer, "dispatch_tokens"):
            layouts["token-major"] = TokenMajorWorkload
        for (label, layout), tokens in itertools.product(layouts.items(), options.tokens):
            workload = layout(buffer, tokens, options)
            in_graph, on_host = device_us(workload), host_us(workload)
            ratio = first_times.setdefault(tokens, in_graph) / in_graph
            if dist.get_rank() == 0:
                print(
                    f"{label:>14} {tokens:>5} tokens  {nbytes / 2**20:6.0f} MiB  trip {in_graph:7.1f} us "
                    f"({ratio:.2f}x)  eager call on the host {on_host / 2:5.1f} us",
                    flush=True,
                )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
