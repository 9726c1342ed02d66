"""Whether the weights at dispatch save a round trip time. docs/performance.md has the figures."""

from __future__ import annotations

NVLINK_BYTES_PER_US = 450_000  # An H100's, each way.
BF16_BYTES = 2
# What they add to the kernels of one H100.
FIXED_COST_US, COST_US_PER_TOKEN = 1.5, 1 / 128


def weights_at_dispatch_pay(ranks: int, tokens: int, hidden: int, topk: int) -> bool:
    ranks_of_a_token = ranks * (1 - (1 - 1 / ranks) ** topk)  # With uniform routing.
    rows_saved = (topk - ranks_of_a_token) * (ranks - 1) / ranks  # A rank's own rows cross no link.
    saved_us = tokens * rows_saved * hidden * BF16_BYTES / NVLINK_BYTES_PER_US
    return saved_us > FIXED_COST_US + tokens * COST_US_PER_TOKEN
