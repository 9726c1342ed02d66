"""Ranks as concurrent streams of one GPU, with random sizes, routing and delays, and two calls in flight.

    python -m tests.harness.stress --trips 100000

The GPU draws each trip's rows and ids from a bank and compares every value itself, so the host never
waits and the ranks really race. Most trips come from graphs, replayed in random order; some are eager.
"""

import argparse
import itertools
import os
import random
import time
from dataclasses import dataclass

import torch

import ll_ep
from ll_ep.low_latency.layout import BufferLayout

from . import reference
from .bundles import bundles_from
from .flags import flags_up_to
from .local_ranks import make_local_buffers
from .nodes import hostile_nodes
from .trips import FORMATS, as_bits, run_expert

BANK_ROWS, DRAWS, CAP = 4099, 100_003, 12
# hidden, experts, top-k and format
SHAPES = [(7168, 8, 2, "fp8"), (2880, 19, 4, "bf16"), (1032, 16, 8, "round_scale"), (136, 37, 3, "fp8")]
MAX_DELAY_CYCLES = 60_000


class Bank:
    """Tokens of one shape, with what the reference makes of each."""

    def __init__(self, ranks, summing_size, hidden, experts, topk, name):
        self.experts, self.options = experts, FORMATS[name]
        x = torch.randn(BANK_ROWS, hidden, device="cuda").bfloat16()
        ids = torch.randint(-1, experts, (BANK_ROWS, topk), device="cuda")
        weights = torch.rand(BANK_ROWS, topk, device="cuda")
        values, scales = (x, None) if name == "bf16" else reference.quantise(x.cpu(), name != "fp8")
        values = values.cuda()
        self.x, self.ids, self.weights = x, ids, weights
        self.received = [as_bits(part.cuda()) for part in (values, scales) if part is not None]
        self.chooses = (ids[None] == torch.arange(experts, device="cuda")[:, None, None]).any(2)
        homes = [rank for rank in range(ranks) for _ in reference.experts_of(rank, ranks, experts)]
        self.homes = torch.tensor([*homes, -1], device="cuda")[ids]
        self.ranks, self.outputs = ranks, run_expert(values[:, None], ids[..., None])
        self.sums, self.sums_by_rank, self.token_sums = self.sums_without(-1)
        # For each rank: the last two, if other nodes sum their rows first.
        self.node_sums = [(self.sums_by_rank, self.token_sums)] * ranks
        for first in range(0, ranks, summing_size) if summing_size else ():
            sums = self.sums_without(-1, reference.nodes_seen_from(first, summing_size))[1:]
            self.node_sums[first : first + summing_size] = [sums] * summing_size

    def sums_without(self, lost, node_of=lambda rank: rank):
        ids = self.ids.where(self.homes != lost, -1)
        on_host = (each.cpu() for each in (self.outputs, ids, self.weights))
        live = set(range(self.ranks)) - {lost}
        returned = {rank: self.x * (self.homes == rank).any(1, keepdim=True) for rank in live}
        return (
            reference.combine(self.outputs, ids, self.weights, self.experts),
            reference.combine_by_rank(*on_host, self.experts, self.ranks, node_of=node_of).cuda(),
            reference.add_up(returned, node_of).bfloat16(),
        )

    def lose(self, rank):
        """In place, since graphs read these."""
        kept = self.sums, self.sums_by_rank, self.token_sums
        for sums, without in zip(kept, self.sums_without(rank), strict=True):
            sums.copy_(without)


@dataclass
class Script:
    """What all ranks know of one trip in advance."""

    bank: Bank
    tokens: list
    present: torch.Tensor
    is_token_major: bool
    is_weighted: bool
    has_hooks: bool
    slot: int | None = None


def receive(hook):
    yield
    if hook:
        hook()
    yield


