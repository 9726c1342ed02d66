"""The GPU memory that NVSHMEM takes for itself, once in a process. These figures follow its source."""

from __future__ import annotations

from ...common.addresses import align

# NVSHMEM's own step of 512 MiB is more than many buffers need.
HEAP_STEP_BYTES = 64 << 20

# ll_ep uses no team. NVSHMEM makes 6, and the rest are for torch's symmetric memory.
TEAMS = 16
# get_psync_len_per_team() in team_internal.cpp, at NVSHMEM's default thresholds.
TEAM_BYTES, TEAM_BYTES_PER_RANK = 3536 << 10, 13 << 10

# A call has few messages for each peer, where DeepEP has a queue pair for each expert.
MOST_QUEUE_PAIRS = 4
# IBGDA's work queue and completion queue of 1,024 entries, and as many slots of 256 bytes for fetched values.
QUEUE_PAIR_BYTES = 384 << 10


def estimated_bytes(ranks: int) -> int:
    teams = TEAMS * (TEAM_BYTES + ranks * TEAM_BYTES_PER_RANK)
    return align(teams, HEAP_STEP_BYTES) + ranks * MOST_QUEUE_PAIRS * QUEUE_PAIR_BYTES
