"""What a call on the CUDA kernels leaves for its receive and for its combine."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..comm.streams import StreamOrder
from ..native import _kernels
from .plan import Plan

Copy = tuple[torch.Tensor, torch.Tensor]  # A target and its source.


@dataclass(frozen=True)
class HandleViews:
    """DeepEP's tensors in the memory of a handle."""

    plan: Plan
    layout: _kernels.HandleLayout

    def sources(self, memory: torch.Tensor) -> torch.Tensor:
        return self._view(memory[self.layout.sources_offset :], torch.int32, self.plan.shape.expert_rows)

    def ranges(self, memory: torch.Tensor) -> torch.Tensor:
        return self._view(memory[self.layout.ranges_offset :], torch.int64, self.plan.shape.ranks)

    def _view(self, memory: torch.Tensor, dtype: torch.dtype, columns: int) -> torch.Tensor:
        rows = self.plan.local_experts
        return memory[: rows * columns * dtype.itemsize].view(dtype).view(rows, columns)


@dataclass(slots=True, eq=False)
class CudaCall:
    """The kernels' SentCall, and the tensors that its addresses lie in.

    Where the kernels cannot use a caller's tensor as it is, a dense one stands in for it.
    """

    sent: _kernels.SentCall
    streams: StreamOrder
    stream: int
    tensors: Sequence[torch.Tensor | None]
    copies_before: Sequence[Copy] = ()
    copies_after: Sequence[Copy] = ()

    def receive(self) -> None:
        stream = self.streams.enter()
        if stream != self.stream:
            self.streams.protect(*self.tensors)
        _copy(self.copies_before)
        self.sent.receive(stream)
        _copy(self.copies_after)


def counter_place(tensor: torch.Tensor | None) -> tuple[int, int]:
    return (0, 0) if tensor is None else (tensor.data_ptr(), tensor.stride()[0])


def _copy(copies: Sequence[Copy]) -> None:
    for target, source in copies:
        with torch.inference_mode():
            target.copy_(source)
