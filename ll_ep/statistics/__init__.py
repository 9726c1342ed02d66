"""Tokens per expert and time waited per peer, counted by the kernels. See docs/statistics.md."""

from .counting import Statistics

__all__ = ["Statistics"]
