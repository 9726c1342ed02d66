"""Small calls, whose flags travel inside the data, beside large ones and as one kernel."""

from dataclasses import replace

import pytest
import torch

from ..harness.ranks import flags_on, on_ranks
from ..harness.token_trips import KINDS, TokenTrip
from ..harness.trips import FORMATS, Case, Trip, WeightedTrip, as_bits
from .test_quantised_dispatch import QuantisedTrip

CASE = Case(hidden=7168, experts=12, topk=8, cap=80)
# By rank. With no hook, up to 9 tokens have flags, or 24 where each rank returns one row.
MIXES = [(1, 2, 0), (3, 80, 20), (80, 1, 70)]


def default_buffer(rank, case):
    with flags_on(rank, "all"):
        return rank.buffer(case)


@pytest.mark.parametrize("tokens", MIXES)
@on_ranks(3, only=["cuda"], one_node=True)
def test_each_rank_chooses_by_its_own_tokens(rank, tokens):
    buffer, case = default_buffer(rank, CASE), replace(CASE, tokens=tokens)
    trips = [
        kind(buffer, replace(case, format=name))
        for kind, name in zip([Trip, WeightedTrip] * 2, FORMATS, strict=True)
    ]
    trips += [
        TokenTrip(buffer, case, kind, slot=slot) for kind, slot in zip(KINDS, (None, 0, 1, None), strict=True)
    ]
    for number, trip in enumerate(trips):
        # Ranks need not agree on hooks either.
        if hook := trip.dispatch(return_recv_hook=(number + rank.index) % 3 == 0):
            hook()
        trip.finish()
    for name in ("mxfp8", "nvfp4"):
        trip = QuantisedTrip(buffer, replace(case, format="bf16"), case.batches(rank.size), name)
        trip.dispatch()
        trip.check_dispatch()
    buffer.check()


@pytest.mark.parametrize("slot", [None, 0])
@on_ranks(2, only=["cuda"], one_node=True)
def test_bytes_arrive_bit_for_bit_even_if_they_look_like_flags(rank, slot):
    case = Case(hidden=1024, experts=2, topk=2, cap=6)
    buffer = default_buffer(rank, case)
    ids = torch.arange(2, device=rank.device).repeat(case.cap, 1)
    for call in range(1, 7):
        # Negative zeros, NaNs, and the flags of this call and of the next in its slot.
        patterns = torch.tensor([0, -1, 0x80008000 - 2**32, *(call + step - 2**31 for step in (0, 2, call))])
        words = patterns.int().to(rank.device)[:, None]
        x = tuple(
            words.repeat(1, width).view(dtype) for width, dtype in ((256, torch.uint8), (8, torch.float32))
        )
        received, _, _, handle, _ = buffer.dispatch_tokens(x, ids, ids.float(), case.cap, 2, slot=slot)
        for ours, sent in zip(received, x, strict=True):
            assert torch.equal(as_bits(ours), as_bits(sent).repeat(rank.size, 1))
        buffer.combine_tokens(torch.zeros(2 * case.cap, 1024, device=rank.device).bfloat16(), handle)
    buffer.check()


@pytest.mark.parametrize(("tokens", "hook", "kernels"), [(4, False, 2), (2, True, 4), (80, False, 4)])
@on_ranks(1, only=["cuda"], one_node=True)
def test_only_a_small_call_with_no_hook_is_one_kernel(rank, tokens, hook, kernels):
    trip = Trip(default_buffer(rank, CASE), replace(CASE, tokens=(tokens,))).run()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
        for call in (trip.dispatch, trip.combine):
            if receive := call(return_recv_hook=hook):
                receive()
        torch.cuda.synchronize()
    assert sum("ll_ep::" in event.name for event in trace.events()) == kernels
    trip.check_combine()
