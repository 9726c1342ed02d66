// Wire formats. Each turns a chunk of a BF16 row, held by one warp, into the bytes that travel:
// load(), encode() and aim() at a row once, then store() to that row on any number of peers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "common/formats.h"
#include "common/ptx.cuh"
#include "common/warp.cuh"

namespace ll_ep {

constexpr int kBf16PerVector = 8;
constexpr int kChunkValues = 2 * kBf16PerVector * kWarpSize;

// Two 16-bit values in a word.
struct Bf16Pair {
  __device__ __forceinline__ static float2 unpack(uint32_t pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  }
  __device__ __forceinline__ static uint32_t pack(float2 values) {
    const __nv_bfloat162_raw pair = __floats2bfloat162_rn(values.x, values.y);
    return pair.x | static_cast<uint32_t>(pair.y) << 16;
  }
};

struct Fp16Pair {
  __device__ __forceinline__ static float2 unpack(uint32_t pair) {
    return {__half2float(__ushort_as_half(pair & 0xffff)), __half2float(__ushort_as_half(pair >> 16))};
  }
  __device__ __forceinline__ static uint32_t pack(float2 values) {
    const __half2_raw pair = __floats2half2_rn(values.x, values.y);
    return pair.x | static_cast<uint32_t>(pair.y) << 16;
  }
};

__device__ __forceinline__ uint4 load_bf16_or_zeros(const uint4* row, unsigned value, unsigned hidden) {
  return value < hidden ? row[value / kBf16PerVector] : uint4{};
}

class Bf16Chunk {
 public:
  __device__ __forceinline__ void load(const uint4* row, int chunk, unsigned hidden) {
    first_ = chunk * kChunkValues + lane_index() * kBf16PerVector;
    low_ = load_bf16_or_zeros(row, first_, hidden);
    high_ = load_bf16_or_zeros(row, first_ + kHalf, hidden);
  }

  __device__ __forceinline__ void encode(Format, int) {}

  __device__ __forceinline__ void aim(char* row, unsigned hidden, unsigned) {
    values_ = ptx::pinned(reinterpret_cast<uint4*>(row + 2 * first_));
    has_low_ = first_ < hidden;
    has_high_ = first_ + kHalf < hidden;
  }

  template <typename Link>
  __device__ __forceinline__ void store(const Link& link, int peer) const {
    uint4* const values = link.on(peer, values_);
    if (has_low_) values[0] = low_;
    if (has_high_) values[kWarpSize] = high_;
  }

 private:
  static constexpr int kHalf = kChunkValues / 2;
  unsigned first_;
  uint4 low_, high_;
  uint4* values_;
  bool has_low_, has_high_;
};

// e4m3 with one scale per 128 values: an FP32, or its exponent alone, packed four to a word.
class Fp8Chunk {
 public:
  __device__ __forceinline__ void load(const uint4* row, int chunk, unsigned hidden) {
    first_ = chunk * kChunkValues + lane_index() * kLaneValues;
    low_ = load_bf16_or_zeros(row, first_, hidden);
    high_ = load_bf16_or_zeros(row, first_ + kBf16PerVector, hidden);
  }

  __device__ __forceinline__ void encode(Format format, unsigned hidden) {
    const uint32_t pairs[] = {low_.x, low_.y, low_.z, low_.w, high_.x, high_.y, high_.z, high_.w};
    const float amax = group_amax(pairs);
    // A product with the reciprocal, since a division can differ from DeepEP's scale in the last bit.
    scale_word_ = __float_as_uint(amax * (1.0f / kLargest));
    float multiplier;
    if (format == Format::kFp8) {
      multiplier = kLargest / amax;
    } else {
      scale_word_ = (scale_word_ + kMantissaMask) & ~kMantissaMask;
      multiplier = __uint_as_float(2 * __float_as_uint(1.0f) - scale_word_);
    }
    encoded_ = {to_e4m3(pairs[0], pairs[1], multiplier), to_e4m3(pairs[2], pairs[3], multiplier),
                to_e4m3(pairs[4], pairs[5], multiplier), to_e4m3(pairs[6], pairs[7], multiplier)};

    const bool leads_group = lane_index() % kGroupLanes == 0 && first_ < hidden;
    scale_index_ = leads_group ? static_cast<int>(first_ / kGroupValues) : -1;
    if (format == Format::kFp8Ue8m0) {
      const int byte = lane_index() / kGroupLanes;
      scale_word_ = __reduce_or_sync(kAllLanes, leads_group ? scale_word_ >> kMantissaBits << 8 * byte : 0);
      scale_index_ = lane_index() == 0 ? static_cast<int>(first_ / kChunkValues) : -1;
    }
  }

  __device__ __forceinline__ void aim(char* row, unsigned hidden, unsigned scales_offset) {
    values_ = ptx::pinned(reinterpret_cast<uint4*>(row + first_));
    scale_ = ptx::pinned(reinterpret_cast<uint32_t*>(row + scales_offset) + scale_index_);
    has_values_ = first_ < hidden;
  }

  // A last half vector spills zeros into the padding that precedes the scales.
  template <typename Link>
  __device__ __forceinline__ void store(const Link& link, int peer) const {
    uint4* const values = link.on(peer, values_);
    uint32_t* const scale = link.on(peer, scale_);
    if (has_values_) *values = encoded_;
    if (scale_index_ >= 0) *scale = scale_word_;
  }

 private:
  static constexpr int kLaneValues = 2 * kBf16PerVector;
  static constexpr int kGroupValues = 128;
  static constexpr int kGroupLanes = kGroupValues / kLaneValues;
  static constexpr int kMantissaBits = 23;
  static constexpr uint32_t kMantissaMask = (1u << kMantissaBits) - 1;
  static constexpr float kLargest = 448.0f;
  static constexpr float kAmaxFloor = 1e-4f;

  __device__ __forceinline__ static float group_amax(const uint32_t (&pairs)[kLaneValues / 2]) {
    float amax = kAmaxFloor;
#pragma unroll
    for (const uint32_t pair : pairs) {
      const float2 values = Bf16Pair::unpack(pair);
      amax = fmaxf(amax, fmaxf(fabsf(values.x), fabsf(values.y)));
    }
#pragma unroll
    for (int distance = 1; distance < kGroupLanes; distance *= 2)
      amax = fmaxf(amax, __shfl_xor_sync(kAllLanes, amax, distance));
    return amax;
  }

  __device__ __forceinline__ static uint32_t to_e4m3(uint32_t pair, float multiplier) {
    const float2 values = Bf16Pair::unpack(pair);
    return __nv_cvt_float2_to_fp8x2({values.x * multiplier, values.y * multiplier}, __NV_SATFINITE,
                                    __NV_E4M3);
  }

  __device__ __forceinline__ static uint32_t to_e4m3(uint32_t low, uint32_t high, float multiplier) {
    return to_e4m3(low, multiplier) | to_e4m3(high, multiplier) << 16;
  }

  unsigned first_;
  uint4 low_, high_, encoded_;
  uint32_t scale_word_;
  int scale_index_;
  uint4* values_;
  uint32_t* scale_;
  bool has_values_;
};

}  // namespace ll_ep
