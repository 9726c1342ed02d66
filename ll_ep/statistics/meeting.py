"""How ranks meet for a report."""

from __future__ import annotations

from typing import TypeVar

from ..errors import PeerTimeout
from ..rendezvous import Rendezvous

Value = TypeVar("Value")


class Meeting:
    """Gathers that stay in step after a timeout.

    A rank that gives up leaves its value behind, and is a round ahead of those that stayed away. So it
    closes that series of rounds, and every rank starts the next series at its next call.
    """

    def __init__(self, rendezvous: Rendezvous) -> None:
        self._root = rendezvous.branch("statistics")
        self._series = 0
        self._rounds = self._root.branch("0")

    def gather(self, value: Value) -> list[Value]:
        if self._root._comm is not None:  # MPI's collectives have no timeout.
            return self._root.gather(value)
        while self._rounds.store().check(["closed"]):
            self._series += 1
            self._rounds = self._root.branch(str(self._series))
        try:
            return self._rounds.gather(value)
        except PeerTimeout as error:
            self._rounds.store().set("closed", "yes")
            message = f"ranks {error.ranks} did not call report() in time: every rank of the group must"
            raise PeerTimeout(message, error.ranks) from None
