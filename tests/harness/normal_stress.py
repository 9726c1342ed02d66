"""Normal mode with ranks as concurrent streams of one GPU, and thousands of turns of every ring.

    python -m tests.harness.normal_stress --rounds 100

Each rank's calls are a graph, so that no rank's host holds up another's kernels.
"""

import argparse
import os
import threading

import torch

import ll_ep
from ll_ep import Config

from .local_ranks import ThreadComm, on_threads
from .nodes import hostile_nodes
from .normal_trips import TINY, Case, FusedTrip, Trip

FP8 = torch.float8_e4m3fn
# Ranks, and their cases.
PLANS = {
    2: [Case((4096, 3001), 7168, 256, 8, config=Config(24, 16, 64)), Case((70_000, 65_537), 8, config=TINY)],
    3: [Case((2000, 0, 1500), 2888, dtype=FP8, config=TINY), Case((999,), 32768, config=Config(5, 3, 40))],
    8: [Case((4096, 700), 7168, 256, 8, FP8, Config(8, 16, 64)), Case((3000,), 520, 64, 32, config=TINY)],
}


def make_buffers(ranks, sizes):
    values, barrier = [None] * ranks, threading.Barrier(ranks, timeout=60)
    comms = [ThreadComm(rank, values, barrier) for rank in range(ranks)]
    return on_threads(
        [lambda comm=comm: ll_ep.Buffer(None, *sizes, comm=comm, timeout_s=3) for comm in comms]
    )


def stress(ranks, cases, rounds, node_size):
    sizes = [max(each) for each in zip(*(case.hints(ranks, node_size) for case in cases), strict=True)]
    nodes = hostile_nodes(ranks, node_size, sum(sizes), seed=0)
    with nodes.joining():
        buffers = make_buffers(ranks, sizes)
    streams = [torch.cuda.Stream() for _ in buffers]
    scripts = []
    for case in cases:
        trips, worst, graphs, fused = (
            [Trip(buffer, case, node_size) for buffer in buffers],
            case.worst(ranks),
            [],
            [],
        )
        for trip, stream in zip(trips, streams, strict=True):
            graphs.append(torch.cuda.CUDAGraph())
            with torch.cuda.graph(graphs[-1], stream=stream):
                if case.config is TINY:
                    fused.append(FusedTrip(trip, 8, worst))
                trip.dispatch(num_worst_tokens=worst)
                trip.combine()
        scripts.append((trips, worst, graphs, fused))
    torch.cuda._sleep(1)  # Loads it while no kernel waits.
    for _ in range(rounds):
        torch.cuda.synchronize()
        with nodes.running(streams):
            for _, _, graphs, _ in scripts:
                for graph, stream in zip(graphs, streams, strict=True):
                    with torch.cuda.stream(stream):
                        torch.cuda._sleep(int(torch.randint(100_000, ())))
                        graph.replay()
        for buffer in buffers:
            buffer.check()
        for trips, worst, _, fused in scripts:
            for trip in trips:
                trip.check_dispatch(worst=worst)
                trip.check_combine()
                for output in (trip.received.values.view(torch.uint8), trip.sums):
                    output.zero_()
            for each in fused:
                each.check()
    for buffer in buffers:
        buffer.destroy()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--node-size", type=int, help="the ranks of a node, with a hostile NIC between nodes")
    rounds, node_size = vars(parser.parse_args()).values()
    # Streams that share a hardware queue would wait for each other.
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
    for ranks, cases in PLANS.items():
        if node_size and (ranks <= node_size or ranks % node_size):
            continue
        stress(ranks, cases, rounds, node_size)
        print(f"{ranks} ranks: {rounds} rounds are right", flush=True)


if __name__ == "__main__":
    main()
