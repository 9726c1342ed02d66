"""Where DeepEP V2 defines `EventOverlap`."""

from ll_ep import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
