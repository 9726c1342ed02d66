"""Where DeepEP defines `EventOverlap`."""

from ll_ep import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
