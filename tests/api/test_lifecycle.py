"""Making buffers, choosing their backend, and freeing them."""

import gc
import logging
import os
import subprocess
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ll_ep
from ll_ep.comm import backend

from ..harness.local_ranks import make_local_buffers, on_threads
from ..harness.ranks import HALVES, Rank, join_world, on_ranks, ranks_on
from ..harness.trips import Case, Trip

CASE = Case()


@on_ranks(8, only=["cpu", "cuda"])
def test_several_buffers_and_subgroups(rank):
    half = HALVES[rank.size][rank.index % 2]
    buffers = [rank.buffer(CASE), rank.buffer(CASE, half), rank.buffer(CASE)]
    assert (buffers[1].rank, buffers[1].group_size) == (rank.index // 2, rank.size // 2)
    trips = [Trip(buffer, replace(CASE, seed=seed)) for seed, buffer in enumerate(buffers)]
    hooks = [trip.dispatch(return_recv_hook=True) for trip in trips]
    rank.barrier()  # The group's own collectives may come in between.
    for hook, trip in zip(hooks[::-1], trips[::-1], strict=True):
        hook()
        trip.finish()


def held(rank):
    """Threads, open files, and free GPU memory in units that other allocations do not disturb."""
    gc.collect()
    rank.barrier()
    time.sleep(0.2)  # A closed buffer's thread ends by itself.
    free = 0 if rank.target == "cpu" else torch.cuda.mem_get_info()[0]
    rank.barrier()
    return threading.active_count(), len(os.listdir("/proc/self/fd")), free


@pytest.mark.skipif(sys.platform != "linux", reason="counts open files in /proc")
@on_ranks(2)
def test_create_and_destroy_in_a_loop(rank):
    nbytes = 256 << 20

    def cycle(explicitly):
        buffer = rank.buffer(CASE, nbytes=nbytes, keep=False, explicitly_destroy=explicitly)
        Trip(buffer, CASE).run()
        if explicitly:
            buffer.destroy()

    cycle(True)
    threads, files, free = held(rank)
    for index in range(4):
        cycle(explicitly=index % 2 == 0)
    threads_after, files_after, free_after = held(rank)
    assert threads_after <= threads
    assert files_after <= files
    assert free - free_after < nbytes


@on_ranks(2)
def test_a_destroyed_buffer_says_so(rank):
    trip = Trip(rank.buffer(CASE), CASE).run()
    hook = trip.dispatch(return_recv_hook=True)
    trip.buffer.destroy()
    trip.buffer.destroy()
    assert trip.buffer.nbytes == 0
    for call in (hook, trip.dispatch, trip.combine, trip.buffer.check):
        with pytest.raises(RuntimeError, match="destroyed"):
            call()


@on_ranks(2)
def test_a_peer_may_destroy_its_buffer_before_our_hook(rank):
    trip = Trip(rank.buffer(CASE), CASE)
    hook = trip.dispatch(return_recv_hook=True)
    if rank.index == 0:
        trip.buffer.destroy()
    rank.barrier()
    if rank.index != 0:
        hook()
        trip.check_dispatch()


def leave_without_cleaning_up(index, folder, target):
    join_world(index, ranks_on(target, 2), folder)
    global kept_until_exit
    kept_until_exit = Trip(Rank(dist.group.WORLD, target).buffer(CASE, timeout_s=1000), CASE).run()
    kept_until_exit.dispatch(return_recv_hook=True)


def test_no_hang_at_exit(target, tmp_path):
    """In interpreters of their own, since multiprocessing's children skip most of an exit."""
    script = f"import sys, {__name__} as t; t.leave_without_cleaning_up(int(sys.argv[1]), *sys.argv[2:])"
    commands = [
        [sys.executable, "-c", script, str(index), tmp_path, target] for index in range(ranks_on(target, 2))
    ]
    processes = [subprocess.Popen(command, cwd=Path(__file__).parents[2]) for command in commands]
    try:
        assert [process.wait(90) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()


@on_ranks(2)
def test_the_backend_is_logged_once_with_its_reason(rank):
    records = []
    handler = logging.Handler()
    handler.emit = records.append
    backend._log_once.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logger := logging.getLogger("ll_ep"), "handlers", [handler])
        logger.setLevel(logging.INFO)
        buffers = [rank.buffer(CASE), rank.buffer(CASE)]
    name, reason = {
        "cpu": ("torch", "the CPU"),
        "cuda": ("cuda", "can map"),
        "nccl": ("torch", "asked"),
        "2x2": ("cuda", "each of 2 nodes, and NVSHMEM"),
        "4x1": ("cuda", "each of 4 nodes, and NVSHMEM"),
    }[rank.target]
    assert buffers[0].backend == name
    (record,) = records
    assert f"the {name} backend" in record.getMessage()
    assert reason in record.getMessage()


@on_ranks(1, only=["cpu"])
def test_the_default_device(rank):
    buffer = rank.buffer(CASE, device=None)
    assert buffer.device.type == ("cuda" if torch.cuda.is_available() else "cpu")


@on_ranks(2)
def test_ranks_that_disagree_on_the_backend(rank):
    with pytest.raises(ValueError, match=r"rank 0 and rank 1 disagree on backend \(None and torch\)"):
        rank.buffer(CASE, backend=[None, "torch"][rank.index % 2])


@on_ranks(2, only=["cuda"], one_node=True)
def test_nbytes_is_what_the_device_lost(rank):
    rank.buffer(CASE)  # Loads the kernels.
    free = held(rank)[2]
    buffer = rank.buffer(CASE, nbytes=100_000_000)
    assert 0 <= buffer.nbytes - 100_000_000 - (10 << 20) < 4 << 20  # With the cells for small calls.
    ranks_on_this_gpu = 2 if torch.cuda.device_count() == 1 else 1
    assert abs((free - held(rank)[2]) / ranks_on_this_gpu - buffer.nbytes) <= 4 << 20


@on_ranks(2, only=["cuda"], one_node=True)
def test_nodes_with_no_network_for_nvshmem_fall_back_with_a_warning(rank):
    warnings = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ll_ep.comm.memory.machine_identity", lambda: f"node {rank.index}")
        patch.setattr("ll_ep.comm.memory.has_network", lambda: False)
        patch.setattr(backend, "_log_once", lambda *arguments: warnings.append(arguments))
        with pytest.raises(RuntimeError, match=r"different nodes.*no RDMA device"):
            rank.buffer(CASE, backend="cuda")
        Trip(rank.buffer(CASE), CASE).run()
    assert [(level, "uses the torch backend" in text) for level, text in warnings] == [
        (logging.WARNING, True)
    ]


@on_ranks(2, only=["cuda"])
def test_set_up_that_fails_on_one_rank_raises_on_all(rank):
    with pytest.MonkeyPatch.context() as patch:
        if rank.index == 1:
            patch.setattr("ll_ep.comm.settings.find_spec", lambda *_: None)
        with pytest.raises(RuntimeError, match=r"without its CUDA kernels.*nvcc"):
            rank.buffer(CASE)
    with pytest.raises(RuntimeError, match="cannot allocate"):
        rank.buffer(CASE, nbytes=1 << 40)
    Trip(rank.buffer(CASE), CASE).run()


def test_a_communicator_stands_in_for_the_group():
    buffers = make_local_buffers(2, CASE.hint(2), device="cpu")
    trips = on_threads([Trip(buffer, CASE).run for buffer in buffers])
    assert [trip.buffer.rank for trip in trips] == [0, 1]


def test_importing_touches_neither_cuda_nor_the_kernels():
    script = (
        "import sys, torch, ll_ep; print(torch.cuda.is_initialized(), 'll_ep.native._kernels' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False", "False"]


def test_the_public_names():
    assert {"Buffer", "EventOverlap", "PeerTimeout", "install_as_deep_ep"} <= set(ll_ep.__all__)
    manual = "".join(page.read_text() for page in Path(__file__).parents[2].glob("docs/*.md"))
    assert all(hasattr(ll_ep, name) and name in manual for name in ll_ep.__all__)
