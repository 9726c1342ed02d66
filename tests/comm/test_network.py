"""What is particular to ranks on several nodes. The rest of the suite runs on them too."""

import math
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

import ll_ep
from ll_ep.low_latency.layout import SLOTS, BufferLayout, Stages

from ..harness import reference
from ..harness.ranks import NETWORK_RANKS, RANKS_PER_NODE, Rank, join_world, on_ranks, turn_to_start_nvshmem
from ..harness.token_trips import TokenTrip
from ..harness.trips import Case, Trip

CASE = Case()
NETWORKS = list(RANKS_PER_NODE)
MESSAGE_HEADER_BYTES = 32


def bytes_put(buffer):
    return buffer._low_latency.backend.network_bytes()


@on_ranks(NETWORK_RANKS, only=NETWORKS)
def test_nvshmem_carries_each_remote_row_once_and_no_same_node_one(rank):
    case = Case(hidden=1024, experts=16, topk=6, cap=20)
    trip = Trip(rank.buffer(case), case)
    counts_bytes, fp8_row_bytes = 128, 1024 + 128  # 4 counts, and a row's 8 scales, each take a line.

    def chosen(source, target):
        experts = torch.tensor(reference.experts_of(target, rank.size, case.experts))
        return torch.isin(trip.batches[source].ids, experts)

    dispatched, combined = [0] * rank.size, [0] * rank.size
    for peer in range(rank.size):
        if peer // rank.ranks_per_node != rank.index // rank.ranks_per_node:
            asked = chosen(rank.index, peer)
            routing = counts_bytes + 128 * math.ceil(8 * int(asked.sum()) / 128)
            dispatched[peer] = MESSAGE_HEADER_BYTES + routing + int(asked.any(1).sum()) * fp8_row_bytes
            combined[peer] = (
                dispatched[peer]
                + MESSAGE_HEADER_BYTES
                + int(chosen(peer, rank.index).sum()) * 2 * case.hidden
            )
    assert sum(map(bool, dispatched)) == rank.size - rank.ranks_per_node
    trip.dispatch()
    assert bytes_put(trip.buffer) == dispatched
    trip.finish()
    assert bytes_put(trip.buffer) == combined


@pytest.mark.parametrize("shrink", [False, True])
@on_ranks(NETWORK_RANKS, only=NETWORKS)
def test_a_combine_that_outgrows_the_staging_goes_in_rounds(rank, shrink):
    case = Case(hidden=2048, experts=32, topk=8, cap=300, tokens=(300,))
    buffer = rank.buffer(case, enable_shrink=shrink, max_sms=7)
    layout = replace(BufferLayout.within(case.hint(rank.size), rank.size), shrink=shrink, networked=True)
    stages = Stages.of(layout, buffer._low_latency.backend.runtime.region.nodes, rank.index)
    assert case.cap * case.topk * 2 * case.hidden > stages.parts * stages.combine_stage_bytes
    assert 0 <= buffer.nbytes - layout.nbytes <= 4096
    for seed in range(3):
        batches = replace(case, experts=8, seed=seed).batches(rank.size)
        Trip(buffer, case, batches).run()
        TokenTrip(buffer, case, batches=batches).run()


@on_ranks(NETWORK_RANKS, only=["2x2"])
def test_staging_past_two_to_the_31(rank):
    layout = replace(BufferLayout.within(1 << 30, rank.size), networked=True)
    assert layout.staging_offset + SLOTS * layout.staging_bytes > 2**31  # Where combine's begins.
    buffer = rank.buffer(CASE, nbytes=1 << 30)
    for seed in range(2):
        Trip(buffer, replace(CASE, seed=seed)).run()


@on_ranks(NETWORK_RANKS, only=["2x2"])
def test_nodes_of_unequal_size_and_nvlink_turned_off(rank):
    for options, same_node in (
        ({"ranks_per_node": 3}, [0, 1, 2] if rank.index < 3 else [3]),
        ({"ranks_per_node": None, "allow_nvlink_for_low_latency_mode": False}, [rank.index]),
    ):
        buffer = rank.buffer(CASE, **options)
        for seed in range(3):
            Trip(buffer, replace(CASE, seed=seed)).run()
        assert [peer for peer, count in enumerate(bytes_put(buffer)) if not count] == same_node


@pytest.mark.parametrize("has_fabric", [False, True])
@on_ranks(NETWORK_RANKS, only=["2x2"])
def test_machines_that_may_use_a_fabric(rank, has_fabric):
    """With a fabric they map each other's memory. With none they take NVSHMEM."""
    from ll_ep.comm import memory

    def peer_memory(*arguments, fabric, real=memory.PeerMemory):
        assert fabric
        if has_fabric:
            return real(*arguments, fabric=False)  # These machines are one, so descriptors do as well.
        real(*arguments, fabric=True).close()  # This raises, unless the driver does have a fabric.
        raise memory.Unshareable("there is no fabric")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "machine_identity", lambda: f"node {rank.index // 2}")
        patch.setattr(memory, "PeerMemory", peer_memory)
        buffer = rank.buffer(CASE, ranks_per_node=None, allow_mnnvl=True)
    assert Trip(buffer, CASE).run().buffer.backend == "cuda"
    # NVSHMEM maps the memory of these "machines" too, so no count of puts would tell the two apart.
    assert isinstance(buffer._low_latency.backend.runtime.region, memory.HeapMemory) is not has_fabric


