"""The scan, and its result."""

from __future__ import annotations

import sys
from functools import cache

import torch

from ..comm.settings import require_kernels
from ..comm.streams import is_capturing_on
from ..common import checks
from ..common.shape import MAX_EXPERTS, MAX_TOPK, within
from ..common.torch_internals import never_traced
from .base import LOST_ROW, Permuter, RowMap
from .plain import TorchPermuter

MAX_TOKENS = 2**24
MAX_ALIGNMENT = 1024
MAX_ROWS = 2**30  # More than any ids within the other limits need.


class Permutation(RowMap):
    """Where each token goes once rows are grouped by expert. One serves any number of calls, both ways.

    Attributes:
        rows: int32 [tokens, top-k]. Each choice's row, or -1. A repeated expert repeats its row.
        counts: int32 [experts]. Each expert's rows, which are in token order, without its padding.
        offsets: int32 [experts + 1]. Where each expert's rows start, and where the last one's padding ends.
        num_rows: The rows of a permuted tensor.
    """

    @never_traced
    def __init__(
        self,
        topk_idx: torch.Tensor,
        num_experts: int | range,
        *,
        alignment: int = 1,
        num_rows: int | None = None,
        num_sms: int | None = None,
        backend: str | None = None,
    ) -> None:
        """
        Args:
            topk_idx: [tokens, top-k] ids from 0 to `num_experts` - 1, or -1 for none.
            num_experts: Or `Buffer.local_experts(...)`, to take global ids and skip other ranks' experts.
            alignment: Each expert's rows are padded to a multiple of this.
            num_rows: Fixes the size, so that the host does not wait. By default, what these ids need.
            num_sms: The most SMs that the scan occupies. By default, all.
            backend: "cuda" or "torch". By default it follows from the device.
        """
        check_dtype("topk_idx", topk_idx, checks.ID_TYPES)
        if topk_idx.dim() != 2:
            raise ValueError(
                f"topk_idx has shape {list(topk_idx.shape)}, but must be [tokens, top-k]: reshape it"
            )
        if isinstance(num_experts, range):
            topk_idx, num_experts = _local_ids(topk_idx, num_experts), len(num_experts)
        self.device = topk_idx.device
        self.num_tokens = within("the number of tokens", len(topk_idx), 0, MAX_TOKENS, "permute in chunks")
        self.topk = within("top-k", topk_idx.shape[1], 1, MAX_TOPK, "choose that many experts for a token")
        self.num_experts = within("num_experts", num_experts, 1, MAX_EXPERTS, "count the local experts")
        self.alignment = within("alignment", alignment, 1, MAX_ALIGNMENT, "pass the GEMM's tile height")
        self.num_rows = within(
            "num_rows", MAX_ROWS if num_rows is None else num_rows, 0, MAX_ROWS, "see Permutation.worst_rows"
        )
        self._permuter_type = _permuter_type(self.device.type, backend)
        permuter = self._permuter(num_sms)
        if num_rows is None and is_capturing_on(self.device):
            raise ValueError(
                "without num_rows the host waits for the scan, which a CUDA graph cannot hold: "
                "pass num_rows=Permutation.worst_rows(...)"
            )

        self.rows = topk_idx.new_empty(topk_idx.shape, dtype=torch.int32)
        # With LOST_ROW for some of the -1. Without num_rows, those make this call raise.
        self._marked_rows = self.rows if num_rows is None else torch.empty_like(self.rows)
        self.counts = self.rows.new_empty(self.num_experts)
        self.offsets = self.rows.new_empty(self.num_experts + 1)
        self._report = permuter.scan(topk_idx)
        if num_rows is None:
            self.num_rows = self._rows_needed()

    @classmethod
    def _filled(
        cls, rows: torch.Tensor, counts: torch.Tensor, offsets: torch.Tensor, alignment: int, num_rows: int
    ) -> Permutation:
        """Of arrays that a fused dispatch fills. Its buffer reports any fault."""
        self = cls.__new__(cls)
        self.rows, self.counts, self.offsets = rows, counts, offsets
        self._marked_rows = rows
        self.device, (self.num_tokens, self.topk), self.num_experts = rows.device, rows.shape, len(counts)
        self.alignment, self.num_rows = alignment, num_rows
        self._permuter_type = _permuter_type(rows.device.type, None)
        self._report = torch.tensor([0, -1, 0], device="cpu")
        return self

    @classmethod
    def _of_terms(cls, rows: torch.Tensor, num_rows: int, is_lost: torch.Tensor | None = None) -> Permutation:
        """Only for `unpermute`, which then sums any `rows`, and gives NaN for the tokens that are lost."""
        self = cls._filled(rows, rows.new_empty(1), rows.new_empty(2), 1, num_rows)
        if is_lost is not None:
            self._marked_rows = rows.masked_fill(is_lost, LOST_ROW)
        return self

    @staticmethod
    def worst_rows(num_tokens: int, num_topk: int, num_experts: int, alignment: int = 1) -> int:
        """A `num_rows` that any ids of this shape fit in."""
        choices = num_tokens * min(num_topk, num_experts)
        padded = choices + min(choices, num_experts) * (alignment - 1)
        return min(padded // alignment, num_experts * -(-num_tokens // alignment)) * alignment

    def check(self) -> None:
        """Wait for the current stream, and raise if an id was out of range or `num_rows` too small."""
        if (needed := self._rows_needed()) > self.num_rows:
            raise ValueError(
                f"num_rows is {self.num_rows}, but these ids need {needed}, so some tokens' sums are NaN: "
                "pass more. Permutation.worst_rows(...) always suffices"
            )

    def _rows_needed(self) -> int:
        needed, bad_choice, bad_id = self._report.tolist()
        if bad_choice >= 0:
            token, k = divmod(bad_choice, self.topk)
            raise ValueError(
                f"topk_idx[{token}, {k}] is {bad_id}, but must be from -1 to {self.num_experts - 1}: "
                "pass local ids, with -1 for the experts of other ranks"
            )
        return int(needed)

    def _permuter(self, num_sms: int | None) -> Permuter:
        if num_sms is not None:
            num_sms = within("num_sms", num_sms, 1, sys.maxsize, "pass None for all")
        return self._permuter_type(self, num_sms)


def _local_ids(ids: torch.Tensor, experts: range) -> torch.Tensor:
    if experts.step != 1 or experts.start < 0:
        raise ValueError(
            f"num_experts is {experts}, but a rank's experts are consecutive: pass local_experts()"
        )
    is_ours = (ids >= experts.start) & (ids < experts.stop)
    return (ids - experts.start).where(is_ours, ids.clamp(max=-1))  # An id below -1 is still found.


def check_dtype(name: str, tensor: object, dtypes: tuple[torch.dtype, ...]) -> None:
    checks.check_kind(name, tensor, dtypes, getattr(tensor, "device", torch.device("cpu")))


@cache
def _permuter_type(device_type: str, backend: str | None) -> type[Permuter]:
    if backend not in (None, "cuda", "torch"):
        raise ValueError(f"backend is {backend!r}, but must be 'cuda', 'torch' or None")
    if backend == "cuda" and device_type != "cuda":
        raise ValueError(f"backend='cuda' cannot take tensors on {device_type}: move them, or leave it out")
    if backend == "torch" or device_type != "cuda":
        return TorchPermuter
    require_kernels("_permute_kernels")
    # Imported late, so that a machine with no GPU needs no kernels.
    from .cuda import CudaPermuter

    return CudaPermuter
