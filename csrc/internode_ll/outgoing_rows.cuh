// Packs a dispatch's rows straight from the caller's tensor, and quantises them on the way.
#pragma once

#include "common/row_piece.cuh"
#include "internode_ll/dispatch_formats.cuh"
#include "internode_ll/packing.cuh"
#include "internode_ll/wanted_tokens.cuh"

namespace ll_ep::internode_ll {

class OutgoingRows {
 public:
  // The rows follow the first `front` lines of their message.
  __device__ __forceinline__ OutgoingRows(const PutDispatch& params, const WantedTokens& wanted, Lines front)
      : params_(params), shape_(params.shape), wanted_(wanted), front_(front) {}

  // The whole block calls it.
  __device__ __forceinline__ void pack(const Stretch& stretch) const {
    if (shape_.format == Format::kMxfp8) return quantise<Mxfp8>(stretch);
    if (shape_.format == Format::kNvfp4) return quantise<Nvfp4>(stretch);
    if (is_quantised_in_send(shape_.format)) return quantise<Fp8>(stretch);
    shape_.vector_bytes() == sizeof(uint4) ? copy<uint4>(stretch) : copy<uint2>(stretch);
  }

 private:
  __device__ __forceinline__ const char* values_of(uint32_t token) const {
    return params_.values + token * params_.token_stride;
  }

  template <typename Quantiser>
  __device__ __forceinline__ void quantise(const Stretch& stretch) const {
    const unsigned hidden = shape_.hidden;
    const int pieces = params_.pieces.value, chunks = ceil_div(hidden, kChunkValues);
    stretch.for_each_piece(front_, params_.row_size, params_.pieces, [&](int row, int piece, char* target) {
      const uint4* const values = reinterpret_cast<const uint4*>(values_of(wanted_.token_of(row)));
      QuantisedChunk<Quantiser> held[kChunksInFlight];
#pragma unroll
      for (int i = 0; i < kChunksInFlight; ++i) held[i].load(values, piece + i * pieces, hidden);
#pragma unroll
      for (int i = 0; i < kChunksInFlight; ++i) {
        if (piece + i * pieces >= chunks) break;
        held[i].encode({shape_.format, hidden, params_.global_scale});
        held[i].aim(target, reinterpret_cast<uint32_t*>(target + shape_.scales_offset), hidden);
        held[i].store_within(stretch);
      }
    });
  }

  template <typename Vector>
  __device__ __forceinline__ void copy(const Stretch& stretch) const {
    stretch.for_each_piece(front_, params_.row_size, params_.pieces, [&](int row, int piece, char* target) {
      const uint32_t token = wanted_.token_of(row), words = shape_.scale_words;
      RowPiece<Vector> values{};
      values.load(values_of(token), params_.values_split, piece);
      for (uint32_t word = piece * kWarpSize + lane_index(); word < words;
           word += params_.pieces.value * kWarpSize)
        stretch.store(reinterpret_cast<uint32_t*>(target + shape_.scales_offset) + word,
                      params_.scales[token * words + word]);
      values.for_each([&](Vector vector, unsigned index, bool exists) {
        if (exists) stretch.store(reinterpret_cast<Vector*>(target) + index, vector);
      });
    });
  }

  const PutDispatch& params_;
  const Shape& shape_;
  const WantedTokens& wanted_;
  const Lines front_;
};

}  // namespace ll_ep::internode_ll
