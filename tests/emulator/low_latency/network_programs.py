"""Programs for ranks on several nodes. For a long run of random ones:

python -m tests.emulator.low_latency.network_programs --trips 1000
"""

import argparse
import itertools
import random
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from .build import build
from .cluster import Cluster, ExpertTrip, TokenTrip

KINDS = (
    ExpertTrip,
    TokenTrip,
    partial(ExpertTrip, is_weighted=True),
)


SUMMING = {"bundling": range(64), "may_sum": True, "hooks": False}


def nodes(kernels, count, size, **options):
    return Cluster(kernels, count * size, node_size=size, **{"experts": 2 * count * size} | options)


def hooks_in_opposite_orders(cluster):
    """Neighbours each wait first for the call that the other has yet to forward."""
    even, odd = cluster.ranks[::2], cluster.ranks[1::2]
    first, second = ExpertTrip(cluster), TokenTrip(cluster)
    for trip, ranks in ((first, even), (second, even), (second, odd), (first, odd)):
        trip.receive(ranks=ranks)
    # Now one waits in a combine's hook, for a neighbour that needs it to forward first.
    first.combine(ranks=even)
    third = ExpertTrip(cluster).receive(ranks=odd)
    first.combine(ranks=odd).finish()
    third.receive(ranks=even)


def more_rows_than_the_stages_hold(cluster):
    cluster.connect(replace(cluster.stages, parts=2, dispatch_stage_bytes=128, combine_stage_bytes=128))
    ExpertTrip(cluster).receive().combine().finish()


def sums_again_and_again(cluster):
    for kind in (*KINDS[1:], TokenTrip):
        kind(cluster).receive().combine().finish()


def any_calls(kernels, count, size, seed, pairs=2):
    """Pairs of round trips in flight. Each rank has its own order of hooks. Returns how many have run."""
    draw = random.Random(seed)
    cluster = nodes(
        kernels,
        count,
        size,
        seed=seed,
        finds_races=False,
        sms=draw.choice((2, 2, 3, 6)),
        cap=draw.randint(1, 6),
        hidden=draw.choice((8, 72, 128)),
        topk=draw.randint(1, 5),
        bundling=[rank for rank in range(count * size) if draw.random() < 0.7],
        most_delay=draw.choice((0, 2000, 10_000)),
        may_sum=draw.random() < 0.7,
        hooks=False,
    )
    for _ in range(pairs):
        trips = [draw.choice(KINDS)(cluster) for _ in range(2)]
        for check in ("check_dispatch", "check_sums"):
            for rank in cluster.ranks:
                for trip in draw.sample(trips, 2):
                    trip.calls[rank].receive(rank)
            cluster.checks += [getattr(trip, check) for trip in trips]
            if check == "check_dispatch":
                with_hooks = [draw.sample(cluster.ranks, draw.choice((0, 0, 1, count * size))) for _ in trips]
                trips = [trip.combine(with_hooks=with_hooks.pop()) for trip in draw.sample(trips, 2)]
    assert cluster.run() is None
    return 2 * pairs


def main():
    parser = argparse.ArgumentParser(description="Run checked round trips over the simulated NIC.")
    parser.add_argument("--trips", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="the first")
    options, done = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as folder:
        kernels = build(Path(folder))
    for seed in itertools.count(options.seed):
        done += any_calls(kernels, *[(2, 4), (4, 2)][seed % 2], seed, pairs=4)
        print(f"\r{done} round trips were right, up to seed {seed}", end="", flush=True)
        if done >= options.trips:
            return print()


if __name__ == "__main__":
    main()
