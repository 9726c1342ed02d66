"""Rows grouped by expert, and their weighted sum back. See docs/permute.md."""

from .calls import permute, unpermute
from .map import Permutation

__all__ = ["Permutation", "permute", "unpermute"]
