#pragma once

#include "common/warp.cuh"

namespace ll_ep {

struct BlockSum {
  int before;  // Of the threads below this one.
  int total;
};

// The whole block calls it.
__device__ __forceinline__ BlockSum block_sum(int value) {
  __shared__ int warp_totals[kWarpSize];
  const int within_warp = inclusive_sum(value);
  if (lane_index() == kWarpSize - 1) warp_totals[warp_index()] = within_warp;
  __syncthreads();
  const int warp_total = lane_index() < warps_per_block() ? warp_totals[lane_index()] : 0;
  __syncthreads();
  const int earlier_warps = __reduce_add_sync(kAllLanes, lane_index() < warp_index() ? warp_total : 0);
  return {earlier_warps + within_warp - value, __reduce_add_sync(kAllLanes, warp_total)};
}

}  // namespace ll_ep
