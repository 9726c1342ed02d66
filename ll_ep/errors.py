"""Faults that a backend reports after a call has been made, and the errors that they become."""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

from .shape import SIGNATURE


class PeerTimeout(RuntimeError):
    """Peers stayed silent for longer than `timeout_s`. `ranks` lists them, by their rank in the group."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)


class Phase(IntEnum):
    DISPATCH_SEND = 0
    DISPATCH_RECEIVE = 1
    COMBINE_SEND = 2
    COMBINE_RECEIVE = 3


class Cause(IntEnum):
    SILENCE = 1
    OTHER_SHAPE = 2
    OTHER_HANDLE = 3
    BAD_ID = 4
    OTHER_KIND = 5
    NO_SIGNAL = 6


class Fault(NamedTuple):
    cause: int
    phase: int
    call: int
    peer: int
    ours: int = 0  # Our signature or dispatch number. A bad id's token, or a signal's index.
    theirs: int = 0  # The peer's. That id, or the threshold.

    @property
    def place(self) -> str:
        return f"{Phase(self.phase).name.lower().replace('_', ' ')} of call {self.call}"


def error_for(faults: list[Fault], rank: int, timeout_s: float) -> RuntimeError:
    """One error for all of them. A disagreement comes first, since it can silence a peer later."""
    if unsignalled := [fault for fault in faults if fault.cause == Cause.NO_SIGNAL]:
        fault = unsignalled[0]
        return RuntimeError(
            f"rank {rank} waited timeout_s={timeout_s:g} in {fault.place} for signal {fault.ours} to reach "
            f"{fault.theirs}: see that the GEMM runs on another stream, with these signals and blocks"
        )
    disagreements = [fault for fault in faults if fault.cause not in (Cause.SILENCE, Cause.BAD_ID)]
    if disagreements:
        return RuntimeError(_disagreement(disagreements[0], rank))
    if silences := [fault for fault in faults if fault.cause == Cause.SILENCE]:
        silent = "; ".join(f"rank {fault.peer} in {fault.place}" for fault in silences)
        return PeerTimeout(
            f"rank {rank} heard nothing within timeout_s={timeout_s:g} from {silent}. See those ranks' "
            "logs. If they are only slow, make a new buffer with a larger timeout_s",
            (fault.peer for fault in silences),
        )
    fault = faults[0]
    in_dispatch = fault.phase == Phase.DISPATCH_SEND
    allowed = "lie in [-1, num_experts)" if in_dispatch else "be -1 or one that its dispatch had"
    return RuntimeError(
        f"rank {rank} skipped expert id {fault.theirs} of token {fault.ours} in {fault.place}: "
        f"an id in topk_idx must {allowed}"
    )


def _disagreement(fault: Fault, rank: int) -> str:
    start = f"rank {rank} and rank {fault.peer} disagree in {fault.place}"
    if fault.cause == Cause.OTHER_KIND:
        return f"{start}: one dispatches while the other combines. Make the same calls in the same order"
    if fault.cause == Cause.OTHER_HANDLE:
        return (
            f"{start} on the handle: that of dispatch {fault.ours} here, and of dispatch {fault.theirs} "
            "there. Combine in the same order on every rank"
        )
    return f"{start} on {SIGNATURE.differences(fault.ours, fault.theirs)}. Pass the same values on every rank"
