"""Low-latency expert-parallel dispatch and combine, with DeepEP's calls."""

from .api.alias import install_as_deep_ep
from .api.buffer import Buffer
from .api.dequantising import dequantise
from .api.elastic import ElasticBuffer, EPBuffer
from .comm.streams import EventHandle, EventOverlap
from .common.errors import PeerTimeout
from .elastic.handle import EPHandle
from .normal import Config
from .permutation import Permutation, permute, unpermute
from .statistics import Statistics

__all__ = [
    "Buffer",
    "Config",
    "EPBuffer",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "PeerTimeout",
    "Permutation",
    "Statistics",
    "dequantise",
    "install_as_deep_ep",
    "permute",
    "unpermute",
]
