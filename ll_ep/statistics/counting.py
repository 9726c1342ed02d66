"""A buffer's counters, and their totals."""

from __future__ import annotations

import threading
import time
import weakref
from typing import NamedTuple

import torch

from ..api.buffer import Buffer
from ..comm.backend import Counters
from ..comm.streams import is_capturing_on
from ..common.errors import Cause, PeerTimeout
from ..common.formats import Format
from ..common.shape import HIDDEN_MULTIPLE, Shape, experts_of, within
from .report import Report, Totals

MAX_LAYERS = 1024
COUNTER_RANGE = 2**32


class Health(NamedTuple):
    """One rank's view, since the last reset."""

    masked: list[int]  # The peers that its low-latency calls do without.
    faults: list[str]  # The cause of each fault that check() would raise.


class Statistics:
    """Makes every later call on `buffer` count. Graphs that were captured earlier do not.

    Attributes:
        layers: For each layer, an int32 tensor to pass to its dispatch as
            `cumulative_local_expert_recv_stats`. A dispatch that is given none counts in the first.
        experts: This rank's experts.
    """

    def __init__(self, buffer: Buffer, num_experts: int, *, num_layers: int = 1) -> None:
        buffer._context.check_not_destroyed()
        ranks, device = buffer.group_size, buffer.device
        shape = Shape.checked(1, HIDDEN_MULTIPLE, ranks, num_experts, 1, Format.BF16)
        num_layers = within("num_layers", num_layers, 1, MAX_LAYERS, "count the layers that have experts")
        if buffer._context.counters.tokens:
            raise ValueError("this buffer has Statistics already, which its graphs may write to: use those")
        if is_capturing_on(device):
            raise ValueError("a graph would zero these Statistics at every replay: create them before it")

        self.rank = buffer.rank
        self.experts = experts_of(self.rank, ranks, shape.experts)
        with torch.inference_mode(False):
            size = len(self.experts)
            self.layers = [torch.zeros(size, dtype=torch.int32, device=device) for _ in range(num_layers)]
            self._waits = [torch.zeros(ranks, dtype=torch.int64, device=device) for _ in range(2)]
        if device.type == "cuda":  # They are written and read on other streams.
            torch.cuda.current_stream(device).synchronize()
        self._buffer, self._rendezvous = weakref.ref(buffer), buffer._context.rendezvous
        self._num_experts = shape.experts
        self._sizes = f"num_experts={shape.experts}, num_layers={num_layers}"
        self._lock = threading.Lock()
        self._start = time.monotonic()
        self._tokens = torch.zeros(num_layers, size, dtype=torch.int64, device="cpu")
        self._reported = self.totals()
        (first, *others), (dispatch_ns, combine_ns) = self.layers, self._waits
        buffer._context.count_in(Counters({shape.experts: first}, dispatch_ns, combine_ns, tuple(others)))

    @property
    def ranks(self) -> int:
        return self._rendezvous.ranks

    def totals(self) -> Totals:
        """What this rank has counted so far. Any thread may call it, and it waits for no queued work."""
        with self._lock:
            *layers, dispatch_ns, combine_ns = self._copy_to_host([*self.layers, *self._waits])
            # A busy expert's counter wraps within hours, and the growth since the last reading does not.
            self._tokens = self._tokens + (torch.stack(layers) - self._tokens) % COUNTER_RANGE
            seconds = time.monotonic() - self._start
            return Totals(seconds, self._tokens.tolist(), dispatch_ns.tolist(), combine_ns.tolist())

    def health(self) -> Health:
        """The masks and faults so far. Any thread may call it, and it waits for no queued work."""
        if (buffer := self._buffer()) is None:
            return Health([], [])
        backend, faults = buffer._low_latency.backend, buffer._context.faults()
        masked = backend.masked_ranks() if backend else []
        return Health(masked, [Cause(fault.cause).name.lower() for fault in faults])

    def report(self, *, factor: float = 2.0, least_share: float = 0.01) -> Report:
        """Name the slow ranks and the hot experts, since the last report.

        Every rank must call it, except those that the others have masked.

        A hot expert got over `factor` times its layer's mean. A slow rank kept the others waiting over
        `factor` times as long as the median rank did, and longer by `least_share` of the time.
        """
        if not (factor >= 1 and 0 <= least_share <= 1):
            raise ValueError(
                f"factor is {factor} and least_share {least_share}: pass a factor of at least 1, "
                "and a share from 0 to 1"
            )
        now = self.totals()
        try:
            ours = (self._sizes, now.since(self._reported))
            gathered = self._rendezvous.meet("statistics", ours, without=self.health().masked)
        except PeerTimeout as error:
            message = f"ranks {error.ranks} did not call report() in time: every rank that is not masked must"
            raise PeerTimeout(message, error.ranks) from None
        first = min(gathered)
        for rank, (sizes, _) in gathered.items():
            if sizes != gathered[first][0]:
                raise ValueError(
                    f"rank {first} has Statistics of {gathered[first][0]} and rank {rank} of {sizes}: "
                    "pass the same"
                )
        self._reported = now
        growth = [
            Totals(*gathered[rank][1]) if rank in gathered else self._no_counts(rank)
            for rank in range(self.ranks)
        ]
        return Report.of(
            growth, factor, least_share, [rank for rank in range(self.ranks) if rank not in gathered]
        )

    def _no_counts(self, rank: int) -> Totals:
        experts = len(experts_of(rank, self.ranks, self._num_experts))
        return Totals(0.0, [[0] * experts for _ in self.layers], [0] * self.ranks, [0] * self.ranks)

    @staticmethod
    def _copy_to_host(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        if not tensors[0].is_cuda:
            return tensors
        # Imported late, so that a machine with no GPU needs no cuda-python.
        from ..comm.reading import copy_to_host

        return copy_to_host(tensors)
