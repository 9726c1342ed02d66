"""Checks of the tensors that a call is given."""

from __future__ import annotations

import torch

ROW_TYPES = (torch.bfloat16,)
ID_TYPES = (torch.int64, torch.int32)


def check_kind(name: str, tensor: object, dtypes: tuple[torch.dtype, ...], device: torch.device) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"{name} is a {type(tensor).__name__}, but must be a tensor of {dtypes[0]}")
    if tensor.dtype not in dtypes:
        allowed = " or ".join(map(str, dtypes))
        raise ValueError(
            f"{name} has dtype {tensor.dtype}, but must have {allowed}: pass {name}.to({dtypes[0]})"
        )
    if tensor.device != device:
        raise ValueError(
            f"{name} is on {tensor.device}, but the buffer is on {device}: move it there, "
            f"or create the buffer with device='{tensor.device}'"
        )


def check_tensor(
    name: str,
    tensor: torch.Tensor,
    dtypes: tuple[torch.dtype, ...],
    device: torch.device,
    size: tuple[int, ...],
    meaning: str,
) -> None:
    check_kind(name, tensor, dtypes, device)
    if tensor.shape != size:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but must have {list(size)}: {meaning}")


def check_output(
    name: str,
    tensor: torch.Tensor,
    dtype: torch.dtype,
    device: torch.device,
    size: tuple[int, ...],
    meaning: str,
) -> None:
    check_tensor(name, tensor, (dtype,), device, size, meaning)
    if tensor.numel() and any(
        step == 0 and length > 1 for step, length in zip(tensor.stride(), size, strict=True)
    ):
        raise ValueError(f"{name} is written to, but its elements share memory: pass {name}.contiguous()")


def check_tokens(x: torch.Tensor, topk_idx: torch.Tensor, device: torch.device) -> tuple[int, int, int]:
    """A dispatch's number of tokens, hidden size and top-k."""
    check_kind("x", x, ROW_TYPES, device)
    check_kind("topk_idx", topk_idx, ID_TYPES, device)
    x_size, ids_size = x.shape, topk_idx.shape
    if len(x_size) != 2 or len(ids_size) != 2 or x_size[0] != ids_size[0]:
        raise ValueError(
            f"x has shape {list(x_size)} and topk_idx {list(ids_size)}, but they must be "
            "[tokens, hidden] and [tokens, top-k]: give both one row per token"
        )
    return x_size[0], x_size[1], ids_size[1]


def wait_stats_row(
    name: str, stats: torch.Tensor | None, rank: int, ranks: int, device: torch.device
) -> torch.Tensor | None:
    """DeepEP documents [ranks, ranks] and takes [ranks]. Of the first, this rank's row is used."""
    if stats is None:
        return None
    check_kind(name, stats, (torch.int64,), device)
    row = stats[rank] if stats.shape == (ranks, ranks) else stats
    check_output(name, row, torch.int64, device, (ranks,), "one value per rank, or a square of them")
    return row


def check_finish(async_finish: bool, return_recv_hook: bool) -> None:
    if async_finish and return_recv_hook:
        raise ValueError("async_finish and return_recv_hook are two ways to overlap a call: pass only one")
