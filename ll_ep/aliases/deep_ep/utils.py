"""Where DeepEP defines `EventOverlap`."""

from ll_ep import EventOverlap

__all__ = ["EventOverlap"]
