"""ll_ep under DeepEP's name. It is found only after `ll_ep.install_as_deep_ep()`, or under `ll-ep run`."""

from torch import int64 as topk_idx_t

from .buffer import Buffer, Config
from .buffers.elastic import ElasticBuffer, EPHandle
from .buffers.ep import EPBuffer
from .utils import EventHandle, EventOverlap

__all__ = [
    "Buffer",
    "Config",
    "EPBuffer",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "topk_idx_t",
]
__version__ = "2.1.0"  # Of the DeepEP whose calls these are.
