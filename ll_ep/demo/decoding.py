"""What one rank of the demo does."""

from __future__ import annotations

import time
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
import transformers

from .models import load_model
from .sharding import shard


@dataclass
class Outcome:
    backend: str
    tokens: list[int]
    step_seconds: list[float]
    error: float  # Of the logits, relative to the unsharded model's.
    rounding: float  # The same between two ways to run the unsharded model, which differ only in rounding.
    same_choices: int


def decode(
    model: Any, prompt: list[int], steps: int, forced: list[int] | None = None
) -> tuple[list[int], torch.Tensor, list[float]]:
    """Greedy tokens, logits and seconds, step by step. With `forced`, those tokens are fed back instead."""
    logits: list[torch.Tensor] = []
    times = [time.perf_counter()]

    def record(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        logits.append(scores[0].to("cpu", copy=True))
        times.append(time.perf_counter())
        if forced is not None:
            scores[0, forced[len(logits) - 1]] = torch.inf
        return scores

    # With no end token, so that every rank makes the same number of calls.
    model.generation_config = transformers.GenerationConfig(max_new_tokens=steps, do_sample=False)
    ids = torch.tensor([prompt], device=model.device)
    model.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=[record])
    stacked = torch.stack(logits)
    return stacked.argmax(1).tolist(), stacked, [end - start for start, end in pairwise(times)]


@torch.no_grad()
def decode_and_compare(
    name: str | None, prompts: list[list[int]], steps: int, device: torch.device
) -> Outcome:
    assert dist.group.WORLD is not None
    prompt, model = prompts[dist.get_rank()], load_model(name)
    buffer = shard(model, dist.group.WORLD, device, cap=max(map(len, prompts)))
    tokens, logits, seconds = decode(model.to(device), prompt, steps)
    buffer.check()
    buffer.destroy()
    del model

    whole = load_model(name).to(device)
    choices, expected, _ = decode(whole, prompt, steps, forced=tokens)
    whole.set_experts_implementation("eager")
    in_one_pass = whole(torch.tensor([prompt + tokens[:-1]], device=device)).logits[0, -steps:].float().cpu()
    error, rounding = (float((each - expected).norm() / expected.norm()) for each in (logits, in_one_pass))
    same_choices = sum(ours == theirs for ours, theirs in zip(tokens, choices, strict=True))
    return Outcome(buffer.backend, tokens, seconds, error, rounding, same_choices)
