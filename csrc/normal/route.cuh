// What a dispatch does before it meets its peers: a warp for each token, and a block for a few channels.
#pragma once

#include "common/warp.cuh"
#include "normal/params.h"

namespace ll_ep::normal {

constexpr int kMaxColumns = 2 * kMaxRanks;

// Writes the token's mask, and counts it in each column of `counts` that it has.
__device__ __forceinline__ void mark_token(const Params& p, int token, uint32_t* side, int* counts) {
  const Window& window = p.window;
  const uint8_t* const in_rank = p.in_rank + int64_t{token} * window.ranks;
  for (int word = 0; word < window.mask_words(); ++word) {
    const int column = word * kWarpSize + lane_index(), node = column - window.ranks;
    bool is_set = node < 0 && in_rank[column];
    if (node >= 0 && node < window.nodes && node != window.node)
      for (int i = 0; i < window.node_ranks.value; ++i)
        is_set |= in_rank[node * window.node_ranks.value + i] != 0;
    if (is_set) atomicAdd(counts + column, 1);
    const uint32_t mask = __ballot_sync(kAllLanes, is_set);
    if (lane_index() != 0) continue;
    p.handle.masks[int64_t{token} * window.mask_words() + word] = mask;
    side[p.wire.mask_at + word] = mask;
  }
}

// Puts all that travels beside the values in one run, so that one bulk copy moves it.
__device__ __forceinline__ void pack_side(const Params& p, int token, uint32_t* side) {
  const Wire& wire = p.wire;
  for (int word = lane_index(); word < wire.scale_words; word += kWarpSize)
    side[word] = p.scales[int64_t{token} * wire.scale_words + word];
  const int k = lane_index();
  if (k >= wire.topk) return;
  const int64_t at = int64_t{token} * wire.topk + k;
  if (wire.weights_at != kAbsent) side[wire.weights_at + k] = __float_as_uint(p.weights[at]);
  if (wire.ids_at == kAbsent) return;
  const int64_t id = p.ids.get(at);
  const bool is_valid = id >= 0 && id < p.experts.count;
  side[wire.ids_at + k] = is_valid ? id : -1;
  if (wire.places_at != kAbsent && is_valid)
    side[wire.places_at + k] = p.choice_rows[at] - p.choice_offsets[id];
}

// `counts` is shared memory, with kMaxColumns for each of the block's channels.
__device__ __forceinline__ void route_tokens(const Params& p, int* counts) {
  const int per_block = p.rings.channels_per_block, columns = p.window.columns();
  const int share = ceil_div(p.handle.tokens, p.rings.channels), first = blockIdx.x * per_block * share;
  for (int i = threadIdx.x; i < per_block * columns; i += blockDim.x) counts[i] = 0;
  __syncthreads();
  const int tokens = min(per_block * share, p.handle.tokens - first);
  for (int i = uniform_warp_index(); i < tokens; i += warps_per_block()) {
    uint32_t* const side = reinterpret_cast<uint32_t*>(p.sides.row(first + i));
    pack_side(p, first + i, side);
    if (p.is_fresh) mark_token(p, first + i, side, counts + i / share * columns);
  }
  __syncthreads();
  if (!p.is_fresh) return;
  for (int i = threadIdx.x; i < per_block * columns; i += blockDim.x)
    p.handle.sent[i % columns * p.rings.channels + blockIdx.x * per_block + i / columns] = counts[i];
}

}  // namespace ll_ep::normal
