// How blocks share the packing of a message. It is cut at any line, since a stage can be shorter than a row.
#pragma once

#include "common/divisor.h"
#include "common/ptx.cuh"
#include "common/warp.cuh"

namespace ll_ep::internode_ll {

constexpr int kLineVectors = kLineBytes / sizeof(uint4);

// A whole warp calls it, once its block has finished a part and has passed a barrier. The last part's warp
// sees what all have written, and leaves the counter at zero.
__device__ __forceinline__ bool is_last_part(uint32_t* counter, uint32_t parts) {
  const bool is_last = lane_index() == 0 && ptx::count_arrival(counter) + 1 == parts;
  if (is_last) ptx::store_relaxed(counter, 0u);
  __syncwarp();
  return __any_sync(kAllLanes, is_last);
}

// Lines `first` to `end` of a message, which are packed from `target` on.
struct Stretch {
  Lines first, end;
  char* target;
  // Zero, in shared memory. With it, warps claim their pieces, so that some of them may come late.
  int* claimed_pieces = nullptr;

  // One of several even parts of a whole message, which keep their places.
  __device__ __forceinline__ static Stretch part_of(Lines size, int part, int parts, char* message) {
    const Lines share = ceil_div(size, parts), first = min(part * share, size);
    return {first, min(first + share, size), advance(message, first)};
  }

  // A row is written as if all of it had room, and this drops what lies outside.
  template <typename T>
  __device__ __forceinline__ void store(T* place, const T& value) const {
    const uint64_t offset = reinterpret_cast<uint64_t>(place) - reinterpret_cast<uint64_t>(target);
    if (offset < uint64_t{end - first} * kLineBytes) *place = value;
  }

  // The whole block copies its share of the message's first `size` lines.
  __device__ __forceinline__ void copy_front(char* front, Lines size) const {
    const uint32_t vectors = (min(max(size, first), end) - first) * kLineVectors;
    for (uint32_t vector = threadIdx.x; vector < vectors; vector += blockDim.x)
      advance<uint4>(target, 0)[vector] = advance<uint4>(front, first)[vector];
  }

  // The whole block calls it. A warp calls `write(row, piece, start of the row)` for each row that the
  // stretch has some of. The rows follow the `front`.
  template <typename Write>
  __device__ __forceinline__ void for_each_piece(Lines front, const Divisor& row_size, const Divisor& pieces,
                                                 Write write) const {
    if (end <= max(first, front)) return;
    const int end_item = (row_size.quotient(end - 1 - front) + 1) * pieces.value;
    const int first_item = row_size.quotient(max(first, front) - front) * pieces.value;
#pragma unroll 1
    for (int turn = 0, item; (item = first_item + take_piece(turn)) < end_item; ++turn) {
      const int row = pieces.quotient(item);
      write(row, pieces.remainder(item),
            target + (int64_t{row} * row_size.value + front - first) * kLineBytes);
    }
  }

  __device__ __forceinline__ int take_piece(int turn) const {
    if (!claimed_pieces) return turn * warps_per_block() + uniform_warp_index();
    return __shfl_sync(kAllLanes, lane_index() == 0 ? atomicAdd(claimed_pieces, 1) : 0, 0);
  }
};

}  // namespace ll_ep::internode_ll
