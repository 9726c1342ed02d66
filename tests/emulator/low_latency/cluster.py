"""Ranks on the emulator. A program queues all its kernels, and then they run and every result is checked."""

import ctypes
from dataclasses import replace
from types import SimpleNamespace

import torch

from ll_ep.common.errors import Cause, Fault
from ll_ep.common.formats import Format, RowOrder
from ll_ep.common.shape import Shape
from ll_ep.low_latency.layout import BufferLayout, ScalesLayout, Stages, WireLayout

from ...harness import reference
from ...harness.bundles import USUAL_SAVING, bundles_from
from ...harness.flags import USUAL_LIMIT, flags_up_to

CAP, EXPERTS, TOPK = 4, 6, 3
DISPATCH, COMBINE = 0, 1
LINE_BYTES = 128
LONG_TIMEOUT = 5_000_000  # In turns of a warp.


class Cluster:
    """The `flagged` ranks send their calls in cells. With no `hooks`, a call may be one kernel.

    With a `node_size`, other nodes lie behind the simulated NIC, and the `bundling` ranks send bundles.
    The `idle` ones have no tokens, and send direct. With `may_sum` and no hooks, a bundle returns summed.
    """

    def __init__(
        self,
        kernels,
        ranks,
        *,
        seed=0,
        edit=0,
        hidden=64,
        sms=2,
        shrink=False,
        timeout=LONG_TIMEOUT,
        flagged=(),
        hooks=True,
        finds_races=True,
        cap=CAP,
        experts=EXPERTS,
        topk=TOPK,
        node_size=None,
        bundling=(),
        idle=(),
        most_delay=2000,
        network_threads=64,
        is_tight=False,
        may_sum=False,
    ):
        kernels.reset(ranks, edit, finds_races)
        self.node_size, self.bundling, self.idle = node_size or ranks, bundling, idle
        self.may_sum = may_sum
        is_networked = self.node_size < ranks
        self.cap, self.experts, self.topk = cap, experts, topk
        self.hidden, self.flagged, self.hooks = hidden, flagged, hooks
        self.kernels, self.seed, self.ranks, self.checks = kernels, seed, range(ranks), []
        self.generator = torch.Generator().manual_seed(seed)
        self.silent, self.trips, self.causes = set(), [], set()
        plain = BufferLayout.holding(self.shape(Format.BF16), shrink)
        if bundling and not is_tight:  # In these tiny shapes, the fixed parts of a bundle outweigh its rows.
            plain = replace(plain, inbox_bytes=2 * plain.inbox_bytes + 4096)
        self.layout = layout = plain.for_kernels(shrink, is_networked)
        # Same-node peers' control words are meant to be read as they change, so races count from after them.
        stride = kernels.STRIDE_BYTES
        first_checked = stride + kernels.network_words_offset(ranks)
        bases = [
            self.allocate(f"the buffer of rank {rank}", stride + layout.nbytes, stride, first_checked)
            + stride
            for rank in self.ranks
        ]
        nodes = [rank - rank % self.node_size for rank in self.ranks]
        kernels.start_network(bases, most_delay, network_threads)
        self.bases, self.endpoints, self.reports = bases, [], []
        interrupt_count = kernels.allocate("the count of interrupts", 4, LINE_BYTES, 4)
        for rank, base in enumerate(bases):
            same_node = [
                each if node == nodes[rank] else None for each, node in zip(bases, nodes, strict=True)
            ]
            topology = kernels.topology_of(base, same_node, self.ranks)
            ctypes.memmove(base - len(topology), topology, len(topology))
            page = kernels.allocate("a report", kernels.REPORT_BYTES, LINE_BYTES, kernels.REPORT_BYTES)
            self.reports.append(report := kernels.Report(page, rank, interrupt_count))
            report.clear()
            region = SimpleNamespace(local=base, rank=rank, same_node=same_node, report=report)
            with flags_up_to(USUAL_LIMIT * (rank in flagged)):
                self.endpoints.append(kernels.Endpoint(region, timeout, layout, 0, sms))
        if is_networked:
            self.connect(Stages.of(layout, nodes, 0))

    def connect(self, stages):
        self.stages = stages
        for rank, endpoint in enumerate(self.endpoints):
            with bundles_from(len(self.idle) if rank in self.bundling else USUAL_SAVING):
                endpoint.connect(self.layout, stages, self.kernels.network_kernels(), self.may_sum)

    def allocate(self, name, nbytes, alignment=LINE_BYTES, first_checked=0):
        return self.kernels.allocate(name, nbytes, alignment, first_checked)

    @property
    def live(self):
        return [rank for rank in self.ranks if rank not in self.silent]

    def shape(self, wire_format, order=RowOrder.EXPERT_MAJOR, **options):
        sizes = self.cap, self.hidden, len(self.ranks), self.experts, self.topk
        return Shape.checked(*sizes, wire_format, order, **options)

    def plans(self, shape):
        layouts = WireLayout.of(shape), ScalesLayout.of(shape)
        return [self.kernels.Plan(endpoint, shape, *layouts) for endpoint in self.endpoints]

    def zeros(self, name, size, dtype):
        nbytes = torch.Size(size).numel() * dtype.itemsize
        return view_of(self.allocate(name, nbytes), nbytes, dtype).view(size)

    def new_faults(self, rank):
        return [Fault(*fields) for fields in self.reports[rank].new_faults()]

    def named_by_each(self):
        """Runs the kernels. Returns the peers that each live rank has found silent."""
        assert not self.kernels.run(self.seed)
        return {
            rank: {each.peer for each in self.new_faults(rank) if each.cause == Cause.SILENCE}
            for rank in self.live
        }

    def run(self):
        """Returns the first race, or else checks the results and returns nothing."""
        if race := self.kernels.run(self.seed):
            return race
        faults = [fault for rank in self.ranks for fault in self.new_faults(rank)]
        assert {fault.peer for fault in faults if fault.cause == Cause.SILENCE} == self.silent
        assert {fault.cause for fault in faults} - {Cause.SILENCE} == self.causes
        for check in self.checks:
            check()
        return None


