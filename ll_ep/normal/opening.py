"""Chooses normal mode's backend, alike on every rank."""

from __future__ import annotations

import logging
from dataclasses import replace

from ..backends import check_may_fall_back, require_kernels
from ..backends.base import Settings
from ..rendezvous import Rendezvous
from ..streams import StreamOrder
from .base import Transport
from .distributed import DistributedTransport
from .layout import Nodes

logger = logging.getLogger("ll_ep")


def open_transport(
    rendezvous: Rendezvous, settings: Settings, near_bytes: int, far_bytes: int, streams: StreamOrder | None
) -> Transport:
    """`streams` are those of the buffer's low-latency calls, if it has any, so that all keep one order."""
    # allow_nvlink_for_low_latency_mode is not about this mode.
    settings = replace(settings, nbytes=near_bytes, links=replace(settings.links, nvlink=True))
    if settings.device.type == "cpu":
        return DistributedTransport(rendezvous, settings, None)
    streams = streams or StreamOrder(settings.device)
    if settings.backend != "torch":
        rendezvous.together(lambda: require_kernels("_normal_kernels"))
        # Imported late, so that a machine with no GPU needs neither the kernels nor cuda-python.
        from ..backends.region import Unreachable
        from .cuda import CudaTransport

        # The state must exist even if every call will be refused for its size.
        least = Nodes(rendezvous.ranks, rendezvous.ranks).near_offsets[0]
        try:
            return CudaTransport(
                rendezvous, replace(settings, nbytes=max(near_bytes, least)), streams, far_bytes
            )
        except Unreachable as reason:
            check_may_fall_back(settings, reason)
            logger.warning("ll_ep uses the torch backend for normal mode: %s. It is far slower", reason)
    return DistributedTransport(rendezvous, settings, streams)
