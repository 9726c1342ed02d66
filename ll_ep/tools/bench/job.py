"""What is to be measured, and one rank's inputs for it."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name

import torch

from ...api.buffer import Buffer
from ...comm.settings import Links, Settings
from ...common.formats import VALUES_PER_SCALE, Format
from ...common.shape import Shape
from ..models import Model
from ..recording import Recording

LARGEST_VALUE = 7  # Whole numbers up to this survive FP8 exactly, so a check need allow only for BF16.
ERROR_LIMIT = 0.015
DRAWN_ROUTINGS = ("uniform", "skewed")


@dataclass(frozen=True)
class Job:
    contenders: list[str]
    model: Model
    tokens: list[int]
    cap: int
    routing: str  # One of DRAWN_ROUTINGS, or a recording's file.
    format: str
    hooks: bool
    seconds: float
    device: str | None
    backend: str | None
    max_sms: int | None
    ranks_per_node: int | None
    layer: int | None = None  # Of the recording, if there is one.

    def shape(self, ranks: int) -> Shape:
        hidden, experts, topk = self.model
        wire_format = Format.FP8 if self.format == "fp8" else Format.BF16
        return Shape.checked(self.cap, hidden, ranks, experts, topk, wire_format)

    def check(self, ranks: int, built_in: Collection[str]) -> None:
        """Before any rank starts."""
        self.shape(ranks)
        if self.cap < max(self.tokens):
            raise ValueError(f"--cap is {self.cap}, but --tokens has {max(self.tokens)}: raise the cap")
        Settings.checked(1, self.device, self.backend, 1, self.max_sms, False, Links(), False)
        for name in self.contenders:
            if name in built_in:
                continue
            try:
                buffer_type = resolve_name(f"{name}:Buffer")
            except (ImportError, AttributeError, ValueError) as error:
                remedy = f"name one, or any of {', '.join(built_in)}"
                raise ValueError(f"{name} is no module with a Buffer ({error}): {remedy}") from None
            if buffer_type is Buffer:
                raise ValueError(
                    f"{name}.Buffer is ll_ep's own, so ll_ep would be timed under another name: "
                    "run this without `ll-ep run`, where the real module is installed"
                )


class Batch:
    """A rank's tokens. Each expert multiplies a row by a factor of its own, so every sum is known."""

    def __init__(self, job: Job, tokens: int, rank: int, ranks: int, device: torch.device) -> None:
        hidden, experts, topk = job.model
        shared, own = (torch.Generator().manual_seed(seed) for seed in (0, 1 + rank))
        factors = torch.linspace(0.5, 2, experts)[torch.randperm(experts, generator=shared)]
        popularity = torch.ones(experts)
        if job.routing == "skewed":
            popularity /= 1 + torch.randperm(experts, generator=shared)
        ids = torch.multinomial(popularity.expand(tokens, experts), topk, generator=own)
        x = torch.randint(-LARGEST_VALUE, LARGEST_VALUE + 1, (tokens, hidden), generator=own)
        x[:, ::VALUES_PER_SCALE] = LARGEST_VALUE
        weights = 0.5 + torch.rand(tokens, topk, generator=own)
        if job.layer is not None:
            ids, weights = Recording.load(Path(job.routing)).deal(job.layer, tokens, rank)
        self.x, self.ids, self.weights, self.factors = (
            each.to(device) for each in (x.bfloat16(), ids, weights, factors)
        )

        shape = job.shape(ranks)
        firsts = [shape.first_expert(each) for each in range(ranks + 1)]
        self.local_experts = range(firsts[rank], firsts[rank + 1])
        homes = torch.bucketize(ids, torch.tensor(firsts[1:]), right=True)
        self.homes = homes.to(device)
        reached = torch.zeros(tokens, ranks, dtype=torch.bool).scatter_(1, homes, True)
        self.rows_to_experts = int((homes != rank).sum())  # Those of other ranks, as below.
        self.rows_to_ranks = int(reached.sum() - reached[:, rank].sum())

    def weighted_here(self, rows: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """What this rank's experts make of token-major rows."""
        is_local = (ids >= self.local_experts.start) & (ids < self.local_experts.stop)
        return (rows * (weights * self.factors[ids] * is_local).sum(1, keepdim=True)).bfloat16()

    def error_of(self, sums: torch.Tensor) -> float:
        """Relative, for the worst token. A NaN counts as infinite."""
        expected = self.x * (self.weights * self.factors[self.ids]).sum(1, keepdim=True)
        errors = (sums - expected).norm(dim=1) / expected.norm(dim=1)
        return float(errors.nan_to_num(torch.inf).max())
