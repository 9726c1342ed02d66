// Dispatch's wire formats. Each turns a chunk of a BF16 row, held by one warp, into the bytes that travel:
// load(), encode() and aim() at a row once, then store() to that row on any number of peers.
// for_each_value() takes the place of the last two, for a row that travels in cells.
#pragma once

#include "comm/peer_link.cuh"
#include "common/formats.cuh"
#include "internode_ll/parameters.h"

namespace ll_ep::internode_ll {

constexpr int kLaneValues = 2 * kBf16PerVector;
static_assert(kChunkValues == kLaneValues * kWarpSize);
using LanePairs = uint32_t[kLaneValues / 2];

struct Encoding {
  Format format;
  unsigned hidden;
  const float* global_scale;  // NVFP4's, or null for 1.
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

  __device__ __forceinline__ void encode(const Encoding&) {}

  __device__ __forceinline__ void aim(char* row, uint32_t*, unsigned hidden) {
    values_ = ptx::pinned(reinterpret_cast<uint4*>(row + 2 * first_));
    has_low_ = first_ < hidden;
    has_high_ = first_ + kHalf < hidden;
  }

  __device__ __forceinline__ void store(PeerOffset peer) const {
    uint4* const values = peer.from(values_);
    if (has_low_) values[0] = low_;
    if (has_high_) values[kWarpSize] = high_;
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each_value(unsigned hidden, uint32_t, Visit visit) const {
    if (first_ < hidden) visit(cell_of_vector(first_ / kBf16PerVector), low_);
    if (first_ + kHalf < hidden) visit(cell_of_vector(first_ / kBf16PerVector) + kCellsPerRun, high_);
  }

 private:
  static constexpr int kHalf = kChunkValues / 2;
  unsigned first_;
  uint4 low_, high_;
  uint4* values_;
  bool has_low_, has_high_;
};

// What a quantiser makes of a lane's values. One lane of those that share a word of scales stores it.
template <typename Values>
struct Quantised {
  Values values;
  uint32_t scale_word;
  unsigned word_shift;  // A word of scales covers 2 to the power of this many values.
};

__device__ __forceinline__ uint4 to_e4m3(const LanePairs& pairs, float multiplier) {
  return {E4m3::pack(pairs[0], pairs[1], multiplier), E4m3::pack(pairs[2], pairs[3], multiplier),
          E4m3::pack(pairs[4], pairs[5], multiplier), E4m3::pack(pairs[6], pairs[7], multiplier)};
}

__device__ __forceinline__ float reciprocal_of_power_of_two(uint32_t bits) {
  return __uint_as_float(2 * __float_as_uint(1.0f) - bits);
}

// Four groups' one-byte scales as a word, with zeros for groups past the row's end.
template <int kGroupLanes>
__device__ __forceinline__ uint32_t gather_scale_bytes(uint32_t byte, bool in_row) {
  uint32_t word = in_row ? byte << lane_index() / kGroupLanes % 4 * 8 : 0;
  word |= __shfl_xor_sync(kAllLanes, word, kGroupLanes);
  return word | __shfl_xor_sync(kAllLanes, word, 2 * kGroupLanes);
}

// e4m3 with one scale per 128 values: an FP32, or its exponent alone, packed four to a word.
struct Fp8 {
  using Values = uint4;

  __device__ __forceinline__ static Quantised<Values> of(const LanePairs& pairs, bool in_row,
                                                         const Encoding& encoding) {
    constexpr int kGroupLanes = kValuesPerScale / kLaneValues;
    const float amax = group_amax<kGroupLanes>(pairs, E4m3::kAmaxFloor);
    uint32_t scale = __float_as_uint(E4m3::scale_of(amax));
    float multiplier;
    if (encoding.format == Format::kFp8) {
      multiplier = E4m3::kLargest / amax;
    } else {
      scale = (scale + kMantissaMask) & ~kMantissaMask;
      multiplier = reciprocal_of_power_of_two(scale);
    }
    const Values values = to_e4m3(pairs, multiplier);
    if (encoding.format != Format::kFp8Ue8m0) return {values, scale, 7};
    return {values, gather_scale_bytes<kGroupLanes>(scale >> kMantissaBits, in_row), 7 + 2};
  }
};

// e4m3 with one exponent per 32 values: the least that keeps them within 448.
struct Mxfp8 {
  using Values = uint4;

