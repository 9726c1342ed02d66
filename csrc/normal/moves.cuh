// What a warp does with a batch: copy each row to its slots, or sum its slots into it.
#pragma once

#include "common/formats.cuh"
#include "normal/stages.cuh"

namespace ll_ep::normal {

// Calls `deliver(piece, staged)` for the pieces of each row, the first of which holds all of the side.
template <typename Deliver>
__device__ __forceinline__ void read_rows(const Wire& wire, Stages& stages, const Batch& batch, int rows,
                                          Deliver deliver) {
  const int row_bytes = wire.side_bytes + wire.value_bytes;
  const auto size = [&](int, int offset) { return min(stages.stage_bytes(), row_bytes - offset); };
  const auto fill = [&](Piece piece) {
    const Row& row = batch.rows[piece.row];
    const int side = piece.offset == 0 ? wire.side_bytes : 0;
    stages.expect(piece.bytes);
    if (side) stages.load(0, row.side, side);
    stages.load(side, row.values + (piece.offset + side - wire.side_bytes), piece.bytes - side);
  };
  stages.run<true>(rows, row_bytes, size, fill, deliver);
}

__device__ __forceinline__ void copy_to_slots(const Wire& wire, Stages& stages, const Batch& batch, int rows,
                                              int width) {
  read_rows(wire, stages, batch, rows, [&](Piece piece, const char* staged) {
    char* const* const slots = batch.slots + piece.row * width;
    for (int k = 0, count = batch.rows[piece.row].slots; k < count; ++k)
      stages.store(slots[k] + piece.offset, staged, piece.bytes);
  });
}

struct OneFloat {
  __device__ __forceinline__ static float2 unpack(uint32_t word) { return {__uint_as_float(word), 0}; }
  __device__ __forceinline__ static uint32_t pack(float2 values) { return __float_as_uint(values.x); }
};

// Sums `terms` runs of `bytes`, which lie one after another, in FP32 and in their order.
template <typename Word, bool kWeighted>
__device__ __forceinline__ void sum_piece(char* target, const char* staged, int bytes, int terms,
                                          const float* weights) {
  constexpr int kVectors = 3, kWords = kVectorBytes / sizeof(uint32_t);
#pragma unroll 1
  for (int first = lane_index() * kVectorBytes; first < bytes; first += kVectors * kWarpBytes) {
    float2 sums[kVectors][kWords] = {};
#pragma unroll 2
    for (int k = 0; k < terms; ++k) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        // A vector past the end repeats the first, which costs less than a branch.
        const int at = first + v * kWarpBytes < bytes ? first + v * kWarpBytes : first;
        const auto vector = *reinterpret_cast<const Words<uint32_t>*>(staged + k * bytes + at);
#pragma unroll
        for (int i = 0; i < kWords; ++i) {
          float2 term = Word::unpack(vector.word[i]);
          if (kWeighted) term = {__fmul_rn(term.x, weights[k]), __fmul_rn(term.y, weights[k])};
          sums[v][i].x += term.x;
          sums[v][i].y += term.y;
        }
      }
    }
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const uint4 packed{Word::pack(sums[v][0]), Word::pack(sums[v][1]), Word::pack(sums[v][2]),
                         Word::pack(sums[v][3])};
      if (first + v * kWarpBytes < bytes)
        ptx::store_payload(reinterpret_cast<uint4*>(target + first + v * kWarpBytes), packed);
    }
  }
}

// A row's last `biases` slots have values only, and point to where their side would be.
template <bool kWeighted>
__device__ __forceinline__ void sum_slots(const Params& p, Stages& stages, Batch& batch, int rows, int width,
                                          int biases) {
  const int side_bytes = p.wire.side_bytes, row_bytes = side_bytes + p.wire.value_bytes;
  if (lane_index() < rows) {
    Row& row = batch.rows[lane_index()];
    const int share = stages.stage_bytes() / max(row.slots, 1);
    row.detail = share - share % (share < kWarpBytes ? kVectorBytes : kWarpBytes);
  }
  __syncwarp();
  const auto size = [&](int row, int offset) {
    return min(batch.rows[row].detail, (offset < side_bytes ? side_bytes : row_bytes) - offset);
  };
  const auto terms_of = [&](Piece piece) {
    return batch.rows[piece.row].slots - (piece.offset < side_bytes ? biases : 0);
  };
  const auto fill = [&](Piece piece) {
    const int terms = terms_of(piece);
    stages.expect(terms * piece.bytes);
    for (int k = 0; k < terms; ++k)
      stages.load(k * piece.bytes, batch.slots[piece.row * width + k] + piece.offset, piece.bytes);
  };
  stages.run<false>(rows, row_bytes, size, fill, [&](Piece piece, const char* staged) {
    const Row& row = batch.rows[piece.row];
    const float* const weights = batch.weights + piece.row * width;
    char* const values = row.values + (piece.offset - side_bytes);
    if (!kWeighted && piece.offset < side_bytes)
      sum_piece<OneFloat, false>(row.side + piece.offset, staged, piece.bytes, terms_of(piece), weights);
    else if (p.is_fp16)
      sum_piece<Fp16Pair, kWeighted>(values, staged, piece.bytes, row.slots, weights);
    else
      sum_piece<Bf16Pair, kWeighted>(values, staged, piece.bytes, row.slots, weights);
  });
}

}  // namespace ll_ep::normal
