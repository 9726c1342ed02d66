"""A call that is like an earlier one skips the checks in Python, yet must do and refuse just the same."""

from dataclasses import replace
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch

import ll_ep
from ll_ep.low_latency.engine import LowLatencyEngine

from ..harness.local_ranks import make_local_buffers
from ..harness.token_trips import KINDS, TokenTrip
from ..harness.trips import Case, Trip, WeightedTrip
from .low_latency.buffer import emulated_buffer

CASE = Case(hidden=128, experts=3, topk=2, cap=4, tokens=(3,))
TRIPS = {
    "fp8": Trip,
    "bf16": lambda buffer, case: Trip(buffer, replace(case, format="bf16")),
    "weighted": WeightedTrip,
    **{f"token-{kind}": lambda buffer, case, kind=kind: TokenTrip(buffer, case, kind) for kind in KINDS},
    "slot": lambda buffer, case: TokenTrip(buffer, case, slot=1),
    "slot-fp8": lambda buffer, case: TokenTrip(buffer, case, "fp8", slot=0),
}


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def buffer(request, monkeypatch):
    if request.param == "cuda":
        return make_local_buffers(1, CASE.hint(1))[0]
    if not find_spec("ll_ep.native._kernels"):
        pytest.skip("needs a build with the kernels")
    return emulated_buffer(request.getfixturevalue("kernels"), monkeypatch, CASE.hint(1))


def checked_calls():
    start_call = LowLatencyEngine.start_call
    return patch.object(LowLatencyEngine, "start_call", autospec=True, side_effect=start_call)


def run(trip, hooks=True):
    hook = trip.dispatch(return_recv_hook=hooks)
    if hooks:
        hook()
    trip.check_dispatch()
    if isinstance(trip, Trip):
        trip.run_experts()
    hook = trip.combine(return_recv_hook=hooks)
    if hooks:
        assert trip.out.isnan().all()
        hook()
    trip.check_combine()
    return trip


@pytest.mark.parametrize("make", TRIPS.values(), ids=TRIPS)
def test_later_calls_of_any_size_skip_the_checks_and_are_right(buffer, make):
    with checked_calls() as checks:
        run(make(buffer, CASE))
        assert checks.call_count == 4
        for seed, tokens in enumerate((4, 1, 0, 2)):
            run(make(buffer, replace(CASE, tokens=(tokens,), seed=seed)), hooks=seed != 1)
        assert checks.call_count == 4


def shifted(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def by_columns(tensor):
    return tensor.mT.contiguous().mT


@pytest.mark.parametrize(
    ("name", "change"),
    [("x", shifted), ("x", by_columns), ("ids", torch.Tensor.int), ("weights", torch.nn.Parameter)],
)
def test_an_equal_tensor_of_another_form_gives_the_same(buffer, name, change):
    for _ in range(2):
        trip = run(Trip(buffer, CASE))
        setattr(trip, name, change(getattr(trip, name)))
        run(run(trip))


def test_another_shape_and_a_given_out(buffer):
    run(Trip(buffer, CASE))
    for case in (replace(CASE, hidden=64), replace(CASE, topk=1), CASE):
        trip = run(Trip(buffer, case))
        expected = trip.out
        trip.dispatch()
        trip.combine(out=(out := torch.zeros_like(expected)))
        assert trip.out is out and torch.equal(out, expected)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("x", torch.Tensor.half, "dtype"),
        ("x", lambda x: x[:2], "one row per token"),
        ("x", lambda x: x[None], "one row per token"),
        ("x", torch.Tensor.tolist, "must be a tensor"),
        ("x", lambda x: x.to("meta"), "is on meta"),
        ("ids", torch.Tensor.double, "dtype"),
        ("y", lambda y: y[:2], "the shape that dispatch returned"),
        ("y", torch.Tensor.half, "dtype"),
        ("weights", lambda weights: weights[:2], "one per id"),
        ("weights", lambda weights: None, "must be a tensor"),
        ("handle", tuple, "not from this buffer"),
    ],
)
def test_bad_arguments_are_refused_as_ever(buffer, name, change, words):
    trip = run(Trip(buffer, CASE))
    trip.dispatch()
    setattr(trip, name, change(getattr(trip, name)))
    with pytest.raises(ValueError, match=words):
        trip.dispatch() if name in ("x", "ids") else trip.combine()
    run(Trip(buffer, CASE))


