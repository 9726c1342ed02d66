// Which of this rank's tokens go to some remote ranks. Each block that packs them works that out for itself.
#pragma once

#include "internode_ll/message_routing.cuh"

namespace ll_ep::internode_ll {

// The tokens keep their order, so counting bits turns a token into its packed row and back. A block has one
// at a time.
class WantedTokens {
 public:
  uint32_t rows = 0, choices = 0;

  // The whole block calls it.
  __device__ __forceinline__ WantedTokens(const PutDispatch& params, int first_rank, int ranks)
      : word_count_(ceil_div(params.tokens, kWarpSize)) {
    __shared__ Word wanted_words[kWords];
    words_ = wanted_words;
    for (int token = threadIdx.x; token - static_cast<int>(threadIdx.x) < params.tokens;
         token += blockDim.x) {
      const unsigned theirs = choices_of(params, token, first_rank, ranks);
      const BlockSum sums = block_sum((theirs != 0) << 16 | __popc(theirs));
      const unsigned bits = __ballot_sync(kAllLanes, theirs);
      if (lane_index() == 0) words_[token / kWarpSize] = {bits, rows + (sums.before >> 16)};
      rows += sums.total >> 16;
      choices += sums.total & 0xffff;
    }
    __syncthreads();
  }

  __device__ __forceinline__ uint32_t row_of(uint32_t token) const {
    const Word word = words_[token / kWarpSize];
    return word.first_row + __popc(word.bits & ((1u << token % kWarpSize) - 1));
  }

  __device__ __forceinline__ uint32_t token_of(uint32_t row) const {
    uint32_t index = 0;
    for (uint32_t span = word_count_; span > 1; span -= span / 2)
      if (words_[index + span / 2].first_row <= row) index += span / 2;
    const Word word = words_[index];
    uint32_t bit = 0;
#pragma unroll
    for (uint32_t step = kWarpSize / 2; step; step /= 2)
      if (word.first_row + __popc(word.bits & ((1u << (bit + step)) - 1)) <= row) bit += step;
    return index * kWarpSize + bit;
  }

 private:
  struct Word {
    uint32_t bits, first_row;
  };
  static constexpr int kWords = kMaxTokens / kWarpSize;

  Word* words_;
  uint32_t word_count_;
};

// The sizes of a dispatch's packed message for the peer that wants these tokens.
struct MessageSizes {
  uint32_t entries;
  Lines routing, whole;

  __device__ __forceinline__ MessageSizes(const Shape& shape, const WantedTokens& wanted)
      : entries(shape.is_token_major() ? wanted.rows : wanted.choices),
        routing(entries ? shape.packed_rows_offset(entries) : 0),
        whole(routing + wanted.rows * shape.row_size) {}
};

// The send has posted the global scale to this rank as to any same-node one.
__device__ __forceinline__ uint32_t own_global_scale(const Window& window, Epoch epoch) {
  return window.mailboxes[mailbox_index(window.rank, kDispatch)].global_scales[slot_of(epoch)];
}

// It has also left the encoded rows in this rank's own inbox.
__device__ __forceinline__ char* encoded_rows(const PutDispatch& params, Epoch epoch) {
  const Window& window = params.window;
  return advance(window.base, window.inbox(slot_of(epoch), window.rank) + params.shape.rows_offset);
}

}  // namespace ll_ep::internode_ll
