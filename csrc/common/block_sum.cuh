#pragma once

#include "common/warp.cuh"

namespace ll_ep {

struct BlockSum {
  int before;  // Of the threads below this one.
  int total;
};

// All threads of the block's first `warps` warps call it, and `sync()` is their barrier.
template <typename Sync>
__device__ __forceinline__ BlockSum block_sum(int value, int warps, Sync sync) {
  __shared__ int warp_totals[kWarpSize];
  const int within_warp = inclusive_sum(value);
  if (lane_index() == kWarpSize - 1) warp_totals[warp_index()] = within_warp;
  sync();
  const int warp_total = lane_index() < warps ? warp_totals[lane_index()] : 0;
  sync();
  const int earlier_warps = __reduce_add_sync(kAllLanes, lane_index() < warp_index() ? warp_total : 0);
  return {earlier_warps + within_warp - value, __reduce_add_sync(kAllLanes, warp_total)};
}

// The whole block calls it.
__device__ __forceinline__ BlockSum block_sum(int value) {
  return block_sum(value, warps_per_block(), [] { __syncthreads(); });
}

}  // namespace ll_ep
