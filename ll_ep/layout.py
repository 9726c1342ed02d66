"""Where everything lies in memory. The size hint, the allocation and the kernels all take it from here."""

from __future__ import annotations

from dataclasses import dataclass, replace

from .shape import MAX_TOPK, Format, Shape, ceil_div

# The sizes of structs in csrc/internode_ll. They stand here so that the hint needs no kernels.
STATE_BYTES = 768
MAILBOX_BYTES = 640
ENTRY_BYTES = 8
PICK_BYTES = 8
ROUTE_BYTES = 16

KINDS = 2
SLOTS = 2
LINE_BYTES = 128
VECTOR_BYTES = 16


def align(size: int, multiple: int = LINE_BYTES) -> int:
    return ceil_div(size, multiple) * multiple


def max_entries(shape: Shape, rank: int) -> int:
    """The most rows that one peer can give to this rank's experts, whatever that peer's top-k is."""
    return shape.cap * min(MAX_TOPK, shape.local_experts(rank))


@dataclass(frozen=True)
class WireLayout:
    """One shape's payload: an inbox (routing, then rows) for dispatch, and rows alone for combine."""

    entries_offset: int
    rows_offset: int
    scales_offset: int
    row_bytes: int
    inbox_bytes: int
    combine_row_bytes: int
    combine_bytes: int

    @staticmethod
    def of(shape: Shape) -> WireLayout:
        if shape.format.is_token_major:
            entries_offset, rows_offset = 0, align(PICK_BYTES * shape.cap * shape.topk)
        else:
            entries_offset = align(4 * shape.local_experts(0))
            rows_offset = entries_offset + align(ENTRY_BYTES * max_entries(shape, 0))
        scales_offset = align(shape.value_bytes, VECTOR_BYTES)
        row_bytes = align(scales_offset + 4 * shape.scale_words)
        combine_row_bytes = align(2 * shape.hidden)
        return WireLayout(
            entries_offset,
            rows_offset,
            scales_offset,
            row_bytes,
            inbox_bytes=rows_offset + shape.cap * row_bytes,
            combine_row_bytes=combine_row_bytes,
            combine_bytes=shape.cap * shape.topk * combine_row_bytes,
        )


@dataclass(frozen=True)
class BufferLayout:
    """A rank's buffer: its own state, mailboxes, an inbox per slot and source, and two combine slots.

    It depends on the size and the number of ranks alone, so that no boundary moves between calls.
    """

    ranks: int
    inbox_bytes: int

    @staticmethod
    def holding(shape: Shape) -> BufferLayout:
        """The smallest layout that takes `shape` as it is, and in every format of ll_ep's own."""
        widest = [
            replace(shape, format=each, given_scale_words=0) for each in (Format.BF16, Format.TOKENS_BF16)
        ]
        wires = [WireLayout.of(each) for each in (shape, *widest)]
        for_combine = ceil_div(wires[0].combine_bytes, BufferLayout.inboxes_per_combine_slot(shape.ranks))
        return BufferLayout(shape.ranks, max(align(for_combine), *(wire.inbox_bytes for wire in wires)))

    @staticmethod
    def within(nbytes: int, ranks: int) -> BufferLayout:
        """The largest layout of at most `nbytes`, or else one with no room for payload."""
        control_bytes = BufferLayout(ranks, 0).nbytes
        step_bytes = BufferLayout(ranks, LINE_BYTES).nbytes - control_bytes
        return BufferLayout(ranks, max(nbytes - control_bytes, 0) // step_bytes * LINE_BYTES)

    @staticmethod
    def inboxes_per_combine_slot(ranks: int) -> int:
        # The exact ratio is top-k, which a buffer is not told. This wastes little at the usual 8, and
        # lets the room for top-k 32 grow where the inboxes outweigh it anyway.
        return min(max(ranks, 8), MAX_TOPK)

    @property
    def mailboxes_offset(self) -> int:
        return STATE_BYTES

    @property
    def inboxes_offset(self) -> int:
        return self.mailboxes_offset + KINDS * self.ranks * MAILBOX_BYTES

    @property
    def combine_slots_offset(self) -> int:
        return self.inboxes_offset + SLOTS * self.ranks * self.inbox_bytes

    @property
    def combine_slot_bytes(self) -> int:
        return self.inboxes_per_combine_slot(self.ranks) * self.inbox_bytes

    @property
    def nbytes(self) -> int:
        return self.combine_slots_offset + SLOTS * self.combine_slot_bytes


@dataclass(frozen=True)
class HandleLayout:
    """What a dispatch leaves on the device for its hook and for combine, after its epoch and a count."""

    local_experts: int
    max_routes: int
    sent_to_offset: int
    ranges_offset: int
    sources_offset: int
    routes_offset: int
    nbytes: int

    @staticmethod
    def of(shape: Shape, rank: int) -> HandleLayout:
        if shape.format.is_token_major:
            local_experts, max_routes = 1, shape.expert_rows  # Combine sees the rows as one expert's.
        else:
            local_experts, max_routes = (
                shape.local_experts(rank),
                max(shape.ranks * max_entries(shape, rank), 1),
            )
        sent_to = LINE_BYTES
        ranges = sent_to + align(2 * shape.cap * shape.topk)
        sources = ranges + align(8 * local_experts * shape.ranks)
        routes = sources + align(4 * local_experts * shape.expert_rows)
        return HandleLayout(
            local_experts, max_routes, sent_to, ranges, sources, routes, routes + ROUTE_BYTES * max_routes
        )
