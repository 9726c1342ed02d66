"""Times the scan, permute and unpermute beside a device copy and torch's operations, then beside a GEMM.

    python -m benchmarks.permute

It needs one GPU. Results are checked before they are timed.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch

from ll_ep import Permutation, permute, unpermute

Work = Callable[[], object]

CALLS_PER_GRAPH = 10
SAMPLES = 9
GEMM_SIZE = 8192
BF16_ERROR_LIMIT = 0.01


class Workload:
    """What a rank has after a dispatch among `ranks`: tokens that each chose at least one local expert."""

    def __init__(self, ranks: int, options: argparse.Namespace) -> None:
        torch.manual_seed(0)
        self.experts, self.alignment = options.local_experts, options.alignment
        scores = torch.rand(2 * ranks * options.tokens, ranks * self.experts, device="cuda")
        weights, ids = scores.topk(options.topk)
        arrived = (ids < self.experts).any(1).nonzero()[: options.tokens, 0]
        self.weights, self.ids = weights[arrived], ids.where(ids < self.experts, -1)[arrived]
        self.x = torch.randn(len(arrived), options.hidden, device="cuda").bfloat16()
        self.permutation = Permutation(self.ids, self.experts, alignment=self.alignment)
        self.rows, row_weights = permute(self.x, self.permutation, self.weights)

        # torch gets its indices for free, moves no padding and applies no weights.
        filled = self.permutation.row_experts() >= 0
        self.packed = self.rows[filled]
        routed = self.permutation.rows >= 0
        self.sources = routed.nonzero()[self.permutation.rows[routed].argsort(), 0]
        assert row_weights is not None
        self.check(row_weights[filled])

    def check(self, packed_weights: torch.Tensor) -> None:
        expected = torch.zeros_like(self.x, dtype=torch.float32)
        expected.index_add_(0, self.sources, self.packed * packed_weights[:, None])
        error = (self.unpermute() - expected).norm() / expected.norm()
        if not (torch.equal(self.packed, self.index_select()) and error < BF16_ERROR_LIMIT):
            raise RuntimeError("permute or unpermute gave a wrong result")

    def scan(self) -> Permutation:
        return Permutation(self.ids, self.experts, alignment=self.alignment, num_rows=len(self.rows))

    def permute(self, num_sms: int | None = None) -> object:
        return permute(self.x, self.permutation, self.weights, num_sms=num_sms)

    def unpermute(self, num_sms: int | None = None) -> torch.Tensor:
        return unpermute(self.rows, self.permutation, self.weights, num_sms=num_sms)

    def index_select(self) -> torch.Tensor:
        return self.x.index_select(0, self.sources)

    def index_add(self) -> torch.Tensor:
        return torch.zeros_like(self.x).index_add_(0, self.sources, self.packed)


def graph_of(work: Work) -> torch.cuda.CUDAGraph:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(CALLS_PER_GRAPH):
            work()
    return graph


def sample_us(graph: torch.cuda.CUDAGraph) -> float:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    for mark in marks:  # The first replay hides the second one's launch.
        graph.replay()
        mark.record()
    marks[1].synchronize()
    return float(marks[0].elapsed_time(marks[1])) * 1e3 / CALLS_PER_GRAPH


def times_us(*works: Work) -> list[float]:
    """A median for each. They take turns, since clocks follow the chip's power and temperature."""
    graphs = [graph_of(work) for work in works]
    rounds = [[sample_us(graph) for graph in graphs] for _ in range(SAMPLES)]
    return [statistics.median(samples) for samples in zip(*rounds, strict=True)]


def copy_of(moved_bytes: int) -> Work:
    """A copy that reads half of the bytes and writes the other half."""
    source = torch.randint(256, (moved_bytes // 2,), dtype=torch.uint8, device="cuda")
    return source.clone


def report_alone(workload: Workload) -> None:
    x, rows, packed = workload.x, workload.rows, workload.packed
    (scan,) = times_us(workload.scan)
    print(f"{len(x)} tokens, {len(packed)} rows, {len(rows)} with padding: scan {scan:.1f} us")
    for name, ours, moved, rival, theirs in [
        ("permute", workload.permute, x.nbytes + rows.nbytes, "index_select", workload.index_select),
        ("unpermute", workload.unpermute, x.nbytes + packed.nbytes, "index_add_", workload.index_add),
    ]:
        us, copy, other = times_us(ours, copy_of(moved), theirs)
        print(
            f"  {name:>9} {us:6.1f} us {moved / us / 1e6:5.2f} TB/s   "
            f"copy {copy:6.1f} us ({copy / us:4.0%})   {rival} {other:6.1f} us ({other / us:.2f}x)",
            flush=True,
        )


def report_beside_gemm(workload: Workload, sm_counts: list[int]) -> None:
    """A permute and a GEMM start together on two streams, and the time runs until both have ended."""
    a, b = torch.randn(2, GEMM_SIZE, GEMM_SIZE, device="cuda").bfloat16()
    side = torch.cuda.Stream(priority=-1)

    def gemm() -> torch.Tensor:
        return torch.mm(a, b)

    def both(num_sms: int) -> None:
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            workload.permute(num_sms)
        gemm()
        torch.cuda.current_stream().wait_stream(side)

    print(f"Beside a BF16 GEMM of {GEMM_SIZE} cubed, in us")
    print("".join(f"{title:>10}" for title in ("SMs", "permute", "unpermute", "GEMM", "together", "added")))
    for sms in sm_counts:
        alone = times_us(partial(workload.permute, sms), partial(workload.unpermute, sms))
        gemm_us, together = times_us(gemm, partial(both, sms))
        figures = (sms, *alone, gemm_us, together, together - gemm_us)
        print("".join(f"{figure:10.0f}" for figure in figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--hidden", type=int, default=7168)
    parser.add_argument("--topk", type=int, default=8)
    parser.add_argument("--local-experts", type=int, default=32)
    parser.add_argument("--alignment", type=int, default=128)
    parser.add_argument("--sms", type=int, nargs="*", default=[4, 8, 16, 24, 32, 64, 132])
    options = parser.parse_args()
    all_local, one_of_eight = Workload(1, options), Workload(8, options)
    for workload in (all_local, one_of_eight):
        report_alone(workload)
    if options.sms:
        report_beside_gemm(all_local, options.sms)


if __name__ == "__main__":
    main()
