"""dispatch_tokens and combine_tokens."""

import random
from dataclasses import replace

import pytest
import torch

import ll_ep

from ..harness.ranks import on_ranks
from ..harness.token_trips import KINDS, TokenTrip
from ..harness.trips import Case, Trip
from .test_faults import error_of
from .test_graphs import capture
from .test_inputs import every_other, off_by_one, transposed
from .test_refusals import refuses

CASE = Case(tokens=(5, 8))


@on_ranks(2, one_node=True)
def test_a_trip_worked_out_by_hand(rank):
    buffer = rank.buffer(Case(hidden=8, experts=4, topk=2, cap=2))
    x = torch.full((1, 8), 1.0 + rank.index, dtype=torch.float16, device=rank.device)
    ids = torch.tensor([[[3, 0]], [[2, 3]]][rank.index], device=rank.device)
    weights = torch.tensor([[0.5, 4.0]], device=rank.device)
    rows, ids, weights, handle, _ = buffer.dispatch_tokens(x, ids, weights, 2, 4)
    nothing = [-1, -1]
    assert (
        ids.tolist()
        == [[[-1, 0], nothing, nothing, nothing], [[3, -1], nothing, [2, 3], nothing]][rank.index]
    )
    assert weights.sum(1).tolist() == [[4, 0, 0, 0], [0.5, 0, 4.5, 0]][rank.index]
    out, _ = buffer.combine_tokens(rows * weights.sum(1, keepdim=True).half(), handle)
    assert out.tolist() == [[[4.5, 9.0][rank.index]] * 8]


@on_ranks(2)
def test_another_id_can_stand_for_no_expert(rank):
    case = replace(CASE, cap=80, tokens=(5, 70))
    buffer = rank.buffer(case)
    counts = torch.zeros(len(buffer.local_experts(case.experts)), dtype=torch.int32, device=rank.device)
    for slot, id_type, hooked in [
        (None, torch.int64, False),
        (0, torch.int32, False),
        (1, torch.int64, True),
    ]:
        trip = TokenTrip(buffer, case, slot=slot)
        trip.inputs[-2] = trip.inputs[-2].to(id_type)
        options = {"return_recv_hook": hooked, "cumulative_local_expert_recv_stats": counts.zero_()}
        if hook := trip.dispatch(absent_id=case.experts, **options):
            hook()
        assert trip.ids.min() >= 0 and counts.sum() == (trip.ids < case.experts).sum()
        trip.ids = trip.ids.where(trip.ids != case.experts, -1)
        trip.finish()
    with pytest.raises(ValueError, match="absent_id is -2"):
        trip.dispatch(absent_id=-2)


@pytest.mark.parametrize("ranks", [1, 3])
@on_ranks(None)
def test_any_shape_between_expert_major_calls(rank):
    choose = random.Random(3)
    buffer = rank.buffer(Case(hidden=32768, experts=4096, topk=32, cap=12))
    for seed in range(24):
        cap = choose.randint(1, 12)
        case = Case(
            hidden=choose.choice([8, 136, 2880, 8200, 32768]),
            experts=choose.choice([2, 7, 4096]),
            topk=choose.choice([1, 3, 8, 32]),
            cap=cap,
            tokens=tuple(choose.choice([0, cap, choose.randint(0, cap)]) for _ in range(rank.size)),
            seed=seed,
        )
        batches = case.batches(rank.size)
        for batch in batches:
            batch.ids[::2, 0] = batch.ids[1:2] = -1
            batch.weights[batch.ids == -1] = torch.nan
        TokenTrip(buffer, case, KINDS[seed % len(KINDS)], batches).run()
        if choose.random() < 0.3:
            Trip(buffer, Case(seed=seed)).run()
    buffer.check()


@on_ranks(3)
def test_the_hint_holds_the_worst_routing_with_two_calls_pending(rank):
    case = Case(hidden=64, experts=3, topk=32, cap=40, tokens=(40, 40, 40))
    buffer = rank.buffer(case)
    trips = [TokenTrip(buffer, replace(case, seed=seed), kind) for seed, kind in enumerate(("bf16", "fp8"))]
    for call, check in (
        (TokenTrip.dispatch, TokenTrip.check_dispatch),
        (TokenTrip.combine, TokenTrip.check_combine),
    ):
        hooks = [call(trip, return_recv_hook=True) for trip in trips]
        with pytest.raises(RuntimeError, match="calls are pending"):
            call(trips[0])
        for hook, trip in zip(hooks[::-1], trips[::-1], strict=True):
            hook()
            check(trip)