def test_calls_out_of_order_are_refused_as_ever(buffer):
    trip = run(Trip(buffer, CASE))
    with pytest.raises(ValueError, match="5 tokens"):
        Trip(buffer, replace(CASE, tokens=(5,))).dispatch()
    hooks = [trip.dispatch(return_recv_hook=True) for _ in range(2)]
    with pytest.raises(RuntimeError, match="two dispatch calls are pending"):
        trip.dispatch()
    with pytest.raises(RuntimeError, match="call its hook first"):
        trip.combine()
    buffer.reset()
    with pytest.raises(RuntimeError, match="dropped"):
        hooks[0]()
    held = run(run(TRIPS["slot"](buffer, CASE)))
    with pytest.raises(ValueError, match="stale"):
        held.combine()


def test_a_handle_can_have_two_combines_pending(buffer):
    trip = run(Trip(buffer, CASE))
    trip.dispatch()
    first_hook, first = trip.combine(return_recv_hook=True), trip.out
    trip.y = -trip.y
    trip.combine(return_recv_hook=True)()
    first_hook()
    assert torch.equal(first.cpu(), trip.expected_out()) and torch.equal(trip.out, -first)


def test_a_dropped_hook_costs_only_its_call_and_a_slow_one_is_received_early(buffer):
    trip = run(Trip(buffer, CASE))
    trip.dispatch(return_recv_hook=True)
    with pytest.raises(RuntimeError, match="call its hook first"):
        trip.combine()
    late_hook = trip.dispatch(return_recv_hook=True)
    for _ in range(2):
        run(Trip(buffer, replace(CASE, seed=1)))
    trip.finish()
    for _ in range(2):
        late_hook()


def test_a_hook_that_a_reset_drops_leaves_nan(buffer):
    trip = run(Trip(buffer, replace(CASE, format="bf16")))
    trip.dispatch()
    hook = trip.combine(return_recv_hook=True, out=torch.zeros_like(trip.out))
    other_hook = trip.dispatch(return_recv_hook=True)
    buffer.reset()
    assert trip.out.isnan().all() and trip.values.isnan().all()
    for dropped in (hook, other_hook):
        with pytest.raises(RuntimeError, match="dropped"):
            dropped()


def test_a_handles_tensors_outlive_it(buffer):
    trip = run(run(Trip(buffer, CASE)))
    ranges = trip.handle[1]
    expected = ranges.clone()
    trip.refill(replace(CASE, seed=5).batches(1))
    for _ in range(3):
        trip.dispatch()
    assert torch.equal(ranges, expected) and not torch.equal(trip.handle[1], expected)


def test_a_fault_is_raised_by_every_later_call(buffer):
    trip = run(Trip(buffer, CASE))
    trip.ids[0, 0] = CASE.experts
    trip.dispatch()
    trip.counts.tolist()  # Waits for it.
    for _ in range(2):
        with pytest.raises(RuntimeError, match="skipped expert id"):
            trip.dispatch()


@pytest.mark.parametrize("end", ["reset", "zeroing", "destroy"])
def test_a_handle_does_not_outlive_a_change_to_its_buffer(buffer, end):
    trip = run(Trip(buffer, CASE))
    trip.dispatch()
    if end == "zeroing":
        memory = buffer.get_local_buffer_tensor(torch.uint8, use_rdma_buffer=True)
        run(trip).dispatch()
        memory.zero_()
    else:
        getattr(buffer, end)()
    with pytest.raises((ValueError, RuntimeError), match=r"from before reset|has been destroyed"):
        trip.combine()


def test_statistics_that_come_later_count_every_call(buffer):
    trip = run(Trip(buffer, CASE))
    statistics = ll_ep.Statistics(buffer, CASE.experts)
    run(run(run(trip)))
    assert torch.equal(statistics.layers[0], 3 * trip.counts)


@pytest.mark.gpu
def test_a_capture_and_another_stream_are_noticed():
    trip = run(Trip(make_local_buffers(1, CASE.hint(1))[0], CASE))
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream), checked_calls() as checks:
        run(run(trip))
        assert checks.call_count == 2
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            trip.dispatch(return_recv_hook=True)()
            trip.combine()
        assert checks.call_count == 5
        graph.replay()
        trip.check_combine()
