"""Where DeepEP defines `Buffer`."""

from ll_ep import Buffer

__all__ = ["Buffer"]