@on_ranks(2)
def test_any_strides_offset_and_id_type(rank):
    buffer = rank.buffer(CASE)
    for disguise in (transposed, every_other, off_by_one):
        for kind in ("fp16", "mxfp8"):
            trip = TokenTrip(buffer, CASE, kind)
            trip.inputs[-2] = trip.inputs[-2].int()
            trip.inputs = [
                disguise(each.view(torch.uint8)).view(each.dtype) if each.itemsize == 1 else disguise(each)
                for each in trip.inputs
            ]
            out = disguise(torch.zeros_like(trip.run().out))
            trip.combine(out=out)
            assert trip.out is out
            trip.check_combine()


@on_ranks(2)
def test_a_bad_id_makes_its_token_nan_and_is_reported(rank):
    batches = CASE.batches(rank.size)
    for batch in batches:
        batch.ids[3, 1] = 2**32
    trip = TokenTrip(rank.buffer(CASE), CASE, batches=batches).run()
    assert trip.out[3].isnan().all()
    with pytest.raises(RuntimeError, match=f"id {2**32} of token 3"):
        trip.buffer.check(wait=False)


@pytest.mark.parametrize(
    ("kinds", "topks", "field"),
    [
        (("bf16", "fp16"), (3, 3), "format"),
        (("fp8", "mxfp8"), (3, 3), "bytes of scales"),
        (KINDS[:1] * 2, (2, 3), "top-k"),
    ],
)
@on_ranks(2)
def test_ranks_that_disagree(rank, kinds, topks, field):
    trip = TokenTrip(rank.buffer(CASE), replace(CASE, topk=topks[rank.index % 2]), kinds[rank.index % 2])
    assert f" on {field} (" in str(error_of(trip.buffer, trip.dispatch))


@pytest.mark.parametrize(
    ("part", "dtype"),
    [(0, torch.float8_e5m2), (0, torch.int8), (1, torch.int32)],
    ids=["e5m2", "int8", "scales"],
)
@on_ranks(2)
def test_ranks_that_disagree_on_an_element_type_of_the_same_size(rank, part, dtype):
    trip = TokenTrip(rank.buffer(CASE), CASE, "fp8")
    if rank.index == 1:
        trip.inputs[part] = trip.inputs[part].view(dtype)
    message = str(error_of(trip.buffer, trip.dispatch))
    assert " on format (" in message and str(dtype) in message


@on_ranks(2)
def test_a_silent_peer_is_named(rank):
    trip = TokenTrip(rank.buffer(CASE, timeout_s=0.5), CASE)
    if rank.index == 0:
        assert error_of(trip.buffer, trip.dispatch, ll_ep.PeerTimeout).ranks == list(range(1, rank.size))
    rank.barrier()


@on_ranks(2)
def test_refused_calls_change_no_state(rank):
    trip = TokenTrip(rank.buffer(CASE), CASE, "fp8").run()
    other_layout = Trip(trip.buffer, CASE).run()
    values, scales, ids, weights = trip.inputs
    good = {"x": (values, scales), "topk_idx": ids, "topk_weights": weights, "num_experts": 8}
    mistakes = [
        ({"x": values}, "must have torch.bfloat16 or torch.float16"),
        ({"x": (values.half(), scales)}, "must have torch.float8_e4m3fn"),
        ({"x": (values, scales[:1])}, "one row for each"),
        ({"x": (values, scales.byte())}, "a multiple of 4 bytes"),
        ({"x": (values, scales.repeat(1, 100))}, "this call needs"),
        ({"topk_weights": weights[:, :1]}, "one per id"),
        ({"num_max_dispatch_tokens_per_rank": 4}, "raise that cap"),
    ]
    refuses(trip.buffer.dispatch_tokens, {**good, "num_max_dispatch_tokens_per_rank": 8}, mistakes)
    mistakes = [
        ({"x": trip.out}, rf"must have \[{8 * rank.size}, 264\]"),
        ({"out": trip.out.half()}, "out has dtype torch.float16"),
        ({"handle": other_layout.handle}, "not from this buffer's dispatch_tokens"),
    ]
    refuses(trip.buffer.combine_tokens, {"x": trip.rows[0].bfloat16(), "handle": trip.handle}, mistakes)
    trip.run()


@on_ranks(2, only=["cuda"])
def test_graphs_replay_with_new_inputs(rank):
    trip = TokenTrip(rank.buffer(CASE), CASE, "fp8")
    send, hook = capture(lambda: trip.dispatch(return_recv_hook=True))
    rest = capture(lambda: (hook(), trip.combine()))[0]
    for seed in range(3):
        trip.refill(replace(CASE, seed=seed).batches(rank.size))
        send.replay()
        rest.replay()
        trip.check_dispatch()
        trip.check_combine()
