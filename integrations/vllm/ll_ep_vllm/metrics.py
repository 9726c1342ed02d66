"""Brings the workers' metrics to the `/metrics` of the front end on their machine, through a folder."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from prometheus_client.multiprocess import MultiProcessCollector

from . import seams

if TYPE_CHECKING:
    from ll_ep.statistics.multiprocess import MetricsWriter

FOLDER = "LL_EP_VLLM_METRICS_DIR"
SHARED_FOLDER = "PROMETHEUS_MULTIPROC_DIR"  # With several API servers, vLLM reads this one itself.


@functools.cache
def start() -> object:
    """In a front end, before it starts its engines. The cache keeps the folder until this process ends."""
    seams.wrap_everywhere(seams.REGISTRY, _with_our_metrics)
    if FOLDER in os.environ:
        return None
    folder = tempfile.TemporaryDirectory(prefix="ll-ep-metrics-")
    os.environ[FOLDER] = folder.name
    return folder


def open_writer() -> MetricsWriter | None:
    """In a worker. One that Ray has put on another machine has no such folder."""
    folder = os.environ.get(SHARED_FOLDER) or os.environ.get(FOLDER, "")
    if not os.path.isdir(folder):
        return None
    from ll_ep.statistics.multiprocess import MetricsWriter

    return MetricsWriter(folder)


def _with_our_metrics(vllms_own: Callable[[], Any]) -> Any:
    registry = vllms_own()
    _collect_for(registry)
    return registry


@functools.cache
def _collect_for(registry: Any) -> None:
    MultiProcessCollector(registry, os.environ[FOLDER])
