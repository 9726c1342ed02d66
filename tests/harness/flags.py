"""Lets a test choose which of its calls have flags inside their data."""

from unittest.mock import patch

from ll_ep.low_latency.layout import BufferLayout

USUAL_LIMIT = BufferLayout.most_flagged_bytes


def flags_up_to(nbytes=USUAL_LIMIT):
    """For the buffers that are made meanwhile. Even the smallest then has cells for all its tokens."""
    return patch.multiple(BufferLayout, most_flagged_bytes=nbytes, cells_per_plain_byte=4)
