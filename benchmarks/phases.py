"""Each low-latency kernel beside a plain one that moves as many bytes, and every preset beside a prediction.

    python -m benchmarks.phases [--plot FILE]

Ranks take turns on one GPU, so rank 0 has all of it and never waits, and no link is in the times. A time is
the median of rank 0's kernel durations in torch's profiler. Results are checked before they are timed.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

import ll_ep
from ll_ep.common.formats import VALUES_PER_SCALE, Format
from ll_ep.common.shape import Shape
from ll_ep.tools.models import PRESETS

from .profiles import kernels_of
from .ranks import on_local_ranks

CAP, REPEATS = 128, 7
PHASES = ("dispatch send", "dispatch receive", "combine send", "combine receive")
ERROR_LIMIT = 0.04  # FP8 rounding alone gives about 0.026.
CLIFF = 1.5


class Case(NamedTuple):
    model: str
    ranks: int
    tokens: int
    is_hot: bool = False  # Every token of every rank also chooses rank 0's first expert.

    @property
    def shape(self) -> Shape:
        hidden, experts, topk = PRESETS[self.model]
        return Shape.checked(CAP, hidden, self.ranks, experts, topk, Format.FP8)


class Result(NamedTuple):
    phase_us: list[float]
    phase_bytes: list[int]  # That rank 0 reads and writes.

    @property
    def us(self) -> float:
        return sum(self.phase_us)

    @property
    def nbytes(self) -> int:
        return sum(self.phase_bytes)


class Rank:
    def __init__(self, buffer: ll_ep.Buffer, case: Case) -> None:
        self.buffer, self.shape = buffer, case.shape
        self.x = torch.randn(case.tokens, self.shape.hidden, device="cuda").bfloat16()
        scores = torch.rand(case.tokens, self.shape.experts, device="cuda")
        scores[:, 0] += case.is_hot
        self.weights, self.ids = scores.topk(self.shape.topk)

    def dispatch(self) -> None:
        self.rows, self.counts, self.handle, _, self.hook = self.buffer.low_latency_dispatch(
            self.x, self.ids, CAP, self.shape.experts, return_recv_hook=True
        )

    def receive(self) -> None:
        assert self.hook is not None
        self.hook()

    def run_experts(self) -> None:
        """Each returns the rows that it got."""
        values, scales = self.rows
        filled = slice(int(self.counts.max()))
        factors = scales[:, filled].repeat_interleave(VALUES_PER_SCALE, 2)[..., : self.shape.hidden]
        self.y = torch.empty_like(values, dtype=torch.bfloat16)
        self.y[:, filled] = values[:, filled].float() * factors

    def combine(self) -> None:
        self.sums, _, self.hook = self.buffer.low_latency_combine(
            self.y, self.ids, self.weights, self.handle, return_recv_hook=True
        )

    def error(self) -> float:
        expected = self.x * self.weights.sum(1, keepdim=True)
        return float((self.sums - expected).norm() / expected.norm())

    def phase_bytes(self) -> list[int]:
        shape, tokens, routes = self.shape, len(self.x), int(self.counts.sum())
        fp8_row, bf16_row = shape.value_bytes + 4 * shape.scale_words, 2 * shape.hidden
        firsts = [shape.first_expert(rank) for rank in range(shape.ranks)]
        sent = sum(len({sum(id >= first for first in firsts) for id in ids}) for ids in self.ids.tolist())
        return [
            tokens * bf16_row + sent * fp8_row,
            2 * routes * fp8_row,
            2 * routes * bf16_row,
            tokens * (shape.topk + 1) * bf16_row,
        ]


def in_turns(calls: Sequence[Callable[[], object]]) -> None:
    """Rank 0's call comes last, on an idle GPU."""
    for call in calls[1:]:
        call()
    torch.cuda.synchronize()
    calls[0]()
    torch.cuda.synchronize()


