// Combine's compressed formats. Each takes a lane's vector of BF16 values through encode(), store(), load()
// and decode(). A whole warp encodes consecutive vectors, and 16 lanes share a group's word.
#pragma once

#include "common/formats.cuh"

namespace ll_ep::internode_ll {

constexpr int kGroupVectors = kValuesPerScale / kBf16PerVector;
using VectorPairs = uint32_t[kBf16PerVector / 2];
using Decoded = float2[kBf16PerVector / 2];

// Where a row has all its room. A Stretch can stand in its place.
struct WholeRow {
  template <typename T>
  __device__ __forceinline__ void store(T* place, const T& value) const {
    *place = value;
  }
};

// A row is a byte per value, and then an FP32 scale per group, as in dispatch.
struct Fp8Vector {
  static constexpr int kRowsInFlight = 4;

  uint2 bytes;
  uint32_t scale;

  __device__ __forceinline__ static Fp8Vector zeros() { return {}; }

  __device__ __forceinline__ static Fp8Vector encode(const VectorPairs& pairs) {
    const float amax = group_amax<kGroupVectors>(pairs, E4m3::kAmaxFloor);
    const float multiplier = E4m3::kLargest / amax;
    return {{E4m3::pack(pairs[0], pairs[1], multiplier), E4m3::pack(pairs[2], pairs[3], multiplier)},
            __float_as_uint(E4m3::scale_of(amax))};
  }

  template <typename Room = WholeRow>
  __device__ __forceinline__ void store(char* row, unsigned vector, unsigned hidden,
                                        const Room& room = {}) const {
    room.store(reinterpret_cast<uint2*>(row) + vector, bytes);
    if (vector % kGroupVectors == 0)
      room.store(reinterpret_cast<uint32_t*>(row + hidden) + vector / kGroupVectors, scale);
  }

  __device__ __forceinline__ static Fp8Vector load(const char* row, unsigned vector, unsigned hidden) {
    return {ptx::load_streaming(reinterpret_cast<const uint2*>(row) + vector),
            ptx::load_streaming(reinterpret_cast<const uint32_t*>(row + hidden) + vector / kGroupVectors)};
  }

  __device__ __forceinline__ void decode(Decoded& pairs) const {
#pragma unroll
    for (int i = 0; i < kBf16PerVector / 2; ++i) {
      const float2 values = E4m3::unpack((i < 2 ? bytes.x : bytes.y) >> i % 2 * 16);
      pairs[i] = {__fmul_rn(values.x, __uint_as_float(scale)), __fmul_rn(values.y, __uint_as_float(scale))};
    }
  }
};

// A sign, and a 9-bit code for zero or one of 511 magnitudes, spaced by equal factors over the group's range.
// A row is each code's low byte, then each group's range, then two more bits per value.
struct LogfmtVector {
  static constexpr int kRowsInFlight = 2;

  uint2 low_bytes;
  uint32_t range;  // The least and the largest magnitude other than zero, as a BF16 pair.
  uint32_t high_bits;

  __device__ __forceinline__ static LogfmtVector zeros() { return {{}, 1 << 16 | 1, 0}; }

  __device__ __forceinline__ static LogfmtVector encode(const VectorPairs& pairs) {
    LogfmtVector encoded{{}, range_of(pairs), 0};
    const Ladder ladder(encoded.range);
    const float per_step = ladder.step > 0 ? 1 / ladder.step : 0.0f;
#pragma unroll
    for (int i = 0; i < kBf16PerVector; ++i) {
      const float2 values = Bf16Pair::unpack(pairs[i / 2]);
      const float value = i % 2 ? values.y : values.x;
      const float rung = (__log2f(fabsf(value)) - ladder.bottom) * per_step + 1.5f;
      const uint32_t code = value == 0 ? 0 : min(__float2uint_rd(rung), kSteps + 1);
      (i < 4 ? encoded.low_bytes.x : encoded.low_bytes.y) |= (code & 0xff) << i % 4 * 8;
      encoded.high_bits |= (code >> 8 | __float_as_uint(value) >> 31 << 1) << 2 * i;
    }
    return encoded;
  }

  template <typename Room = WholeRow>
  __device__ __forceinline__ void store(char* row, unsigned vector, unsigned hidden,
                                        const Room& room = {}) const {
    room.store(reinterpret_cast<uint2*>(row) + vector, low_bytes);
    if (vector % kGroupVectors == 0)
      room.store(reinterpret_cast<uint32_t*>(row + hidden) + vector / kGroupVectors, range);
    room.store(reinterpret_cast<uint16_t*>(row + high_bits_offset(hidden)) + vector,
               static_cast<uint16_t>(high_bits));
  }

  __device__ __forceinline__ static LogfmtVector load(const char* row, unsigned vector, unsigned hidden) {
    return {ptx::load_streaming(reinterpret_cast<const uint2*>(row) + vector),
            ptx::load_streaming(reinterpret_cast<const uint32_t*>(row + hidden) + vector / kGroupVectors),
            reinterpret_cast<const uint16_t*>(row + high_bits_offset(hidden))[vector]};
  }

  // A group with an infinity or a NaN has no step, and so comes out as NaN.
  __device__ __forceinline__ void decode(Decoded& pairs) const {
    const Ladder ladder(range);
#pragma unroll
    for (int i = 0; i < kBf16PerVector; ++i) {
      const uint32_t high = high_bits >> 2 * i;
      const int code = ((i < 4 ? low_bytes.x : low_bytes.y) >> i % 4 * 8 & 0xff) | (high & 1) << 8;
      const float size = code ? exp2f(ladder.bottom + (code - 1) * ladder.step) : 0.0f * ladder.step;
      (i % 2 ? pairs[i / 2].y : pairs[i / 2].x) = high & 2 ? -size : size;
    }
  }

 private:
  static constexpr uint32_t kSteps = 510;
  static constexpr float kMostOctaves = 32;

  struct Ladder {
    float bottom, step;

    __device__ __forceinline__ explicit Ladder(uint32_t range) {
      const float2 ends = Bf16Pair::unpack(range);
      const float top = __log2f(ends.y);
      bottom = fmaxf(__log2f(ends.x), top - kMostOctaves);
      step = (top - bottom) * (1.0f / kSteps);
    }
  };

  // Magnitudes order as their bits do. Less one, a zero wraps around and so is never the least.
  __device__ __forceinline__ static uint32_t range_of(const VectorPairs& pairs) {
    uint32_t below_least = ~0u, largest = 1;
#pragma unroll
    for (int i = 0; i < kBf16PerVector; ++i) {
      const uint32_t bits = pairs[i / 2] >> i % 2 * 16 & 0x7fff;
      below_least = min(below_least, bits - 1), largest = max(largest, bits);
    }
#pragma unroll
    for (int distance = 1; distance < kGroupVectors; distance *= 2) {
      below_least = min(below_least, __shfl_xor_sync(kAllLanes, below_least, distance));
      largest = max(largest, __shfl_xor_sync(kAllLanes, largest, distance));
    }
    return largest << 16 | (min(below_least, largest - 1) + 1);
  }

  __device__ __forceinline__ static unsigned high_bits_offset(unsigned hidden) {
    return hidden + ceil_div(hidden, kValuesPerScale) * sizeof(uint32_t);
  }
};

}  // namespace ll_ep::internode_ll
