"""Where the newest DeepEP defines `EPBuffer`."""

from ll_ep import EPBuffer, EPHandle

__all__ = ["EPBuffer", "EPHandle"]