def median_us(phases: Sequence[Sequence[Callable[[], object]]]) -> list[float]:
    """`phases` has a call for each rank, which launches one kernel."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for calls in [*phases] * REPEATS:
            in_turns(calls)
    kernels = kernels_of(trace)
    ranks = len(phases[0])
    if len(kernels) != REPEATS * len(phases) * ranks:
        raise RuntimeError(f"the trace holds {len(kernels)} kernels, not one for each call")
    own = [each.end - each.start for each in kernels[ranks - 1 :: ranks]]
    return [statistics.median(own[index :: len(phases)]) for index in range(len(phases))]


def measure(buffers: list[ll_ep.Buffer], case: Case) -> Result:
    ranks = [Rank(buffer, case) for buffer in buffers]
    dispatch, receive, run_experts, combine = (
        [partial(step, rank) for rank in ranks]
        for step in (Rank.dispatch, Rank.receive, Rank.run_experts, Rank.combine)
    )
    for calls in (dispatch, receive, run_experts, combine, receive):
        in_turns(calls)
    if not all(rank.error() < ERROR_LIMIT for rank in ranks):
        raise RuntimeError(f"the result of {case} is wrong")
    return Result(median_us([dispatch, receive, combine, receive]), ranks[0].phase_bytes())


def floors_us(phase_bytes: list[int], ranks: int) -> list[float]:
    """Of torch's kernel that reads half as many bytes and writes the other half."""

    def mover(nbytes: int) -> Callable[[], object]:
        source, target = (torch.zeros(nbytes // 8, device="cuda") for _ in range(2))
        return partial(torch.neg, source, out=target)

    return median_us([[mover(nbytes) for _ in range(ranks)] for nbytes in phase_bytes])


def measure_all(cases: list[Case]) -> dict[Case, Result]:
    results: dict[Case, Result] = {}
    for ranks in sorted({case.ranks for case in cases}):
        hint = partial(ll_ep.Buffer.get_low_latency_rdma_size_hint, CAP)
        nbytes = max(
            hint(hidden, ranks, experts, num_topk=topk) for hidden, experts, topk in PRESETS.values()
        )
        buffers = on_local_ranks(ranks, partial(ll_ep.Buffer, num_rdma_bytes=nbytes, low_latency_mode=True))
        results |= {case: measure(buffers, case) for case in cases if case.ranks == ranks}
        for buffer in buffers:
            buffer.check()
            buffer.destroy()
    return results


def save_plot(results: dict[Case, Result], predict: Callable[[int], float], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    for is_hot, label in ((False, "uniform routing"), (True, "a hot expert")):
        own = [result for case, result in results.items() if case.is_hot == is_hot]
        axes.scatter([each.nbytes / 1e6 for each in own], [each.us for each in own], 12, label=label)
    sizes = sorted(result.nbytes for result in results.values())
    for factor, style, label in ((1, "k-", "predicted from the bytes"), (CLIFF, "k:", f"{CLIFF} times that")):
        axes.plot(
            [size / 1e6 for size in sizes], [factor * predict(size) for size in sizes], style, label=label
        )
    axes.set(xlabel="MB that a rank reads and writes", ylabel="four kernels, µs", ylim=0)
    axes.set_title(
        f"Every preset at 2, 4 and 8 ranks on one {torch.cuda.get_device_name()}: no link", fontsize=9
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--plot", type=Path, help="a picture of every case's time against its bytes")
    options = parser.parse_args()
    torch.manual_seed(0)
    references = [Case("deepseek-v3", 8, tokens) for tokens in (1, 8, 32, 128)]
    sweep = map(Case._make, product(PRESETS, (2, 4, 8), (8, 128), (False, True)))
    results = measure_all(list(dict.fromkeys([*references, *sweep])))

    print("DeepSeek-V3 at 8 ranks, in microseconds: ours (a plain kernel's).")
    print(f"| Tokens | {' | '.join(PHASES)} |")
    for case in references:
        times = zip(results[case].phase_us, floors_us(results[case].phase_bytes, case.ranks), strict=True)
        print(f"| {case.tokens} | {' | '.join(f'{ours:.1f} ({floor:.1f})' for ours, floor in times)} |")

    ends = results[references[0]], results[references[-1]]
    slope, start = statistics.linear_regression([each.nbytes for each in ends], [each.us for each in ends])

    def predict(nbytes: int) -> float:
        return start + slope * nbytes

    ratios = {case: result.us / predict(result.nbytes) for case, result in results.items()}
    print(f"Predicted from its first and last rows: {start:.1f} us, and {slope * 1e6:.3f} for each MB.")
    print(f"{len(ratios)} cases take from {min(ratios.values()):.2f}x of that. The slowest:")
    for case in sorted(ratios, key=ratios.__getitem__, reverse=True)[:8]:
        print(f"  {ratios[case]:.2f}x {case}: {' + '.join(f'{us:.1f}' for us in results[case].phase_us)}")
    if options.plot:
        save_plot(results, predict, options.plot)


if __name__ == "__main__":
    main()
