"""What a program that shards its own model needs beside dispatch and combine."""

import pytest
import torch

from ll_ep import Permutation, dequantise, permute, unpermute

from ..harness import reference
from ..harness.ranks import on_ranks
from ..harness.trips import Case

# The relative error that e4m3's three bits of mantissa allow.
MOST_ERROR = 2**-4
FORMATS = [{}, {"round_scale": True}, {"round_scale": True, "use_ue8m0": True}, {"use_mxfp8": True}]


def e4m3(*size):
    return torch.ones(size).to(torch.float8_e4m3fn)


@on_ranks(3, only=["cpu", "cuda"])
def test_local_experts_are_those_whose_rows_arrive(rank):
    for experts in (2, 3, 8):
        buffer = rank.buffer(case := Case(experts=experts, topk=1))
        own = buffer.local_experts(experts)
        assert list(own) == reference.experts_of(rank.index, rank.size, experts)
        ids = torch.arange(experts, device=rank.device)[:, None]
        x = ids.expand(-1, case.hidden).bfloat16()
        rows = buffer.low_latency_dispatch(x, ids, case.cap, experts, use_fp8=False)[0]
        assert rows[:, 0, 0].tolist() == list(own)
    with pytest.raises(ValueError, match="num_experts is 0"):
        buffer.local_experts(0)


@pytest.mark.parametrize("hidden", [24, 264, 1024])
@on_ranks(1, only=["cpu", "cuda"], one_node=True)
def test_dequantised_rows_are_those_that_were_sent(rank, hidden):
    buffer = rank.buffer(case := Case(hidden=hidden, experts=1, topk=1))
    generator = torch.Generator().manual_seed(hidden)
    # Groups of unlike size, so that another group's scale would show.
    sizes = (
        2.0 ** torch.randint(-8, 8, (case.cap, 8), generator=generator).repeat_interleave(128, 1)[:, :hidden]
    )
    x = ((1 + torch.rand(case.cap, hidden, generator=generator)) * sizes).bfloat16().to(rank.device)
    ids = x.new_zeros(case.cap, 1, dtype=torch.int64)
    for options in [*FORMATS, {"use_fp8": False}]:
        by_expert = buffer.low_latency_dispatch(x, ids, case.cap, 1, **options)[0]
        by_token = buffer.dispatch_tokens(x, ids, ids.float(), case.cap, 1, **{"use_fp8": True, **options})[0]
        for rows in (by_expert, by_token):
            exact = dequantise(rows, torch.float32)
            torch.testing.assert_close(exact.view_as(x), x.float(), rtol=MOST_ERROR, atol=0)
            assert torch.equal(dequantise(rows), exact.bfloat16())


def test_exponents_that_fit_both_formats_need_their_group_size():
    rows = e4m3(1, 64), torch.tensor([[127, 0, 0, 0]], dtype=torch.uint8)
    with pytest.raises(ValueError, match="values_per_scale=128 for FP8, or 32"):
        dequantise(rows)
    assert dequantise(rows, values_per_scale=128).tolist() == [[1] * 64]
    assert dequantise(rows, torch.float32, values_per_scale=32).tolist() == [[1] * 32 + [2**-127] * 32]


@pytest.mark.parametrize("scales", [torch.ones(0, 8), torch.ones(0, 2, dtype=torch.int32)])
def test_no_rows(scales):
    assert dequantise((e4m3(0, 1024), scales)).shape == (0, 1024)


@pytest.mark.parametrize(
    ("rows", "size", "message"),
    [
        (e4m3(2, 256), None, "no scales"),
        ((torch.ones(2, 128, dtype=torch.uint8), e4m3(2, 16)), None, "only FP8 and MXFP8"),
        ((e4m3(2, 256), torch.ones(1, 2)), None, "the same rows of both"),
        ((e4m3(2, 256), torch.ones(2, 1)), None, "not one for each 128 values"),
        ((e4m3(2, 256), torch.ones(2, 2)), 0, "at least 1"),
    ],
)
def test_rows_that_cannot_be_dequantised(rows, size, message):
    with pytest.raises(ValueError, match=message):
        dequantise(rows, values_per_scale=size)


@on_ranks(3, only=["cpu", "cuda"])
@pytest.mark.parametrize("absent_id", [-1, 100])
def test_a_permutation_takes_token_major_ids_as_they_are(rank, absent_id):
    buffer = rank.buffer(case := Case(experts=8, topk=2))
    ids = torch.arange(8, device=rank.device).view(4, 2)
    x, weights = torch.ones(4, case.hidden, device=rank.device).bfloat16(), ids + 1.0
    rows, ids, received, handle, _ = buffer.dispatch_tokens(x, ids, weights, case.cap, 8, absent_id=absent_id)
    permutation = Permutation(ids, own := buffer.local_experts(8))
    assert permutation.counts.tolist() == [rank.size] * len(own)
    y = unpermute(permute(rows, permutation)[0], permutation, received)
    assert buffer.combine_tokens(y, handle)[0][:, 0].tolist() == weights.sum(1).tolist()
    with pytest.raises(ValueError, match="is -2"):
        Permutation(ids.fill_(-2), own)
