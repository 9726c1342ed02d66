"""Creates a real buffer, and sends checked rows from every rank to every rank and back."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from logging.handlers import BufferingHandler

import torch
import torch.distributed as dist

from ...api.buffer import Buffer
from ...comm.rendezvous import Rendezvous
from ...common.errors import PeerTimeout
from ...elastic.configs import bytes_needed
from . import links
from .findings import FAIL, OK, WRONG_ROWS, Finding, spans

HIDDEN = 1024
ROUNDS = 4  # Each slot is used twice.
TIMED_TRIPS = 20
MOST_RECORDS = 100
SILENT = "See those ranks' output. Across nodes, check their NICs and run with NVSHMEM_DEBUG=INFO"


@contextmanager
def _logged() -> Iterator[list[logging.LogRecord]]:
    logger, handler = logging.getLogger("ll_ep"), BufferingHandler(MOST_RECORDS)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def check_pairs(
    group: dist.ProcessGroup,
    device: torch.device,
    machines: int,
    ranks_per_node: int | None,
    timeout_s: float,
    soak_s: float,
) -> list[Finding]:
    ranks = group.size()
    node_size = ranks_per_node or max(ranks // machines, 1)
    nbytes = max(
        Buffer.get_low_latency_rdma_size_hint(ranks, HIDDEN, ranks, ranks, num_topk=1),
        *bytes_needed(Buffer.get_dispatch_config(ranks), links.HIDDEN, ranks, node_size),
    )
    try:
        with _logged() as records:
            buffer = Buffer(
                group,
                nbytes,
                nbytes,
                True,
                allow_mnnvl=True,
                device=device,
                timeout_s=timeout_s,
                ranks_per_node=ranks_per_node,
            )
    except (RuntimeError, ValueError, OSError) as error:
        detail = " ".join([f"no buffer can be created: {error}", *getattr(error, "__notes__", [])])
        return [Finding("backend", FAIL, detail, "Mend the failures above first, or do as this error says")]
    reasons = ". ".join(record.getMessage() for record in records) or f"the {buffer.backend} backend"
    if device.type == "cuda" and buffer.backend != "cuda":
        choice = Finding("backend", FAIL, reasons, "Remove that obstacle, or serve with no CUDA graphs")
    else:
        choice = Finding("backend", OK, reasons)
    try:
        outcomes = _check_traffic(buffer, Rendezvous(group, None, timeout_s).attempt("doctor"), soak_s)
        buffer.destroy()
    except PeerTimeout as error:
        detail = f"no answer from {spans(error.ranks)} in {timeout_s:g} s"
        outcomes = [Finding("round trip", FAIL, detail, SILENT)]
    except (RuntimeError, ValueError) as error:
        outcomes = [Finding("round trip", FAIL, str(error), "Look for Xid errors in dmesg")]
    return [choice, *outcomes]


def _check_traffic(buffer: Buffer, meeting: Rendezvous, soak_s: float) -> list[Finding]:
    """Checks both modes until `soak_s` have passed or any rank has seen a wrong row, and at least once."""
    end = time.monotonic() + soak_s
    for passes in count(1):
        trips = check_round_trips(buffer, passes * ROUNDS)
        ours = links.send_to_each_node(buffer, passes), trips.status == FAIL or time.monotonic() >= end
        by_rank, are_done = zip(*meeting.gather(ours), strict=True)
        transfers = [links.Transfer(*each) for its in by_rank for each in its]
        if any(are_done) or any(each.wrong_in for each in transfers):
            break
    latency = (
        f"{max(meeting.gather(_us_per_round_trip(buffer))):,.0f} µs for one row, the host's time included"
    )
    findings = [
        trips,
        Finding("latency", OK, latency),
        links.judge_transfers(transfers, links.nodes_of(buffer).node_ranks),
    ]
    soaked = Finding("soak", OK, f"{passes * ROUNDS} low-latency round trips and {passes} in normal mode")
    return [*findings, soaked] if soak_s else findings


def _us_per_round_trip(buffer: Buffer) -> float:
    """To the rank that is furthest away."""
    ranks = buffer.group_size
    x = torch.ones(1, HIDDEN, dtype=torch.bfloat16, device=buffer.device)
    ids, weights = torch.full((1, 1), (buffer.rank + ranks // 2) % ranks, device=x.device), x[:, :1].float()
    for trips in (1, TIMED_TRIPS):  # The first brings the ranks into step.
        start = time.perf_counter()
        for _ in range(trips):
            rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, ranks, ranks, use_fp8=False)
            assert isinstance(rows, torch.Tensor)
            buffer.low_latency_combine(rows, ids, weights, handle)
        buffer.check()
    return (time.perf_counter() - start) / TIMED_TRIPS * 1e6


def _rows(round_number: int, sources: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Whole numbers that BF16 holds exactly. Each row spells its round, source and target."""
    marks = torch.stack([torch.full_like(sources, round_number), sources, targets, sources ^ targets], 1)
    return (marks.repeat(1, HIDDEN // 4) - torch.arange(HIDDEN, device=marks.device) % 251).bfloat16()


def check_round_trips(buffer: Buffer, first_round: int = 0) -> Finding:
    """Rank r has expert r, and token t goes to expert t, which negates it."""
    ranks = buffer.group_size
    everyone = torch.arange(ranks, device=buffer.device)
    us, ids = torch.full_like(everyone, buffer.rank), everyone[:, None]
    is_wrong = torch.zeros(2, ranks, dtype=torch.bool, device=buffer.device)
    for number in ((first_round + each) % 251 for each in range(ROUNDS)):
        x = _rows(number, us, everyone)
        rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, ranks, ranks, use_fp8=False)
        assert isinstance(rows, torch.Tensor)
        sums = buffer.low_latency_combine(-rows, ids, torch.ones_like(ids, dtype=torch.float32), handle)[0]
        buffer.check()
        is_wrong |= torch.stack([rows[0, :ranks] != _rows(number, everyone, us), sums != -x]).any(2)
    faults = [
        f"wrong rows from {spans(peers.nonzero()[:, 0].tolist())} in {call}"
        for call, peers in zip(("dispatch", "combine"), is_wrong, strict=True)
        if peers.any()
    ]
    if faults:
        return Finding("round trip", FAIL, ", and ".join(faults), WRONG_ROWS)
    return Finding("round trip", OK, f"right to and from each of {ranks} rank(s)")
