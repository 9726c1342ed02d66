"""Runs a test's body on several ranks, each a process that outlives the test."""

import fcntl
import functools
import gc
import importlib
import inspect
import multiprocessing
import os
import tempfile
import traceback
import zlib
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ll_ep

from .flags import USUAL_LIMIT, flags_up_to

WORLD = 8
TEST_TIMEOUT_S = 60
# A target's device type and backend. "2x2" is two nodes of two ranks, with NVSHMEM between them.
TARGETS = {
    "cpu": ("cpu", None),
    "cuda": ("cuda", None),
    "nccl": ("cuda", "torch"),
    "2x2": ("cuda", None),
    "4x1": ("cuda", None),
}
RANKS_PER_NODE = {"2x2": 2, "4x1": 1}
# A process has one NVSHMEM world, so on those targets every test takes this many ranks.
NETWORK_RANKS = 4
HALVES = {}  # In a rank's process: the groups of the even and of the odd ranks, by the size of the whole.


class Rank:
    """What a test's body gets in place of fixtures."""

    def __init__(self, group, target):
        self.group, self.target = group, target
        self.index, self.size = group.rank(), group.size()
        device_type, self.backend = TARGETS[target]
        if device_type == "cuda":
            torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
        self.device = torch.empty(0, device=device_type).device
        self.buffers = []
        self.ranks_per_node = RANKS_PER_NODE.get(target)
        if self.ranks_per_node:
            start_nvshmem(group, self.device)

    def buffer(self, case, group=None, nbytes=None, keep=True, **options):
        """A buffer of exactly the hint for `case`, which is destroyed after the test."""
        group = self.group if group is None else group
        options = {
            "device": self.device,
            "backend": self.backend,
            "timeout_s": 30,
            "ranks_per_node": self.ranks_per_node,
            **options,
        }
        buffer = ll_ep.Buffer(group, 0, nbytes or case.hint(group.size()), low_latency_mode=True, **options)
        if options["ranks_per_node"] and group is self.group and options["backend"] is None:
            assert buffer.backend == "cuda", "the traffic would not go through NVSHMEM"
        if keep:
            self.buffers.append(buffer)
        return buffer

    def barrier(self):
        dist.barrier(self.group)


@contextmanager
def turn_to_start_nvshmem():
    """Where ranks share a GPU, NVSHMEM names its shared memory alike in all worlds, which would mix them."""
    with Path(tempfile.gettempdir(), f"ll_ep-tests-{os.getuid()}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            Path("/dev/shm/mps_shm_0").unlink(missing_ok=True)


@functools.cache
def start_nvshmem(group, device):
    with turn_to_start_nvshmem() if group.rank() == 0 else nullcontext():
        dist.barrier(group)
        ll_ep.Buffer(
            group, 0, 1, True, device=device, backend="cuda", timeout_s=30, ranks_per_node=1
        ).destroy()


def ranks_on(target, count):
    return NETWORK_RANKS if target in RANKS_PER_NODE else count


def on_ranks(count, only=None, one_node=False):
    """Turns `test(rank, ...)` into a test of every target, or of `only` some, on `count` ranks.

    A `count` of None takes it from the test's parameter `ranks`. "cuda" includes the targets of several
    nodes, unless the test is about `one_node`.
    """

    def decorate(body):
        @functools.wraps(body)
        def test(pool, target, **arguments):
            pool.run(ranks_on(target, count or arguments.pop("ranks")), target, body, arguments)

        names = [
            "pool",
            "target",
            *list(inspect.signature(body).parameters)[1:],
            *([] if count else ["ranks"]),
        ]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        chosen = list(only or ("cpu", "cuda", "nccl"))
        chosen += RANKS_PER_NODE if "cuda" in chosen and not one_node else ()
        targets = [pytest.param(name, marks=[] if name == "cpu" else [pytest.mark.gpu]) for name in chosen]
        return pytest.mark.parametrize("target", targets)(test)

    return decorate


def join_world(index, size, folder):
    # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
    os.environ.update(
        GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_HOSTID=f"rank{index}"
    )
    os.environ.update(
        NVSHMEM_REMOTE_TRANSPORT="none", NVSHMEM_IB_ENABLE_IBGDA="0", NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME="lo"
    )
    torch.set_num_threads(1)
    timeout = timedelta(seconds=TEST_TIMEOUT_S)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, size, index)


def process_context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["ll_ep", "pytest"])
    return context


def flags_on(rank, which):
    """In the buffers that are made meanwhile, only "all", "odd" or "no" ranks send small calls in cells."""
    has_flags = {"all": True, "odd": rank.index % 2, "no": False}[which]
    return flags_up_to(USUAL_LIMIT * has_flags)


def ranks_with_flags(module, name, arguments):
    """Most tests have small shapes, and so would never reach the stamps."""
    return ("all", "all", "odd", "no")[zlib.crc32(f"{module}{name}{arguments}".encode()) % 4]


def serve(index, folder, pipe):
    join_world(index, WORLD, folder)
    groups = {size: dist.new_group(list(range(size))) for size in range(1, WORLD + 1)}
    for size in (NETWORK_RANKS, WORLD):
        HALVES[size] = [dist.new_group(list(range(first, size, 2))) for first in range(2)]
    while True:
        count, target, module, name, arguments = pipe.recv()
        try:
            rank = Rank(groups[count], target)
            with flags_on(rank, ranks_with_flags(module, name, arguments)):
                getattr(importlib.import_module(module), name).__wrapped__(rank, **arguments)
            for buffer in rank.buffers:
                buffer.destroy()
            if target != "cpu":
                gc.collect()  # A graph that was collected during a later test's capture would break it.
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())


class Pool:
    def __init__(self):
        self.processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        context = process_context()
        self.folder = tempfile.TemporaryDirectory()
        self.pipes = []
        for index in range(WORLD):
            ours, theirs = context.Pipe()
            process = context.Process(target=serve, args=(index, self.folder.name, theirs), daemon=True)
            process.start()
            self.processes.append(process)
            self.pipes.append(ours)

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        if self.processes:
            self.folder.cleanup()
        self.processes = []

    def run(self, count, target, body, arguments):
        if not self.processes:
            self.start()
        running = self.pipes[:count]
        for pipe in running:
            pipe.send((count, target, body.__module__, body.__name__, arguments))
        try:
            while running:
                ready = wait(running, TEST_TIMEOUT_S)
                assert ready, f"ranks {[self.pipes.index(pipe) for pipe in running]} hang"
                for pipe in ready:
                    running.remove(pipe)
                    if failure := pipe.recv():
                        pytest.fail(f"on rank {self.pipes.index(pipe)}:\n{failure}", pytrace=False)
        except BaseException:
            self.stop()  # The others may be waiting for the one that failed.
            raise
