"""The shape that the round-trip benchmarks share, and how they time one rank."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from pathlib import Path

import torch

from ll_ep.tools.bench.job import Job
from ll_ep.tools.models import Model
from ll_ep.tools.recording import Recording

HIDDEN, TOPK, LOCAL_EXPERTS, TOKENS = 7168, 8, 32, [1, 8, 32, 128]
REPLAYS, GRAPH_TRIPS = 15, 20


def job_for(ranks: int, routing: Path | None) -> Job:
    model, layer = Model(HIDDEN, ranks * LOCAL_EXPERTS, TOPK), None
    if routing:
        recording = Recording.load(routing)
        model, layer = recording.model._replace(hidden=HIDDEN), len(recording.ids) // 2
    return Job([], model, TOKENS, max(TOKENS), str(routing), "bf16", False, 0, None, None, None, None, layer)


def graph_trip_us(*phases: Callable[[], object]) -> float:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for phase in phases * GRAPH_TRIPS:
            phase()
    graph.replay()
    return statistics.median(_us_of(graph.replay) for _ in range(REPLAYS)) / GRAPH_TRIPS


def _us_of(work: Callable[[], None]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for step in (work, start.record, work, end.record, end.synchronize):  # The first keeps the GPU busy.
        step()
    return float(1e3 * start.elapsed_time(end))