class StreamRank:
    def __init__(self, buffer, draws):
        self.buffer, self.draws = buffer, draws
        self.stream = torch.cuda.Stream()
        self.trips = torch.zeros(1, dtype=torch.int64, device="cuda")
        self.wrong = torch.zeros((), dtype=torch.bool, device="cuda")
        self.summed = torch.zeros((), dtype=torch.int64, device="cuda")
        self.rows = torch.arange(buffer.group_size * CAP, device="cuda")

    def trip(self, script):
        """Yields wherever another trip may come in between."""
        drawn = self.draws.index_select(0, self.trips % DRAWS)[0]
        self.trips += 1
        mine = drawn[self.buffer.rank * CAP :][: script.tokens[self.buffer.rank]]
        yield from (self.token_major if script.is_token_major else self.expert_major)(script, drawn, mine)

    def token_major(self, script, drawn, mine):
        buffer, bank = self.buffer, script.bank
        rows, ids, weights, handle, hook = buffer.dispatch_tokens(
            bank.x[mine],
            bank.ids[mine],
            bank.weights[mine],
            CAP,
            bank.experts,
            return_recv_hook=script.has_hooks,
            slot=script.slot,
        )
        yield from receive(hook)
        rows = rows.clone()
        out, hook = buffer.combine_tokens(rows, handle, return_recv_hook=script.has_hooks)
        yield from receive(hook)
        is_local = (bank.homes[drawn] == buffer.rank) & script.present[:, None]
        self.wrong |= (ids != torch.where(is_local, bank.ids[drawn], -1)).any()
        self.wrong |= (weights != bank.weights[drawn] * is_local).any()
        self.wrong |= ((rows != bank.x[drawn]).any(1) & is_local.any(1)).any()
        self.check_sums(script, out, bank.token_sums[mine], bank.node_sums[buffer.rank][1][mine])

    def expert_major(self, script, drawn, mine):
        buffer, bank = self.buffer, script.bank
        ids, early = bank.ids[mine], bank.weights[mine] if script.is_weighted else None
        received, counts, handle, _, hook = buffer.low_latency_dispatch(
            bank.x[mine],
            ids,
            CAP,
            bank.experts,
            **bank.options,
            topk_weights=early,
            return_recv_hook=script.has_hooks,
        )
        yield from receive(hook)
        received = received if isinstance(received, tuple) else (received,)
        experts = reference.experts_of(buffer.rank, buffer.group_size, bank.experts)
        local = slice(experts[0], experts[-1] + 1)
        y = run_expert(received[0], self.rows[local, None, None])
        out, _, hook = buffer.low_latency_combine(
            y, ids, bank.weights[mine], handle, return_recv_hook=script.has_hooks
        )
        yield from receive(hook)
        chosen = bank.chooses[local, drawn] & script.present
        expected_rows = drawn[chosen.argsort(dim=1, descending=True, stable=True)]
        filled = self.rows < counts[:, None]
        self.wrong |= (counts != chosen.sum(1)).any()
        for ours, expected in zip(received, bank.received, strict=True):
            self.wrong |= ((as_bits(ours) != expected[expected_rows]).any(2) & filled).any()
        if script.is_weighted:
            self.check_sums(script, out, bank.sums_by_rank[mine], bank.node_sums[buffer.rank][0][mine])
        else:
            self.wrong |= (out != bank.sums[mine]).any()

    def check_sums(self, script, out, direct, summed):
        """The size of its dispatch decides which of the two a combine with no hook gives."""
        differs = (out != direct).any()
        self.summed += differs
        self.wrong |= differs if script.has_hooks else differs & (out != summed).any()

    def play(self, scripts, order, choose):
        trips = [self.trip(script) for script in scripts]
        for index in order:
            if choose.random() < 0.15:
                torch.cuda._sleep(choose.randrange(MAX_DELAY_CYCLES))
            next(trips[index], None)
            yield


def write_scripts(banks, ranks, count, choose, in_slots=False, hooks=1):
    """`count` trips, and an order for their five steps that keeps two of them under way.

    `hooks` is the share of them that has hooks.
    """
    scripts = []
    for _ in range(count):
        tokens = [
            choose.choice([0, CAP, choose.randint(1, CAP), choose.randint(1, CAP)]) for _ in range(ranks)
        ]
        present = (torch.arange(CAP) < torch.tensor(tokens)[:, None]).flatten()
        present = present.pin_memory().cuda(non_blocking=True)
        scripts.append(
            Script(
                choose.choice(banks),
                tokens,
                present,
                choose.random() < 0.3,
                choose.random() < 0.5,
                choose.random() < hooks,
            )
        )
    order, steps_left = [], dict.fromkeys(range(count), 5)
    while steps_left:
        order.append(index := choose.choice(under_way := list(steps_left)[:2]))
        if in_slots and steps_left[index] == 5:
            taken = {scripts[other].slot for other in under_way}
            scripts[index].is_token_major, scripts[index].slot = True, choose.choice(sorted({0, 1} - taken))
        steps_left[index] -= 1
        if not steps_left[index]:
            del steps_left[index]
    return scripts, order


def with_hooks_swapped(order):
    """Where the hooks of two trips follow each other, as another rank may run them."""
    is_hook = [order[:at].count(index) in (1, 3) for at, index in enumerate(order)]
    swapped, at = list(order), 0
    while at + 1 < len(order):
        if swaps := is_hook[at] and is_hook[at + 1]:
            swapped[at : at + 2] = order[at + 1], order[at]
        at += 1 + swaps
    return swapped


def play_eagerly(ranks, scripts, order, choose):
    """Step by step across the ranks, so that every send is queued before any hook that needs it."""
    for rank in ranks:
        rank.stream.wait_stream(torch.cuda.current_stream())
    players = [rank.play(scripts, order, choose) for rank in ranks]
    for _ in order:
        for rank, player in zip(ranks, players, strict=True):
            with torch.cuda.stream(rank.stream):
                next(player)


