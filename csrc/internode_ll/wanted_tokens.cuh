// Which of this rank's tokens go to some remote ranks. Each block that packs them works that out for itself.
#pragma once

#include "common/block_sum.cuh"
#include "internode_ll/parameters.h"

namespace ll_ep::internode_ll {

__device__ __forceinline__ int expert_of(const PutDispatch& params, uint32_t choice) {
  return params.ids.narrow(params.ids.load(choice));
}

// A bit for each of a token's choices whose expert is on one of these ranks.
__device__ __forceinline__ unsigned choices_on(const PutDispatch& params, int token, int first_rank,
                                               int ranks) {
  const Shape& shape = params.shape;
  const unsigned first_expert = shape.experts.first_of(first_rank);
  const unsigned experts = shape.experts.first_of(first_rank + ranks) - first_expert;
  unsigned theirs = 0;
  if (token >= params.tokens) return theirs;
#pragma unroll 8
  for (int k = 0; k < shape.topk.value; ++k)
    theirs |= unsigned{expert_of(params, token * shape.topk.value + k) - first_expert < experts} << k;
  return theirs;
}

// One row that answers several choices counts as that of the first, or as in compact_answers.cuh, the last.
__device__ __forceinline__ int answered_among(const PutDispatch& params, unsigned choices) {
  return params.is_compact ? kWarpSize - 1 - __clz(choices) : __ffs(choices) - 1;
}

// Of a token's choices on one rank, one for each expert, or if the rank answers them all at once, one in all.
__device__ __forceinline__ unsigned answered_choices(const PutDispatch& params, int token, unsigned theirs) {
  const Shape& shape = params.shape;
  if (!(theirs & (theirs - 1))) return theirs;
  if (shape.is_token_major() && !shape.returns_per_expert) return 1u << answered_among(params, theirs);
  const auto expert = [&](int k) { return expert_of(params, token * shape.topk.value + k); };
  unsigned answered = 0;
  while (theirs) {
    const int k = answered_among(params, theirs);
    answered |= 1u << k;
    for (unsigned rest = theirs; rest; rest &= rest - 1)
      if (expert(__ffs(rest) - 1) == expert(k)) theirs &= ~(rest & -rest);
  }
  return answered;
}

// The tokens keep their order, so counting bits turns a token into its packed row and back. A block has one
// at a time.
class WantedTokens {
 public:
  uint32_t rows = 0, choices = 0;

  // The whole block calls it. `choices_of(token)` has a bit for each choice that counts.
  template <typename ChoicesOf>
  __device__ __forceinline__ WantedTokens(int tokens, ChoicesOf choices_of)
      : words_(shared_words()), word_count_(ceil_div(tokens, kWarpSize)) {
    for (int token = threadIdx.x; token - static_cast<int>(threadIdx.x) < tokens; token += blockDim.x) {
      const unsigned theirs = choices_of(token);
      const BlockSum sums = block_sum((theirs != 0) << 16 | __popc(theirs));
      const unsigned bits = __ballot_sync(kAllLanes, theirs);
      if (lane_index() == 0) words_[token / kWarpSize] = {bits, rows + (sums.before >> 16)};
      rows += sums.total >> 16;
      choices += sums.total & 0xffff;
    }
  }

  // The block has passed a barrier before these two.
  __device__ __forceinline__ uint32_t row_of(uint32_t token) const {
    const Word word = words_[token / kWarpSize];
    return word.first_row + __popc(word.bits & ((1u << token % kWarpSize) - 1));
  }

  // A whole warp calls it.
  __device__ __forceinline__ uint32_t token_of(uint32_t row) const {
    uint32_t index = 0;
    for (uint32_t span = word_count_; span > 1; span -= span / 2)
      if (words_[index + span / 2].first_row <= row) index += span / 2;
    const Word word = words_[index];
    const bool is_past = word.first_row + __popc(word.bits & lanes_below()) > row;
    return index * kWarpSize + kWarpSize - 1 - __popc(__ballot_sync(kAllLanes, is_past));
  }

 private:
  struct Word {
    uint32_t bits, first_row;
  };
  static constexpr int kWords = kMaxTokens / kWarpSize;

  __device__ __forceinline__ static Word* shared_words() {
    __shared__ Word wanted_words[kWords];
    return wanted_words;
  }

  Word* words_;
  uint32_t word_count_;
};

}  // namespace ll_ep::internode_ll
