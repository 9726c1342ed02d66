"""Sends checked rows in normal mode between every pair of nodes, and times them."""

from __future__ import annotations

import statistics
import time
from typing import NamedTuple

import torch

from ...api.buffer import Buffer
from ...elastic.configs import fitting_config
from ...normal.config import Config
from ...normal.layout import Nodes
from .findings import FAIL, OK, WARN, WRONG_ROWS, Finding

HIDDEN = 7168
TOKENS = {"cuda": 2048, "cpu": 64}
REPEATS = 3
SLOW = 0.5  # Of the median pair's bandwidth.
SLOW_LINK = "Compare those machines' NICs, cables and PCIe links, with ibstat and ib_write_bw"


class Transfer(NamedTuple):
    """The rows that one rank has received from another, and sent back."""

    source: int
    target: int
    gb_per_s: float
    wrong_in: str  # A call, or nothing.


def nodes_of(buffer: Buffer) -> Nodes:
    return buffer._normal.start_call().nodes


def _rows(round_number: int, source: int, device: torch.device) -> torch.Tensor:
    """Whole numbers that BF16 holds exactly."""
    tokens, columns = (
        torch.arange(size, dtype=torch.int32, device=device) for size in (TOKENS[device.type], HIDDEN)
    )
    return ((7 * tokens[:, None] + columns + 13 * source + 31 * round_number) % 251).bfloat16()


def send_to_each_node(buffer: Buffer, round_number: int) -> list[Transfer]:
    """All ranks send at once, each to the same place in another node. One node's ranks send to their next."""
    nodes = nodes_of(buffer)
    # The nodes may be smaller than the machines, and then have more rings than the buffer was sized for.
    config = fitting_config(Buffer.num_sms, HIDDEN, nodes, buffer.num_nvl_bytes)
    distances = [node * nodes.node_ranks for node in range(1, nodes.count)] or [1]
    return [_send(buffer, config, distance, round_number) for distance in distances]


def _send(buffer: Buffer, config: Config, distance: int, round_number: int) -> Transfer:
    rank, ranks, device = buffer.rank, buffer.group_size, buffer.device
    x, source = _rows(round_number, rank, device), (rank - distance) % ranks
    ids = torch.full((len(x), 1), (rank + distance) % ranks, device=device)
    per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(ids, ranks)
    rows, _, _, _, handle, _ = buffer.dispatch(
        x, None, per_rank, per_node, in_rank, per_expert, config=config
    )
    buffer.check()
    start = time.perf_counter()
    for _ in range(REPEATS):
        rows = buffer.dispatch(x, handle, config=config)[0]
    buffer.check()
    gb_per_s = REPEATS * x.nbytes / (time.perf_counter() - start) / 1e9
    expected = _rows(round_number, source, device)
    sums = buffer.combine(-expected, handle, config=config)[0]
    buffer.check()
    # A combine's rows come the other way, so its fault is found by the rank that had dispatched them.
    wrong_in = "dispatch" if not torch.equal(rows, expected) else "" if torch.equal(sums, -x) else "combine"
    if wrong_in == "combine":
        source = (rank + distance) % ranks
    return Transfer(source, rank, gb_per_s, wrong_in)


def judge_transfers(transfers: list[Transfer], node_ranks: int) -> Finding:
    """Of all ranks."""
    spans_nodes = any(each.source // node_ranks != each.target // node_ranks for each in transfers)

    def name(each: Transfer) -> str:
        nodes = f" (node {each.source // node_ranks} to node {each.target // node_ranks})"
        return f"from rank {each.source} to rank {each.target}{nodes * spans_nodes}"

    if wrong := [f"wrong rows in {each.wrong_in} {name(each)}" for each in transfers if each.wrong_in]:
        return Finding("normal mode", FAIL, "; ".join(wrong), WRONG_ROWS)
    usual = statistics.median(each.gb_per_s for each in transfers)
    slowest = min(transfers, key=lambda each: each.gb_per_s)
    detail = (
        f"right {'both ways between every pair of nodes' if spans_nodes else 'from each rank to its next'}, "
        f"at a median of {usual:.1f} GB/s a rank. The least is {slowest.gb_per_s:.1f} GB/s, {name(slowest)}"
    )
    if spans_nodes and slowest.gb_per_s < SLOW * usual:
        return Finding("normal mode", WARN, detail, SLOW_LINK)
    return Finding("normal mode", OK, detail)
