#pragma once

#include "common/ptx.cuh"
#include "common/row_split.h"
#include "common/warp.cuh"

namespace ll_ep {

// One piece of a row, in a warp's registers. All its loads are in flight before the first store.
template <typename Vector, int kVectorsPerLane = RowSplit::kVectorsPerLane>
class RowPiece {
 public:
  __device__ __forceinline__ void load(const void* row, const RowSplit& split, int piece) {
    first_ = piece * split.vectors_per_piece + lane_index();
    span_ = min(split.vectors, (piece + 1) * split.vectors_per_piece) - first_;
    const Vector* source = ptx::pinned(static_cast<const Vector*>(row) + first_);
#pragma unroll
    for (int i = 0; i < kVectorsPerLane; ++i)
      if (i * kWarpSize < span_) held_[i] = ptx::load_streaming(source + i * kWarpSize);
  }

  __device__ __forceinline__ void store(char* row) const {
    Vector* target = ptx::pinned(reinterpret_cast<Vector*>(row) + first_);
#pragma unroll
    for (int i = 0; i < kVectorsPerLane; ++i)
      if (i * kWarpSize < span_) target[i * kWarpSize] = held_[i];
  }

  // The whole warp calls `visit(vector, index in the row, exists)` for each of its runs of 32, padded with
  // zeros.
  template <typename Visit>
  __device__ __forceinline__ void for_each(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kVectorsPerLane; ++i) {
      const bool exists = i * kWarpSize < span_;
      if (i * kWarpSize < span_ + lane_index())
        visit(exists ? held_[i] : Vector{}, first_ + i * kWarpSize, exists);
    }
  }

 private:
  unsigned first_;
  int span_;
  Vector held_[kVectorsPerLane];
};

}  // namespace ll_ep
