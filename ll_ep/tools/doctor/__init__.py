"""`ll-ep doctor`: every rank checks its machine and its peers, and the first reports for all."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import timedelta

import torch
import torch.distributed as dist

from ...comm.rendezvous import Rendezvous
from ...common.errors import PeerTimeout
from ..world import World
from . import hardware, software
from .findings import FAIL, OK, WARN, Finding, Report, spans
from .pairs import check_pairs

# One rank may fail at once, while another spends a timeout on each of several steps.
TIMEOUTS_TO_FINISH = 4


@dataclass(frozen=True)
class Options:
    device: str | None
    ranks_per_node: int | None
    timeout_s: float
    as_json: bool
    soak_s: float = 0


def run_doctor(options: Options, world: World) -> int:
    show = _printer(options.as_json)
    try:
        store = world.open_store(options.timeout_s)
    except (dist.DistError, OSError) as error:
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        detail = f"no rank 0 serves at {address}: {str(error).splitlines()[0]}"
        remedy = "Start rank 0, and check MASTER_ADDR, MASTER_PORT and the firewall"
        show(Report({world.rank: [Finding("ranks", FAIL, detail, remedy)]}, world.ranks))
        return 1

    by_rank, present = _examine(options, world, dist.ProcessGroup(store, world.rank, world.ranks))
    report = Report(by_rank, world.ranks)
    # A launcher ends all ranks once one fails, and the store may end with rank 0. So all leave together.
    patience = timedelta(seconds=options.timeout_s)
    with contextlib.suppress(RuntimeError):
        store.set(f"finished/{world.rank}", "")
        store.wait(
            [f"finished/{rank}" for rank in present] if world.rank == present[0] else ["printed"], patience
        )
    if world.rank == present[0]:
        show(report)
        with contextlib.suppress(RuntimeError):
            store.set("printed", "")
    return 1 if report.failures else 0


def _printer(as_json: bool) -> Callable[[Report], None]:
    if not as_json:
        return lambda report: print(report.as_text(), flush=True)
    # Gloo and NVSHMEM write to standard output, even at exit, so JSON takes it away from them.
    output = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return lambda report: print(report.as_json(), file=output, flush=True)


def _examine(
    options: Options, world: World, group: dist.ProcessGroup
) -> tuple[dict[int, list[Finding]], list[int]]:
    """The findings by rank, and the ranks that answered."""
    meeting, present = Rendezvous(group, None, options.timeout_s), list(range(world.ranks))
    versions = software.check_versions()
    try:
        device, unusable = world.take_device(options.device), []
    except RuntimeError as error:
        remedy = "Look in nvidia-smi for a GPU that is full, or exclusive to another process, and in dmesg"
        device, unusable = torch.device("cpu"), [Finding("GPU", FAIL, str(error).splitlines()[0], remedy)]
        options = replace(options, device="cpu")

    def lose(error: RuntimeError, what: str, remedy: str) -> Finding:
        if not isinstance(error, PeerTimeout):
            present[:] = [world.rank]
            return Finding("ranks", FAIL, f"the store of rank 0 is gone: {error}", "See that rank's output")
        present[:] = [rank for rank in present if rank not in error.ranks]
        return Finding("ranks", FAIL, f"{spans(error.ranks)} {what} {meeting.timeout.seconds} s", remedy)

    try:
        hosts, builds = zip(*meeting.gather((socket.gethostname(), versions.detail)), strict=True)
    except RuntimeError as error:
        remedy = "See its output. Give every rank the same MASTER_ADDR and WORLD_SIZE, or raise --timeout"
        joining = lose(error, "did not join within", remedy)
        return {world.rank: [joining, versions, *unusable, *_survey(options, world, device, 1)]}, present

    if len(set(builds)) > 1:
        versions = versions._replace(status=WARN, remedy="Install the same versions on every rank")
    machines = len(set(hosts))
    ours = [Finding("ranks", OK, f"{world.ranks} joined, on {machines} machine(s)"), versions, *unusable]
    ours += _survey(options, world, device, machines)
    ours += check_pairs(group, device, machines, options.ranks_per_node, options.timeout_s, options.soak_s)
    meeting.timeout *= TIMEOUTS_TO_FINISH
    try:
        return {
            rank: [Finding(*each) for each in its] for rank, its in enumerate(meeting.gather(ours))
        }, present
    except RuntimeError as error:
        ours[0] = lose(error, "joined, and then reported nothing for", "See its output, and dmesg there")
        return {world.rank: ours}, present


def _survey(options: Options, world: World, device: torch.device, machines: int) -> Iterator[Finding]:
    if options.device != "cpu":
        has_gpu = device.type == "cuda"
        needs_gpu = has_gpu or options.device == "cuda"
        if_missing = FAIL if needs_gpu else WARN
        yield from hardware.check_gpu(device) if has_gpu else [hardware.why_no_gpu(if_missing)]
        yield software.check_kernels(
            torch.cuda.get_device_capability(device) if has_gpu else None, if_missing
        )
        spans_nodes = machines > 1 or (options.ranks_per_node or world.ranks) < world.ranks
        yield software.check_nvshmem(needs_gpu and spans_nodes)
        yield hardware.check_nics(needs_gpu and machines > 1)
    yield from software.check_engines()
