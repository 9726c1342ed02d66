// A warp is the unit of work in every kernel.
#pragma once

#include "common/portable.h"

namespace ll_ep {

constexpr unsigned kAllLanes = 0xffffffffu;

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarpSize; }
__device__ __forceinline__ int warp_index() { return threadIdx.x / kWarpSize; }
__device__ __forceinline__ int warps_per_block() { return blockDim.x / kWarpSize; }
__device__ __forceinline__ unsigned lanes_below() { return (1u << lane_index()) - 1; }

// Deals work items to warps, block by block, so that a few items land on as many SMs.
struct Deal {
  int first;
  int step;

  __device__ Deal(int block, int blocks)
      : first(warp_index() * blocks + block), step(warps_per_block() * blocks) {}
  __device__ Deal() : Deal(blockIdx.x, gridDim.x) {}
};

__device__ __forceinline__ int inclusive_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int below = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += below;
  }
  return value;
}

}  // namespace ll_ep
