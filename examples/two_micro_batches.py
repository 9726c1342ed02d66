"""Decodes two micro-batches in one CUDA graph, each one's traffic hidden behind the other's attention.

    python examples/two_micro_batches.py
    torchrun --nproc-per-node 8 examples/two_micro_batches.py

It decodes with and without overlap, and fails unless the outputs are equal.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from ll_ep import Buffer

LAYERS, STEPS, TOKENS, CONTEXT = 4, 4, 8, 128
HIDDEN, TOPK, LOCAL_EXPERTS = 256, 4, 4

Attention = Callable[[torch.Tensor], torch.Tensor]


class Decoder:
    """Random weights. Attention comes in two halves: one hides a dispatch, and the other a combine."""

    def __init__(self, buffer: Buffer, attention: Attention | None = None) -> None:
        self.buffer, self.experts = buffer, LOCAL_EXPERTS * buffer.group_size
        self.half_attention = attention or self._attend
        torch.manual_seed(0)
        self.router = self._random(HIDDEN, self.experts) * HIDDEN**-0.5
        torch.manual_seed(1 + buffer.rank)
        self.weights = self._random(LOCAL_EXPERTS, HIDDEN, HIDDEN) * HIDDEN**-0.5
        self.cache = self._random(1, 1, CONTEXT, HIDDEN)
        self.first_tokens = self._random(2, TOKENS, HIDDEN)

    def _random(self, *size: int) -> torch.Tensor:
        return torch.randn(size, device=self.buffer.device).bfloat16()

    def _attend(self, x: torch.Tensor) -> torch.Tensor:
        return rms_norm(
            x + scaled_dot_product_attention(x[None, None], self.cache, self.cache)[0, 0], [HIDDEN]
        )

    def _stages(self, state: torch.Tensor, overlap: bool) -> Iterator[None]:
        """One micro-batch's step, which yields to the other after every stage."""
        x = state
        for _ in range(LAYERS):
            x = self.half_attention(x)
            yield
            x = self.half_attention(x)
            weights, ids = (x @ self.router).float().softmax(1).topk(TOPK)
            rows, _, handle, _, hook = self.buffer.low_latency_dispatch(
                x, ids, TOKENS, self.experts, use_fp8=False, return_recv_hook=overlap
            )
            yield
            if hook:
                hook()
            assert isinstance(rows, torch.Tensor)
            out, _, hook = self.buffer.low_latency_combine(
                rows.bmm(self.weights), ids, weights, handle, return_recv_hook=overlap
            )
            yield
            if hook:
                hook()
            x = x + out
        x = self.half_attention(x)
        yield
        state.copy_(self.half_attention(x))

    def step(self, states: torch.Tensor, overlap: bool) -> None:
        """With the first micro-batch one stage ahead, attention falls between every send and its hook."""
        first, second = (self._stages(state, overlap) for state in states)
        next(first)
        for _ in first:
            next(second)
        for _ in second:
            pass

    def decode(self, overlap: bool) -> torch.Tensor:
        states = self.first_tokens.clone()
        self.step(states, overlap)  # The first step is eager, since libraries set themselves up in it.
        graph = torch.cuda.CUDAGraph() if states.is_cuda else None
        if graph:
            with torch.cuda.graph(graph):
                self.step(states, overlap)
        for _ in range(STEPS - 1):
            if graph:
                graph.replay()
            else:
                self.step(states, overlap)
        self.buffer.check()
        return states


def make_buffer(group: dist.ProcessGroup, max_sms: int | None = None) -> Buffer:
    ranks = group.size()
    nbytes = Buffer.get_low_latency_rdma_size_hint(
        TOKENS, HIDDEN, ranks, LOCAL_EXPERTS * ranks, num_topk=TOPK
    )
    return Buffer(group, num_rdma_bytes=nbytes, low_latency_mode=True, max_sms=max_sms)


def main() -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    assert dist.group.WORLD is not None
    decoder = Decoder(make_buffer(dist.group.WORLD))
    if not torch.equal(decoder.decode(overlap=True), decoder.decode(overlap=False)):
        raise SystemExit(f"rank {dist.get_rank()}: overlap changed the output")
    print(f"rank {dist.get_rank()}: {STEPS} steps on {decoder.buffer.device}, equal with and without overlap")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
