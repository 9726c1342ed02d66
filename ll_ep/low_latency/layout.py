"""Where everything lies in memory. The size hint, the allocation and the kernels all take it from here."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from ..common.addresses import LINE_BYTES, VECTOR_BYTES, align
from ..common.formats import Format, RowOrder
from ..common.shape import MAX_TOPK, Shape, ceil_div

# Room that the kernels lay their own structs out in. They check that it is enough.
OWN_CONTROL_BYTES = 1024
CONTROL_BYTES_PER_RANK = 2048
ROUTING_BYTES_PER_CHOICE = 8
CELL_BYTES, CELL_PAYLOAD_BYTES = 8, 4

# The payload that the cells of a combine slot hold, and those of all inboxes of a slot.
COMBINE_CELLS_PAYLOAD = 1 << 20
INBOX_CELLS_PAYLOAD = 3 << 19
MOST_FLAGGED_RANKS = 32

KINDS = 2
SLOTS = 2
TILE_ROWS = 128
MOST_PARTS = 16
PUT_BLOCKS = 128


@dataclass(frozen=True)
class WireLayout:
    """One shape's payload. A dispatch fills an inbox with routing and then rows. A combine has rows alone."""

    entries_offset: int
    rows_offset: int
    scales_offset: int
    row_bytes: int
    inbox_bytes: int

    @staticmethod
    def of(shape: Shape) -> WireLayout:
        most_experts = shape.local_experts(0)
        entries_offset, choices = 0, shape.topk
        if not shape.is_token_major:
            entries_offset = align(4 * most_experts)
            # With its weight a choice takes twice the room. Without, a peer's top-k may be larger than ours.
            choices = 2 * min(choices, most_experts) if shape.is_weighted else min(MAX_TOPK, most_experts)
        rows_offset = entries_offset + align(ROUTING_BYTES_PER_CHOICE * shape.cap * choices)
        scales_offset = align(shape.value_bytes, VECTOR_BYTES)
        row_bytes = align(scales_offset + 4 * shape.scale_words)
        return WireLayout(
            entries_offset, rows_offset, scales_offset, row_bytes, rows_offset + shape.cap * row_bytes
        )


@dataclass(frozen=True)
class ScalesLayout:
    """The scales that an expert-major dispatch returns, as the experts' GEMMs read them. It counts words."""

    expert_stride: int
    word_stride: int
    tile_stride: int = 0

    @staticmethod
    def of(shape: Shape) -> ScalesLayout:
        if shape.format is Format.NVFP4:
            tile = TILE_ROWS * shape.scale_words
            return ScalesLayout(ceil_div(shape.expert_rows, TILE_ROWS) * tile, TILE_ROWS, tile)
        # Column-major. TMA reads columns that start on 16 bytes; FP8's keep DeepEP's strides.
        column = align(shape.expert_rows, 4) if shape.format is Format.MXFP8 else shape.expert_rows
        return ScalesLayout(column * shape.scale_words, column)


