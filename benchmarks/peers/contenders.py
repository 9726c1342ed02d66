"""Token-major round trips in BF16, for ranks that all live in this process and take turns on one GPU.

Rank 0 is the one that is timed. The others have made their call before it, and must not have waited.
"""

from __future__ import annotations

import ctypes
import math
import os
import sys
from abc import ABC, abstractmethod
from functools import cache
from typing import Any

import torch
from torch import Tensor

import ll_ep
from ll_ep.tools.bench.job import Batch, Job

from ..ranks import on_local_ranks
from .build import FOLDER, LIBRARY

TIMEOUT_S = 5
PAGE_BYTES = 4096
IDS_PAYLOAD = 1  # Their place among the rows, ids and weights.

Received = tuple[Tensor, ...]  # The rows, ids and weights.


class Contender(ABC):
    def __init__(self, job: Job, ranks: int) -> None:
        self.job, self.ranks = job, ranks

    @abstractmethod
    def dispatch(self, rank: int, batch: Batch) -> Received: ...

    @abstractmethod
    def combine(self, rank: int, rows: Tensor) -> Tensor: ...

    def place_for_combine(self, rank: int, rows: Tensor) -> Tensor:
        """Where the experts would have written their output."""
        return rows

    def before_dispatches(self) -> None:  # noqa: B027
        pass

    def before_combines(self, rows_for_rank_0: Tensor) -> None:  # noqa: B027
        """`rows_for_rank_0` is [ranks, tokens, hidden]."""

    def after_rank_0(self) -> None:  # noqa: B027
        pass


class LlEp(Contender):
    """The other ranks put off their receives."""

    def __init__(self, job: Job, ranks: int) -> None:
        super().__init__(job, ranks)
        hidden, experts, topk = job.model
        hint = ll_ep.Buffer.get_low_latency_rdma_size_hint(job.cap, hidden, ranks, experts, num_topk=topk)
        self._buffers = on_local_ranks(
            ranks, lambda group: ll_ep.Buffer(group, 0, hint, low_latency_mode=True, timeout_s=TIMEOUT_S)
        )
        self._handles: dict[int, Any] = {}
        self._hooks: list[Any] = []

    def dispatch(self, rank: int, batch: Batch) -> Received:
        sent = batch.x, batch.ids, batch.weights
        rows, ids, weights, self._handles[rank], hook = self._buffers[rank].dispatch_tokens(
            *sent, len(batch.x), self.job.model.experts, slot=0, return_recv_hook=rank > 0
        )
        self._hooks += [hook] if hook else []
        assert isinstance(rows, Tensor)
        return rows, ids, weights

    def combine(self, rank: int, rows: Tensor) -> Tensor:
        sums, hook = self._buffers[rank].combine_tokens(rows, self._handles[rank], return_recv_hook=rank > 0)
        self._hooks += [hook] if hook else []
        return sums

    def after_rank_0(self) -> None:
        while self._hooks:
            self._hooks.pop()()


@cache
def one_sided_kernels() -> Any:
    os.environ["TVM_FFI_DISABLE_TORCH_C_DLPACK"] = "1"  # Or it would compile an extension for torch.
    sys.path.append(str(FOLDER))
    from tvm_ffi import load_module

    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    return load_module(str(LIBRARY))


