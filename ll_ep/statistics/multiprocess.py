"""Metrics for a server whose `/metrics` is in another process. It needs the extra `metrics`."""

from __future__ import annotations

import atexit
import operator
import os
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from prometheus_client.mmap_dict import MmapedDict, mmap_key

from ..api.buffer import Buffer
from .counting import Statistics
from .prometheus import StatisticsCollector

__all__ = ["MetricsWriter"]

# By a metric's type: how its files' names start, and how the values of several buffers add up.
FILE_KINDS = {"counter": "counter", "gauge": "gauge_max"}
MERGES: dict[str, Callable[[float, float], float]] = {"counter": operator.add, "gauge": max}


class MetricsWriter:
    """Copies the metrics of buffers, every `period_s`, to a folder that `MultiProcessCollector` reads."""

    def __init__(self, folder: str | os.PathLike[str], period_s: float = 2.0) -> None:
        name = uuid.uuid4().hex
        self._files = {
            kind: MmapedDict(str(Path(folder, f"{start}_{name}.db"))) for kind, start in FILE_KINDS.items()
        }
        self._collectors: list[StatisticsCollector] = []
        self._written: dict[tuple[str, str], float] = {}
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._run, args=[period_s], name="ll_ep metrics", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # Or the thread could be in a CUDA call as Python ends.

    def add(self, name: str, buffer: Buffer, num_experts: int) -> None:
        """Have `buffer` count from now on, with `name` as the label `buffer`."""
        # The caller's thread may allocate from a pool that an engine unmaps when it sleeps.
        with ThreadPoolExecutor(1) as elsewhere:
            statistics = elsewhere.submit(Statistics, buffer, num_experts).result()
        self._collectors.append(StatisticsCollector(**{name: statistics}))

    def close(self) -> None:
        """Write once more, and stop."""
        self._is_closed.set()
        self._thread.join()

    def _run(self, period_s: float) -> None:
        while not self._is_closed.wait(period_s):
            self._write()
        self._write()
        for file in self._files.values():
            file.close()

    def _write(self) -> None:
        values = dict.fromkeys(self._written, 0.0)  # A file cannot drop a fault that a reset has cleared.
        for family in [family for collector in self._collectors for family in collector.collect()]:
            for sample in family.samples:
                labels = [*sample.labels], [*sample.labels.values()]
                place = family.type, mmap_key(family.name, sample.name, *labels, family.documentation)
                values[place] = MERGES[family.type](values.get(place, 0.0), sample.value)
        for (kind, key), value in values.items():
            self._files[kind].write_value(key, value, 0.0)
        self._written = values
