"""Going on without a lost rank, and taking it back. See docs/fault-tolerance.md."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from . import checks
from .backends.base import Backend
from .core import BufferCore
from .normal.base import Transport
from .shape import within


class RecoveryCalls(BufferCore):
    _normal: Transport | None
    _generation = 0  # Grows with each reset, and is then the same on every rank.

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Have later calls do without a peer, or with `mask=False` wait for it again."""
        backend = self._shrinking_backend()
        peer = within("rank_to_mask", rank_to_mask, 0, self.group_size - 1, "pass a rank of the group")
        if mask and peer == self.rank:
            raise ValueError(f"rank_to_mask is {peer}, which is this rank: mask it on its peers instead")
        backend.set_masks(range(peer, peer + 1), bool(mask))

    def low_latency_query_mask_buffer(self, mask_status: torch.Tensor) -> None:
        """Write 1 for each masked rank, and 0 for each other."""
        backend = self._shrinking_backend()
        size = (self.group_size,)
        checks.check_output("mask_status", mask_status, torch.int32, self.device, size, "one value per rank")
        backend.read_masks(mask_status)

    def low_latency_clean_mask_buffer(self) -> None:
        """Unmask every rank. One that has missed calls needs `reset()` instead."""
        self._shrinking_backend().set_masks(range(self.group_size), False)

    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: Sequence[int] | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> torch.Tensor:
        """This rank's buffer from element `offset` on, valid until `destroy()`. All zeros is its start."""
        memory = self._raw_memory(use_rdma_buffer)
        elements = memory[: len(memory) - len(memory) % dtype.itemsize].view(dtype)
        elements = elements[within("offset", offset, 0, len(elements), "pass a smaller one") :]
        if size is None:
            return elements
        count = within("the product of size", math.prod(size), 0, len(elements), "pass a smaller size")
        return elements[:count].view(*size)

    def reset(self, *, collective: bool = True) -> None:
        """Forget masks, faults and pending calls, so that a stalled rank rejoins. Graphs stay valid.

        Every rank calls it. With `collective=False` it waits for no peer: the live ranks must then stop
        calling before any of them resets, and go on only once all have.
        """
        for part in self._parts():
            part.settle()

        def all_have(step: str) -> bool:
            ours = (step, self._generation, self._normal is not None)
            everyone = self._rendezvous.gather(ours) if collective else [ours]
            steps, generations, have_normal = zip(*everyone, strict=True)
            if set(steps) != {step}:
                return False
            self._generation = max(generations) + 1
            # A rank that is late for the last step of normal mode's set-up finishes it alone.
            if self._normal is not None and not all(have_normal):
                self._normal.restart()
                self._normal.retire()
                self._normal = None
            return True

        # A reset that timed out leaves its ranks some rounds ahead. The others catch up here.
        while True:
            if all_have("stopped"):
                for part in self._parts():
                    part.restart()
                self._dispatches.abandon()
                self._combines.abandon()
                self._has_raised = False
                if all_have("restarted"):
                    return

    @abstractmethod
    def _parts(self) -> list[Any]:
        """The backend of each mode that is in use."""

    @abstractmethod
    def _raw_memory(self, low_latency: bool) -> torch.Tensor: ...

    def _shrinking_backend(self) -> Backend:
        backend = self._open_backend()
        if not backend.settings.shrink:
            raise RuntimeError("this buffer keeps no masks: create it with enable_shrink=True")
        return backend
