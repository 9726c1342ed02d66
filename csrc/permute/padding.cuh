// Zeros for the rows that no token fills. `warp` is this warp's place among the `warps` that share the job.
#pragma once

#include "common/warp.cuh"
#include "permute/map.h"

namespace ll_ep::permute {

__device__ __forceinline__ void clear_row(const RowArrays& arrays, int64_t row) {
  uint2* const values = reinterpret_cast<uint2*>(arrays.values + row * arrays.value_bytes);
  const int vectors = arrays.value_bytes / sizeof(uint2);
  for (int vector = lane_index(); vector < vectors; vector += kWarpSize) values[vector] = {};
  for (int word = lane_index(); word < arrays.scale_words; word += kWarpSize)
    arrays.scales[row * arrays.scale_words + word] = 0;
  if (arrays.weights && lane_index() == 0) arrays.weights[row] = 0;
}

LL_EP_PORTABLE int most_padding_rows(const Map& map) { return map.experts * (map.alignment - 1); }

__device__ __forceinline__ void clear_padding(const Map& map, const RowArrays& arrays, int warp, int warps) {
#pragma unroll 1
  for (int item = warp; item < most_padding_rows(map); item += warps) {
    const int expert = item % map.experts;
    const int row = map.offsets[expert] + map.counts[expert] + item / map.experts;
    if (row < map.offsets[expert + 1]) clear_row(arrays, row);
  }
}

__device__ __forceinline__ void clear_unused(const Map& map, const RowArrays& arrays, int warp, int warps) {
#pragma unroll 1
  for (int row = map.offsets[map.experts] + warp; row < map.num_rows; row += warps) clear_row(arrays, row);
}

}  // namespace ll_ep::permute
