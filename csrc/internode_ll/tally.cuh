// Gives each token its place among the sender's tokens for an expert.
#pragma once

#include "internode_ll/parameters.h"

namespace ll_ep::internode_ll {

// Tokens are taken a tile at a time. A bit per token and expert finds duplicates, and counting the
// bits below a token's gives its place, whatever order the threads ran in.
class Tally {
 public:
  static constexpr int kTileTokens = 128;
  static_assert(kTallyBytesPerExpert == sizeof(Words<uint32_t>) + sizeof(int));

  __device__ __forceinline__ Tally(void* shared, int experts)
      : chosen_(static_cast<Words<uint32_t>*>(shared)), earlier_(reinterpret_cast<int*>(chosen_ + experts)) {}

  __device__ __forceinline__ void start_tile(int expert, int earlier_tokens) {
    chosen_[expert] = {};
    earlier_[expert] = earlier_tokens;
  }

  // False if the token has chosen this expert already.
  __device__ __forceinline__ bool choose(int expert, int tile_token) {
    const uint32_t bit = 1u << tile_token % 32;
    return !(atomicOr(&chosen_[expert].word[tile_token / 32], bit) & bit);
  }

  __device__ __forceinline__ int count_before(int expert, int tile_token) const {
    const Words<uint32_t> chosen = chosen_[expert];
    int count = earlier_[expert];
#pragma unroll
    for (int i = 0; i < Words<uint32_t>::kCount; ++i) {
      const uint32_t lowest_bits = __funnelshift_lc(~0u, 0, max(tile_token - 32 * i, 0));
      count += __popc(chosen.word[i] & lowest_bits);
    }
    return count;
  }

  __device__ __forceinline__ int count(int expert) const { return count_before(expert, kTileTokens); }

 private:
  Words<uint32_t>* chosen_;
  int* earlier_;
};

}  // namespace ll_ep::internode_ll