class Trip:
    """One dispatch and its combine, with experts that change nothing. Each step queues it on every rank."""

    def __init__(self, cluster, wire_format, order, **options):
        self.cluster, self.shape, self.live = (
            cluster,
            cluster.shape(wire_format, order, **options),
            cluster.live,
        )
        ranks, generator = len(cluster.ranks), cluster.generator
        self.x = torch.randn(ranks, cluster.cap, cluster.hidden, generator=generator).bfloat16()
        self.ids = torch.randint(-1, cluster.experts, (ranks, cluster.cap, cluster.topk), generator=generator)
        self.ids[list(cluster.idle)] = -1
        self.weights = torch.rand(self.ids.shape, generator=generator)
        self.owners = torch.where(self.ids < 0, -1, self.ids // (cluster.experts // ranks))
        self.sums = cluster.zeros("combine's result", self.x.shape, torch.bfloat16)
        self.plans, self.calls, self.decliners = cluster.plans(self.shape), {}, set()
        self.handles = [cluster.zeros("a handle", [plan.handles.nbytes], torch.uint8) for plan in self.plans]
        cluster.trips.append(self)  # The kernels read its tensors later.

    def send(self, call, rank, *arguments):
        addresses = [each.data_ptr() if torch.is_tensor(each) else each for each in arguments]
        cluster, plan = self.cluster, self.plans[rank]
        tokens = 0 if rank in cluster.idle else cluster.cap
        has_flags = plan.has_flags(tokens, cluster.hooks)
        assert has_flags == (rank in cluster.flagged)
        assert plan.has_bundles(tokens) == (rank in cluster.bundling and tokens > 0)
        self.calls[rank] = call(rank, self.handles[rank].data_ptr(), tokens, has_flags, *addresses)

    def receive(self, check=None, ranks=None):
        for rank in self.live if ranks is None else ranks:
            self.calls[rank].receive(rank)
        self.cluster.checks.append(check or self.check_dispatch)
        return self

    def combine(self, ranks=None, with_hooks=(), wire_format=Format.BF16):
        plans = self.cluster.plans(replace(self.shape, format=wire_format))
        for rank in self.cluster.live if ranks is None else ranks:
            epoch = self.cluster.zeros("a combine's epoch", [1], torch.int64)
            rows = self.rows[rank], self.shape.expert_rows * self.shape.hidden, self.shape.hidden
            choices = (
                (0, False, 0) if self.shape.is_token_major else (self.ids[rank], True, self.weights[rank])
            )
            has_hook = self.cluster.hooks or rank in with_hooks
            self.decliners |= {rank} if has_hook else set()
            options = has_hook, has_hook, False, 0, 0, 1 << 10, 0, 0, 1, 0
            self.send(plans[rank].combine, rank, epoch, *rows, *choices, self.sums[rank], *options)
        return self

    def finish(self):
        self.receive(self.check_sums)

    def node_of(self, rank):
        """Which of the rows that return to a rank are summed within their node."""
        cluster, size = self.cluster, self.cluster.node_size
        node_of = reference.nodes_seen_from(rank, size)
        may_sum = cluster.may_sum and rank in cluster.bundling
        direct = {peer // size for peer in cluster.ranks if not may_sum or peer in self.decliners}
        return lambda peer: peer if peer // size in direct else node_of(peer)

    def check_sums(self):
        for rank in self.live:
            assert torch.equal(self.sums[rank], self.expected_sums(rank))


class ExpertTrip(Trip):
    def __init__(self, cluster, wire_format=Format.BF16, is_weighted=False):
        super().__init__(cluster, wire_format, RowOrder.EXPERT_MAJOR, is_weighted=is_weighted)
        ranks, zeros = len(cluster.ranks), cluster.zeros
        size = (ranks, cluster.experts // ranks, self.shape.expert_rows)
        dtype = torch.uint8 if wire_format is Format.FP8 else torch.bfloat16
        self.rows = zeros("dispatch's rows", (*size, cluster.hidden), dtype)
        self.scales = zeros(
            "dispatch's scales", (*size[:2], max(self.shape.scale_words, 1), size[2]), torch.float32
        )
        self.counts = zeros("counts", size[:2], torch.int32)
        for rank in self.live:
            sent = self.x[rank], cluster.hidden, self.ids[rank], True, self.weights[rank], 0
            received = self.rows[rank], self.scales[rank], self.counts[rank]
            self.send(self.plans[rank].dispatch, rank, *sent, *received, cluster.hooks, 0, 0, 0, 0)

    def check_dispatch(self, ranks=None):
        for rank in self.live if ranks is None else ranks:
            for local, expert in enumerate(
                reference.experts_of(rank, len(self.cluster.ranks), self.cluster.experts)
            ):
                expected = reference.dispatch(self.x[self.live], self.ids[self.live], expert)
                assert self.counts[rank, local] == len(expected)
                if self.shape.format is Format.FP8:
                    values, expected_scales = reference.quantise(expected, round_scale=False)
                    assert torch.equal(self.scales[rank, local, :, : len(expected)].T, expected_scales)
                    expected = values.view(torch.uint8)
                assert torch.equal(self.rows[rank, local, : len(expected)], expected)

    def expected_sums(self, rank):
        ids = self.ids[rank].where(torch.isin(self.owners[rank], torch.tensor(self.live)), -1)
        outputs = self.x[rank, :, None].expand(-1, self.cluster.topk, -1)
        if self.shape.is_weighted:
            return reference.combine_by_rank(
                outputs,
                ids,
                self.weights[rank],
                self.cluster.experts,
                len(self.cluster.ranks),
                node_of=self.node_of(rank),
            )
        return reference.combine(outputs, ids, self.weights[rank], self.cluster.experts)


class TokenTrip(Trip):
    def __init__(self, cluster, wire_format=Format.BF16, slot=None):
        super().__init__(cluster, wire_format, RowOrder.TOKEN_MAJOR, is_in_place=slot is not None)
        size, self.slot = (len(cluster.ranks), self.shape.expert_rows), slot
        self.rows = cluster.zeros("dispatch's rows", (*size, self.shape.value_bytes), torch.uint8)
        self.scales = cluster.zeros(
            "dispatch's scales", (*size, max(self.shape.scale_words, 1)), torch.float32
        )
        self.got_ids = cluster.zeros("dispatch's ids", (*size, cluster.topk), torch.int64)
        self.got_weights = cluster.zeros("dispatch's weights", (*size, cluster.topk), torch.float32)
        for rank in self.live:
            options = -1 if slot is None else slot, True, 2 * cluster.hidden, 0
            sent = self.x[rank], 0, self.ids[rank], self.weights[rank]
            received = *self.landing(rank), self.got_ids[rank], self.got_weights[rank]
            self.send(
                self.plans[rank].dispatch_tokens, rank, *options, *sent, *received, cluster.hooks, 0, 0, 0, 0
            )

    def landing(self, rank):
        if self.slot is None:
            return self.rows[rank], self.scales[rank]
        return [self.cluster.bases[rank] + offset for offset in self.plans[rank].rows_in_place(self.slot)]

    def read(self):
        """Stands for the experts' reading of rows in place."""
        for rank in self.live:
            targets = (self.rows[rank], self.scales[rank])[: 1 + bool(self.shape.scale_words)]
            for source, target in zip(self.landing(rank), targets, strict=False):
                self.cluster.kernels.copy(rank, target.data_ptr(), source, target.nbytes)
        return self

    def check_dispatch(self):
        for rank in self.live:
            is_ours = self.owners == rank
            is_ours[list(self.cluster.silent)] = False
            assert torch.equal(self.got_ids[rank], self.ids.where(is_ours, -1).flatten(0, 1))
            assert torch.equal(self.got_weights[rank], self.weights.where(is_ours, 0).flatten(0, 1))
            came, expected = is_ours.any(2).flatten(), self.x[is_ours.any(2)]
            if self.shape.format is Format.FP8:
                expected, scales = reference.quantise(expected, round_scale=False)
                assert torch.equal(self.scales[rank][came], scales)
            assert torch.equal(self.rows[rank][came], expected.view(torch.uint8))

    def expected_sums(self, rank):
        sums = torch.zeros(self.x[rank].shape)
        for total, row, owners in zip(sums, self.x[rank], self.owners[rank].tolist(), strict=True):
            total += reference.add_up({peer: row for peer in owners if peer in self.live}, self.node_of(rank))
        return sums.bfloat16()


def view_of(address, nbytes, dtype):
    return torch.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype=dtype)
