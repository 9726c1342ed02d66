"""Where DeepEP V2 defines `Buffer`."""

from ll_ep import Buffer, Config

__all__ = ["Buffer", "Config"]
