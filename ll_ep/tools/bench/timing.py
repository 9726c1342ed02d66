"""Times phases: in a CUDA graph where they can be captured, and otherwise as they are called."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .contenders import Phases

GRAPH_TRIPS, EAGER_TRIPS = 32, 4


class Spread(NamedTuple):
    median_us: float
    p99_us: float


class Times(NamedTuple):
    """Each is that of the rank where it is largest."""

    phases: dict[str, Spread]
    round_trip_us: float
    host_us: float | None
    calls: int


class HostEvent:
    def record(self) -> None:
        self._seconds = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, later: HostEvent) -> float:
        return 1e3 * (later._seconds - self._seconds)


def slowest(value: float) -> float:
    shared = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return float(shared)


class Stopwatch:
    def __init__(self, phases: Phases, device: torch.device, in_graph: bool, seconds: float) -> None:
        self._phases, self._device, self._in_graph, self._seconds = phases, device, in_graph, seconds
        self._trips = GRAPH_TRIPS if in_graph else EAGER_TRIPS

    def measure(self) -> Times:
        host_us = slowest(statistics.median(self._repeat(self._host_us))) if self._in_graph else None
        # An event costs as much as a small kernel, so the round trip has none within it.
        whole = self._intervals_us([self._run_trips])
        laps = self._intervals_us(list(self._phases.values()) * self._trips).view(-1, len(self._phases))
        spreads = {
            name: Spread(*(slowest(float(column.quantile(share))) for share in (0.5, 0.99)))
            for name, column in zip(self._phases, laps.T, strict=True)
        }
        return Times(spreads, slowest(float(whole.quantile(0.5))) / self._trips, host_us, len(laps))

    def _run_trips(self) -> None:
        for phase in list(self._phases.values()) * self._trips:
            phase()

    def _host_us(self) -> float:
        start = time.perf_counter()
        self._run_trips()
        seconds = time.perf_counter() - start
        torch.cuda.synchronize()
        return 1e6 * seconds / self._trips

    def _intervals_us(self, steps: list[Callable[[], None]]) -> torch.Tensor:
        events = [self._new_event() for _ in range(len(steps) + 1)]

        def run() -> None:
            events[0].record()
            for step, event in zip(steps, events[1:], strict=True):
                step()
                event.record()

        play = self._capture(run) if self._in_graph else run

        def sample() -> list[float]:
            for _ in range(2):  # The first brings the ranks into step.
                play()
            events[-1].synchronize()
            return [1e3 * start.elapsed_time(end) for start, end in pairwise(events)]

        return torch.tensor(self._repeat(sample))

    def _new_event(self) -> Any:
        if self._device.type == "cpu":
            return HostEvent()
        return torch.cuda.Event(enable_timing=True, external=self._in_graph)

    def _capture(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL's watchdog polls meanwhile.
            work()
        return graph.replay

    def _repeat(self, sample: Callable[[], Any]) -> list[Any]:
        """As often on every rank, and at least once."""
        dist.barrier()
        start, samples = time.monotonic(), [sample()]
        while slowest(time.monotonic() - start) < self._seconds:
            samples.append(sample())
        return samples
