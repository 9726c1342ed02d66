"""Set-up that fails, groups that cannot work, what a buffer listens on, and the cache of kernels."""

import ipaddress
import os
import sys
import time
from contextlib import nullcontext, suppress
from pathlib import Path
from unittest.mock import patch

import pytest
import torch.distributed as dist

import ll_ep
from ll_ep.comm import rendezvous
from ll_ep.comm.exchange import Exchange

from ..harness.local_ranks import make_local_buffers, on_threads
from ..harness.ranks import on_ranks, process_context
from ..harness.trips import Case, Trip

CASE = Case()


@pytest.mark.parametrize("mishap", ["refused", "late", "disagrees"])
@on_ranks(3, only=["cpu", "cuda"], one_node=True)
def test_a_failed_creation_can_be_tried_again(rank, mishap):
    is_odd = rank.index == 1
    rank.barrier()
    with patch.object(rendezvous, "MIN_SETUP_TIMEOUT_S", 0):
        if mishap == "disagrees":
            with pytest.raises(ValueError, match=r"disagree on low_latency_mode \(True and False\)"):
                ll_ep.Buffer(rank.group, 4096, 4096, not is_odd, device=rank.device, timeout_s=30)
        elif not is_odd:
            with pytest.raises(ll_ep.PeerTimeout) as raised:
                rank.buffer(CASE, timeout_s=1 + rank.index / 4)
            assert raised.value.ranks == [1]
        rank.barrier()
        if is_odd and mishap != "disagrees":
            with pytest.raises(ValueError if mishap == "refused" else ll_ep.PeerTimeout):
                rank.buffer(CASE, timeout_s=0 if mishap == "refused" else 0.2)
    rank.barrier()
    Trip(rank.buffer(CASE), CASE).run()


def test_a_rank_that_tries_again_meets_one_that_is_still_waiting(monkeypatch):
    monkeypatch.setattr(rendezvous, "MIN_SETUP_TIMEOUT_S", 0)
    store, failures = dist.HashStore(), []

    def meet(rank):
        while rank == 2 and len(failures) < 2:
            time.sleep(0.01)
        while True:
            timeout_s = 0.05 if rank == 0 and len(failures) < 2 else 30
            try:
                ranks = rendezvous.Rendezvous(dist.ProcessGroup(store, rank, 3), None, timeout_s)
                return ranks.attempt("buffer").gather(rank)
            except ll_ep.PeerTimeout:
                failures.append(rank)

    assert on_threads([lambda rank=rank: meet(rank) for rank in range(3)]) == [[0, 1, 2]] * 3
    assert failures == [0, 0]


def refuse_a_fake_group():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    with pytest.raises(ValueError, match="fake backend"):
        ll_ep.Buffer(dist.group.WORLD, 4096, device="cpu")


@on_ranks(3, only=["cuda"], one_node=True)
def test_peer_memory_whose_stores_vanish_is_not_used(rank):
    with patch("ll_ep.comm.region.store_word_at_each") if rank.index == 1 else nullcontext():
        with pytest.raises(RuntimeError, match="GPU of rank 1 writes to that of rank 0 does not arrive"):
            rank.buffer(CASE, backend="cuda")
        assert rank.buffer(CASE).backend == "torch"
    assert Trip(rank.buffer(CASE), CASE).run().buffer.backend == "cuda"


@on_ranks(2, only=["nccl"])
def test_no_rank_calls_nccl_while_one_runs_on_before_its_hook(rank):
    trip = Trip(rank.buffer(CASE), CASE)
    with patch.object(
        Exchange, "_move_over_nccl", autospec=True, side_effect=Exchange._move_over_nccl
    ) as moved:
        if hook := trip.dispatch(return_recv_hook=rank.index == 1):
            hook()
        assert moved.call_count == 0
        trip.finish()
        assert moved.call_count == 1


def test_groups_that_cannot_work_are_refused_by_name():
    class Storeless(dist.ProcessGroup):
        pass

    for arguments, message in (
        ({"group": Storeless(0, 2)}, "group is a Storeless with no store"),
        ({"group": dist.GroupMember.NON_GROUP_MEMBER}, "a process group that this rank is in"),
        ({"group": None, "comm": "world"}, "comm is 'world', which lacks"),
    ):
        with pytest.raises(ValueError, match=message):
            ll_ep.Buffer(num_nvl_bytes=4096, device="cpu", **arguments)
    process = process_context().Process(target=refuse_a_fake_group)
    process.start()
    process.join()
    assert process.exitcode == 0


@on_ranks(2, one_node=True)
def test_a_wrapped_group_is_reached_through_the_functions_that_unwrap_it(rank):
    class Wrapped(dist.ProcessGroup):
        pass

    gather, wrapped = dist.all_gather_object, Wrapped(rank.index, rank.size)

    def unwrapping(values, value, group):
        assert group is wrapped
        gather(values, value, rank.group)

    with patch.object(dist, "all_gather_object", unwrapping):
        buffer = rank.buffer(CASE, group=wrapped)
        assert buffer.group is wrapped
        Trip(buffer, CASE).run()
        buffer.reset()
    Trip(buffer, CASE).run()


def listening_addresses():
    """Of this process's TCP sockets, by inode."""
    ours = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            ours.add(os.readlink(descriptor))
    found = {}
    for table in Path("/proc/self/net").glob("tcp*"):
        for _, local, _, state, *_, inode in (
            line.split()[:10] for line in table.read_text().splitlines()[1:]
        ):
            if state == "0A" and f"socket:[{inode}]" in ours:
                words = bytes.fromhex(local.split(":")[0])
                found[inode] = ipaddress.ip_address(
                    b"".join(words[at : at + 4][::-1] for at in range(0, len(words), 4))
                )
    return found


@pytest.mark.skipif(sys.platform != "linux", reason="reads sockets in /proc")
def test_ranks_on_one_machine_listen_on_loopback_alone(monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    before = listening_addresses()
    buffers = make_local_buffers(2, CASE.hint(2), device="cpu")
    added = [address for inode, address in listening_addresses().items() if inode not in before]
    assert len(added) == 3  # The store, and gloo on each rank.
    assert all(address.is_loopback for address in added)
    on_threads([Trip(buffer, CASE).run for buffer in buffers])


def test_the_key_of_a_compiled_kernel_covers_its_headers_and_architecture(tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings")
    from ll_ep.comm.nvshmem import compiler
    from ll_ep.comm.nvshmem.installation import Installation

    files = [
        tmp_path / name for name in ("device.a", "nvshmem/device/deep/put.cuh", "toolkit/cuda/std/cstdint")
    ]
    for file in files:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("one")
    installation = Installation(tmp_path / "host.so", files[0], (tmp_path / "nvshmem", tmp_path / "toolkit"))
    monkeypatch.setattr(compiler, "find_installation", lambda: installation)
    monkeypatch.setattr(compiler.nvrtc, "nvrtcVersion", lambda: (13, 0))
    monkeypatch.setattr(compiler.nvjitlink, "version", lambda: (13, 0))

    def key(architecture="sm_90"):
        return compiler.cache_key("normal/kernels.nvshmem.cu", architecture)

    keys = [key(), key("sm_80")]
    assert key() == keys[0]
    for file in files:
        file.write_text("two")
        keys.append(key())
    monkeypatch.setattr(compiler.nvjitlink, "version", lambda: (13, 1))
    assert len({*keys, key()}) == 6
