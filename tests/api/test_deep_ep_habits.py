"""What programs do with DeepEP's objects, beyond its calls' signatures."""

import pytest
import torch

from ll_ep import EventOverlap

from ..harness import normal_trips
from ..harness.ranks import on_ranks
from ..harness.trips import Case, Trip


@on_ranks(4)
@pytest.mark.parametrize("is_bounded", [False, True])
def test_a_normal_handle_unpacks_as_deep_eps_tuple(rank, is_bounded):
    case = normal_trips.Case()
    ranks_per_node = rank.ranks_per_node or (2 if rank.target == "cpu" and is_bounded else None)
    trip = normal_trips.Trip(normal_trips.normal_buffer(rank, case, ranks_per_node=ranks_per_node), case)
    layout = trip.layout()[0]
    trip.dispatch(layout=layout, num_worst_tokens=case.worst(4) * is_bounded)
    rows = torch.stack([trip.chosen(each.ids, rank.index).any(1).sum() for each in trip.everyone]).cumsum(0)
    if ranks_per_node:
        assert len(trip.handle) == 10 and trip.handle[0] is layout["is_token_in_rank"]
        assert trip.handle[-4].tolist() == rows.tolist()
    else:
        by_receiver, _, _, _, in_rank, _ = trip.handle
        assert by_receiver[:, rank.index].tolist() == rows.tolist() and in_rank is layout["is_token_in_rank"]


@on_ranks(3, only=["cpu", "cuda"], one_node=True)
@pytest.mark.parametrize("shrinks", [False, True])
def test_cleaning_masks_a_silent_peer_only_with_shrink(rank, shrinks):
    buffer = rank.buffer(case := Case(), enable_shrink=shrinks, timeout_s=3)
    sizes, masks = (case.cap, case.hidden, case.experts), torch.ones(3, dtype=torch.int32, device=rank.device)
    if shrinks:
        buffer.clean_low_latency_buffer(*sizes)
        Trip(buffer, case).run()
    if rank.index < 2:
        buffer.clean_low_latency_buffer(*sizes)
        buffer.check()
    if rank.index < 2 and shrinks:
        buffer.low_latency_query_mask_buffer(masks)
        assert masks.tolist() == [0, 0, 1]
    rank.barrier()


def test_an_event_calls_its_hook_once_after_a_wait():
    event, calls = EventOverlap(extra_tensors=(torch.ones(1),)), []
    event.register_hook_after_wait(lambda: calls.append("first") or "results")
    with pytest.raises(RuntimeError, match="has a hook already"):
        event.register_hook_after_wait(list)
    assert [event.current_stream_wait(), event.current_stream_wait()] == ["results", None]
    event.register_hook_after_wait(lambda: calls.append("second"))
    with event(release_handle=True):
        assert calls == ["first"]
    assert (calls, event.extra_tensors) == (["first", "second"], None)