def capture(rank, scripts, order, choose):
    if rank.buffer.rank % 2 and all(script.has_hooks and script.slot is None for script in scripts):
        order = with_hooks_swapped(order)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(rank.stream):
        graph.capture_begin()
        list(rank.play(scripts, order, choose))
        graph.capture_end()
    return graph


def stress(trips, rank_count=8, graph_count=12, seed=0, shrink=False, node_size=None, loses_a_rank=False):
    """Returns how many trips each rank made, whether any saw a wrong value, and how many were summed."""
    choose = random.Random(seed)
    torch.manual_seed(seed)
    shrink |= loses_a_rank
    banks = [Bank(rank_count, None if shrink else node_size, *shape) for shape in SHAPES]
    nbytes = max(ll_ep.Buffer.get_low_latency_rdma_size_hint(CAP, h, rank_count, e) for h, e, _, _ in SHAPES)
    # Every rank's waiting kernel, and the one that starts behind it, must fit on the GPU at once.
    sms = torch.cuda.get_device_properties(0).multi_processor_count - rank_count * bool(node_size)
    heap_bytes = BufferLayout.within(nbytes, rank_count).for_kernels(shrink, networked=True).nbytes
    max_sms, nodes = sms // (2 * rank_count), hostile_nodes(rank_count, node_size, heap_bytes, seed)
    draws = torch.randint(BANK_ROWS, (DRAWS, rank_count * CAP), device="cuda")
    # So that the number of its tokens decides whether a rank's call has flags, or goes in bundles.
    with flags_up_to(250_000), bundles_from(1000), nodes.joining():
        buffers = make_local_buffers(
            rank_count, nbytes, max_sms=max_sms, enable_shrink=shrink, allow_multiple_reduction=True
        )
    ranks = [StreamRank(buffer, draws) for buffer in buffers]
    # The scripts' tensors must outlive the streams' work. Those that name slots come last, since a buffer
    # that has seen one keeps fewer other calls pending.
    kept = [
        write_scripts(banks, rank_count, 1 + index % 7, choose, index >= 8, 1 if index % 3 == 1 else 0.5)
        for index in range(graph_count)
    ]
    torch.cuda.synchronize()
    graphs = [(len(each[0]), [capture(rank, *each, choose) for rank in ranks]) for each in kept]

    def make_trips(count, ranks, is_whole):
        with nodes.running([rank.stream for rank in ranks]):
            while count > 0:
                if is_whole and choose.random() < 0.01:
                    kept.append(write_scripts(banks, rank_count, made := choose.randint(1, 3), choose))
                    play_eagerly(ranks, *kept[-1], choose)
                else:
                    made, by_rank = choose.choice(graphs)
                    for rank in choose.sample(ranks, len(ranks)):
                        with torch.cuda.stream(rank.stream):
                            by_rank[rank.buffer.rank].replay()
                count -= made
        torch.cuda.synchronize()

    make_trips(trips // (1 + loses_a_rank), ranks, is_whole=True)
    if loses_a_rank:
        lost = ranks.pop(choose.randrange(rank_count)).buffer.rank
        for bank in banks:
            bank.lose(lost)
        for script in itertools.chain.from_iterable(scripts for scripts, _ in kept):
            script.present[lost * CAP :][:CAP] = False
        torch.cuda.synchronize()
        make_trips(trips - trips // 2, ranks, is_whole=False)
    for rank in ranks:
        rank.buffer.check()
    return (
        [int(rank.trips) for rank in ranks],
        any(rank.wrong for rank in ranks),
        sum(int(rank.summed) for rank in ranks),
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--trips", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shrink", action="store_true", help="with enable_shrink, and so with wait kernels")
    parser.add_argument("--lose-a-rank", action="store_true", help="the same, and one rank stops half-way")
    parser.add_argument("--node-size", type=int, help="the ranks of a node, with a hostile NIC between nodes")
    options = parser.parse_args()
    # Ranks would deadlock if two shared a hardware queue.
    os.environ.update(CUDA_DEVICE_MAX_CONNECTIONS="32")
    start = time.monotonic()
    made, wrong, summed = stress(
        options.trips,
        seed=options.seed,
        shrink=options.shrink,
        node_size=options.node_size,
        loses_a_rank=options.lose_a_rank,
    )
    verdict = "WRONG VALUES" if wrong else "every value right"
    print(
        f"{len(made)} ranks made {min(made)} round trips each in {time.monotonic() - start:.0f} s: {verdict}"
    )
    if summed:
        print(f"{summed} combines showed the rounding of a sum within a node")
    raise SystemExit(wrong or min(made) < options.trips)


if __name__ == "__main__":
    main()
