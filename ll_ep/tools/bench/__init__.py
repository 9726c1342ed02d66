"""`ll-ep bench`: times each contender on the same inputs, and checks its results."""

from __future__ import annotations

import json
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ...comm.rendezvous import Rendezvous
from ..world import World
from .contenders import Contender, open_contender
from .files import why_unwritable
from .job import ERROR_LIMIT, Batch, Job
from .report import Report, as_table, save_plot
from .timing import Stopwatch, slowest

JOIN_TIMEOUT_S = 120


class WrongResult(Exception):
    """Every rank raises it."""


class Unwritable(Exception):
    """Every rank raises it."""


def run_bench(job: Job, json_path: Path | None, plot_path: Path | None, world: World) -> int:
    device, store = world.take_device(job.device), world.open_store(JOIN_TIMEOUT_S)
    joining = Rendezvous(dist.ProcessGroup(store, world.rank, world.ranks), None, JOIN_TIMEOUT_S)
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    gpus = set(joining.gather(gpu and str(gpu.uuid)))
    dist.init_process_group("gloo", store=store, rank=world.rank, world_size=world.ranks)
    try:
        # Only rank 0 writes, and the other machines need not have its folders.
        if reason := joining.gather(why_unwritable(json_path, plot_path) if world.rank == 0 else None)[0]:
            raise Unwritable(reason)
        results = _measure_all(job, device)
    except (Unwritable, WrongResult) as error:
        if world.rank == 0:
            print(f"ll-ep bench: {error}", file=sys.stderr)
        status = 2 if isinstance(error, Unwritable) else 1
    else:
        report = {
            **job.model._asdict(),
            **{name: getattr(job, name) for name in ("cap", "routing", "layer", "max_sms", "ranks_per_node")},
            "ranks": world.ranks,
            "hardware": f"{len(gpus)} {gpu.name}" if gpu else "the CPU",
            "shares_gpus": gpu is not None and len(gpus) < world.ranks,
            "torch": torch.__version__,
            "results": results,
        }
        if world.rank == 0:
            _publish(report, json_path, plot_path)
        status = 0
    dist.barrier()  # A launcher ends the other ranks as soon as one fails.
    dist.destroy_process_group()
    return status


def _publish(report: Report, json_path: Path | None, plot_path: Path | None) -> None:
    print(as_table(report), flush=True)
    if json_path:
        json_path.write_text(json.dumps(report, indent=2) + "\n")
    if plot_path:
        save_plot(report, plot_path)


def _measure_all(job: Job, device: torch.device) -> list[dict[str, Any]]:
    group, rank, ranks = dist.group.WORLD, dist.get_rank(), dist.get_world_size()
    assert group is not None
    results: list[dict[str, Any]] = []
    for name in job.contenders:
        with closing(open_contender(name, job, device, group)) as contender:
            for tokens in job.tokens:
                if rank == 0:
                    progress = f"{len(results) + 1}/{len(job.contenders) * len(job.tokens)}"
                    print(f"[{progress}] {name}, {tokens} tokens", file=sys.stderr, flush=True)
                contender.batch = Batch(job, tokens, rank, ranks, device)
                results.append({"contender": name, "tokens": tokens, **_measure(name, contender, device)})
    return results


def _measure(name: str, contender: Contender, device: torch.device) -> dict[str, Any]:
    dispatch, combine = contender.dispatch_phases(), contender.combine_phases()

    def finish_trip(with_new_rows: bool) -> None:
        for phase in dispatch.values() if with_new_rows else ():
            phase()
        contender.run_experts()
        for phase in combine.values():
            phase()

    def check(when: str) -> float:
        if (error := slowest(contender.batch.error_of(contender.sums))) > ERROR_LIMIT:
            tokens = len(contender.batch.x)
            raise WrongResult(
                f"{name} is wrong at {tokens} tokens {when} timing: a sum is off by {error:.1%}"
            )
        return error

    finish_trip(with_new_rows=True)
    error = check("before")
    times = Stopwatch(dispatch | combine, device, contender.can_be_captured, contender.job.seconds).measure()
    # The timed combines sent the first trip's rows, and DeepEP orders each dispatch's rows anew.
    finish_trip(with_new_rows=not contender.rows_outlive_combine)
    error = max(error, check("after"))

    link_bytes = torch.tensor(contender.link_bytes())
    dist.all_reduce(link_bytes)
    return {
        "link": contender.link,
        "format": contender.format,
        "timed": "graph" if contender.can_be_captured else "eager",
        **times._asdict(),
        "phases": {phase: spread._asdict() for phase, spread in times.phases.items()},
        "link_bytes": dict(
            zip(("dispatch", "combine"), (link_bytes // contender.ranks).tolist(), strict=True)
        ),
        "buffer_bytes": contender.buffer_bytes,
        "output_bytes": int(slowest(sum(each.nbytes for each in contender.received))),
        "error": error,
    }
