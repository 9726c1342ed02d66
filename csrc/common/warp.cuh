// A warp is the unit of work in every kernel.
#pragma once

#include "common/portable.h"

namespace ll_ep {

constexpr unsigned kAllLanes = 0xffffffffu;

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / kWarpSize; }
__device__ __forceinline__ int warps_per_block() { return blockDim.x / kWarpSize; }
__device__ __forceinline__ unsigned lanes_below() { return (1u << lane_index()) - 1; }

// The lanes below this one that hold the same value.
__device__ __forceinline__ unsigned equal_lanes_below(int value) {
  return __match_any_sync(kAllLanes, value) & lanes_below();
}

// Shows the compiler that the lanes agree, so that a loop over it needs no code for divergent warps.
__device__ __forceinline__ int uniform_warp_index() { return __shfl_sync(kAllLanes, warp_index(), 0); }

// Hands work items to warps, a run to each block in turn, so that a few items land on many SMs.
// A block's last warps are served first, since its first ones are busy with the peers.
struct WarpItems {
  int first;
  int step;

  __device__ explicit WarpItems(int blocks) : step(warps_per_block() * blocks) {
    const unsigned warp = warps_per_block() - 1 - uniform_warp_index();
    first = (warp / kRun * blocks + blockIdx.x) * kRun + warp % kRun;
  }
};

__device__ __forceinline__ int inclusive_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
#ifdef __CUDACC__
    // The shuffle itself tells whether there is such a lane, which halves the instructions.
    asm volatile(
        "{.reg .s32 below; .reg .pred exists;"
        "shfl.sync.up.b32 below|exists, %0, %1, 0, -1; @exists add.s32 %0, %0, below;}"
        : "+r"(value)
        : "r"(distance));
#else
    const int below = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += below;
#endif
  }
  return value;
}

}  // namespace ll_ep
