"""The size hint and the layout behind it."""

import itertools
import math
import random
from dataclasses import replace

import pytest

import ll_ep
from ll_ep.common.formats import Format, RowOrder
from ll_ep.common.shape import SIGNATURE, Shape
from ll_ep.low_latency.layout import BufferLayout, Stages, WireLayout
from ll_ep.normal import wire

from ..harness import reference

MIB = 2**20
hint = ll_ep.Buffer.get_low_latency_rdma_size_hint


def test_the_hint_for_deepseek_v3():
    """The figures of the README, less the 10 MiB of cells."""
    assert round(hint(128, 7168, 8, 256) / MIB) == 224
    assert round(hint(128, 7168, 8, 256, num_topk=8) / MIB) == 57


def test_a_layout_that_was_worked_out_by_hand():
    """3 ranks, 12 experts, top-2, and up to 5 tokens of 200 values. Each part starts on 128 bytes."""
    counts, entries, row = 128, 256, 512  # For 4 experts, 5 x 4 entries of 8 bytes, and 400 bytes.
    inbox = counts + entries + 5 * row
    control = 1024 + 3 * 2048
    assert hint(5, 200, 3, 12, num_topk=2) == control + 2 * 3 * inbox + 2 * 8 * inbox
    fp8 = WireLayout.of(Shape.checked(5, 200, 3, 12, 2, Format.FP8))
    assert (fp8.entries_offset, fp8.rows_offset) == (counts, counts + entries)
    assert (fp8.scales_offset, fp8.row_bytes, fp8.inbox_bytes) == (208, 256, counts + entries + 5 * 256)


def test_the_hint_grows_no_faster_than_the_cap():
    assert hint(1280, 7168, 8, 256) <= 10 * hint(128, 7168, 8, 256)


def test_the_hint_refuses_sizes_past_the_limits():
    with pytest.raises(ValueError, match="ranks is 257, but must be from 1 to 256"):
        hint(128, 7168, 257, 256)
    with pytest.raises(ValueError, match="top-k is 33"):
        hint(128, 7168, 8, 256, num_topk=33)


def shapes():
    choose = random.Random(0)
    limits = itertools.product((1, 65536), (8, 32768), (1, 256), (1, 4096), (1, 32))
    between = (
        (
            choose.randint(1, 2000),
            8 * choose.randint(1, 4096),
            *(choose.randint(1, most) for most in (256, 4096, 32)),
        )
        for _ in range(300)
    )
    kinds = list(itertools.product(Format, RowOrder))
    return [Shape.checked(*sizes, *kind) for sizes in itertools.chain(limits, between) for kind in kinds]


