"""Low-latency expert-parallel dispatch and combine, with DeepEP's calls."""

from .buffer import Buffer
from .errors import PeerTimeout
from .streams import EventOverlap

__all__ = ["Buffer", "EventOverlap", "PeerTimeout"]
