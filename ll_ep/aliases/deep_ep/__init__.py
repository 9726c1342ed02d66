"""ll_ep under DeepEP's name. It is found only after `ll_ep.install_as_deep_ep()`, or under `ll-ep run`."""

from torch import int64 as topk_idx_t

from .buffer import Buffer, Config
from .utils import EventHandle, EventOverlap

__all__ = ["Buffer", "Config", "EventHandle", "EventOverlap", "topk_idx_t"]