  __device__ __forceinline__ static Quantised<Values> of(const LanePairs& pairs, bool in_row,
                                                         const Encoding&) {
    constexpr int kGroupLanes = 32 / kLaneValues;
    // 448 is 1.75 times 2^8, so a mantissa above 1.75 must carry.
    const uint32_t carried = __float_as_uint(group_amax<kGroupLanes>(pairs, 0.0f)) + kMantissaMask / 4;
    const uint32_t exponent = max(carried >> kMantissaBits, 8u) - 8;
    return {to_e4m3(pairs, reciprocal_of_power_of_two(exponent << kMantissaBits)),
            gather_scale_bytes<kGroupLanes>(exponent, in_row), 5 + 2};
  }
};

// e2m1 with one e4m3 scale per 16 values, which has the global scale in it.
struct Nvfp4 {
  using Values = uint2;

  __device__ __forceinline__ static Quantised<Values> of(const LanePairs& pairs, bool in_row,
                                                         const Encoding& encoding) {
    const float global = encoding.global_scale ? *encoding.global_scale : 1.0f;
    const uint8_t scale =
        __nv_cvt_float_to_fp8(global * (group_amax<1>(pairs, 0.0f) * (1.0f / 6)), __NV_SATFINITE, __NV_E4M3);
    const float unit = E4m3::unpack(scale).x * (1.0f / global);
    const float multiplier = unit == 0 ? 0.0f : 1.0f / unit;
    uint32_t words[2] = {};
    bool has_nan = false;  // e2m1 has none, so the scale carries it.
#pragma unroll
    for (int i = 0; i < kLaneValues / 2; ++i) {
      const float2 values = Bf16Pair::unpack(pairs[i]);
      has_nan |= isnan(values.x) | isnan(values.y);
      words[i / 4] |= (to_e2m1(values.x * multiplier) | to_e2m1(values.y * multiplier) << 4) << i % 4 * 8;
    }
    return {{words[0], words[1]}, gather_scale_bytes<1>(has_nan ? E4m3::kNan : scale, in_row), 4 + 2};
  }

 private:
  // The codes stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 6. A tie goes to the even one.
  __device__ __forceinline__ static uint32_t to_e2m1(float value) {
    const float size = fabsf(value);
    const uint32_t code = (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) +
                          (size > 2.5f) + (size >= 3.5f) + (size > 5.0f);
    return code | __float_as_uint(value) >> 31 << 3;
  }
};

template <typename Quantiser>
class QuantisedChunk {
 public:
  __device__ __forceinline__ void load(const uint4* row, int chunk, unsigned hidden) {
    first_ = chunk * kChunkValues + lane_index() * kLaneValues;
    low_ = load_bf16_or_zeros(row, first_, hidden);
    high_ = load_bf16_or_zeros(row, first_ + kBf16PerVector, hidden);
  }

  __device__ __forceinline__ void encode(const Encoding& encoding) {
    const LanePairs pairs = {low_.x, low_.y, low_.z, low_.w, high_.x, high_.y, high_.z, high_.w};
    const bool in_row = first_ < encoding.hidden;
    const auto [values, scale_word, word_shift] = Quantiser::of(pairs, in_row, encoding);
    encoded_ = values;
    scale_word_ = scale_word;
    const unsigned word = first_ >> word_shift;
    scale_index_ = in_row & (word << word_shift == first_) ? static_cast<int>(word) : -1;
  }

  __device__ __forceinline__ void aim(char* row, uint32_t* scales, unsigned hidden) {
    values_ = ptx::pinned(reinterpret_cast<Values*>(row + first_ / (kLaneValues / sizeof(Values))));
    scale_ = ptx::pinned(scales + scale_index_);
    has_values_ = first_ < hidden;
  }

  // A last half vector spills zeros into the padding that follows the values.
  __device__ __forceinline__ void store(PeerOffset peer) const {
    Values* const values = peer.from(values_);
    uint32_t* const scale = peer.from(scale_);
    if (has_values_) *values = encoded_;
    if (scale_index_ >= 0) *scale = scale_word_;
  }

  // For a row of a packed message.
  template <typename Stretch>
  __device__ __forceinline__ void store_within(const Stretch& stretch) const {
    if (has_values_) stretch.store(values_, encoded_);
    if (scale_index_ >= 0) stretch.store(scale_, scale_word_);
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each_value(unsigned hidden, uint32_t scales_offset, Visit visit) const {
    constexpr unsigned kLanesPerVector = sizeof(uint4) / sizeof(Values);
    const uint32_t pair = lane_index() % kLanesPerVector * kToSecondPair;
    if (first_ < hidden) visit(cell_of_vector(first_ / kLaneValues / kLanesPerVector) + pair, encoded_);
    if (scale_index_ >= 0) visit(scales_offset + scale_index_, scale_word_);
  }

 private:
  using Values = typename Quantiser::Values;

  unsigned first_;
  uint4 low_, high_;
  Values encoded_;
  uint32_t scale_word_;
  int scale_index_;
  Values* values_;
  uint32_t* scale_;
  bool has_values_;
};

}  // namespace ll_ep::internode_ll
