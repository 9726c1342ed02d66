"""Where DeepEP V2 defines `ElasticBuffer`."""

from ll_ep import ElasticBuffer, EPHandle

__all__ = ["EPHandle", "ElasticBuffer"]