def sizes_by_the_docs(wire_format, hidden):
    """The bytes of a row's values, and of its scales."""
    groups = math.ceil(hidden / 128)
    return {
        Format.BF16: (2 * hidden, 0),
        Format.FP16: (2 * hidden, 0),
        Format.FP8: (hidden, 4 * groups),
        Format.FP8_ROUND_SCALE: (hidden, 4 * groups),
        Format.FP8_UE8M0: (hidden, groups),
        Format.MXFP8: (hidden, math.ceil(hidden / 32)),
        Format.NVFP4: (hidden // 2, math.ceil(hidden / 16)),
        Format.LOGFMT: (hidden * 10 // 8, 4 * groups),
        Format.GIVEN: (hidden, 0),
    }[wire_format]


def test_every_shape_fits_its_hint_and_nothing_smaller():
    for shape in shapes():
        nbytes = hint(shape.cap, shape.hidden, shape.ranks, shape.experts, num_topk=shape.topk)
        buffer, wire = BufferLayout.within(nbytes, shape.ranks), WireLayout.of(shape)
        most_experts = len(reference.experts_of(0, shape.ranks, shape.experts))
        assert buffer.nbytes == nbytes <= hint(shape.cap, shape.hidden, shape.ranks, shape.experts)
        assert BufferLayout.within(nbytes - 1, shape.ranks).inbox_bytes < buffer.inbox_bytes
        if shape.is_token_major:
            assert wire.rows_offset >= 8 * shape.cap * shape.topk
        else:
            assert wire.entries_offset >= 4 * most_experts
            assert wire.rows_offset - wire.entries_offset >= 8 * shape.cap * min(32, most_experts)
        values, scales = sizes_by_the_docs(shape.format, shape.hidden)
        assert values <= wire.scales_offset <= wire.row_bytes - scales
        assert wire.rows_offset + shape.cap * wire.row_bytes <= buffer.inbox_bytes
        assert shape.cap * shape.topk * wire.row_bytes <= buffer.combine_slot_bytes
        starts = (
            buffer.inboxes_offset,
            buffer.inbox_bytes,
            wire.rows_offset,
            wire.row_bytes,
        )
        assert all(start % 128 == 0 for start in starts)


def test_every_shape_fits_across_nodes_and_when_shrinking():
    for shape, shrink in itertools.product(shapes(), (False, True)):
        sizes = (shape.cap, shape.hidden, shape.ranks, shape.experts)
        plain = BufferLayout.within(hint(*sizes, num_topk=shape.topk, enable_shrink=shrink), shape.ranks)
        buffer, wire = replace(plain, shrink=shrink, networked=True), WireLayout.of(shape)
        if shrink:
            from_one = min(shape.topk, len(reference.experts_of(0, shape.ranks, shape.experts)))
            assert shape.cap * from_one * wire.row_bytes <= buffer.writer_region_bytes
            assert shape.ranks * buffer.writer_region_bytes <= buffer.combine_slot_bytes
        else:
            returned = shape.cap * shape.topk * wire.row_bytes
            assert returned <= buffer.shared_rows_bytes <= buffer.combine_slot_bytes - returned
        for size in {1, 2, shape.ranks // 2, shape.ranks - 1} & set(range(1, shape.ranks)):
            stages = Stages.of(buffer, [rank - rank % size for rank in range(shape.ranks)], 0)
            count, bundles = stages.remote_peers * stages.parts, 2 * stages.remote_nodes * stages.bundle_bytes
            assert 0 < count * stages.combine_stage_bytes <= buffer.staging_bytes
            assert 0 < count * stages.dispatch_stage_bytes <= stages.bundles_offset
            assert stages.bundles_offset + bundles == buffer.staging_bytes >= 2 * bundles
            assert bool(stages.node_size) == (size > 1 and shape.ranks % size == 0 and not buffer.shrink)
            sizes = stages.dispatch_stage_bytes, stages.combine_stage_bytes, stages.bundle_bytes
            assert not any(each % 128 for each in (*sizes, buffer.staging_offset, buffer.staging_bytes))


def test_the_cells_take_at_most_10_mib_and_end_within_the_hint():
    for shape in shapes():
        plain = BufferLayout.holding(shape)
        layout = plain.for_kernels(shrink=False, networked=False)
        added = layout.nbytes - plain.nbytes
        assert (0 < added <= 10 * MIB) if shape.ranks <= 32 else added == 0
        assert layout.inboxes_offset <= plain.nbytes
        assert layout.inboxes_offset % 128 == layout.inbox_cells % 16 == layout.combine_slot_cells % 16 == 0


def test_shrinking_needs_no_larger_hint_for_deepseek_v3_at_any_size():
    for ranks in (2, 8, 16, 32, 64, 128, 256):
        assert hint(128, 7168, ranks, 256, enable_shrink=True) == hint(128, 7168, ranks, 256)


def test_a_signature_holds_every_shape():
    for shape in shapes():
        assert shape.signature < 2**62
        topk = shape.topk if shape.is_token_major else 0
        layout = shape.order.name.lower().replace("_", "-")
        fields = (shape.hidden, shape.experts, shape.cap, topk, 0, layout, shape.format.name)
        assert list(SIGNATURE.unpack(shape.signature).values()) == list(fields)


@pytest.mark.parametrize("signature", [SIGNATURE, wire.SIGNATURE], ids=["low-latency", "normal"])
def test_the_largest_signature_fits_a_header(signature):
    last_values = signature.unpack(-1)
    largest = signature.pack(*last_values.values())
    assert (last_values["hidden"], last_values["num_experts"], last_values["top-k"]) == (32768, 4096, 32)
    assert largest < 2**62 - 1  # The last stands for a lost dispatch.
    assert signature.differences(largest, largest) == ""