class OneSided(Contender):
    """These kernels have no hooks. So what a rank would wait for is put into its workspace beforehand."""

    uses_sentinels: bool

    def __init__(self, job: Job, ranks: int) -> None:
        super().__init__(job, ranks)
        self._kernels = kernels = one_sided_kernels()
        self._names = {
            str(name): int(index)
            for name, index in zip(*kernels.moe_a2a_get_metainfo_index_pairs(), strict=True)
        }
        self._layout = torch.empty(self._names["MOE_A2A_NUM_METAINFO_FIELDS"], dtype=torch.int64)
        hidden, _, topk = job.model
        row_bytes, choice_bytes = (ranks * job.cap * each for each in (2 * hidden, 8 * topk))
        sizes = row_bytes + choice_bytes + PAGE_BYTES, row_bytes, 0  # Sent, to be combined, and received.
        kernels.moe_a2a_get_workspace_layout(ranks, job.cap, topk, *sizes, 0, False, self._layout)
        if self.uses_sentinels:
            bf16 = self._names["MOE_A2A_SENTINEL_FORMAT_BF16"]
            kernels.moe_a2a_sentinel_extend_workspace_layout(self._layout, job.cap, bf16, hidden)
        pages = math.ceil(self._field("WORKSPACE_SIZE") / PAGE_BYTES)
        self._workspace = torch.zeros(ranks, pages * PAGE_BYTES, dtype=torch.uint8, device="cuda")
        self._state = self._workspace, self._layout
        for rank in range(ranks):
            kernels.moe_a2a_initialize(*self._state, rank, ranks)

    def dispatch(self, rank: int, batch: Batch) -> Received:
        sent, (_, experts, topk) = [batch.x, batch.ids, batch.weights], self.job.model
        group = len(batch.x), rank, self.ranks, topk, experts
        # No load statistics, counted writes or masks. It marks absent ids as -1, and has dependent launch.
        blanking = IDS_PAYLOAD if self.uses_sentinels else -1, -1
        options = None, False, *blanking, self.uses_sentinels, False, None, TIMEOUT_S, True
        offsets, _, _ = self._kernels.moe_a2a_dispatch(batch.ids, sent, *self._state, *group, *options)
        landed = [
            self._at(offset, part.dtype, self.ranks, *part.shape)[rank]
            for offset, part in zip(offsets, sent, strict=True)
        ]
        if not self.uses_sentinels:
            self._kernels.moe_a2a_sanitize_expert_ids(landed[IDS_PAYLOAD], *self._state, rank, -1, True)
        return tuple(part.flatten(0, 1) for part in landed)

    def place_for_combine(self, rank: int, rows: Tensor) -> Tensor:
        return self._at(self._field("COMBINE_INPUT_OFFSET"), rows.dtype, *rows.shape)[rank].copy_(rows)

    def combine(self, rank: int, rows: Tensor) -> Tensor:
        by_source = rows.unflatten(0, (self.ranks, -1))
        sums = torch.empty_like(by_source[0])
        group = len(sums), rank, self.ranks, self.job.model.topk, self._field("COMBINE_INPUT_OFFSET")
        # It sees for itself that the rows are in place. No low precision, counted writes or masks.
        options = False, False, False, False, None, sums, TIMEOUT_S, True, self.uses_sentinels
        self._kernels.moe_a2a_combine(by_source, len(sums), *self._state, *group, *options)
        return sums

    def _field(self, name: str) -> int:
        return int(self._layout[self._names[f"MOE_A2A_{name}_INDEX"]])

    def _at(self, offset: int, dtype: torch.dtype, *size: int) -> Tensor:
        """That place in each rank's workspace."""
        end = offset + math.prod(size) * dtype.itemsize
        return torch.unflatten(self._workspace[:, offset:end].view(dtype), 1, size)


class Fences(OneSided):
    """Its combine reads the peers' memory, which costs nothing on one GPU and a round trip on a link."""

    uses_sentinels = False

    def before_dispatches(self) -> None:
        self._raise_flags("DISPATCH")

    def before_combines(self, rows_for_rank_0: Tensor) -> None:
        self._raise_flags("COMBINE")

    def _raise_flags(self, call: str) -> None:
        next_value = self._at(self._field("FLAG_VAL_OFFSET"), torch.int32, 1) + 1
        self._at(self._field(f"{call}_COMPLETION_FLAGS_OFFSET"), torch.int32, self.ranks).copy_(next_value)


class Sentinels(OneSided):
    """It pushes both ways, and a reserved value marks what has not arrived."""

    uses_sentinels = True

    def before_dispatches(self) -> None:
        """To the other ranks, a source that has not had its turn seems to have no token for them."""
        ids = 2 * self.ranks * self.job.cap * self.job.model.topk  # Two sets, just before combine's rows.
        start = self._field("SENTINEL_COMBINE_LANDING_OFFSET") - ids * torch.int32.itemsize
        self._at(start, torch.int32, ids)[1:] = -1

    def before_combines(self, rows_for_rank_0: Tensor) -> None:
        """So they return no rows to rank 0, which get there from here. Their own sums may be anything."""
        start = self._field("SENTINEL_COMBINE_LANDING_OFFSET")
        landing = self._at(start, torch.bfloat16, *rows_for_rank_0.shape)
        landing[0, 1:], landing[1:] = rows_for_rank_0[1:], rows_for_rank_0
