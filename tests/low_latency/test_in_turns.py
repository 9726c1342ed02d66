"""Many ranks in one process, taking turns, so that no kernel ever waits. compute-sanitizer runs these."""

from dataclasses import replace
from itertools import product

import pytest
import torch

from ..harness.flags import flags_up_to
from ..harness.local_ranks import make_local_buffers
from ..harness.token_trips import KINDS, TokenTrip
from ..harness.trips import FORMATS, Case, Trip, WeightedTrip
from .test_quantised_dispatch import QuantisedTrip

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("ranks", "max_sms", "case"),
    [
        (1, None, Case(hidden=8, experts=1, topk=1, cap=1)),
        (2, 2, Case(hidden=8200, experts=5, topk=9, cap=40)),
        (3, 7, Case(hidden=136, experts=4096, topk=32, cap=3, tokens=(3, 0, 1))),
        (3, None, Case(hidden=2880, experts=2, topk=2, cap=300, tokens=(300, 129, 0))),
        (8, None, Case(hidden=7168, experts=16, topk=8, cap=4)),
        (4, None, Case(hidden=2080, experts=8, topk=4, cap=40, tokens=(3, 40, 0, 12))),
        (64, 20, Case(hidden=24, experts=70, topk=4, cap=2)),
    ],
)
def test_two_calls_in_flight(ranks, max_sms, case):
    with flags_up_to():
        buffers = make_local_buffers(ranks, case.hint(ranks), max_sms=max_sms)
    names = list(FORMATS)
    for pair in (names[:2], names[2:])[: 1 if ranks > 8 else 2]:  # The reference takes time in ranks squared.
        cases = [replace(case, format=name, seed=names.index(name)) for name in pair]
        trips = [
            kind(buffer, each)
            for kind, each in zip((Trip, WeightedTrip), cases, strict=True)
            for buffer in buffers
        ]
        for hook in [trip.dispatch(return_recv_hook=True) for trip in trips]:
            hook()
        for trip in trips:
            trip.check_dispatch()
            trip.run_experts()
        for hook in [trip.combine(return_recv_hook=True) for trip in trips]:
            hook()
        for trip in trips:
            trip.check_combine()
    for kind, slot in product(KINDS[-1:] if ranks > 8 else KINDS, (None, 0)):
        trips = [TokenTrip(buffer, case, kind, slot=slot) for buffer in buffers]
        for hook in [trip.dispatch(return_recv_hook=True) for trip in trips]:
            hook()
        for trip in trips:
            trip.check_dispatch()
        for hook in [trip.combine(return_recv_hook=True) for trip in trips]:
            hook()
        for trip in trips:
            trip.check_combine()
    for buffer in buffers:
        buffer.check()
        buffer.destroy()


@pytest.mark.parametrize("shrink", [False, True])
@pytest.mark.parametrize("hidden", [24, 2080, 8200])
def test_the_other_formats_and_signals(hidden, shrink):
    case = Case(hidden=hidden, experts=5, topk=3, cap=45, format="bf16", tokens=(45, 6, 44))
    buffers = make_local_buffers(3, case.hint(3), enable_shrink=shrink)
    for name in ("mxfp8", "nvfp4"):
        trips = [QuantisedTrip(buffer, case, case.batches(3), name) for buffer in buffers]
        for hook in [trip.dispatch(return_recv_hook=True) for trip in trips]:
            hook()
        for trip in trips:
            trip.check_dispatch()
    trips = [Trip(buffer, case) for buffer in buffers]
    for hook in [trip.dispatch(return_recv_hook=True) for trip in trips]:
        hook()
    for trip in trips:
        trip.run_experts()
    signals = {
        "overlap": True,
        "comp_signal": torch.ones(2 * 9, dtype=torch.int32).cuda(),
        "block_m": 16,
        "threshold": 1,
    }
    for options in ({"use_fp8": True}, {"use_logfmt": True}, {"use_logfmt": True, **signals}, signals):
        for hook in [trip.combine(return_recv_hook=True, **options) for trip in trips]:
            hook()
        for trip in trips:
            torch.testing.assert_close(trip.out.cpu(), trip.expected_out(), rtol=0.08, atol=1e-3)
    for buffer in buffers:
        buffer.check()
        buffer.destroy()
