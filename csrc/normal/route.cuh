// What a dispatch does before it meets its peers. A block has the tokens of a few channels. It puts all that
// travels beside a token's values in one run, the side, so that one bulk copy moves it.
#pragma once

#include "common/warp.cuh"
#include "normal/params.h"

namespace ll_ep::normal {

constexpr int kMaxColumns = 2 * kMaxRanks;

__device__ __forceinline__ uint32_t* side_of(const Params& p, int token) {
  return reinterpret_cast<uint32_t*>(p.sides.row(token));
}

// Writes the token's mask, and counts it in each column of `counts` that it has.
__device__ __forceinline__ void mark_token(const Params& p, int token, int* counts) {
  const Window& window = p.window;
  const uint8_t* const in_rank = p.in_rank + int64_t{token} * window.ranks;
  for (int word = 0; word < window.mask_words(); ++word) {
    uint32_t mask = 0;
    for (int bit = 0; bit < min(32, window.columns() - word * 32); ++bit) {
      const int column = word * 32 + bit, node = column - window.ranks;
      bool is_set = node < 0 && in_rank[column];
      if (node >= 0 && node != window.node)
        for (int i = 0; i < window.node_ranks.value; ++i)
          is_set |= in_rank[node * window.node_ranks.value + i] != 0;
      if (is_set) atomicAdd(counts + column, 1);
      mask |= uint32_t{is_set} << bit;
    }
    p.handle.masks[int64_t{token} * window.mask_words() + word] = side_of(p, token)[p.wire.mask_at + word] =
        mask;
  }
}

__device__ __forceinline__ void pack_choice(const Params& p, int token, int k) {
  const Wire& wire = p.wire;
  const int64_t at = int64_t{token} * wire.topk + k, id = wire.ids_at == kAbsent ? -1 : p.ids.get(at);
  const bool is_valid = id >= 0 && id < p.experts.count;
  uint32_t* const side = side_of(p, token);
  if (wire.weights_at != kAbsent) side[wire.weights_at + k] = __float_as_uint(p.weights[at]);
  if (wire.ids_at != kAbsent) side[wire.ids_at + k] = is_valid ? id : -1;
  if (wire.places_at != kAbsent && is_valid)
    side[wire.places_at + k] = p.choice_rows[at] - p.choice_offsets[id];
}

// A warp takes several tokens at once, so that their loads are in flight together.
__device__ __forceinline__ void pack_scales(const Params& p, int first, int end) {
  constexpr int kTokens = 8;
  const int words = p.wire.scale_words;
  for (int token = first + warp_index() * kTokens; token < end; token += warps_per_block() * kTokens) {
    for (int word = lane_index(); word < words; word += kWarpSize) {
      uint32_t held[kTokens];
#pragma unroll
      for (int i = 0; i < kTokens; ++i) held[i] = p.scales[int64_t{min(token + i, end - 1)} * words + word];
#pragma unroll
      for (int i = 0; i < kTokens; ++i)
        if (token + i < end) side_of(p, token + i)[word] = held[i];
    }
  }
}

// `counts` is shared memory, with kMaxColumns for each of the block's channels.
__device__ __forceinline__ void route_tokens(const Params& p, int* counts) {
  const int per_block = p.rings.channels_per_block, columns = p.window.columns(), topk = p.wire.topk;
  const int share = ceil_div(p.handle.tokens, p.rings.channels), first = blockIdx.x * per_block * share;
  const int tokens = min(per_block * share, p.handle.tokens - first);
  pack_scales(p, first, first + tokens);
  for (int i = threadIdx.x; i < tokens * topk; i += blockDim.x) pack_choice(p, first + i / topk, i % topk);
  if (!p.is_fresh) return;

  for (int i = threadIdx.x; i < per_block * columns; i += blockDim.x) counts[i] = 0;
  __syncthreads();
  for (int i = threadIdx.x; i < tokens; i += blockDim.x)
    mark_token(p, first + i, counts + i / share * columns);
  __syncthreads();
  for (int i = threadIdx.x; i < per_block * columns; i += blockDim.x)
    p.handle.sent[i % columns * p.rings.channels + blockIdx.x * per_block + i / columns] = counts[i];
}

}  // namespace ll_ep::normal
