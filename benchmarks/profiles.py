"""Reads the GPU's kernels out of torch's profiler."""

from __future__ import annotations

import re
import statistics
from itertools import groupby
from typing import NamedTuple

import torch
from torch.profiler import profile

MARKER = "spin_kernel"  # That of torch.cuda._sleep.


class Kernel(NamedTuple):
    start: float  # In microseconds.
    end: float
    name: str
    stream: int


def kernels_of(trace: profile) -> list[Kernel]:
    """In the order of their starts. It skips torch's tree of events, which takes seconds to build."""
    assert trace.profiler is not None and trace.profiler.kineto_results is not None
    events = trace.profiler.kineto_results.events()
    on_gpu = [each for each in events if each.device_type() == torch.autograd.DeviceType.CUDA]
    first_ns = min(each.start_ns() for each in on_gpu)
    return sorted(
        Kernel(
            (each.start_ns() - first_ns) / 1e3,
            (each.end_ns() - first_ns) / 1e3,
            each.name(),
            each.device_resource_id(),
        )
        for each in on_gpu
    )


def short_name(kernel: Kernel) -> str:
    return re.split("[<(]", kernel.name)[0].rsplit("::")[-1].removeprefix("ll_ep_")


def marked_medians_us(kernels: list[Kernel], phases: int, repeats: int) -> list[float]:
    """A phase stands between two markers, and lasts from its first kernel's start to its last one's end."""
    markers, spans = 0, []
    for is_marker, run in groupby(kernels, lambda kernel: MARKER in kernel.name):
        alike = list(run)
        markers += is_marker * len(alike)
        if markers % 2 and not is_marker:
            spans.append(max(kernel.end for kernel in alike) - alike[0].start)
    if len(spans) != phases * repeats:
        raise RuntimeError(f"the trace holds {len(spans)} phases, not {phases * repeats}")
    return [statistics.median(spans[index::phases]) for index in range(phases)]
