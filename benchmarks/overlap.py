"""How much one rank's delay lengthens the other's decode step, with and without receive hooks.

    python -m benchmarks.overlap

The two ranks are streams of one GPU, and run the step of examples/two_micro_batches.py. A kernel that
only waits stands for attention, so that they do not compete for SMs.
"""

from __future__ import annotations

import statistics

import torch

from examples.two_micro_batches import Decoder, make_buffer

from .ranks import on_local_ranks

DELAY_US, HALF_ATTENTION_US, HEAD_START_US = 50, 80, 2000
SAMPLES = 31
SMS_PER_RANK = 16


def timed_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def measure_cycles_per_us() -> float:
    cycles = 20_000_000
    torch.cuda._sleep(cycles)  # Until the clock has risen.
    start = timed_event()
    torch.cuda._sleep(cycles)
    end = timed_event()
    end.synchronize()
    return cycles / (1e3 * float(start.elapsed_time(end)))


class Pair:
    def __init__(self) -> None:
        self.cycles_per_us = measure_cycles_per_us()
        buffers = on_local_ranks(2, lambda group: make_buffer(group, SMS_PER_RANK))
        self.decoders = [Decoder(buffer, self.attention) for buffer in buffers]
        self.streams = [torch.cuda.Stream() for _ in self.decoders]

    def pause(self, us: float) -> None:
        torch.cuda._sleep(int(us * self.cycles_per_us))

    def attention(self, x: torch.Tensor) -> torch.Tensor:
        self.pause(HALF_ATTENTION_US)
        return torch.nn.functional.rms_norm(x, x.shape[1:])

    def capture(self, overlap: bool) -> list[torch.cuda.CUDAGraph]:
        graphs = [torch.cuda.CUDAGraph() for _ in self.decoders]
        for graph, decoder, stream in zip(graphs, self.decoders, self.streams, strict=True):
            with torch.cuda.stream(stream):
                decoder.weights @ decoder.weights  # cuBLAS cannot set itself up inside a capture.
            with torch.cuda.graph(graph, stream=stream):
                decoder.step(decoder.first_tokens, overlap)
        return graphs

    def step_us(self, graphs: list[torch.cuda.CUDAGraph], delay_us: float) -> float:
        """Rank 0's step, when rank 1 starts its own `delay_us` later."""
        self.pause(HEAD_START_US)  # For the host to queue both.
        start, ends = timed_event(), []
        for graph, stream, delay in zip(graphs, self.streams, (0, delay_us), strict=True):
            with torch.cuda.stream(stream):
                stream.wait_event(start)
                self.pause(delay)
                graph.replay()
                ends.append(timed_event())
        for decoder in self.decoders:
            decoder.buffer.check()
        return 1e3 * float(start.elapsed_time(ends[0]))


def main() -> None:
    pair = Pair()
    for overlap in (True, False):
        graphs = pair.capture(overlap)
        # In pairs, so that a drifting clock falls on both.
        pairs = [(pair.step_us(graphs, 0), pair.step_us(graphs, DELAY_US)) for _ in range(SAMPLES)]
        step = statistics.median(on_time for on_time, _ in pairs)
        growth = statistics.median(late - on_time for on_time, late in pairs)
        label = "with hooks" if overlap else "without"
        print(f"{label:>10}: {step:.0f} us a step, {growth:+.1f} if the peer is {DELAY_US} us late")


if __name__ == "__main__":
    main()