@on_ranks(NETWORK_RANKS, only=["4x1"])
def test_the_ranks_may_be_in_another_order_than_in_nvshmem(rank):
    class Reversed:
        def Get_rank(self):
            return rank.size - 1 - rank.index

        def Get_size(self):
            return rank.size

        def allgather(self, value):
            values = [None] * rank.size
            dist.all_gather_object(values, value, rank.group)
            return values[::-1]

    buffer = ll_ep.Buffer(
        None, 0, CASE.hint(rank.size), True, comm=Reversed(), ranks_per_node=2, timeout_s=30
    )
    assert any(bytes_put(Trip(buffer, CASE).run().buffer))


@turn_to_start_nvshmem()
def run_in_new_processes(function, folder, *arguments):
    """Each has an NVSHMEM that has not been started."""
    script = f"import sys, {__name__} as t; t.{function.__name__}(int(sys.argv[1]), *sys.argv[2:])"
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", script, str(index), folder, *arguments],
            cwd=Path(__file__).parents[2],
        )
        for index in range(2)
    ]
    try:
        assert [process.wait(45) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


def fail_in_set_up(index, folder, variable, value, message):
    join_world(index, 2, folder)
    rank = Rank(dist.group.WORLD, "cuda")
    if index == 1:
        os.environ[variable] = value
    from ll_ep.comm import memory

    memory.NVSHMEM_SETUP_S = 10
    start = time.monotonic()
    with pytest.raises(RuntimeError, match=message):
        rank.buffer(CASE, ranks_per_node=1, timeout_s=10)
    assert time.monotonic() - start < 20
    with pytest.raises(RuntimeError, match="restart the process"):
        rank.buffer(CASE, ranks_per_node=1)
    Trip(rank.buffer(CASE), CASE).run()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "mistake",
    [
        ("NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME", "no-such-interface", "nvshmemx_get_uniqueid failed"),
        # The tests name no remote transport, so this leaves none. NVSHMEM then waits for ever on both ranks.
        ("NVSHMEM_DISABLE_P2P", "1", "NVSHMEM prints the cause"),
    ],
    ids=["no-interface", "no-transport"],
)
def test_nvshmem_that_fails_to_start_on_one_rank_raises_on_all(tmp_path, mistake):
    run_in_new_processes(fail_in_set_up, tmp_path, *mistake)


def share_nvshmem_with_torch(index, folder, first):
    import torch.distributed._symmetric_memory as symmetric

    join_world(index, 2, folder)
    rank = Rank(dist.group.WORLD, "cuda")
    symmetric.set_backend("NVSHMEM")

    def use_torch():
        """torch's collectives need NVSHMEM's teams, which ranks that share a GPU lack."""
        return symmetric.empty(1 << 20, device=rank.device).fill_(index + 1)

    kept = [use_torch()] if first == "torch" else []
    buffer = rank.buffer(CASE, ranks_per_node=1)
    Trip(buffer, CASE).run()
    kept.append(use_torch())
    assert any(bytes_put(Trip(buffer, replace(CASE, seed=1)).run().buffer))
    buffer.destroy()
    kept.append(use_torch())
    Trip(rank.buffer(CASE, ranks_per_node=1), CASE).run()
    assert all((tensor == index + 1).all() for tensor in kept)


@pytest.mark.gpu
@pytest.mark.parametrize("first", ["torch", "ll_ep"])
def test_torch_uses_nvshmem_in_the_same_process(tmp_path, first):
    run_in_new_processes(share_nvshmem_with_torch, tmp_path, first)


@on_ranks(NETWORK_RANKS, only=["2x2"])
def test_kernels_that_cannot_be_built_on_one_rank_are_an_obstacle_on_all(rank):
    with pytest.MonkeyPatch.context() as patch:
        if rank.index == 2:
            patch.setattr("ll_ep.comm.nvshmem.world.cubin_of", Mock(side_effect=RuntimeError("no such GPU")))
        with pytest.raises(RuntimeError, match="rank 2 cannot use NVSHMEM: no such GPU"):
            rank.buffer(CASE, backend="cuda")


@on_ranks(2, only=["cpu"])
def test_queue_pairs_may_be_a_float_or_none(rank):
    for count in (4.0, None, 0):
        Trip(rank.buffer(CASE, num_qps_per_rank=count), CASE).run()


def test_nodes_are_sets_of_ranks_that_all_map_each_other():
    pytest.importorskip("cuda.bindings")
    from ll_ep.comm.nvshmem.heap import nodes_of

    assert nodes_of([[0, 2], [1, 3], [0, 2], [1, 3]]) == [0, 1, 0, 1]
    assert nodes_of([[0, 1], [0, 1, 2], [1, 2]]) == [0, 0, 2]
    assert nodes_of([[0, 1], [1]]) == [0, 1]