@dataclass(frozen=True)
class BufferLayout:
    """A rank's buffer: control words, cells, an inbox per slot and source, and two combine slots.

    No shape has a say in it, so that no boundary moves between calls. The size that a caller passes
    is that of the plain layout. `shrink` and `networked` add to it, and so do the cells, which they rule out.
    """

    ranks: int
    inbox_bytes: int
    shrink: bool = False
    networked: bool = False
    has_cells: bool = False

    # A round trip travels in cells if at most this much can return. docs/protocol.md has the reason.
    most_flagged_bytes: ClassVar[int] = COMBINE_CELLS_PAYLOAD
    # The cells then end within the size that the caller passed. One who zeroes only that much restarts the
    # epochs, and must not leave their flags.
    cells_per_plain_byte: ClassVar[float] = CELL_PAYLOAD_BYTES / CELL_BYTES

    def for_kernels(self, shrink: bool, networked: bool) -> BufferLayout:
        """What the CUDA backend allocates for this plain layout."""
        has_cells = not (shrink or networked) and self.ranks <= MOST_FLAGGED_RANKS
        return replace(self, shrink=shrink, networked=networked, has_cells=has_cells)

    @staticmethod
    def holding(shape: Shape, shrink: bool = False) -> BufferLayout:
        """The smallest plain layout that takes `shape` as it is, and in every format of ll_ep's own."""
        plain = Shape(shape.cap, shape.hidden, shape.ranks, shape.experts, shape.topk, Format.BF16)
        others = replace(plain, order=RowOrder.TOKEN_MAJOR), replace(plain, is_weighted=True), shape
        wires = [WireLayout.of(each) for each in (plain, *others)]
        returned = shape.cap * wires[0].row_bytes  # For each of a token's choices.
        for_combine = ceil_div(shape.topk * returned, BufferLayout.inboxes_per_combine_slot(shape.ranks))
        if shrink:
            from_one = min(shape.topk, shape.local_experts(0)) * returned
            for_combine = max(for_combine, ceil_div(from_one, BufferLayout.inboxes_per_writer(shape.ranks)))
        return BufferLayout(shape.ranks, max(align(for_combine), *(wire.inbox_bytes for wire in wires)))

    @staticmethod
    def within(nbytes: int, ranks: int) -> BufferLayout:
        """The largest plain layout of at most `nbytes`, or else one with no room for payload."""
        control_bytes = BufferLayout(ranks, 0).nbytes
        step_bytes = BufferLayout(ranks, LINE_BYTES).nbytes - control_bytes
        return BufferLayout(ranks, max(nbytes - control_bytes, 0) // step_bytes * LINE_BYTES)

    @staticmethod
    def inboxes_per_combine_slot(ranks: int) -> int:
        # The exact ratio is top-k, which a buffer is not told. This wastes little at the usual 8, and
        # lets the room for top-k 32 grow where the inboxes outweigh it anyway.
        return min(max(ranks, 8), MAX_TOPK)

    @staticmethod
    def inboxes_per_writer(ranks: int) -> int:
        # Up to 8 ranks, all of a plain slot. Beyond, each has fewer experts, and returns fewer rows.
        return max(BufferLayout.inboxes_per_combine_slot(ranks) * min(ranks, 8) // ranks, 1)

    @property
    def cells_offset(self) -> int:
        return OWN_CONTROL_BYTES + self.ranks * CONTROL_BYTES_PER_RANK

    @property
    def inbox_cells(self) -> int:
        return self._cells_for(self.inbox_bytes, INBOX_CELLS_PAYLOAD // self.ranks)

    @property
    def combine_slot_cells(self) -> int:
        return self._cells_for(self.shared_rows_bytes, COMBINE_CELLS_PAYLOAD)

    def _cells_for(self, plain_bytes: int, most_bytes: int) -> int:
        lines = min(int(self.cells_per_plain_byte * plain_bytes), most_bytes) // LINE_BYTES
        return self.has_cells * lines * LINE_BYTES // CELL_PAYLOAD_BYTES

    @property
    def inboxes_offset(self) -> int:
        cells = SLOTS * (self.ranks * self.inbox_cells + self.combine_slot_cells)
        return self.cells_offset + cells * CELL_BYTES

    @property
    def combine_slots_offset(self) -> int:
        return self.inboxes_offset + SLOTS * self.ranks * self.inbox_bytes

    @property
    def shared_rows_bytes(self) -> int:
        """Room for a row per token and k."""
        return self.inboxes_per_combine_slot(self.ranks) * self.inbox_bytes

    @property
    def writer_region_bytes(self) -> int:
        """A masked peer may write at any later time, so it must share no memory with another."""
        return self.shrink * self.inboxes_per_writer(self.ranks) * self.inbox_bytes

    @property
    def combine_slot_bytes(self) -> int:
        # Remote peers' rows are packed, so they cannot lie among those of same-node ones.
        return self.ranks * self.writer_region_bytes or (1 + self.networked) * self.shared_rows_bytes

    @property
    def staging_offset(self) -> int:
        return self.combine_slots_offset + SLOTS * self.combine_slot_bytes

    @property
    def staging_bytes(self) -> int:
        """Of one kind and slot. It holds any call with even routing; more goes through it in rounds."""
        return self.networked * max(self.shared_rows_bytes, MOST_PARTS * self.ranks * LINE_BYTES)

    @property
    def nbytes(self) -> int:
        return self.staging_offset + KINDS * SLOTS * self.staging_bytes


@dataclass(frozen=True)
class Stages:
    """How one rank divides its staging: among its remote peers, and the blocks that pack for each.

    A dispatch's ends in two bundles for each remote node: the one that leaves, and the one that lands.
    """

    remote_peers: int
    parts: int
    dispatch_stage_bytes: int
    combine_stage_bytes: int
    node_size: int  # Zero if there are no bundles.
    remote_nodes: int
    bundles_offset: int
    bundle_bytes: int

    # A dispatch goes in bundles if that saves this much on the network. docs/protocol.md has the reason.
    least_saved_bytes: ClassVar[int] = 256 << 10

    @staticmethod
    def of(layout: BufferLayout, nodes: Sequence[int], rank: int) -> Stages:
        """`nodes` has, for each rank, the first rank of its node."""
        size = nodes.count(nodes[rank])
        remote_peers = len(nodes) - size
        parts = min(max(PUT_BLOCKS // remote_peers, 1), MOST_PARTS)
        is_regular = (
            all(first == each - each % size for each, first in enumerate(nodes)) and not len(nodes) % size
        )
        # A masked forwarder may write at any later time, and to other sources' inboxes.
        has_bundles = is_regular and size > 1 and not layout.shrink
        remote_nodes = remote_peers // size if has_bundles else 0
        half = (layout.staging_bytes - remote_peers * parts * LINE_BYTES) // 2
        bundle_bytes = has_bundles * min(2 * layout.inbox_bytes, _share(half, 2 * remote_nodes or 1))
        bundles_offset = layout.staging_bytes - 2 * remote_nodes * bundle_bytes
        return Stages(
            remote_peers,
            parts,
            _share(bundles_offset, remote_peers * parts),
            _share(layout.staging_bytes, remote_peers * parts),
            has_bundles * size,
            remote_nodes,
            bundles_offset,
            bundle_bytes,
        )


def _share(nbytes: int, among: int) -> int:
    return nbytes // (among * LINE_BYTES) * LINE_BYTES
