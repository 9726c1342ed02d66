"""A round trip in DeepEP V2's layouts, as cluster.py has them for the others."""

from dataclasses import replace
from types import SimpleNamespace

import torch

from ll_ep import Permutation
from ll_ep.common.addresses import address_of
from ll_ep.common.formats import Format, RowOrder
from ll_ep.common.shape import Compaction
from ll_ep.elastic.layout import scale_column
from ll_ep.low_latency.compact import new_compact
from ll_ep.low_latency.compact_fields import places_on_ranks
from ll_ep.low_latency.layout import ScalesLayout, WireLayout
from ll_ep.low_latency.plan import Plan

from ...elastic.reference import Reference
from ...harness.normal_trips import Case, assert_same

LAYOUTS = ("compact", "expanded", "expanded, with a row back from each expert")
ALIGNMENT = 4


class CompactTrip:
    def __init__(self, cluster, layout, dtype):
        self.cluster, self.live, ranks, cap = cluster, cluster.live, len(cluster.ranks), cluster.cap
        self.is_expanded, self.returns_per_expert = layout != LAYOUTS[0], layout == LAYOUTS[2]
        tokens = (cap, cap - 1, 0, cap // 2)[len(cluster.trips) % 2 :]
        case = Case(tokens, cluster.hidden, cluster.experts, cluster.topk, dtype, seed=len(cluster.trips))
        self.references = {rank: Reference(case, rank, ranks, cap) for rank in self.live}
        self.shapes, self.received, self.handles, self.calls, self.kept = {}, {}, {}, {}, []
        cluster.trips.append(self)
        for rank, reference in self.references.items():
            self._dispatch(rank, reference)

    def _dispatch(self, rank, reference):
        cluster, sent = self.cluster, reference.sent
        rows = len(cluster.ranks) * cluster.cap
        if self.is_expanded:
            rows = Permutation.worst_rows(rows, cluster.topk, len(reference.experts), ALIGNMENT)
        column = self.is_expanded * scale_column(rows, 4)
        options = {
            "compaction": Compaction(rows, ALIGNMENT, self.is_expanded, self.returns_per_expert, True, column)
        }
        if sent.scales is not None:
            options.update(scale_words=sent.scales.shape[1], given_types=(sent.values.dtype, torch.float32))
        wire_format = Format.BF16 if sent.scales is None else Format.GIVEN
        self.shapes[rank] = shape = cluster.shape(wire_format, RowOrder.TOKEN_MAJOR, **options)
        plan = self._kernels(rank, shape)
        self.received[rank] = new_compact(
            Plan(shape, rank, "cpu", 2**40, False, None), sent.ids, self._garbage
        )
        handle = cluster.zeros("a handle", [plan.handles.nbytes], torch.uint8)
        self.handles[rank] = (
            rank,
            handle.data_ptr(),
            len(sent.ids),
            plan.has_flags(len(sent.ids), cluster.hooks),
        )
        assert self.handles[rank][-1] == (rank in cluster.flagged)
        received = list(map(address_of, self.received[rank]))
        self.calls[rank] = plan.dispatch_compact(
            *self.handles[rank], True, *map(address_of, sent), received, cluster.hooks, 0, 0, 0, 0
        )

    def _kernels(self, rank, shape):
        layouts = WireLayout.of(shape), ScalesLayout.of(shape)
        return self.cluster.kernels.Plan(self.cluster.endpoints[rank], shape, *layouts)

    def _garbage(self, size, strides, dtype):
        extent = 1 + sum((max(length, 1) - 1) * stride for length, stride in zip(size, strides, strict=True))
        memory = self.cluster.zeros("a result", [extent * dtype.itemsize], torch.uint8).fill_(0x55)
        return memory.view(dtype).as_strided(size, strides)

    def receive(self, check=None):
        for rank in self.live:
            self.calls[rank].receive(rank)
        self.cluster.checks.append(check or self.check_dispatch)
        return self

    def check_dispatch(self):
        for rank, got in self.received.items():
            reference = self.references[rank]
            handle = SimpleNamespace(
                num_recv_tokens_per_expert_list=[],
                psum_num_recv_tokens_per_scaleup_rank=got.rank_ends,
                psum_num_recv_tokens_per_expert=got.expert_ends,
                num_unaligned_recv_tokens_per_expert=got.counts,
                recv_src_metadata=got.metadata,
                dst_buffer_slot_idx=places_on_ranks(
                    got.kept_ids, self.cluster.experts, reference.ranks, rank * reference.cap
                ),
            )
            results = got[:2], got.ids, got.weights, handle
            reference.check_dispatch(results, ALIGNMENT, self.is_expanded, False, has_zero_padding=True)
            rows = reference.slots(ALIGNMENT)
            if not self.is_expanded:
                rows = [[row if each >= 0 else -1 for each in slots] for row, slots in enumerate(rows)]
            assert (
                got.choice_rows[: len(rows)].tolist() == rows and (got.choice_rows[len(rows) :] == -1).all()
            )
            assert torch.equal(got.kept_ids, reference.sent.ids)

    def combine(self, bias_count=0):
        self.sums, self.biases, cluster = {}, {}, self.cluster
        for rank, reference in self.references.items():
            shape = replace(self.shapes[rank], format=Format.BF16, given_scale_words=0, given_types=None)
            rows = shape.received_rows if self.returns_per_expert else shape.expert_rows
            self.kept.append(y := reference.run_experts(rows, ALIGNMENT, self.returns_per_expert))
            self.biases[rank] = [reference.outputs[rank][:, each].roll(1, 1) for each in range(bias_count)]
            size = len(reference.sent.ids), cluster.hidden
            self.sums[rank] = self._garbage(size, (cluster.hidden, 1), torch.bfloat16)
            epoch = cluster.zeros("a combine's epoch", [1], torch.int64).data_ptr()
            sent = y.data_ptr(), shape.expert_rows * shape.hidden, shape.hidden, 0, False, 0
            options = cluster.hooks, cluster.hooks or bias_count > 0, False, 0, 0, 1 << 10, 0, 0, 1, 0
            self.calls[rank] = call = self._kernels(rank, shape).combine(
                *self.handles[rank], epoch, *sent, self.sums[rank].data_ptr(), *options
            )
            if bias_count:
                call.add_biases(*map(address_of, [*self.biases[rank], None][:2]))
        return self

    def finish(self):
        self.receive(self.check_sums)

    def check_sums(self):
        for rank, reference in self.references.items():
            assert_same(self.sums[rank], reference.sums(self.biases[rank], not self.returns_per_expert))
