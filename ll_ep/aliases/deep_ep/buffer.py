"""Where DeepEP defines `Buffer`."""

from ll_ep import Buffer, Config

__all__ = ["Buffer", "Config"]
