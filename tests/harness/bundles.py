"""Lets a test choose which of its dispatches go to other nodes in bundles."""

from unittest.mock import patch

from ll_ep.low_latency.layout import Stages

USUAL_SAVING = Stages.least_saved_bytes


def bundles_from(saved_bytes):
    """For the buffers that are made meanwhile. With 0, every dispatch that fits goes in bundles."""
    return patch.object(Stages, "least_saved_bytes", saved_bytes)
