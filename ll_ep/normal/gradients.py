"""Autograd. Each of dispatch and combine is the other's gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd.function import once_differentiable

Tensors = Sequence[torch.Tensor | None]
Backward = Callable[..., Tensors]


def is_recorded(*inputs: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in inputs)


def attach(backward: Backward, inputs: Tensors, outputs: Tensors, saved: Tensors = ()) -> Any:
    """The outputs of a call that has been made, joined to its inputs.

    `backward` gets the outputs' gradients and then `saved`. An unused output's gradient is zeros, not None,
    so that every rank makes the same calls.
    """
    return _Attached.apply(backward, list(outputs), list(saved), *inputs)


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: Backward, outputs: Tensors, saved: Tensors, *_: Any) -> tuple[Any, ...]:
        ctx.run_backward = backward
        ctx.save_for_backward(*saved)
        return tuple(None if each is None else each.detach() for each in outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return None, None, None, *ctx.run_backward(*gradients, *ctx.saved_tensors)
