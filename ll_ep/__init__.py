"""Low-latency expert-parallel dispatch and combine, with DeepEP's calls."""

from .buffer import Buffer
from .deep_ep_alias import install_as_deep_ep
from .errors import PeerTimeout
from .normal import Config
from .permutation import Permutation, permute, unpermute
from .statistics import Statistics
from .streams import EventHandle, EventOverlap

__all__ = [
    "Buffer",
    "Config",
    "EventHandle",
    "EventOverlap",
    "PeerTimeout",
    "Permutation",
    "Statistics",
    "install_as_deep_ep",
    "permute",
    "unpermute",
]
